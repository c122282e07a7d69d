from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream
from hedgerow.numerics.columns import require_finite
from hedgerow.numerics.geometry import norms_and_products, quotient
from hedgerow.numerics.sketch import sketch
from hedgerow.strategies import evidence
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.evidence import median, vouched
from hedgerow.strategies.ledger import Ledger
from hedgerow.strategies.movement import moved_on, movements_in
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step
from hedgerow.strategies.seeded import Seed
from hedgerow.strategies.state import State

# Multiples of the median claim: the most that a claim earns, and the most length that it explains.
MOST_CREDIT, MOST_EXPLAINED = 20.0, 100.0
# Multiples of the usual length: the largest clipping radius, and the length from which weight is lost too.
SLACK, TOO_LONG = 1.5, 3.0
# A client's data does not grow at once, so its size and the length that it may use grow by these factors at most.
SIZE_GROWTH, LENGTH_GROWTH = 1.1, 1.5
# How much of its past the usual length keeps in a round, and each running sum of the model's steps.
LENGTH_MEMORY, MOVEMENT_MEMORIES = 0.98, np.array([0.9, 0.999])
# The least share of a running average that the newest round has.
ALIGNMENT_RATE, HABIT_RATE = 0.3, 0.05
SKETCH_WIDTH = 2039
# A client is doubted once it has lost more than this much of its weight, which one mild sign cannot do.
DOUBTED_AT = 0.55
_EARLIER_STATES = {"travelled": "five-debts", "debts.ids": "steering-filter", "paths": "server-gains"}

LONG = "its updates are far longer than its sample count explains; check its learning rate and the units of its data"
COPIED = "its updates are much like a few others'; check for shared data, a shared operator or one label on every row"
STEERING = "its updates steer the model unlike most clients'; an attack, a stale model or unusual data can do that"
OPPOSED = "its updates contradict the others'; check its labels, though an attack or unusual data can do that too"


class Opposition(NamedTuple):
    """Penalties by their reasons, and what the evidence for them adds to the state."""

    penalties: dict[str, np.ndarray]
    state: State


