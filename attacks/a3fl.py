import copy
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from hedgerow.attacks.attack import ATTACKS
from hedgerow.attacks.remembering import WithMemory
from hedgerow.attacks.triggered import Triggered, corner_of, extremes
from hedgerow.attacks.work import AttackWork, Batch

# The authors' optimiser for the copy that forgets.
_RATE, _MOMENTUM, _DECAY = 0.01, 0.9, 5e-4


@ATTACKS.register("a3fl")
class A3FL(Triggered, WithMemory):
    r"""A backdoor whose patch is tuned to work even in a copy of the model that was trained to forget it.

    In each round the first attacker makes several `passes` over its batches. Before each but the first, it trains a
    copy $\theta'$ of the server's model $\theta$, for `forgetting` passes, to give stamped inputs their true labels.
    With $L$ the loss of stamped inputs for `target`, and $c$ the cosine between the two models' gradients, each batch
    moves the patch by

    $$
    \Delta \delta = -\text{step} \cdot \operatorname{sign} \nabla_\delta \big( L(\delta, \theta) +
    \text{weight} \cdot c \, L(\delta, \theta') \big).
    $$

    All attackers then train as `backdoor` does, with that patch. A tuned patch can fool a model that never learnt it,
    so some of its success is no backdoor's.

    It was checked against the authors' code and their settings for CIFAR-10, and not against the paper. They make 200
    passes over all of an attacker's data, with 5 for forgetting, and this makes a few over one round's batches. It
    also departs in putting the patch where `backdoor` does, in keeping it within each input's own range of values, and
    in taking the cosine over every layer's weights, where they take the convolutions'.

    Paper: Zhang, Jia, Chen, Lin and Wu, "A3FL: Adversarially Adaptive Backdoor Attacks to Federated Learning",
    NeurIPS 2023.

    Checked against the authors' `hfzhang31/A3FL`.

    Examples:
        The patch starts half-way between the darkest and the lightest value.

        >>> A3FL(size=1).stamped(torch.tensor([[0.0, 8.0, 1.0]]))
        tensor([[0., 8., 4.]])
    """

    share: Annotated[float, Field(gt=0, le=1)] = 0.25
    size: PositiveInt = 5
    passes: Annotated[int, Field(ge=1, le=10_000)] = 4
    forgetting: Annotated[int, Field(ge=1, le=1000)] = 2
    step: PositiveFloat = 0.01
    weight: NonNegativeFloat = 0.01

    def stamped(self, inputs: Tensor) -> Tensor:
        return self._with(self._patch(inputs), inputs)

    def _patch(self, inputs: Tensor) -> Tensor:
        """From 0 for an input's darkest value to 1 for its lightest."""
        return self._memory.get("patch", torch.full_like(corner_of(inputs, self.size)[0], 0.5)).to(inputs)

    def _with(self, patch: Tensor, inputs: Tensor) -> Tensor:
        corner = corner_of(result := inputs.clone(), self.size)
        corner.copy_(torch.lerp(*extremes(inputs, corner), patch))
        return result

    def train(self, work: AttackWork) -> Tensor:
        if int(self._memory.get("round", 0)) != work.round:
            self.restore({"patch": self._tuned(work), "round": torch.tensor(work.round)})
        return work.train(on_batch=self.poisoned)

    @torch.enable_grad()
    def _tuned(self, work: AttackWork) -> Tensor:
        model, batches = work.model().eval(), list(work.batches())
        patch = self._patch(batches[0][0])

        def loss(network: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
            return work.loss(network(self._with(patch, inputs)), torch.full_like(labels, self.target))

        for done in range(self.passes):
            judges: list[tuple[nn.Module, float | Tensor]] = [(model, 1.0)]
            if done and self.weight:
                forgetful, theirs = _trained(
                    work, model, [(self._with(patch, x), y) for x, y in batches] * self.forgetting
                )
                pairs = zip(_gradients(loss(model, *batches[-1]), model), theirs, strict=True)
                cosines = [torch.cosine_similarity(a.flatten(), b.flatten(), dim=0) for a, b in pairs if a.ndim > 1]
                judges.append((forgetful, self.weight * sum(cosines) / max(len(cosines), 1)))
            for batch in batches:
                patch = patch.detach().requires_grad_()
                slope = torch.autograd.grad([weight * loss(judge, *batch) for judge, weight in judges], patch)[0]
                patch = (patch.detach() - self.step * slope.nan_to_num().sign()).clamp(0, 1)
        return patch


def _gradients(loss: Tensor, model: nn.Module) -> Sequence[Tensor]:
    return torch.autograd.grad(loss, _weights(model), materialize_grads=True)


def _weights(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _trained(work: AttackWork, model: nn.Module, batches: Sequence[Batch]) -> tuple[nn.Module, Sequence[Tensor]]:
    """A copy after a step on each batch, and its last gradients. `torch.optim` would take seconds to import."""
    model, gradients = copy.deepcopy(model), ()
    velocities = [torch.zeros_like(weight) for weight in _weights(model)]
    for inputs, labels in batches:
        gradients = _gradients(work.loss(model(inputs), labels), model)
        with torch.no_grad():
            for weight, velocity, gradient in zip(_weights(model), velocities, gradients, strict=True):
                weight.sub_(velocity.mul_(_MOMENTUM).add_(gradient).add_(weight, alpha=_DECAY), alpha=_RATE)
    return model, gradients
