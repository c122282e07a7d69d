"""Minus the gradient for a cohort of clients at once, for any `nn.Module`."""

# PyTorch documents its `_foreach` functions, in spite of their names.
# pyright: reportPrivateImportUsage=false

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from hedgerow.common.buffers import Buffers, other_tensors
from hedgerow.common.layout import Layout
from hedgerow.common.modules import copy_to_train
from hedgerow.common.randomness import torch_seeded
from hedgerow.models.objectives import Objective

from .dropout import for_torch, key_dropout
from .precision import computing_in

Randoms = Sequence[np.random.Generator]
Statistics = Sequence[dict[str, Tensor]]
_LENT_FROM = 2**20
FEWEST_FOR_VMAP = 4
"""On a CPU, one call of vmap costs about as much as the steps of this many clients in a loop."""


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

    def __init__(self, model: nn.Module, layout: Layout, objective: Objective, watched: Collection[str] = ()) -> None:
        super().__init__(model, layout, objective, watched)
        self.forward: Callable[[Tensor], Tensor] = self.model
        self.draws = True
        """Whether the model uses PyTorch's generator, which must then be keyed anew for each step."""
        self.writes_weights = False
        tensors = self.model.state_dict(keep_vars=True)
        self._tensors = [tensors[slot.key] for slot in layout.slots]
        self._parameters, self._sizes = self._tensors[: len(self.trained)], [t.numel() for t in self._tensors]
        # Copying a large layer in costs as much as using it. Only layers that never write to their weights borrow.
        readers = [m for m in self.model.modules() if type(m) is nn.Linear or type(m) is nn.Embedding]
        large = [m.weight for m in readers if getattr(m, "max_norm", None) is None and m.weight.numel() >= _LENT_FROM]
        self._borrowers = {id(weight) for weight in large if weight.is_cpu}

    def __call__(
        self, weights: Tensor, inputs: Tensor, labels: Tensor, randoms: Randoms, out: Tensor, moved: Statistics = ()
    ) -> Tensor:
        losses, trained = [], len(self.trained)
        for member, (random, own) in enumerate(zip(randoms, moved or [{} for _ in randoms], strict=True)):
            start, targets = (
                self._load(weights if weights.ndim == 1 else weights[member], own),
                self._views(out[member]),
            )
            with torch_seeded(for_torch(random), out.device):
                loss, gradients = self._gradients(inputs[member], labels[member], random)
            for target, gradient in zip(targets, gradients, strict=False):
                torch.neg(gradient, out=target)
            for target, now, before in zip(targets[trained:], self._tensors[trained:], start[trained:], strict=True):
                torch.sub(now, before, out=target)
            own.update(self.others.read())
            losses.append(loss)
        return torch.stack(losses)

    def descend(
        self,
        weights: Tensor,
        batches: Iterable[tuple[Tensor, Tensor]],
        random: np.random.Generator,
        rate: float,
        loss_limit: float,
        out: Tensor,
        moved: dict[str, Tensor],
        batches_draw: bool,
    ) -> Tensor:
        """All of one client's steps of plain SGD, in the model's own tensors. Returns the mean loss."""

        def keyed(wanted: bool) -> AbstractContextManager[None]:
            return torch_seeded(for_torch(random), out.device) if wanted else nullcontext()

        each_step = self.draws or batches_draw
        views, losses = self._load(out.copy_(weights), moved), []
        with keyed(not each_step):
            for inputs, labels in batches:
                with keyed(each_step):
                    loss, gradients = self._gradients(inputs, labels, random)
                if not (loss_limit and is_past(loss, loss_limit, len(losses))):
                    torch._foreach_add_(self._parameters, gradients, alpha=-rate)
                losses.append(loss)
        torch._foreach_copy_(views, self._tensors)
        out.sub_(weights)
        moved.update(self.others.read())
        return torch.stack(losses).mean()

    def holds(self, weights: Tensor) -> bool:
        """Whether the trained tensors have these values, as they should after a gradient has been taken there."""
        return all(map(torch.equal, self._parameters, self._views(weights)))

    def _views(self, vector: Tensor) -> list[Tensor]:
        pieces = zip(vector.split_with_sizes(self._sizes), self.layout.slots, strict=True)
        return [piece if len(slot.shape) == 1 else piece.view(slot.shape) for piece, slot in pieces]

    @torch.no_grad()
    def _load(self, vector: Tensor, moved: dict[str, Tensor]) -> list[Tensor]:
        views = self._views(vector)
        for tensor, view in zip(self._tensors, views, strict=True) if self._borrowers else ():
            if id(tensor) in self._borrowers:
                tensor.data = view
        # A copy onto itself costs nothing.
        torch._foreach_copy_(self._tensors, views)
        self.others.load(moved)
        return views

    def _gradients(self, inputs: Tensor, labels: Tensor, random: np.random.Generator) -> tuple[Tensor, list[Tensor]]:
        self.streams.randoms = [random]
        with torch.enable_grad():
            with computing_in(self.precision, inputs.device):
                outputs = self.forward(inputs)
            loss = self.loss(_widened(outputs), labels)
            gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return loss.detach(), [gradient.to_dense() if gradient.is_sparse else gradient for gradient in gradients]


class VmapDescent(_AutogradDescent):
    """All clients in one batched computation. Outside the vector, only counters of steps may move."""

    loop: LoopDescent | None = None
    """For when too few clients are together to repay vmap's overhead."""

    def __call__(
        self, weights: Tensor, inputs: Tensor, labels: Tensor, randoms: Randoms, out: Tensor, moved: Statistics = ()
    ) -> Tensor:
        if self.loop and len(randoms) == len(out) < FEWEST_FOR_VMAP:
            return self.loop(weights, inputs, labels, randoms, out, moved)
        each = self.layout.views(weights.expand_as(out))
        counters = {
            key: torch.stack([own.get(key, initial) for own in moved or [{}] * len(out)])
            for key, initial in self.others.initial.items()
            if is_counter(key)
        }
        buffers = {key: each[key].clone() for key in self.buffers}
        parameters = {key: each[key].detach().requires_grad_() for key in self.trained}
        members = torch.arange(len(out), device=out.device)[:, None] // (len(out) // len(randoms))
        self.streams.randoms = randoms
        # Plain autograd, since torch.func's takes a second to import its compiler.
        with torch.enable_grad():
            losses = vmap(self._loss)(parameters, buffers | counters, inputs, labels, members)
            gradients = torch.autograd.grad(-losses.sum(), list(parameters.values()), materialize_grads=True)
        changes = [*gradients, *(buffers[key] - each[key] for key in self.buffers)]
        torch._foreach_copy_(list(self.layout.views(out).values()), changes)
        for member, own in enumerate(moved):
            own.update({key: counter[member] for key, counter in counters.items()})
        return losses.detach()

    def _loss(
        self, parameters: dict[str, Tensor], buffers: dict[str, Tensor], inputs: Tensor, labels: Tensor, member: Tensor
    ) -> Tensor:
        self.streams.member = member
        with computing_in(self.precision, member.device):
            outputs = functional_call(self.model, (parameters, buffers), (inputs,))
        return self.loss(_widened(outputs), labels)


def is_past(losses: Tensor, limit: float, step: int) -> Tensor:
    """Whether to skip a step. A model that arrives blown up must fail, or the server would not see it diverge."""
    return ~(losses <= limit) & (losses.isfinite() | (step > 0))


def _widened(outputs: Tensor) -> Tensor:
    return outputs.float() if outputs.dtype == torch.bfloat16 else outputs


def is_counter(key: str) -> bool:
    return key.endswith("num_batches_tracked")