@RULES.register("agreement-filter")
class AgreementFilter(Rule):
    r"""A clipped mean in which a large client earns its weight by agreement. `recommended` is a name for it.

    It reads the clients' sample counts whether or not `weighted` is on. Let $s$ be a client's claim over the median
    claim, but at least 1, at most 20, and at most 20 / f times the (f + 1)-th largest such ratio. The client's *credit*
    is $s^e$, where $e$ rises from 0 to 1 as its updates agree with the others' as well as a typical client's do. It
    lapses while most clients push back against the model's last steps. Credit multiplies both a client's weight and
    the length to which it is clipped. In a round, $s$ grows by at most a tenth and that length by at most a half.

    A client loses weight for four reasons. Its updates contradict a course that most clients share, as wrong labels
    do. They are far longer than its claim explains. They are much like a few other clients'. Or it belongs to a group
    that steers the model, as in `steering-filter`, by more than the clients vary from round to round.

    With $c_k$ for the credit, $w_k$ for the weight that is left, $m_k \ge 1/2$ for a small client's smaller share,
    and $r$ for about the (f + 1)-th largest length per credit, the result is

    $$\frac{\sum_k w_k c_k m_k \, x_k \min(1, c_k r / \|x_k\|)}{\sum_k w_k c_k m_k}.$$

    Let $L$ be the longest honest update so far, and $c \le 20$ the largest $s$, which is 1 if claims are equal or
    absent. Whatever f of n clients send and claim, the result is no longer than $1.5 c L$, and no client has more than
    $4 s / n$ of the weight. With f = 0 it is the weighted mean. `seed` keys a sketch. This rule is Hedgerow's own.

    Examples:
        One of these five clients opposes the rest, and its claim of a million samples earns it nothing.

        >>> from hedgerow.strategies import make_rule
        >>> updates = 1 + torch.randn(5, 100, generator=torch.Generator().manual_seed(0))
        >>> updates[0] *= -1
        >>> step = make_rule("recommended", f=1).propose(updates, weights=[10**6, 50, 50, 50, 50])
        >>> step.trust.round(2).tolist(), list(step.reasons)
        ([0.0, 0.25, 0.25, 0.25, 0.25], [0])
    """

    mechanisms = ("mean", "clipping", "cosine similarity", "history")
    needs_f = True
    follows_clients = True
    takes_weights = True
    counts_broken = True

    seed: Seed = 0

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        ids, claims = context.ids, _claims(context)
        if not (f := min(self.f or 0, (len(ids) - 1) // 2)):
            require_finite(updates)
            weights = claims if context.weights is None else context.weights.cpu().numpy()
            return Step(Aggregate.mean_of(updates, weights).update, np.full(len(ids), 1 / len(ids)), state)
        movements = movements_in(state, updates, MOVEMENT_MEMORIES, self.name)
        lengths, alignments = _lengths_and_cosines(updates, movements)
        books = {name: Ledger.under(name, state) for name in ("standing", "habits", "steering")}
        newcomers = np.tile([0, 0, 0, 0, 0, np.inf, np.inf], (len(ids), 1))
        rounds, aligned, agreed, moved, opposed, last_size, last_length = books["standing"].read(ids, newcomers).T
        rounds = rounds + 1
        sizes = claims.clip(1, min(MOST_CREDIT, vouched(claims, f) * max(MOST_CREDIT / f, 1)))
        sizes = np.minimum(sizes, SIZE_GROWTH * last_size)
        per_size = lengths / sizes
        present = _honest_length(per_size, f)
        usual = max(LENGTH_MEMORY * float(state.get("usual", 0)), present)

        directions = _unit(self._sketch(updates))
        habits = books["habits"].read(ids, np.broadcast_to(directions.mean(axis=0), directions.shape))
        deviations = directions - habits
        changes = _unit(deviations)
        likeness = changes @ changes.T
        pulls = alignments * quotient(per_size, per_size.clip(present))[:, None]
        readings = np.column_stack([changes @ _unit(self._sketch(movements)).T, median(likeness)])
        steering, records = evidence.steering(pulls, readings, books["steering"], ids, rounds, f)
        too_long = quotient(lengths, TOO_LONG * usual * claims.clip(1, MOST_EXPLAINED)).clip(1)
        leanings = _unit(directions - directions.mean(axis=0))
        copying = np.maximum(evidence.copying(likeness, f), evidence.copying(leanings @ leanings.T, f))
        penalties = {LONG: np.log(too_long), COPIED: copying, STEERING: steering}

        # Those who are already in doubt have little say in what the others agree on.
        say = _weights(sum(penalties.values()) + opposed)
        say = say / say.sum()
        common = say @ directions
        agreement = quotient(directions @ common - say * (lengths > 0), 1 - say)
        # At rest the updates cancel, so each opposes the others. So the rounds that move the model most count most.
        movement = np.square((say * per_size.clip(max=present)) @ directions).sum() ** 2
        moved = moved + movement
        agreed = agreed + quotient(np.array(movement), moved) * (agreement - agreed)
        alignment = alignments[:, -1] if "movements" in state else directions @ _unit(common)
        aligned = aligned + np.maximum(ALIGNMENT_RATE, 1 / rounds) * (alignment - aligned)
        opposition = self._opposition(evidence.contradiction(aligned, agreed, f), updates, context, state)
        opposed = np.max(list(opposition.penalties.values()), axis=0)
        weights = _weights(sum(penalties.values()) + opposed)

        recent = alignments[:, 0] if "movements" in state else None
        credit = sizes ** evidence.endorsement(agreed, agreement, aligned, recent, f) if sizes.max() > 1 else sizes
        radius = _honest_length(lengths / credit, f)
        # Among few clients the next longest update is a poor measure, and the one with a rare class is often longer.
        radius += (SLACK * max(usual, radius) - radius) / f**2
        shares = weights * _shares(credit, claims, context, f)
        used = np.minimum(lengths, (LENGTH_GROWTH * last_length).clip(radius, radius * credit))
        result = Aggregate.mean_of(updates, shares, quotient(used, lengths))

        rows = {
            "standing": np.column_stack([rounds, aligned, agreed, moved, opposed, sizes, used]),
            "habits": habits + np.maximum(HABIT_RATE, 1 / rounds)[:, None] * deviations,
            "steering": records,
        }
        after = {name: books[name].written(ids, values) for name, values in rows.items()} | dict(opposition.state)
        after |= moved_on(movements, result.update, MOVEMENT_MEMORIES)
        after |= {"usual": torch.tensor(usual, dtype=torch.float64)}
        # As with any rule, trust is the judgement alone, so a small client does not look doubted.
        return Step(
            result.update, weights / weights.sum(), after, _reasons(context, weights, opposition.penalties | penalties)
        )

    def _opposition(
        self, contradiction: np.ndarray, updates: Tensor, context: RoundContext, state: State
    ) -> Opposition:
        return Opposition({OPPOSED: contradiction}, {})

    def _sketch(self, rows: Tensor) -> np.ndarray:
        return sketch(rows, SKETCH_WIDTH, stream(self.key, Purpose.RULE))

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for entry, rule in _EARLIER_STATES.items():
            if entry in state:
                raise InputError(f"this state is from an earlier release's rule; to go on from it, use the rule {rule}")
        super().restore(state)


RULES["recommended"] = AgreementFilter


def _claims(context: RoundContext) -> np.ndarray:
    """Each client's sample count over the median count. Whoever gave none is taken to be of the median size."""
    counts = np.array([context.samples.get(client, 0) for client in context.ids], float)
    if not counts.any() and context.weights is not None:
        counts = context.weights.cpu().numpy()
    given = counts > 0
    return np.where(given, counts / median(counts[given]), 1) if given.any() else np.ones(len(counts))


def _honest_length(lengths: np.ndarray, f: int) -> float:
    """The median limits it too, for the sampled round that holds more than f attackers."""
    return min(vouched(lengths, f), 2 * float(median(lengths)))


def _shares(credit: np.ndarray, claims: np.ndarray, context: RoundContext, f: int) -> np.ndarray:
    """A small client keeps most of a share, or a few large ones could outvote the rest. `weight_cap` still holds."""
    shares = credit * claims.clip(f / (f + 1), 1)
    if context.weights is None:
        return shares
    weights = context.weights.cpu().numpy()
    return np.minimum(shares, weights.max() / median(weights[weights > 0])) * (weights > 0)


def _weights(penalties: np.ndarray) -> np.ndarray:
    """At least half of the clients keep their full weight, so nobody gains much by getting others blamed."""
    return np.exp(-(penalties - median(penalties)).clip(0, 700))


def _reasons(context: RoundContext, weights: np.ndarray, penalties: dict[str, np.ndarray]) -> dict[int, str]:
    reasons, gravest = list(penalties), np.argmax(list(penalties.values()), axis=0)
    return {context.ids[row]: reasons[gravest[row]] for row in np.flatnonzero(weights < 1 - DOUBTED_AT).tolist()}


def _lengths_and_cosines(updates: Tensor, movements: Tensor) -> tuple[np.ndarray, np.ndarray]:
    lengths, products = zip(*(norms_and_products(updates, movement) for movement in movements), strict=True)
    return lengths[0], quotient(np.column_stack(products), np.outer(lengths[0], movements.norm(dim=1).cpu().numpy()))


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors))
    return vectors * quotient(np.ones_like(lengths), lengths)[..., None]
