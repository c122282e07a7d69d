"""Under compression, a client keeps the server's last model, and is sent only the steps from there."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hedgerow.aggregation.trail import BUILT, NOTHING, mark_of, rebuilt
from hedgerow.common import protocol
from hedgerow.common.errors import InputError
from hedgerow.common.layout import Layout
from hedgerow.common.tensors import vector_of


def caught_up(held: bytes, built: Tensor, config: Mapping[str, Any]) -> Tensor | int:
    """The trained values that the request means; or, if its steps do not lead there, the mark of those `held`."""
    model = vector_of(held, len(built), torch.device("cpu"))
    own = NOTHING if model is None else mark_of(model)
    if model is not None and own == config[protocol.MARK]:
        return model
    start = {own: model, BUILT: built}.get(config[protocol.HOLDS])
    if start is None:
        return own
    try:
        model, mark = rebuilt(start, config[protocol.HOLDS], config[protocol.STEPS])
    except ValueError as error:
        raise InputError(f"the server's weights do not fit this client's model: {error}") from None
    return model if mark == config[protocol.MARK] else own


def as_arrays(model: Tensor, layout: Layout, config: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """What the request would have held uncompressed. Running statistics travel as they are."""
    if (running := vector_of(config.get(protocol.RUNNING, b""), layout.size - len(model), torch.device("cpu"))) is None:
        raise InputError("the server's running statistics do not fit this client's model")
    return layout.on_the_wire.arrays(torch.cat([model, running]))
