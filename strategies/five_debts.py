from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream
from hedgerow.numerics.geometry import clipping_factors, gram, norms_and_products, quotient, row_norms
from hedgerow.strategies.clipping import arc_radius
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.ledger import Ledger
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step
from hedgerow.strategies.seeded import Seed
from hedgerow.strategies.state import State

WATCHED = 2048
DEBT_MEMORY = 0.99
HABIT_MEMORY = 0.9
CHARGES = 5
# Honest clients with different data oppose each other a little, some more than others.
OPPOSITION_ALLOWED = 3.0
# A client whose weight the first four debts cut to less than this is taken for one of the f.
CONVICTED = 0.1
# An honest client with rare data is long too. So length counts only once someone stands out, and only as far as
# most suspects do: turned down, they all grow far longer if the model contradicts them.
LENGTH_ALLOWED, LENGTH_GAIN, LENGTH_LIMIT = 0.5, 8.0, 1.3
_LENGTH_RATIOS = (0.01, 100)


@RULES.register("five-debts")
class FiveDebts(Rule):
    r"""A clipped mean that turns down clients whose updates keep behaving unlike descent on any loss.

    Distance from the others is no evidence on non-IID data, so it is not used. Each round charges each client for
    four things, and its weight falls exponentially with how far its debts exceed the (f + 1)-th largest:

    - pulling the way that the model has already come: whoever keeps getting their way has too much weight;
    - opposing most other updates;
    - swerving against the swerves of most others, as an update made from theirs does;
    - swerving along the model's recent steps, as ascent does: descent pulls back from where it has just gone.

    A swerve is an update less its sender's running average, in `WATCHED` coordinates that the seed chooses. If that
    convicts fewer than f, the rest are sought among those who stay long, as labels that others contradict make them.
    This rule is Hedgerow's own, and was `recommended` in release 0.1.0. It is kept so that those runs can be repeated.

    With $D_{ic}$ for client $i$'s debt on charge $c$ and $b_c$ for the debt that is tolerated, the first four give

    $$
    w_i \propto \exp\left(-\sum_c \max(D_{ic} - b_c,\ 0)\right).
    $$

    Each debt keeps 0.99 of itself in a round, and the bars $b_c$ follow the $(f + 1)$-th largest. A client below a
    tenth of the largest weight counts as convicted.

    Examples:
        Nobody has a debt in the first round, which is therefore a clipped mean.

        >>> from hedgerow.strategies import make_rule
        >>> make_rule("five-debts", f=1)(torch.tensor([[1.0], [2.0], [3.0], [7.0], [100.0]]))
        tensor([4.])
    """

    mechanisms = ("mean", "clipping", "cosine similarity", "history")
    needs_f = True
    follows_clients = True
    # A round's weights are fixed before its updates arrive.
    geometric = True

    seed: Seed = 0

    def weights(self, ids: Sequence[int], state: State) -> np.ndarray:
        debts = _debts(ids, state)
        weights = self._by_conduct(debts[:, :-1])
        weights *= self._by_length((1 - DEBT_MEMORY) * debts[:, -1], weights < CONVICTED)
        return weights / weights.max()

    def _by_conduct(self, debts: np.ndarray) -> np.ndarray:
        leading, opposing, countering, following = np.sort(debts, axis=0)[-1 - (self.f or 0)]
        # Honest clients can earn credit on the last three, and earning somewhat less than most is no offence.
        tolerated = [leading, max(opposing, 0) + OPPOSITION_ALLOWED, max(countering, 0), max(following, following / 2)]
        excess = (debts - tolerated).clip(0).sum(axis=1)
        return np.exp(excess.min() - excess)

    def _by_length(self, log_lengths: np.ndarray, convicted: np.ndarray) -> np.ndarray:
        unfound = max((self.f or 0) - convicted.sum(), 0)
        excess = (log_lengths - np.sort(log_lengths[~convicted])[-1 - unfound]).clip(0) * ~convicted
        alarm = max(excess.max() - LENGTH_ALLOWED, 0)
        typical = np.sort(excess)[-1 - unfound // 2]
        return np.exp(-np.minimum(LENGTH_GAIN * alarm * excess, LENGTH_LIMIT * typical))

    def watched(self, columns: int) -> Tensor:
        chosen = stream(self.key, Purpose.RULE).choice(columns, min(WATCHED, columns), replace=False)
        return torch.from_numpy(np.sort(chosen))

    def clipped_mean(self, updates: Tensor, ids: Sequence[int], state: State) -> Aggregate:
        lengths = row_norms(updates)
        factors = clipping_factors(lengths, arc_radius(lengths, self.f or 0))
        return Aggregate.mean_of(updates, self.weights(ids, state), factors)

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        ids, columns = context.ids, updates.shape[1]
        travelled = state["travelled"] if "travelled" in state else torch.zeros(columns)
        if len(travelled) != columns:
            raise InputError(f"{self.name} remembers updates of {len(travelled)} values, but got {columns}")
        travelled = travelled.to(updates.device, torch.float64)
        lengths, products = norms_and_products(updates, travelled)
        radius = arc_radius(lengths, self.f or 0)
        result = Aggregate.mean_of(updates, self.weights(ids, state), clipping_factors(lengths, radius))

        watched = self.watched(columns).to(updates.device)
        glimpses, step = updates[:, watched].double().cpu().numpy(), result.update[watched].double().cpu().numpy()
        recent = state["recent"].cpu().numpy() if "recent" in state else np.zeros_like(step)
        habits = Ledger.under("habits", state).read(ids, glimpses)
        swerves = _unit(glimpses - habits)
        # Cosines, scaled down for an update shorter than the radius.
        reach = np.maximum(lengths, radius)
        leading = quotient(products, reach * float(travelled.norm()))
        opposing = -np.median(quotient(gram(updates), np.outer(reach, lengths)), axis=1)
        countering, following = -np.median(swerves @ swerves.T, axis=1), swerves @ _unit(recent)
        log_lengths = np.log(quotient(lengths, np.asarray(radius)).clip(*_LENGTH_RATIOS))
        charges = np.stack([leading, opposing, countering, following, log_lengths], axis=1)

        after = {
            "debts": Ledger.under("debts", state).written(ids, DEBT_MEMORY * _debts(ids, state) + charges),
            "habits": Ledger.under("habits", state).written(ids, habits + (1 - HABIT_MEMORY) * (glimpses - habits)),
            "travelled": travelled + result.update,
            "recent": torch.from_numpy(HABIT_MEMORY * recent + step),
        }
        return Step(*result, after)


def _debts(ids: Sequence[int], state: State) -> np.ndarray:
    return Ledger.under("debts", state).read(ids, np.zeros((len(ids), CHARGES)))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return quotient(vectors, np.linalg.norm(vectors, axis=-1, keepdims=True))
