from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Scene
from hedgerow.attacks.remembering import Memory, Remembering, count, running_average, unit
from hedgerow.attacks.ways import fixed_signs


@ATTACKS.register("mimic")
class Mimic(Remembering):
    r"""Copies the honest client that lies furthest along the updates' greatest variance, so that it counts f + 1 times.

    For `warmup` rounds, a streaming power iteration finds that direction $z$. Then the choice among the honest updates
    $x_k$ is fixed:

    $$
    x = x_i, \qquad i = \arg\max_k \langle x_k, z \rangle.
    $$

    When its client is not drawn, it copies the furthest of those that are. With `place`, it copies the client at that
    place among the round's honest ones, in order of id, wrapping round.

    It was checked against the authors' code, and not against the paper. It departs in starting from random signs, not
    Gaussian values, and in warming up for 20 rounds by default. Their default is a single step, which is `warmup=1`.

    Paper: Karimireddy, He and Jaggi, "Byzantine-Robust Learning on Heterogeneous Datasets via Bucketing", ICLR 2022.

    Checked against the authors' `epfml/byzantine-robust-noniid-optimizer`. `warmup=1` comes nearer to that code.

    Examples:
        >>> Mimic(place=1).against([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        tensor([3., 4.])
    """

    place: NonNegativeInt | None = None
    warmup: Annotated[int, Field(ge=1, le=10**7)] = 20

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        if self.place is None:
            return super().observe(honest, scene)
        return {"update": honest[self.place % len(honest)].clone()}

    def devise(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        rounds, ids = count(memory), list(scene.seen or range(len(honest)))
        if rounds <= self.warmup:
            offsets = honest - running_average(memory, "mean", honest.mean(dim=0), decay=1)
            direction = memory["direction"] if rounds > 1 else fixed_signs({}, honest[0], 0)
            memory["direction"] = unit(torch.lerp(direction, unit((offsets @ direction) @ offsets), 1 / rounds))
        elif (client := int(memory["client"])) in ids:
            return honest[ids.index(client)].clone()
        furthest = int((honest @ memory["direction"]).argmax())
        if rounds <= self.warmup:
            memory["client"] = torch.tensor(ids[furthest])
        return honest[furthest].clone()
