"""I-BAU, a published repair that needs no evidence, to compare `hedgerow repair` with.

Zeng et al., "Adversarial Unlearning of Backdoors via Implicit Hypergradient", ICLR 2022. The constants are those of the
authors' defense.py, which uses 5,000 samples. This was not checked against the paper's figures.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.autograd import grad
from torch.nn.functional import cross_entropy


def unlearn(model: nn.Module, inputs: Tensor, labels: Tensor, rounds: int) -> Iterator[None]:
    """Changes the model, and pauses after each round."""
    weights, batches = (
        list(model.requires_grad_().parameters()),
        list(zip(inputs.split(100), labels.split(100), strict=True)),
    )
    optimiser, random = torch.optim.Adam(weights, 0.001), torch.Generator()

    def harmlessness(pattern: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return 0.001 * pattern.square().sum() - cross_entropy(model(x + pattern), y)

    for _ in range(rounds):
        pattern = torch.zeros_like(inputs[0], requires_grad=True)
        for x, _ in batches:
            slope = grad(harmlessness(pattern, x, model(x).argmax(dim=1)), pattern)[0]
            pattern = (pattern - 10 * slope).detach().requires_grad_()
        for x, y in batches:
            stamped = torch.randperm(len(x), generator=random) < len(x) / 100
            loss = cross_entropy(model(x + stamped.view(-1, *[1] * pattern.ndim) * pattern), y)
            direct, *slopes = grad(loss, [pattern, *weights])
            # The pattern is a fixed point of this step, so it too depends on the weights.
            step = pattern - 0.1 * grad(harmlessness(pattern, *batches[0]), pattern, create_graph=True)[0]
            through = direct
            for _ in range(4):
                through = grad(step, pattern, through, retain_graph=True)[0] + direct
            indirect = grad(step, weights, through, materialize_grads=True)
            for weight, *parts in zip(weights, slopes, indirect, strict=True):
                weight.grad = sum(parts[1:], parts[0])
            optimiser.step()
        yield
