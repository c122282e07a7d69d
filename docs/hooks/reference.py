"""Writes the reference from the code, so that a newly registered component appears with no edit to the manual.

A page asks for the entries of a registry with `<!-- registry MODULE:NAME -->`, and for the help of every command with
`<!-- commands -->`.
"""

import inspect
import re
from pkgutil import resolve_name

import typer

import hedgerow.strategies
from hedgerow.cli import app
from hedgerow.common.spec import Component


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = re.sub(r"<!-- registry (\S+) -->", lambda match: entries(match[1]), markdown)
    return re.sub("<!-- commands -->", lambda _: commands(), markdown)


def entries(registry: str) -> str:
    return "\n".join(entry(name, component) for name, component in sorted(resolve_name(registry).items()))


def entry(name: str, component: type[Component]) -> str:
    if name != component.name:
        return f"### `{name}`\n\nThis is another name for [`{component.name}`](#{component.name}).\n"
    defaults = {key.rstrip("_"): value for key, value in component.parameters().items()}
    parameters = [f"`{key}`" if value in (None, "") else f"`{key}={value}`" for key, value in defaults.items()]
    if getattr(component, "needs_f", False):
        parameters[list(defaults).index("f")] = "`f` (required)"
    facts = [f"**Parameters:** {', '.join(parameters) or 'none'}."]
    if strategy := flower_strategies().get(component):
        facts.append(f"**Flower strategy:** `hedgerow.strategies.{strategy}`.")
    options = "{members: false, show_root_heading: false, show_root_toc_entry: false, merge_init_into_class: false}"
    path = f"{component.__module__}.{component.__qualname__}"
    return f"### `{name}`\n\n::: {path}\n    options: {options}\n\n{' '.join(facts)}\n"


def flower_strategies() -> dict[type | None, str]:
    exported = {name: getattr(hedgerow.strategies, name) for name in hedgerow.strategies.__all__}
    return {getattr(value, "rule_type", None): name for name, value in exported.items() if inspect.isclass(value)}


def commands() -> str:
    group = typer.main.get_command(app)
    root = group.context_class(group, info_name="hedgerow", terminal_width=90)
    helps = {
        name: command.get_help(command.context_class(command, info_name=name, parent=root))
        for name, command in group.commands.items()
    }
    return "\n".join(f"## `hedgerow {name}`\n\n```text\n{text}\n```\n" for name, text in helps.items())
