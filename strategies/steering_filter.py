import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream
from hedgerow.numerics.geometry import clipping_factors, quotient, row_norms
from hedgerow.numerics.sketch import sketch
from hedgerow.strategies.clipping import arc_radius
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.groups import excess
from hedgerow.strategies.ledger import Ledger
from hedgerow.strategies.movement import moved_on, movements_in
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step
from hedgerow.strategies.seeded import Seed
from hedgerow.strategies.state import State

# How much of its past each running sum keeps in a round.
MOVEMENT_MEMORIES = np.array([0.9, 0.99, 0.999])
RECORD_MEMORIES = np.array([0.9, 0.99])
HABIT_MEMORY, DEBT_MEMORY = 0.95, 0.998
SKETCH_WIDTH = 2039
# An excess divides a weight by the first of these powers at once, and in time by the second as well.
INSTANT_POWER, LASTING_POWER = 2.0, 25.0
# Whoever only holds the model back may be honest and ignored. More than this, or a debt, would keep it so.
HOLDING_BACK_COSTS = 2.0
_LEDGERS = ("rounds", "records", "debts", "habits")


@RULES.register("steering-filter")
class SteeringFilter(Rule):
    r"""A clipped mean that turns down groups of clients who steer the model. It was `recommended` in release 0.2.0.

    Honest updates may be far apart, but along the way that the model is moving they are much alike, because each
    honest loss can fall only so far. Whoever drives that movement or holds it back stands out there. So the rule keeps
    a record of how each client's update, and its change from that client's habit, line up with the model's movement
    and with the other clients' changes.

    Let $z_i$ be how far client $i$'s record lies from the median, in units of the $(f + 1)$-th largest such distance.
    One client with rare data may lie far out and do no harm, and several together may not. If $k \le f$ clients lie
    at least $z$ out on the same side, each has the excess

    $$
    e = \frac{z}{1.1} \left(\frac{k}{\max(f,\ 5)}\right)^{3/2},
    $$

    and where $e > 1$ its weight falls by $e^2$ at once and by up to $e^{27}$ in time. Holding the model back alone
    costs at most half of a weight. Clients who change in step with each other share one weight. `seed` keys the sketch
    in which habits are kept. This rule is Hedgerow's own.

    Examples:
        Five of these twenty clients oppose the rest, and they lose their weight in the first round.

        >>> from hedgerow.strategies import make_rule
        >>> updates = 1 + torch.randn(20, 100, generator=torch.Generator().manual_seed(0))
        >>> updates[:5] = -10 * updates[5:].mean(dim=0)
        >>> bool(make_rule("steering-filter", f=5).aggregate(updates).trust[:5].sum() < 0.01)
        True
    """

    mechanisms = ("mean", "clipping", "cosine similarity", "history")
    needs_f = True
    follows_clients = True

    seed: Seed = 0

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        ids, f, before = context.ids, self.f or 0, {name: Ledger.under(name, state) for name in _LEDGERS}
        movements, lengths = movements_in(state, updates, MOVEMENT_MEMORIES, self.name), row_norms(updates)
        radius = arc_radius(lengths, f)
        # These clip each update to the radius, and make the radius the unit of length.
        scales = quotient(np.ones(len(ids)), np.maximum(lengths, radius))[:, None]
        directions = torch.nn.functional.normalize(movements, eps=1e-300).to(updates.dtype)
        sketches = scales * self._sketch(updates)
        habits = before["habits"].read(ids, np.broadcast_to(sketches.mean(axis=0), sketches.shape))
        changes = _unit(sketches - habits)
        likeness = changes @ changes.T
        pulls, responses = scales * _products(updates, directions), changes @ _unit(self._sketch(directions)).T
        readings = np.column_stack([pulls, responses, np.median(likeness, axis=1)])

        rounds, memories = before["rounds"].read(ids, np.zeros((len(ids), 1))) + 1, RECORD_MEMORIES[:, None]
        earlier = before["records"].read(ids, np.zeros((len(ids), len(memories), readings.shape[1])))
        records = memories * earlier + (readings - np.median(readings, axis=0))[:, None]
        averages = records * (1 - memories) / (1 - memories ** rounds[:, None])
        # By sums alone an old client would stand out among new ones, and by averages alone a new one among old ones.
        sides = (np.minimum(excess(sign * records, f), excess(sign * averages, f)) for sign in (1, -1))
        above, below = (np.log(side.max(axis=1)) for side in sides)
        holding_back, below = np.hsplit(below, [len(MOVEMENT_MEMORIES)])
        charges = np.hstack([above, below]).max(axis=1)
        debts = DEBT_MEMORY * before["debts"].read(ids, np.zeros(len(ids))) + (1 - DEBT_MEMORY) * charges

        mild = np.minimum(INSTANT_POWER * holding_back.max(axis=1), math.log(HOLDING_BACK_COSTS))
        penalties = np.maximum(INSTANT_POWER * charges, mild) + LASTING_POWER * debts + np.log(_copies(likeness, f))
        # At least half of the clients keep full weight, so that none can gain much by framing others.
        weights = np.exp(-(penalties - np.median(penalties)).clip(0))
        result = Aggregate.mean_of(updates, weights, clipping_factors(lengths, radius))
        habits = habits + np.maximum(1 - HABIT_MEMORY, 1 / rounds) * (sketches - habits)
        rows = zip(_LEDGERS, (rounds, records, debts, habits), strict=True)
        after = {name: before[name].written(ids, values) for name, values in rows}
        return Step(*result, after | moved_on(movements, result.update, MOVEMENT_MEMORIES))

    def _sketch(self, rows: Tensor) -> np.ndarray:
        return sketch(rows, SKETCH_WIDTH, stream(self.key, Purpose.RULE))

    def restore(self, state: Mapping[str, Tensor]) -> None:
        if "travelled" in state:
            raise InputError("this state is from the earlier `recommended`; to go on from it, use the rule five-debts")
        super().restore(state)


def _copies(likeness: np.ndarray, f: int) -> np.ndarray:
    """About how many clients change as each one does, where the usual number counts as one."""
    alike = np.maximum((likeness.clip(0) ** 4).sum(axis=1), 1)
    return (alike / np.median(alike)).clip(1, f + 1)


def _products(updates: Tensor, directions: Tensor) -> np.ndarray:
    # With directions this short, no product overflows.
    shrink = 0.5 / math.sqrt(updates.shape[1])
    return ((shrink * directions) @ updates.T).double().cpu().numpy().T / shrink


def _unit(vectors: np.ndarray) -> np.ndarray:
    return quotient(vectors, np.linalg.norm(vectors, axis=-1, keepdims=True))
