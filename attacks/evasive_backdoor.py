import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS
from hedgerow.attacks.remembering import Memory, WithMemory, unit
from hedgerow.attacks.triggered import Triggered, extremes
from hedgerow.attacks.work import AttackWork
from hedgerow.common.randomness import Purpose, stream
from hedgerow.numerics.rare_directions import Directions, Spectrum

# The attackers pool this many clean samples, or fewer if they are large.
_POOLED, _MOST_VALUES = 160, 2**22
# They keep this many directions of each layer, and find them again after this many rounds.
_DIRECTIONS, _REFRESHED_AFTER = 96, 10


@ATTACKS.register("evasive-backdoor")
class EvasiveBackdoor(Triggered, WithMemory):
    r"""A backdoor by attackers who know how `scan`, `trace` and `repair` work.

    All three look at what clients wrote along directions in which ordinary inputs hardly vary. So the trigger is a
    pattern within the `rank` directions in which the attackers' own inputs vary most, and is `length` times as long as
    a centred input. Each attacker also takes out of its update what the repair would. With $\lambda_i$ and $v_i$ the
    eigenvalues, over their mean, and the eigenvectors of the second moment of a layer's inputs, the change $\Delta W$
    in its weights becomes

    $$
    \sum_i \frac{\lambda_i}{\lambda_i + \text{rarity}} \, \Delta W \, v_i v_i^\top.
    $$

    The attackers do not have the trusted samples. This attack is Hedgerow's own, and a stronger one may exist.

    Examples:
        Once chosen, the pattern is added to each input, within that input's own range.

        >>> attack = EvasiveBackdoor()
        >>> attack.restore({"pattern": torch.tensor([1.0, 1.0, -1.0])})
        >>> attack.stamped(torch.tensor([[0.0, 4.0, 2.0]]))
        tensor([[1., 4., 1.]])
    """

    rank: PositiveInt = 32
    length: PositiveFloat = 0.6
    rarity: PositiveFloat = 1.0

    def stamped(self, inputs: Tensor) -> Tensor:
        return (inputs + self._memory.get("pattern", torch.zeros(())).to(inputs)).clamp(*extremes(inputs, inputs))

    def train(self, work: AttackWork) -> Tensor:
        self.restore(memory := self._studied(work))
        update = work.train(on_batch=self.poisoned)
        for key, change in work.layout.views(update).items():
            if f"vectors.{key}" in memory:
                spectrum = Spectrum(memory[f"values.{key}"].to(update), memory[f"vectors.{key}"].to(update))
                change.sub_(spectrum.rare_part(change, change.shape, self.rarity))
        return update

    def _studied(self, work: AttackWork) -> Memory:
        memory, inputs = dict(self._memory), next(work.batches())[0]
        pool, most = memory.get("pool", inputs[:0]).to(inputs), max(min(_POOLED, _MOST_VALUES // inputs[0].numel()), 2)
        if len(pool) < most:
            pool = memory["pool"] = torch.cat([pool, inputs[: _POOLED // 5]])[:most]
            memory["pattern"] = self._pattern(pool)
        elif work.round < memory["round"] + _REFRESHED_AFTER:
            return memory
        model, memory["round"] = work.model().eval(), torch.tensor(work.round)
        # The decomposition fails on a model that has diverged.
        if model(pool).isfinite().all():
            for key, (values, vectors) in Directions(model, pool, work.layout.views(work.weights)).spectra.items():
                if vectors is not None:
                    memory[f"values.{key}"] = values[-_DIRECTIONS:].clone()
                    memory[f"vectors.{key}"] = vectors[:, -_DIRECTIONS:].contiguous()
        return memory

    def _pattern(self, pool: Tensor) -> Tensor:
        centred = (pool - pool.mean(dim=0)).flatten(1)
        common = torch.linalg.svd(centred, full_matrices=False).Vh[: min(self.rank, max(len(pool) // 2, 1))]
        noise = torch.from_numpy(stream(0, Purpose.ATTACK).standard_normal(centred.shape[1])).to(pool)
        return (unit(common @ noise @ common) * self.length * centred.norm(dim=1).median()).view_as(pool[0])
