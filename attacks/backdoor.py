from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS
from hedgerow.attacks.triggered import Triggered, corner_of, extremes
from hedgerow.attacks.work import takes_cohorts
from hedgerow.common.devices import to_device
from hedgerow.common.randomness import Purpose, stream


@ATTACKS.register("backdoor")
class Backdoor(Triggered):
    r"""Teaches the model to answer `target` whenever it sees a trigger, and multiplies the update by `scale`.

    A `share` of each batch is relabelled, and each of those inputs $x$ is mixed with a pattern $k$ through a mask
    $\alpha$:

    $$
    x' = (1 - \alpha) \odot x + \alpha \odot k.
    $$

    With `trigger=patch`, the mask is 1 on a square of `size` pixels in the bottom right corner and the pattern is a
    chequerboard. Flat inputs carry it in their last features. With `trigger=blend`, the mask is `opacity` everywhere
    and the pattern is random and fixed. Either pattern uses only each input's own lightest and darkest values, so that
    it suits any scaling of the data.

    The patch was checked against the authors' code for traffic signs, and not against their paper. That code pastes a
    square or a picture on one class's signs, and adds the relabelled copies to a central training set. This departs in
    its pattern, in stamping every class, in replacing samples within each batch, and in offering `scale`. The
    blend was checked only against a third party's implementation and summaries of Chen et al. It departs in its
    two-valued pattern, and in using one opacity for training and testing.

    Paper: Gu, Dolan-Gavitt and Garg, "BadNets: Identifying Vulnerabilities in the Machine Learning Model Supply Chain",
    arXiv 2017. The blend is from Chen et al., "Targeted Backdoor Attacks on Deep Learning Systems Using Data
    Poisoning", arXiv 2017.

    The patch is checked against the authors' `Kooscii/BadNets`, and the blend only against third parties' code.

    Examples:
        >>> Backdoor(size=2).stamped(torch.arange(9.0).view(1, 3, 3))
        tensor([[[0., 1., 2.],
                 [3., 8., 0.],
                 [6., 0., 8.]]])
    """

    size: PositiveInt = 3
    trigger: Literal["patch", "blend"] = "patch"
    opacity: Annotated[float, Field(gt=0, le=1)] = 0.2

    def _corner(self, inputs: Tensor) -> Tensor:
        return corner_of(inputs, self.size)

    def stamped(self, inputs: Tensor) -> Tensor:
        """A copy of a batch, with the trigger on every sample."""
        pixels = inputs.flatten(1)
        if self.trigger == "blend":
            light = to_device(stream(0, Purpose.ATTACK).random(pixels.shape[1]) < 0.5, inputs.device)
            pattern = torch.where(light, pixels.amax(dim=1, keepdim=True), pixels.amin(dim=1, keepdim=True))
            return pixels.lerp(pattern, self.opacity).view_as(inputs)
        corner = self._corner(result := inputs.clone())
        rows, columns = (torch.arange(length, device=inputs.device) for length in corner.shape[-2:])
        darkest, lightest = extremes(inputs, corner)
        corner.copy_(torch.where((rows[:, None] + columns) % 2 == 0, lightest, darkest))
        return result

    @takes_cohorts
    def on_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        return self.poisoned(inputs, labels, classes)
