import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from hedgerow.numerics.columns import require_finite
from hedgerow.numerics.geometry import mix
from hedgerow.strategies.chain import PreAggregator, Prepared
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES
from hedgerow.strategies.seeded import Seed, next_draw
from hedgerow.strategies.state import State


@RULES.register("bucketing")
class Bucketing(PreAggregator):
    r"""Pre-aggregator: shuffles the updates and averages them in groups of `size`.

    $$y_b = \frac{1}{|B_b|} \sum_{k \in B_b} x_k, \qquad b = 1, \dots, \lceil n / s \rceil$$

    The buckets $B_b$ are drawn afresh each round. Each holds $s$ = `size` updates, and the last holds what is left.
    Each attacker may taint a bucket, so the next rule needs its bound on f in buckets.

    Paper: Karimireddy, He and Jaggi, "Byzantine-Robust Learning on Heterogeneous Datasets via Bucketing", ICLR 2022.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[1.0], [1.0], [1.0], [1.0], [1.0], [101.0]])
        >>> sorted(make_rule("bucketing").prepare(updates).rows.tolist())
        [[1.0], [1.0], [51.0]]
        >>> make_rule("bucketing+median", f=1)(updates)
        tensor([1.])
    """

    mechanisms = ("mean",)
    geometric = True
    mixes_clients = True

    seed: Seed = 0
    size: PositiveInt = 2

    def fewest_clients(self, f: int) -> int:
        return 1

    def rows_for(self, wanted: int) -> int:
        return (wanted - 1) * self.size + 1

    def prepare_step(self, updates: Tensor, context: RoundContext, state: State) -> tuple[Prepared, State]:
        random, state = next_draw(self, state)
        require_finite(updates)
        buckets = random.permutation(len(updates)) // self.size
        members = buckets == np.arange(buckets.max() + 1)[:, None]
        shares = members / members.sum(axis=1, keepdims=True)
        return Prepared(mix(updates, shares), shares), state
