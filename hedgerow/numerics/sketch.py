"""Short stand-ins for long rows."""

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.devices import to_device


def sketch(rows: Tensor, width: int, random: np.random.Generator) -> np.ndarray:
    """Cuts each row into pieces of this width and adds them with random signs, which keeps angles on average.

    Rows no wider than that come back as they are. A prime width keeps the pieces out of step with a layer's rows.
    """
    pieces, rest = divmod(rows.shape[1], width)
    if rows.shape[1] <= width:
        return rows.double().cpu().numpy()
    # The sum of this many pieces could overflow at full size.
    shrink = 2.0 ** -pieces.bit_length()
    signs = to_device(random.choice([-shrink, shrink], pieces), rows.device).to(rows.dtype)
    whole = rows[:, : pieces * width].unflatten(1, (pieces, width))
    folded = torch.bmm(signs.expand(len(rows), 1, -1), whole)[:, 0].double() / shrink
    folded[:, :rest] += rows[:, pieces * width :]
    return folded.cpu().numpy()
