"""Minus the gradient for a cohort of clients at once, for any `nn.Module`."""

from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap

from hedgerow.common.buffers import Buffers, other_tensors
from hedgerow.common.layout import Layout
from hedgerow.common.modules import copy_to_train
from hedgerow.common.randomness import torch_seeded
from hedgerow.models.objectives import Objective

from .dropout import key_dropout
from .onednn import USE_ONEDNN, convolve_tokens
from .precision import computing_in

Randoms = Sequence[np.random.Generator]
Statistics = Sequence[dict[str, Tensor]]
_LENT_FROM = 2**20


class Descent(Protocol):
    precision: torch.dtype

    def __call__(
        self, weights: Tensor, inputs: Tensor, labels: Tensor, randoms: Randoms, out: Tensor, moved: Statistics = ()
    ) -> Tensor:
        """Write each client's row of `out`, and return each one's loss.

        `weights` is one vector for all, or a row for each; `inputs` and `labels` are (clients, batch, ...). A row of
        `out` is minus the gradient, followed by how the forward pass changed the statistics in the vector. `moved`
        holds each client's other statistics, and is brought up to date. Except in a loop, a client may have several
        neighbouring rows, which then share its stream.
        """
        ...


class _AutogradDescent:
    precision = torch.float32

    def __init__(self, model: nn.Module, layout: Layout, objective: Objective, watched: Collection[str] = ()) -> None:
        # A frozen base is most of a fine-tuned model, so the copy shares its memory.
        frozen = [tensor for key, tensor in other_tensors(model, layout).items() if key not in watched]
        shared = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in frozen if isinstance(p, nn.Parameter)}
        self.model, self.layout, self.loss = copy_to_train(model, shared), layout, objective.loss
        for module in self.model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False
        self.streams, self.others = key_dropout(self.model), Buffers(self.model, watched)
        self.trained = list(layout.layers)
        self.buffers = [slot.key for slot in layout.slots if slot.key not in layout.layers]


class LoopDescent(_AutogradDescent):
    """One client after another, in plain autograd."""

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        objective: Objective,
        watched: Collection[str] = (),
        *,
        channels_last: bool = False,
    ) -> None:
        super().__init__(model, layout, objective, watched)
        if channels_last:
            self.model.to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]
            if USE_ONEDNN:
                convolve_tokens(self.model)
        self.tensors = self.model.state_dict(keep_vars=True)
        # Copying a large layer in costs as much as using it. Only layers that never write to their weights borrow.
        readers = [m for m in self.model.modules() if type(m) in (nn.Linear, nn.Embedding)]
        self._borrowers = {id(m.weight) for m in readers if getattr(m, "max_norm", None) is None}

    def __call__(
        self, weights: Tensor, inputs: Tensor, labels: Tensor, randoms: Randoms, out: Tensor, moved: Statistics = ()
    ) -> Tensor:
        losses = []
        for member, (random, own) in enumerate(zip(randoms, moved or [{} for _ in randoms], strict=True)):
            start = self.layout.views(weights if weights.ndim == 1 else weights[member])
            for key, view in start.items():
                tensor = self.tensors[key]
                if view.is_cpu and view.numel() >= _LENT_FROM and id(tensor) in self._borrowers:
                    tensor.data = view
                else:
                    tensor.detach().copy_(view)
            self.others.load(own)
            self.streams.randoms = [random]
            # Any other randomness in the model is keyed too, by a child stream that leaves dropout's draws alone.
            with torch_seeded(random.spawn(1)[0], out.device), torch.enable_grad():
                with computing_in(self.precision, out.device):
                    outputs = self.model(inputs[member])
                loss = self.loss(_widened(outputs), labels[member])
                gradients = torch.autograd.grad(-loss, [self.tensors[k] for k in self.trained], materialize_grads=True)
            targets = self.layout.views(out[member])
            for key, gradient in zip(self.trained, gradients, strict=True):
                targets[key].copy_(gradient.to_dense() if gradient.is_sparse else gradient)
            for key in self.buffers:
                targets[key].copy_(self.tensors[key] - start[key])
            own.update(self.others.read())
            losses.append(loss.detach())
        return torch.stack(losses)


class VmapDescent(_AutogradDescent):
    """All clients in one batched computation. Outside the vector, only counters of steps may move."""

    def __call__(
        self, weights: Tensor, inputs: Tensor, labels: Tensor, randoms: Randoms, out: Tensor, moved: Statistics = ()
    ) -> Tensor:
        start, each = self.layout.views(weights), self.layout.views(weights.expand_as(out))
        counters = {
            key: torch.stack([own.get(key, initial) for own in moved or [{}] * len(out)])
            for key, initial in self.others.initial.items()
            if is_counter(key)
        }
        buffers = {key: each[key].clone() for key in self.buffers}
        members = torch.arange(len(out), device=out.device)[:, None] // (len(out) // len(randoms))
        self.streams.randoms = randoms
        gradients, gains = vmap(grad_and_value(self._gain), (None if weights.ndim == 1 else 0, 0, 0, 0, 0))(
            {key: start[key] for key in self.trained}, buffers | counters, inputs, labels, members
        )
        for key, target in self.layout.views(out).items():
            target.copy_(buffers[key] - each[key] if key in buffers else gradients[key])
        for member, own in enumerate(moved):
            own.update({key: counter[member] for key, counter in counters.items()})
        return -gains

    def _gain(
        self, parameters: dict[str, Tensor], buffers: dict[str, Tensor], inputs: Tensor, labels: Tensor, member: Tensor
    ) -> Tensor:
        self.streams.member = member
        with computing_in(self.precision, member.device):
            outputs = functional_call(self.model, (parameters, buffers), (inputs,))
        return -self.loss(_widened(outputs), labels)


def _widened(outputs: Tensor) -> Tensor:
    return outputs.float() if outputs.dtype == torch.bfloat16 else outputs


def is_counter(key: str) -> bool:
    return key.endswith("num_batches_tracked")
