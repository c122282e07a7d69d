"""What a model is trained for, and how its outputs are marked."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

PADDING, UNKNOWN = 0, 1


class Objective:
    """Classification: logits against class numbers."""

    def targets(self, labels: Tensor) -> Tensor:
        """Stored labels as the loss takes them."""
        return labels.long()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets)

    def marks(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A float64 row for each sample: right answers, summed loss, and answers given."""
        losses = functional.cross_entropy(outputs.double(), targets, reduction="none")
        return torch.stack([outputs.argmax(dim=1) == targets, losses, torch.ones_like(losses)], dim=1)


class NextToken(Objective):
    """Logits for each position of a sequence. Padding is not marked, and an unknown word is never right."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(outputs, targets).sum() / (targets != PADDING).sum().clamp(min=1)

    def marks(self, outputs: Tensor, targets: Tensor) -> Tensor:
        right = (outputs.argmax(dim=2) == targets) & (targets > UNKNOWN)
        return torch.stack([right, self._losses(outputs, targets).double(), targets != PADDING], dim=2).sum(dim=1)

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = functional.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view_as(targets) * (targets != PADDING)


@dataclass
class Regression(Objective):
    """One output, trained by squared error on standardised targets and marked in the targets' own units."""

    mean: float
    scale: float

    def targets(self, labels: Tensor) -> Tensor:
        return ((labels - self.mean) / self.scale).float()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[:, 0] - targets).square().mean()

    def marks(self, outputs: Tensor, targets: Tensor) -> Tensor:
        squares = ((outputs[:, 0].double() - targets) * self.scale).square()
        return torch.stack([torch.full_like(squares, torch.nan), squares, torch.ones_like(squares)], dim=1)
