"""Making any Flower strategy robust.

The result is of a subclass of the strategy's own class, and shares its attributes. Screening comes first among the
bases. The rule comes just before the base that averages, so whatever calls `super()` gets the rule's aggregate.
"""

import inspect
from collections.abc import Collection
from types import ModuleType
from typing import Any, TypeVar

from hedgerow.aggregation.evidence import Evidence
from hedgerow.common.errors import InputError, unknown
from hedgerow.strategies.rule import Rule
from hedgerow.strategies.trusting import Trusting

from .choices import Choices
from .compressed_link import CompressedLink
from .defence import Defence
from .protection import Protected, Protection
from .versions import require_message_api
from .wrappers import adds_noise, flower_classes, is_flowers, refuse_privacy_wrapper

S = TypeVar("S")

_ROBUST = "it has no averaging to replace, being a robust rule itself; protect FedAvg with the rule that you want"
_TREES = "it joins or passes on trees, which no rule can compare or average"
_REFUSED = {
    **dict.fromkeys(["FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "Bulyan"], _ROBUST),
    **dict.fromkeys(["FedXgbBagging", "FedXgbCyclic", "FedXgbNnAvg"], _TREES),
    "QFedAvg": "it sizes its step by every client's own loss or update, so an attacker would steer it past any rule",
}


def protect(
    strategy: S,
    rule: str | Rule = "recommended",
    f: int | None = None,
    *,
    weighted: bool = False,
    weight_cap: float = 5.0,
    quorum: int | None = None,
    buffers: Collection[str | int] = (),
    seed: int | None = None,
    server_update: Any = None,
    server_loss: Any = None,
    compression: str = "none",
    evidence: bool | float = False,
) -> S:
    """`strategy`, with its averaging replaced by screening and a robust rule.

    It keeps its API, sampling, configuration, evaluation, callbacks, server optimiser and overridden methods. It gains
    `outcome`, the last round's trust, doubts and drops, and `state()` and `restore(state)`.

    Args:
        strategy: An object of `flwr.serverapp.strategy` or of the older `flwr.server.strategy`, or of your subclass.
        rule: A spec such as `median` or `arc+nnm+geomed`, or a `Rule`.
        f: How many Byzantine clients to withstand in a round. By default it is chosen from the number of nodes.
        weighted: Whether to weight clients by the sample counts that they claim. `recommended` always reads them.
        weight_cap: The largest weight, as a multiple of the median claim.
        quorum: A round with fewer usable replies changes nothing. By default, a majority of the nodes asked.
        buffers: Keys of floating-point arrays that are statistics, beyond `running_mean` and `running_var`. In the
            older API, their places in the list. By default, those of batch normalisation are found.
        seed: Keys a rule that is random, for an experiment. By default it is secret, and `state()` holds it.
        server_update: For `validated` and `fltrust`: trains the arrays that it is given on the server's data, and
            returns the new ones.
        server_loss: For a rule that tests candidates: the loss of the arrays that it is given, on the server's data.
        compression: "auto" sends one bit for each value of the large arrays, in both directions. Every client must be
            wrapped in `hedgerow.compressed`.
        evidence: Whether to keep what each node adds to the model, for `hedgerow.trace`, in at most 100 MB; or another
            number of megabytes. `state()` then holds it.

    Raises:
        InputError: A rule has no meaning in this strategy. The message says why.

    Examples:
        >>> from flwr.serverapp.strategy import FedAdam
        >>> isinstance(protect(FedAdam(eta=0.01), "trimmed-mean", f=2), FedAdam)
        True
    """
    api, inner = _api_of(strategy), strategy.strategy if adds_noise(strategy) else strategy  # pyright: ignore
    _check(inner, api)
    keys = [str(key) for key in ([buffers] if isinstance(buffers, str) else buffers)]
    update, loss = (function and api.on_record(function) for function in (server_update, server_loss))
    protection = Protection(Choices(rule, f, quorum, seed), weighted, weight_cap, keys, update, loss)
    if not server_update and isinstance(protection.rule.parts[-1], Trusting):
        raise InputError(f"{protection.rule.name} needs server_update, a function that trains on the server's data")
    if protection.rule.trusted_samples and not (server_update or server_loss):
        raise InputError(f"{protection.rule.name} needs the server's own data; give server_update or server_loss")
    protection.check_noise(strategy if inner is not strategy else None, inner)
    if compression not in ("none", "auto"):
        raise unknown("compression", str(compression), ("none", "auto"))
    if compression == "auto":
        refuse_privacy_wrapper(inner is not strategy and strategy)
        protection.link = CompressedLink()
    if not evidence >= 0:
        raise InputError("evidence must be True, False or a number of megabytes")
    if evidence:
        protection.evidence = Evidence() if evidence is True else Evidence(evidence)
    return assemble(strategy, protection)


def assemble(strategy: Any, protection: Protection) -> Any:
    """The protected twin of `strategy`."""
    api, wrapped = _api_of(strategy), adds_noise(strategy)
    inner = strategy.strategy if wrapped else strategy
    ancestors, owners = type(inner).__mro__, _owners(inner, api.AGGREGATE)
    is_fedavg = is_flowers(owners[-1]) and owners[-1].__name__ == "FedAvg"
    mixins = [(api.InPlaceOfFedAvg if is_fedavg else api.BeforeOwnAverage, owners[-1])]
    mixins += [(mixin, _owners(inner, method)[-1]) for method, mixin in api.BEFORE_OTHER_AVERAGES.items()]
    mixins.sort(key=lambda pair: ancestors.index(pair[1]))
    cores = [type("Robust", pair, {}) for pair in mixins]
    bases = (*(cores if type(inner) is mixins[0][1] else [type(inner), *cores]), *api.LAST_BASES)
    protection.strategy, protection.original, protection.wrapped = inner, strategy, wrapped
    protection.overridden = wrapped or not all(map(is_flowers, owners))
    if not wrapped:
        first = (api.COMPRESSING, api.Screened) if protection.link else (api.Screened,)
        return _twin(inner, (*first, *bases), vars(inner), protection)
    attributes = vars(strategy) | {"strategy": _twin(inner, bases, vars(inner), protection)}
    return _twin(strategy, (api.Screened, type(strategy), *api.LAST_BASES), attributes, protection)


def _twin(strategy: object, bases: tuple[type, ...], attributes: dict[str, Any], protection: Protection) -> Any:
    # A slot keeps the protection out of the attributes, which the app's own object shares.
    members = {
        "__slots__": ("protection",),
        "__reduce_ex__": lambda self, _: (assemble, (protection.original, protection)),
    }
    twin = object.__new__(type(f"Protected{type(strategy).__name__}", bases, members))
    twin.__dict__, twin.protection = attributes, protection
    return twin


def _owners(strategy: object, method: str) -> list[type]:
    """The classes that a call of `method` passes through. The last of them averages."""
    owners = [cls for cls in type(strategy).__mro__ if method in vars(cls)]
    averager = next(cls for cls in owners if not _calls_parent(cls, method) or cls is owners[-1])
    return owners[: owners.index(averager) + 1]


def _calls_parent(cls: type, method: str) -> bool:
    """A method that does not is taken to average the replies itself."""
    code = getattr(inspect.unwrap(getattr(cls, method)), "__code__", None)
    return code is not None and method in code.co_names and "super" in code.co_names


def _api_of(strategy: object) -> ModuleType:
    require_message_api()
    from flwr.server.strategy import Strategy as OlderStrategy
    from flwr.serverapp.strategy import Strategy

    from . import message_api, older_api

    if isinstance(strategy, type):
        raise InputError(f"protect takes a strategy object, not a class: write protect({strategy.__name__}(), ...)")
    if not isinstance(strategy, Strategy | OlderStrategy):
        raise InputError(f"protect takes a Flower strategy first and then a rule, not {type(strategy).__name__}")
    return message_api if isinstance(strategy, Strategy) else older_api


def _check(strategy: Any, api: ModuleType) -> None:
    name = type(strategy).__name__
    if isinstance(strategy, Protected | Defence):
        raise InputError(
            f"{name} has a rule already; protect a plain strategy once, and chain rules as in 'nnm+median'"
        )
    if adds_noise(strategy):
        raise InputError(f"{name} cannot be protected inside another privacy wrapper")
    for ancestor in flower_classes(strategy):
        if ancestor in _REFUSED:
            raise InputError(f"{name} cannot be protected: {_REFUSED[ancestor]}")
    if api.AGGREGATE in vars(strategy):
        raise InputError(f"this {name}'s {api.AGGREGATE} was set on the object; override it in a subclass instead")
