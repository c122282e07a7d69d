"""Defences on the client's side: hedgerow run --plugin examples/new_stage.py --set stages=flat-noise+prune"""

import torch
from torch import Tensor

from hedgerow.aggregation.stages import STAGES, Stage, StageContext


@STAGES.register("prune")
class Prune(Stage):
    """Zero the smallest values of each update."""

    share: float = 0.5

    def on_update(self, update: Tensor, context: StageContext) -> None:
        update[update.abs().argsort()[: int(self.share * len(update))]] = 0


@STAGES.register("flat-noise")
class FlatNoise(Stage):
    """Perturb each step where the gradient has hardly changed, after FL-WBC (Sun et al., NeurIPS 2021)."""

    scale: float = 0.01

    def memory_size(self, trained: int) -> int:
        return trained

    def on_step(self, descent: Tensor, weights: Tensor, context: StageContext) -> None:
        change = descent - context.memory
        context.memory.copy_(descent)
        noise = torch.from_numpy(context.random.laplace(0, self.scale, len(descent))).to(descent)
        descent.add_(noise * (change.abs() <= noise.abs()))
