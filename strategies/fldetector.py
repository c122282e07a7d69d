from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream
from hedgerow.numerics.columns import LIMIT, require_finite
from hedgerow.numerics.geometry import combine, gram, row_norms
from hedgerow.numerics.order_statistics import middle_mean, middle_share
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Rule, Step
from hedgerow.strategies.seeded import Seed
from hedgerow.strategies.state import State, with_rows

_REFERENCE_SAMPLES = 10


@RULES.register("fldetector")
class FLDetector(Rule):
    r"""Leaves out the clients whose updates are hardest to predict from their last, and takes the others' median.

    $$d_k^t = \big\| x_k^{t-1} + \hat H^t (w^t - w^{t-1}) - x_k^t \big\|, \qquad
    s_k^t = \frac{1}{N} \sum_{r=0}^{N-1} \frac{d_k^{t-r}}{\sum_j d_j^{t-r}}$$

    $\hat H^t$ is the L-BFGS estimate of how the aggregate changes with the model $w$, over the last N = `window`
    rounds. From round `start` on, if the gap statistic finds more than one cluster among the scores $s_k$, 2-means
    splits them and the higher cluster is left out, even if it is the majority. The rest go to `base`, which is
    `median`, `trimmed-mean` or `mean`. The rule assumes that honest updates change smoothly, which small batches
    break: attackers who are steadier than the honest clients are the ones that it keeps.

    The paper removes the suspects once and restarts training. A rule cannot restart, so this one judges afresh each
    round. It takes its own last aggregate for the model's step, which is exact with a constant learning rate and no
    server optimiser. A client who missed rounds is expected to have changed as the aggregate did meanwhile, and a
    new one is kept.

    Paper: Zhang, Cao, Jia and Gong, "FLDetector: Defending Federated Learning Against Model Poisoning Attacks via
    Detecting Malicious Clients", KDD 2022.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> rule = make_rule("fldetector:start=2")
        >>> rule(torch.tensor([[1.0], [2.0], [3.0], [4.0], [5.0]]))
        tensor([3.])
        >>> rule(torch.tensor([[1.0], [2.0], [3.0], [4.0], [50.0]]))
        tensor([2.5000])
    """

    mechanisms = ("median", "history")
    compares_pairs = False
    follows_clients = True
    rows_per_client = 1

    window: Annotated[int, Field(ge=1, le=100)] = 10
    start: PositiveInt = 50
    base: Literal["median", "trimmed-mean", "mean"] = "median"
    seed: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.base == "trimmed-mean" and self.f is None:
            raise InputError(f"{self.name} needs f for a trimmed mean, as in {self.name}:base=trimmed-mean,f=5")
        vars(self).update(robust=self.base != "mean", needs_f=self.base == "trimmed-mean")

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        require_finite(updates)
        number, past = int(state.get("rounds", 0)) + 1, state.get("aggregates", updates[:0]).to(updates)
        offsets, kept = updates.new_empty(updates.shape), np.ones(len(updates), dtype=bool)
        errors: dict[str, Tensor] = {}
        if known := [row for row, client in enumerate(context.ids) if f"offset.{client}" in state]:
            fresh = _errors(updates, known, context.ids, state, _next_aggregate(past), scratch=offsets)
            for row, error in zip(known, fresh, strict=True):
                before = state[key].tolist() if (key := f"errors.{context.ids[row]}") in state else []
                errors[key] = torch.tensor([*before, error][-self.window :], dtype=torch.float64)
            if number >= self.start:
                scores = np.array([own.numpy().mean() for own in errors.values()])
                kept[known] = ~_suspects(scores, stream(self.key, Purpose.RULE, 0, number))
        update, trust = self._aggregate(updates, kept, scratch=offsets)
        for offset, row in zip(offsets, updates, strict=True):
            torch.sub(row, update, out=offset).clamp_(-LIMIT, LIMIT)
        history = {"rounds": torch.tensor(number), "aggregates": torch.cat([past[-self.window :], update[None]])}
        return Step(update, trust, with_rows(state, "offset.", context.ids, offsets) | errors | history)

    def _aggregate(self, updates: Tensor, kept: np.ndarray, scratch: Tensor) -> tuple[Tensor, np.ndarray]:
        rows, trust = updates, np.zeros(len(updates))
        if not kept.all():
            rows = torch.stack([updates[row] for row in np.flatnonzero(kept).tolist()], out=scratch[: kept.sum()])
        wanted = {"median": len(rows), "trimmed-mean": self.f or 0, "mean": 0}[self.base]
        trim = min(wanted, (len(rows) - 1) // 2)
        update = middle_mean(rows, trim)
        trust[kept] = middle_share(rows, trim)
        return update, trust


def _errors(
    updates: Tensor, known: list[int], ids: Sequence[int], state: State, expected: Tensor, scratch: Tensor
) -> list[float]:
    """How far each known row is from its prediction, over the mean of those distances."""
    for miss, row in zip(scratch, known, strict=False):
        # An offset is the client's last update less that round's aggregate.
        torch.sub(updates[row], state[f"offset.{ids[row]}"].to(miss), out=miss).sub_(expected).clamp_(-LIMIT, LIMIT)
    distances = row_norms(scratch[: len(known)])
    return (distances / distances.mean()).tolist() if distances.any() else [1.0] * len(known)


def _next_aggregate(past: Tensor) -> Tensor:
    """The last aggregate, plus the Hessian times the step that it gave, by L-BFGS's compact form (Byrd et al., 1994).

    Every vector in that form is a combination of the past aggregates, and is held as its coefficients.
    """
    products, basis = gram(past), np.eye(len(past))
    steps, changes, last = basis[:-1], np.diff(basis, axis=0), basis[-1]
    if len(past) < 2 or products[-2, -2] == 0:
        return past[-1]
    curvatures = steps @ products @ changes.T
    sigma, below = curvatures[-1, -1] / products[-2, -2], np.tril(curvatures, -1)
    middle = np.block([[sigma * products[:-1, :-1], below], [below.T, -np.diag(curvatures.diagonal())]])
    sides = np.vstack([sigma * steps, changes])
    # Least squares, because a round that changes nothing makes the system singular.
    correction = np.linalg.lstsq(middle, sides @ products @ last, rcond=None)[0] @ sides
    return combine(past, (1 + sigma) * last - correction).nan_to_num_().clamp_(-LIMIT, LIMIT)


def _suspects(scores: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The higher of two clusters, if the gap statistic (Tibshirani et al., 2001) prefers two to one."""
    nobody = np.zeros(len(scores), dtype=bool)
    if len(scores) < 3 or np.ptp(scores) < 1e-9:
        return nobody
    # Row 0 holds the scores, and the others what no clusters would look like. A ratio of scatters has no scale.
    samples = np.sort(np.vstack([scores, random.random((_REFERENCE_SAMPLES, len(scores)))]), axis=1)
    centred, lower = samples - samples.mean(axis=1, keepdims=True), np.arange(1, len(scores))
    explained = centred.cumsum(axis=1)[:, :-1] ** 2 * len(scores) / (lower * (len(scores) - lower))
    one = np.square(centred).sum(axis=1)
    two = one - explained.max(axis=1)
    margin = np.log(two[1:]).std() * np.sqrt(1 + 1 / _REFERENCE_SAMPLES)
    clustered = two[0] / one[0] < two[1:].mean() / one[1:].mean() * np.exp(-margin)
    return scores > samples[0, explained[0].argmax()] if clustered else nobody
