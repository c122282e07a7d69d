"""The docstrings are the manual's reference: their examples must run, and no rule or attack may lack one."""

import doctest
import re
from importlib import import_module

import pytest
from commands import ROOT

import hedgerow
from hedgerow.attacks import ATTACKS
from hedgerow.strategies import RULES

MODULES_WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    # A search from the top would not follow the links to the four outer folders.
    for path in [*ROOT.glob("hedgerow/*.py"), *(each for top in ROOT.glob("hedgerow/*/") for each in top.rglob("*.py"))]
    if ">>> " in path.read_text()
)
BUILT_IN = {
    f"{registry.kind} {name}": component
    for registry in (RULES, ATTACKS)
    for name, component in registry.items()
    if component.__module__.startswith("hedgerow.")
}
PARTS = {
    "formula": r"(?s)\$\$.+\$\$",
    "paper": r"(?m)^\s*Papers?: |Hedgerow's\s+own",
    "example": r"(?s)Examples:.+>>> ",
}


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_the_examples_give_what_they_show(module):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.testmod(import_module(module), optionflags=flags, verbose=False)
    assert attempted and not failed


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_rule_and_attack_has_a_formula_a_paper_and_an_example(name):
    assert [part for part, pattern in PARTS.items() if not re.search(pattern, BUILT_IN[name].__doc__)] == []


def test_the_reference_lists_the_whole_python_api():
    listed = re.findall(r"(?m)^::: hedgerow\.(\w+)$", (ROOT / "docs/reference/python.md").read_text())
    assert sorted(listed) == sorted(hedgerow.__all__)
