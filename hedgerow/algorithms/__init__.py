"""What a client does with the model, and what the server does with the aggregate. Each file here is found by itself."""

from typing import TYPE_CHECKING, Any

from hedgerow.common.spec import import_folder
from hedgerow.training.work import LocalWork

from .algorithm import ALGORITHMS, Algorithm, make_algorithm

import_folder(__name__)
globals().update(_BUILT_IN := {algorithm.__name__: algorithm for algorithm in ALGORITHMS.values()})

__all__ = ["ALGORITHMS", "Algorithm", "LocalWork", "make_algorithm"]
__all__ += _BUILT_IN  # pyright: ignore[reportUnsupportedDunderAll]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
