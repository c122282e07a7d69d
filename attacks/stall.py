from pydantic import NonNegativeFloat
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Scene
from hedgerow.attacks.disguise import Disguised, peers_of
from hedgerow.attacks.remembering import Memory, running_average
from hedgerow.common.limits import Decay


@ATTACKS.register("stall")
class Stall(Disguised):
    r"""Cancels the honest clients' slow, shared progress, while it copies their noise.

    With $\mu$ the honest mean and $s$ its running average, each of $f$ attackers among $n$ clients sends

    $$
    \text{noise} \cdot (\mu - s) - \text{strength} \cdot \frac{n - f}{f} \, s.
    $$

    At `strength=1` that cancels $s$ under the Mean. With `peers`, each attacker also adds that many times one honest
    client's offset from $\mu$, so that it looks like that client. This attack is Hedgerow's own.

    Examples:
        >>> Stall().against([[1.0, 0.0], [2.0, 1.0], [3.0, 2.0]])
        tensor([-6., -3.])
    """

    strength: NonNegativeFloat = 1.0
    noise: NonNegativeFloat = 1.0
    peers: NonNegativeFloat = 0.0
    decay: Decay = 0.9

    def harmful(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        mean = honest.mean(dim=0)
        slow = running_average(memory, "slow", mean, self.decay)
        outnumbered = max(scene.clients / scene.attackers - 1, 1)
        update = self.noise * (mean - slow) - self.strength * outnumbered * slow
        if not self.peers:
            return update
        return update + self.peers * (peers_of(honest, scene) - mean)
