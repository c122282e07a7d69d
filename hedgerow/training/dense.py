"""Backpropagation written out for perceptrons, whose rounds are otherwise mostly framework overhead.

Values have the shape (clients, batch, features). Each layer returns its outputs, and a function that takes their error
back to its inputs. An error is minus a gradient, and may be overwritten.
"""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.devices import to_device
from hedgerow.common.layout import Layout
from hedgerow.common.randomness import torch_seeded
from hedgerow.common.tensors import Tensors
from hedgerow.models.objectives import Objective, Regression

from .chain import ELEMENTWISE, OVER_CLASSES, Link, Stored
from .descent import Randoms, Statistics
from .dropout import dropout_factors, for_torch
from .losses import WeightedLoss
from .onednn import USE_ONEDNN, onednn_product

# Below this many multiplications for each client, one batched call beats a call for each.
_SEPARATE_CALLS_FROM = 2**21
# Past this, a small client's padding would cost more than a call of its own.
_LARGEST_PADDED_BATCH = 128

Passed = tuple[Tensor, Callable[[Tensor], Tensor]]


class PlainLayer(NamedTuple):
    weight: str
    bias: str
    dropout: float


class DenseDescent:
    """A `Descent` for a chain of linear layers, norms, activations and dropout."""

    precision = torch.float32

    def __init__(self, links: list[Link], layout: Layout, objective: Objective, buffers: Tensors) -> None:
        self.links, self.layout, self.objective = links, layout, objective
        self.first = next(link for link in links if _keys(link))
        self.places = {s.key: (s.shape, torch.empty(s.shape).stride(), s.columns.start) for s in layout.slots}
        self.counters = {link.counter.key: buffers[link.counter.key] for link in links if link.counter}

    @classmethod
    def of(
        cls, chain: list[Link], sample: Tensor, layout: Layout, objective: Objective, buffers: Tensors
    ) -> "DenseDescent | None":
        """None for a chain or a loss of any other form. `buffers` are those outside the vector, as they begin."""
        links, shape = [], tuple(sample.shape)
        for link in chain:
            if link.name != "reshape":
                # Only these treat a sample alike whether or not it is flat.
                by_value = link.name in ELEMENTWISE or link.name == "keyed_dropout"
                if not (_can_take(link) and (by_value or len(shape) == 1)):
                    return None
                links.append(link)
            shape = link.shape
        # Tied, frozen and unused weights show as a different list of keys.
        plain = sorted(key for link in links for key in _keys(link)) == sorted(slot.key for slot in layout.slots)
        known = type(objective) in (Objective, WeightedLoss, Regression) and len(shape) == 1
        return cls(links, layout, objective, buffers) if plain and known else None

    @property
    def plain_layers(self) -> list[PlainLayer]:
        """Empty unless it is a classifier of linear layers with biases, and of ReLU and dropout between them."""
        names = " ".join(link.name for link in self.links)
        linear = [(place, link) for place, link in enumerate(self.links) if link.name == "linear"]
        if not re.fullmatch("(linear relu (keyed_dropout )?)*linear( log_softmax)?", names):
            return []
        if type(self.objective) is not Objective or any(len(_keys(link)) != 2 for _, link in linear):
            return []
        rates = {place - 2: _rate(link) for place, link in enumerate(self.links) if link.name == "keyed_dropout"}
        stored = {place: link.named("weight", "bias") for place, link in linear}
        return [PlainLayer(weight.key, bias.key, rates.get(place, 0.0)) for place, (weight, bias) in stored.items()]

    def gains_from_padding(self, batch_size: int, device: torch.device) -> bool:
        small = device.type == "cuda" or batch_size * self.layout.size < _SEPARATE_CALLS_FROM
        return small and batch_size <= _LARGEST_PADDED_BATCH

    def __call__(
        self,
        weights: Tensor,
        inputs: Tensor,
        labels: Tensor,
        randoms: Randoms,
        out: Tensor,
        moved: Statistics = (),
        real: np.ndarray | None = None,
    ) -> Tensor:
        """`real` says which places in each client's batch are not padding, which comes last."""
        step = _Step(self, weights, randoms, out, inputs.shape[1], real)
        values, backward = inputs.reshape(*inputs.shape[:2], -1).to(self.precision), []
        for link in self.links:
            values, back = getattr(step, link.name, step.by_autograd)(link, values)
            step.previous = link.name
            if backward or link is self.first:
                backward.append(back)
        # Classes before samples: a softmax over a few classes vectorises across the batch.
        losses, error = step.loss(values.mT.float().contiguous(), labels)
        error = error.to(self.precision).mT
        for back in reversed(backward):
            error = back(error)
        for key, initial in self.counters.items() if moved else ():
            counts = torch._foreach_add([own.get(key, initial) for own in moved], 1)  # pyright: ignore[reportPrivateImportUsage]
            for own, count in zip(moved, counts, strict=True):
                own[key] = count
        return losses


