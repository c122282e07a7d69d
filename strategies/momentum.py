from collections.abc import Sequence
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.limits import Decay
from hedgerow.numerics.columns import LIMIT, require_finite
from hedgerow.numerics.geometry import row_norms
from hedgerow.strategies.chain import PreAggregator, Prepared
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES
from hedgerow.strategies.state import State, with_rows

# In median lengths. An update of 1e30 would otherwise take 650 rounds to fade.
_LONGEST_MEMORY = 10


@RULES.register("momentum")
class Momentum(PreAggregator):
    r"""Pre-aggregator: each client's running average of its own updates.

    $$m_k \leftarrow \beta m_k + (1 - \beta) x_k$$

    Each starts from zero. In the paper the clients keep them; here the server does, by client id, so it must guard its
    memory. A momentum that is more than ten times as long as the round's median one is passed on whole, but is
    remembered at ten times that length.

    The authors' code leaves out the factor $1 - \beta$, so its momenta are ten times as long at the default `beta`. A
    learning rate or a clipping radius taken from that code must be rescaled to match.

    Paper: Karimireddy, He and Jaggi, "Learning from History for Byzantine Robust Optimization", ICML 2021.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> rule, updates = make_rule("momentum:beta=0.5+median"), torch.tensor([[2.0], [4.0], [90.0]])
        >>> rule(updates), rule(updates)
        (tensor([2.]), tensor([3.]))
    """

    mechanisms = ("history",)
    compares_pairs = False
    geometric = True
    leads = True
    takes_weights = True
    rows_per_client = 1

    beta: Decay = 0.9

    def fewest_clients(self, f: int) -> int:
        return 1

    def momenta(self, updates: Tensor, ids: Sequence[int], state: State) -> Tensor:
        """Those that these updates would give."""
        rows = torch.empty_like(updates)
        for row, update, client in zip(rows, updates, ids, strict=True):
            torch.mul(update, 1 - self.beta, out=row)
            if (before := state.get(str(client))) is not None:
                row.add_(before.to(row), alpha=self.beta).clamp_(-LIMIT, LIMIT)
        return rows

    def invert(self, wanted: Tensor, client: int, state: State) -> None:
        """Turn `wanted`, in place, into the update that makes it this client's momentum."""
        if (before := state.get(str(client))) is not None:
            wanted.sub_(before.to(wanted), alpha=self.beta)
        wanted.div_(1 - self.beta)

    def prepare_step(self, updates: Tensor, context: RoundContext, state: State) -> tuple[Prepared, State]:
        require_finite(updates)
        rows = self.momenta(updates, context.ids, state)
        after, lengths = with_rows(state, "", context.ids, rows), row_norms(rows)
        limit = _LONGEST_MEMORY * median_low(lengths.tolist())
        for place in np.flatnonzero(lengths > limit).tolist():
            after[str(context.ids[place])] = (rows[place].double() * (limit / lengths[place])).to(rows)
        return Prepared(context.weigh(rows)), after
