"""Backpropagation written out for perceptrons, whose rounds are otherwise mostly framework overhead."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.devices import to_device
from hedgerow.common.layout import Layout

from .descent import Randoms, Statistics
from .dropout import dropout_factors
from .onednn import USE_ONEDNN, onednn_product

# Below this many multiplications for each client, one batched call beats a call for each.
_SEPARATE_CALLS_FROM = 2**21
# Past this, a small client's padding would cost more than a call of its own.
_LARGEST_PADDED_BATCH = 128


@dataclass
class _Layer:
    weight: str
    bias: str
    dropout: float = 0.0


class DenseDescent:
    """A `Descent` for `nn.Sequential(Flatten, Linear, ReLU, [Dropout], ..., Linear, [Sigmoid])`."""

    precision = torch.float32

    def __init__(self, layers: list[_Layer], layout: Layout, squashes: bool) -> None:
        self.layers, self.layout, self.squashes = layers, layout, squashes

    @classmethod
    def of(cls, model: nn.Module, layout: Layout) -> "DenseDescent | None":
        """None if the model has any other form."""
        if type(model) is not nn.Sequential or any(m._forward_hooks or m._forward_pre_hooks for m in model.modules()):
            return None
        follows = {
            None: [nn.Flatten],
            nn.Flatten: [nn.Linear],
            nn.Linear: [nn.ReLU, nn.Sigmoid],
            nn.Sigmoid: [],
            nn.ReLU: [nn.Dropout, nn.Linear],
            nn.Dropout: [nn.Linear],
        }
        layers: list[_Layer] = []
        previous = None
        for name, module in model._modules.items():
            if type(module) not in follows[previous]:
                return None
            previous = type(module)
            if isinstance(module, nn.Flatten) and (module.start_dim, module.end_dim) != (1, -1):
                return None
            if isinstance(module, nn.Linear):
                layers.append(_Layer(f"{name}.weight", f"{name}.bias"))
            elif isinstance(module, nn.Dropout):
                layers[-1].dropout = module.p
        # Tied, frozen and missing weights show as a different list of keys.
        plain = [slot.key for slot in layout.slots] == [key for layer in layers for key in (layer.weight, layer.bias)]
        complete = previous in (nn.Linear, nn.Sigmoid) and plain and layout.trained == layout.size
        return cls(layers, layout, previous is nn.Sigmoid) if complete else None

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
        lengths = None if real is None else real.sum(axis=1)
        parameters, descent = self.layout.views(weights.to(self.precision).expand_as(out)), self.layout.views(out)
        activations = [inputs.flatten(2).to(self.precision)]
        for layer in self.layers[:-1]:
            hidden = product(activations[-1], parameters[layer.weight]).add_(parameters[layer.bias][:, None]).relu_()
            if layer.dropout:
                factors = dropout_factors(randoms, hidden.shape[1:], layer.dropout, hidden, lengths)
                hidden.unflatten(0, (len(randoms), -1)).mul_(factors[:, None])
            activations.append(hidden)

        # Classes before samples: a softmax over a few classes vectorises across the batch.
        last = self.layers[-1]
        logits = product(parameters[last.weight], activations[-1]).float().add_(parameters[last.bias][:, :, None])
        if self.squashes:
            logits.sigmoid_()
        log_probabilities, targets = logits.log_softmax(dim=1), labels[:, None, :]
        losses = -log_probabilities.gather(1, targets)
        error = torch.zeros_like(logits).scatter_(1, targets, 1.0).sub_(log_probabilities.exp_())
        if self.squashes:
            error.mul_(logits * (1 - logits))
        if real is None:
            losses, error = losses.mean(dim=(1, 2)), error.div_(labels.shape[1])
        else:
            each = (real / real.sum(axis=1, keepdims=True)).astype(np.float32).repeat(len(out) // len(real), axis=0)
            shares = to_device(each[:, None], out.device)
            losses, error = losses.mul_(shares).sum(dim=(1, 2)), error.mul_(shares)
        error = error.to(self.precision).mT

        for depth, layer in reversed(list(enumerate(self.layers))):
            product(error.mT, activations[depth].mT, descent[layer.weight])
            descent[layer.bias].copy_(error.sum(dim=1))
            if depth:
                # An activation is positive exactly where it passed both the ReLU and the dropout.
                error = product(error, parameters[layer.weight].mT)
                torch.ops.aten.threshold_backward(error, activations[depth], 0, grad_input=error)
                if 0 < (dropout := self.layers[depth - 1].dropout) < 1:
                    error.mul_(1 / (1 - dropout))
        return losses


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
