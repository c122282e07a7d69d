"""A Flower `Strategy` for each rule. Each takes its rule's parameters, and `RobustStrategy`'s, as keywords."""

import inspect
from collections.abc import Callable
from typing import Any

from flwr.app import ArrayRecord

from hedgerow.strategies import STRATEGY_NAMES
from hedgerow.strategies.rule import Rule
from hedgerow.strategies.trusting import Trusting

from .strategy import RobustStrategy


class WithServerData(RobustStrategy):
    """`server_update` trains the arrays that it is given on the server's own data, and returns the new ones."""

    def __init__(self, server_update: Callable[[ArrayRecord], ArrayRecord], **keywords: Any) -> None:
        super().__init__(server_update=server_update, **keywords)


def _strategy(name: str, rule: type[Rule]) -> type:
    """`help()` shows the rule's description, and every argument by name."""
    base: Any = WithServerData if issubclass(rule, Trusting) else RobustStrategy
    own = inspect.signature(base.__init__).parameters.values()
    arguments = {each.name: each for each in own if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "rule"}
    for key, default in rule.parameters().items():
        arguments[key] = inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default)
    for key, each in inspect.signature(RobustStrategy.__init__).parameters.items():
        if each.kind is each.KEYWORD_ONLY:
            arguments.setdefault(key, each.replace(annotation=each.empty))

    def __init__(self: RobustStrategy, *positional: Any, **keywords: Any) -> None:
        super(strategy, self).__init__(*positional, **keywords)

    vars(__init__)["__signature__"] = inspect.Signature(list(arguments.values()))
    usage = (inspect.getdoc(RobustStrategy) or "").partition("\n\n")[2]
    usage = "\n".join(line for line in usage.splitlines() if not line.lstrip().startswith("rule:"))
    members = {"__init__": __init__, "__doc__": f"{inspect.getdoc(rule)}\n\n{usage}", "__module__": __name__}
    strategy: Any = type(name, (base,), members | {"rule_type": rule})
    return strategy


globals().update({name: _strategy(name, rule) for name, rule in STRATEGY_NAMES.items()})