def _keys(link: Link) -> list[str]:
    return [value.key for value in (*link.arguments, *link.keywords.values()) if type(value) is Stored]


def _rate(link: Link) -> float:
    return link.function.__self__.p  # pyright: ignore[reportFunctionMemberAccess]


def _can_take(link: Link) -> bool:
    if link.name in OVER_CLASSES:
        return link.named("dim")[0] in (None, 1, -1)
    if link.name == "batch_norm":
        return bool(link.keywords.get("training"))
    weightless = link.name in (*ELEMENTWISE, "dropout", "keyed_dropout") and not _keys(link)
    return weightless or link.name in ("linear", "layer_norm")


class _Step:
    """One step of a cohort. A method that has the name of a link is that layer."""

    def __init__(
        self, dense: DenseDescent, weights: Tensor, randoms: Randoms, out: Tensor, batch: int, real: np.ndarray | None
    ) -> None:
        self.dense, self.weights, self.randoms, self.out, self.batch = dense, weights, randoms, out, batch
        self.previous, self._masks = "", []
        self.lengths = None if real is None else real.sum(axis=1)
        self.shares = None
        """(clients, 1, batch): each sample's share of its batch, if any is padding."""
        if real is not None:
            shares = (real / real.sum(axis=1, keepdims=True)).astype(np.float32).repeat(len(out) // len(real), axis=0)
            self.shares = to_device(shares[:, None], out.device)

    def _view(self, rows: Tensor, stored: Stored, lifted: bool = False) -> Tensor:
        """A tensor's values for each client. A lifted vector broadcasts over the batch."""
        shape, strides, start = self.dense.places[stored.key]
        shape = len(self.out) if rows.ndim > 1 else 1, *(1,) * lifted, *shape
        strides = rows.stride(0) if rows.ndim > 1 else 0, *(0,) * lifted, *strides
        return rows.as_strided(shape, strides, rows.storage_offset() + start)

    def linear(self, link: Link, inputs: Tensor) -> Passed:
        weight, bias = link.named("weight", "bias")
        matrices = self._view(self.weights, weight).to(inputs.dtype).expand(len(inputs), -1, -1)
        is_last = link is self.dense.links[-1]
        outputs = product(matrices, inputs).float().mT if is_last else product(inputs, matrices)
        if bias:
            outputs.add_(self._view(self.weights, bias, lifted=True))

        def back(error: Tensor) -> Tensor:
            product(error.mT, inputs.mT, self._view(self.out, weight))
            if bias:
                self._view(self.out, bias).copy_(error.sum(dim=1))
            return error if link is self.dense.first else product(error, matrices.mT)

        return outputs, back

    def relu(self, link: Link, inputs: Tensor) -> Passed:
        outputs = inputs.relu_() if self.previous in ("linear", "batch_norm", "layer_norm") else inputs.relu()
        return outputs, lambda error: torch.ops.aten.threshold_backward.grad_input(error, outputs, 0, grad_input=error)

    def keyed_dropout(self, link: Link, inputs: Tensor) -> Passed:
        p = _rate(link)
        factors = dropout_factors(self.randoms, inputs.shape[1:], p, inputs, self.lengths)
        if self.previous != "relu":
            return self._scaled(inputs, factors)
        # The ReLU's outputs are now zero where they were dropped, so it stops the error there too.
        inputs.unflatten(0, (len(factors), -1)).mul_(factors[:, None])
        return inputs, lambda error: error.mul_(1 / (1 - p)) if p < 1 else error

    def dropout(self, link: Link, inputs: Tensor) -> Passed:
        """PyTorch's function, with the masks that it would draw for each client in a loop."""
        if not self._masks:
            links = [link for link in self.dense.links if link.name == "dropout"]
            self._masks = [inputs.new_ones(len(self.randoms), self.batch, math.prod(link.shape)) for link in links]
            for member, random in enumerate(self.randoms):
                with torch_seeded(for_torch(random), inputs.device):
                    for own, masks in zip(links, self._masks, strict=True):
                        mask = masks[member, : None if self.lengths is None else self.lengths[member]]
                        mask.copy_(own(mask))
        return self._scaled(inputs, self._masks.pop(0))

    def _scaled(self, inputs: Tensor, factors: Tensor) -> Passed:
        factors = factors.repeat_interleave(len(inputs) // len(factors), dim=0)
        return inputs * factors, lambda error: error.mul_(factors)

    def by_autograd(self, link: Link, inputs: Tensor) -> Passed:
        """Any function without weights that takes each sample by itself."""
        with torch.enable_grad():
            rows = inputs.detach().flatten(0, 1).requires_grad_()
            outputs = link(rows.clone() if link.keywords.get("inplace") or link.function.__name__[-1] == "_" else rows)

        def back(error: Tensor) -> Tensor:
            return torch.autograd.grad(outputs, rows, error.flatten(0, 1))[0].reshape(error.shape)

        return outputs.detach().reshape(inputs.shape), back

    def batch_norm(self, link: Link, inputs: Tensor) -> Passed:
        shares = self.out.new_full((len(inputs), 1, self.batch), 1 / self.batch) if self.shares is None else self.shares
        mean = torch.bmm(shares, values := inputs.float())
        variance = torch.bmm(shares, (centred := values - mean).square())
        count = shares[:, :, :1].reciprocal()
        statistics = mean, variance * (count / (count - 1))
        for stored, value in zip(link.named("running_mean", "running_var"), statistics, strict=True):
            if stored:
                moved = (value - self._view(self.weights, stored, lifted=True)).mul_(link.keywords["momentum"])
                self._view(self.out, stored, lifted=True).copy_(moved)
        return self._normalise(link, centred, variance, lambda terms: shares.mT * terms.sum(dim=1, keepdim=True))

    def layer_norm(self, link: Link, inputs: Tensor) -> Passed:
        def mean(terms: Tensor) -> Tensor:
            return terms.mean(dim=2, keepdim=True)

        centred = inputs.float() - mean(inputs.float())
        return self._normalise(link, centred, mean(centred.square()), mean)

    def _normalise(self, link: Link, centred: Tensor, variance: Tensor, mean: Callable[[Tensor], Tensor]) -> Passed:
        weight, bias, precision = link.keywords["weight"], link.keywords["bias"], self.dense.precision
        factor = (variance + link.keywords["eps"]).rsqrt_()
        normal, scale = centred.mul_(factor), self._view(self.weights, weight, lifted=True) if weight else 1
        outputs = (normal * scale).add_(self._view(self.weights, bias, lifted=True)) if bias else normal * scale

        def back(error: Tensor) -> Tensor:
            error = error.float()
            along = error * normal
            for stored, terms in ((weight, along), (bias, error)):
                if stored:
                    self._view(self.out, stored).copy_(terms.sum(dim=1))
            error, along = error.mul_(scale), along.mul_(scale)
            return error.sub_(mean(error)).addcmul_(normal, mean(along), value=-1).mul_(factor).to(precision)

        return outputs.to(precision), back

    def loss(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each client's loss and the error, from outputs of the shape (clients, classes, batch)."""
        shares = self.shares
        if isinstance(self.dense.objective, WeightedLoss):
            shares = labels[:, None, :, 1] * (1 if shares is None else shares)
            labels, shares = labels[:, :, 0].long(), shares / shares.sum(dim=2, keepdim=True)
        if isinstance(self.dense.objective, Regression):
            error = labels[:, None] - outputs
            losses, error = error.square(), error * 2
        else:
            log_probabilities, targets = outputs.log_softmax(dim=1), labels[:, None, :]
            losses = -log_probabilities.gather(1, targets)
            error = torch.zeros_like(outputs).scatter_(1, targets, 1.0).sub_(log_probabilities.exp_())
        if shares is None:
            return losses.mean(dim=(1, 2)), error.div_(self.batch)
        return losses.mul_(shares).sum(dim=(1, 2)), error.mul_(shares)


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """left[k] @ right[k].T for each client k."""
    clients, rows, inner = left.shape
    columns = right.shape[1]
    if not (left.is_cpu and rows * inner * columns >= _SEPARATE_CALLS_FROM):
        if out is not None and out.is_cuda and out.dtype == left.dtype:
            return torch.bmm(left, right.mT, out=out)
        product = torch.bmm(left, right.mT)
        return product if out is None else out.copy_(product)
    onednn = USE_ONEDNN and left.dtype == torch.float32
    if out is None and right.stride(0) == 0:
        return onednn_product(left, right[0]) if onednn else left @ right[0].T
    out = left.new_empty(clients, rows, columns) if out is None else out
    for target, a, b in zip(out.unbind(), left.unbind(), right.unbind(), strict=True):
        if onednn:
            target.copy_(onednn_product(a.contiguous(), b))
        elif target.dtype != a.dtype:
            target.copy_(a @ b.T)
        else:
            torch.mm(a, b.T, out=target)
    return out
