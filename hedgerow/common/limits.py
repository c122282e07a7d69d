"""Limits on any value that a user gives."""

from collections.abc import Mapping
from typing import Annotated, TypeVar

from pydantic import Field

T = TypeVar("T")

MAX_BYTES = 4 * 2**30
"""Of a data set in memory."""
MAX_CLASSES = 10_000
MAX_DEPTH = 16
MAX_SPEC_LENGTH = 10_000
Decay = Annotated[float, Field(ge=0, lt=1)]


def within_limits(value: T, depth: int = 0) -> T:
    """Raises OverflowError for an integer that TOML, NumPy and PyTorch cannot hold, or for values nested too deeply."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise OverflowError("integers must fit in 64 bits")
    if isinstance(value, Mapping | list | tuple):
        if depth >= MAX_DEPTH:
            raise OverflowError(f"lists and tables may be nested at most {MAX_DEPTH} deep")
        for item in value.values() if isinstance(value, Mapping) else value:
            within_limits(item, depth + 1)
    return value
