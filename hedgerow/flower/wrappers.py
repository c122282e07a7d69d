"""Flower's wrappers and workflows that would be silently wrong around a rule.

None of them tells the strategy that it is wrapped, so they are looked for among its callers. So is the length of a
run on the older API.
"""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

from hedgerow.common.errors import InputError

_CALLERS = ("configure_train", "aggregate_train", "configure_fit", "aggregate_fit", "setup_stage", "unmask_stage")


def flower_classes(strategy: object) -> list[str]:
    """The names of Flower's own classes among an object's ancestors."""
    return [ancestor.__name__ for ancestor in type(strategy).__mro__ if is_flowers(ancestor)]


def is_flowers(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "flwr"


def adds_noise(strategy: object) -> bool:
    """Whether this is one of Flower's wrappers for central differential privacy."""
    return any(name.startswith(("DifferentialPrivacy", "DPFedAvg")) for name in flower_classes(strategy))


def noisy_caller() -> Any:
    """The privacy wrapper that is calling now, if any. Raises InputError under secure aggregation."""
    for variables in _callers(_CALLERS):
        caller = variables.get("self")
        if adds_noise(caller):
            return caller
        if "SecAggPlusWorkflow" in flower_classes(caller):
            raise InputError(
                "secure aggregation shows the server only the sum of the updates, and a rule must see each one; "
                "use one or the other"
            )
    return None


def planned_rounds() -> int | None:
    """How many rounds the older API's server or workflow that is calling now will run."""
    for variables in _callers(("fit", "__call__")):
        classes = flower_classes(variables.get("self"))
        if "Server" in classes:
            return variables.get("num_rounds")
        if "DefaultWorkflow" in classes and "context" in variables:
            return variables["context"].config.num_rounds
    return None


def _callers(functions: Collection[str]) -> Iterator[dict[str, Any]]:
    """The variables of each calling function that has one of these names."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in functions:
            yield frame.f_locals


def too_little_noise(wrapper: object, cause: str) -> InputError:
    return InputError(
        f"{type(wrapper).__name__} scales its noise for a plain mean, but one client can move {cause} much further, "
        "so the privacy that it claims would be false; add the noise on the clients with hedgerow.private"
    )


def refuse_privacy_wrapper(wrapper: object) -> None:
    if wrapper:
        raise InputError(
            f"{type(wrapper).__name__} bounds the length of each update, which compression changes; "
            "use hedgerow.private on the clients, or no compression"
        )
