"""The server's own data in a Flower app, which the app offers as functions of the model's arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

from hedgerow.common.errors import InputError

from .flat import FlatModel
from .replies import read_arrays

ServerUpdate = Callable[[ArrayRecord], ArrayRecord]
ServerLoss = Callable[[ArrayRecord], float]


@dataclass
class AppData:
    """A rule's `ServerData`. It calls the app's functions only if the rule asks."""

    sent: Mapping[str, Array]
    flat: FlatModel
    twins: Mapping[str, str]
    server_update: ServerUpdate | None
    server_loss: ServerLoss | None
    _update: Tensor | None = None

    def update(self) -> Tensor:
        if self.server_update is None:
            raise InputError("this rule needs server_update, a function that trains the arrays on the server's data")
        if self._update is None:
            reply = read_arrays(self.server_update(ArrayRecord(dict(self.sent))))
            for key, shape in self.flat.form.shapes.items():
                if key not in reply.arrays or reply.arrays[key].shape != shape:
                    raise InputError(f"server_update must return array {key!r} with shape {shape}, as the nodes do")
            self.flat.write_update(reply, row := np.empty(self.flat.layout.size, self.flat.precision))
            self._update = torch.from_numpy(row[: self.flat.layout.trained])
        return self._update

    def loss(self, candidate: Tensor | None = None) -> float:
        if self.server_loss is None:
            raise InputError("this rule needs server_loss, a function that gives the arrays' loss on the server's data")
        change = torch.zeros_like(self.flat.vector())
        if candidate is not None:
            change[: len(candidate)] = candidate
        arrays = self.flat.moved(change, self.twins, fractions=False)
        return float("inf") if arrays is None else float(self.server_loss(ArrayRecord({**self.sent, **arrays})))

    def gradient(self, candidate: Tensor | None = None) -> Tensor:
        raise InputError("this rule needs gradients on the server's data, which only `hedgerow run` and `server` give")
