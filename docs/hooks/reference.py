"""Writes the reference from the code, so that a newly registered component appears with no edit to the manual.

A page asks for the entries of a registry with `<!-- registry MODULE:NAME -->`, and for the help of every command with
`<!-- commands -->`.
"""

import re
from pkgutil import resolve_name

import typer

from hedgerow.cli import app
from hedgerow.common.spec import Component
from hedgerow.strategies import STRATEGY_NAMES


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
    if component in STRATEGY_NAMES.values():
        facts.append(f"**Flower strategy:** `hedgerow.strategies.{component.__name__}`.")
    options = "{members: false, show_root_heading: false, show_root_toc_entry: false, merge_init_into_class: false}"
    path = f"{component.__module__}.{component.__qualname__}"
    return f"### `{name}`\n\n::: {path}\n    options: {options}\n\n{' '.join(facts)}\n"


def commands() -> str:
    group = typer.main.get_command(app)
    root = group.context_class(group, info_name="hedgerow", terminal_width=90)
    helps = {
        name: command.get_help(command.context_class(command, info_name=name, parent=root))
        for name, command in group.commands.items()
    }
    return "\n".join(f"## `hedgerow {name}`\n\n```text\n{text}\n```\n" for name, text in helps.items())
