"""Attacks that do a little harm in every round, and may help enough to be trusted."""

import math
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Scene
from hedgerow.attacks.disguise import Disguised, peers_of
from hedgerow.attacks.preference import preferred_direction
from hedgerow.attacks.remembering import Memory, typical_length, unit
from hedgerow.attacks.ways import Layer, Way, direction_of
from hedgerow.strategies.seeded import Seed


class Push(Disguised):
    """An update of `length` times the median honest one, whose cosine with a `useful` direction is `help`.

    The rest of that length goes to `harm`. Two parameters make the attackers look unlike each other. With `apart`,
    each does the harm in its own share of the coordinates. With `peers`, each adds that many times a different honest
    client's update.
    """

    length: PositiveFloat = 1.0
    help: Annotated[float, Field(gt=-1, lt=1)] = 0.0
    apart: bool = False
    peers: NonNegativeFloat = 0.0

    def harm(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        """A direction, of any length."""
        raise NotImplementedError

    def useful(self, honest: Tensor, scene: Scene, memory: Memory, harm: Tensor) -> Tensor:
        """A direction, of any length."""
        return honest.mean(dim=0)

    def harmful(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        harm, attackers = self.harm(honest, scene, memory), torch.arange(scene.attackers, device=honest.device)
        useful = unit(self.useful(honest, scene, memory, harm))
        if self.apart:
            harm = harm * (torch.arange(len(harm), device=harm.device) % scene.attackers == attackers[:, None])
        harm = unit(harm - (harm @ useful)[..., None] * useful)
        push = self.length * typical_length(honest) * (self.help * useful + math.sqrt(1 - self.help**2) * harm)
        return push + self.peers * peers_of(honest, scene) if self.peers else push


@ATTACKS.register("drift")
class Drift(Push):
    r"""Pushes the model one way for the whole run, with updates as long as honest ones.

    Let $r$ be the median length of the honest updates, $u$ the direction of their mean, and $v$ the unit vector along
    the part of the push that is perpendicular to $u$. With $h$ for `help`, each attacker sends

    $$
    \text{length} \cdot r \left(h u + \sqrt{1 - h^2}\, v\right).
    $$

    `along` names the push: fixed random `signs`, every weight `down` or `up`, the model shrinking towards `zero` or
    made to `grow`, a `swap` of the last layer's rows for each other, or a `stall` of the honest clients' recent
    progress. `layer` confines it to one weight matrix, counted from 0, or from -1 for the last. This attack is
    Hedgerow's own.

    Five parameters hide the push. With `apart`, each attacker pushes its own share of the coordinates. `peers`, `own`
    and `follow` add that many times another honest update, the attacker's own and the honest mean. With `blend=mean`
    or `peers`, the update agrees with the model's recent movement as much as the honest mean or one client does.

    Examples:
        >>> Drift(along="down", help=0.6).against([[4.0, 0.0], [5.0, 0.0], [6.0, 0.0]])
        tensor([ 3., -4.])
    """

    along: Way = "signs"
    layer: Layer | None = None
    seed: Seed = 0

    def harm(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        return direction_of(self.along, self.layer, honest, scene, memory, self.seed)


@ATTACKS.register("flatter")
class Flatter(Drift):
    r"""Drifts, and spends just enough of its length on whatever the rule rewards to be trusted.

    It sends what `drift` sends, but $u$ is the direction that the rule prefers. To find it, the attackers give a new
    copy of the rule the round's updates $x_k$, at equal lengths, and then their opposites. If row $k$ gets the trust
    $t_k^+$ and then $t_k^-$, they solve

    $$
    \langle u, x_k \rangle \propto t_k^+ - t_k^-
    $$

    by least squares. Against a rule that scores updates on the server's data, this recovers much of the server's
    gradient without reading that data. Against a rule with no preferred direction, it is `drift`. This attack is
    Hedgerow's own.

    Examples:
        FLTrust's reference lies along the first axis here, and so does most of the forged update.

        >>> from hedgerow.strategies import make_rule
        >>> rule, honest = make_rule("fltrust"), torch.randn(15, 5, generator=torch.Generator().manual_seed(0))
        >>> rule.reference = torch.eye(5)[0]
        >>> forged = Flatter(help=0.9).against(honest, attackers=5, rule=rule)
        >>> bool(forged[0] > 0.8 * forged.norm())
        True
    """

    help: Annotated[float, Field(gt=-1, lt=1)] = 0.4

    def useful(self, honest: Tensor, scene: Scene, memory: Memory, harm: Tensor) -> Tensor:
        return preferred_direction(honest, scene, memory, harm)
