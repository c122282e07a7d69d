"""The robust value of each buffer that clients have moved, in the buffer's own type."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hedgerow.common.tensors import Tensors


def median_statistics(reports: Sequence[Tensors], current: Tensors) -> dict[str, Tensor]:
    """A client that does not report a buffer has left it as it was, so a minority can neither move one nor break it."""
    counts = {key: sum(key in report for report in reports) for key in {key for report in reports for key in report}}
    return {
        key: _median(torch.stack([report.get(key, current[key]) for report in reports]))
        for key, count in sorted(counts.items())
        if 2 * count >= len(reports)
    }


def _median(values: Tensor) -> Tensor:
    """Of two middle values, their mean if both are finite fractions, and otherwise the lower."""
    if values.is_complex():
        return torch.view_as_complex(_median(torch.view_as_real(values)))
    ordered = (values.byte() if values.dtype == torch.bool else values).sort(dim=0).values
    lower, upper = ordered[(len(values) - 1) // 2], ordered[len(values) // 2]
    if not values.is_floating_point():
        return lower.to(values.dtype, copy=True)
    middle = lower / 2 + upper / 2
    return torch.where((lower != upper) & middle.isfinite(), middle, lower)
