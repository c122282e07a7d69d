import numpy as np
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from hedgerow.numerics.columns import LIMIT, require_finite
from hedgerow.numerics.geometry import combine, gram, norms, quotient, row_norms
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import RULES, Rule, Step
from hedgerow.strategies.state import State, with_rows

# Times the median length.
_LONGEST_REMEMBERED = 10


@RULES.register("foolsgold")
class FoolsGold(Rule):
    r"""Turns down the clients whose sums of past updates point the same way, as those of colluders do.

    $$\frac{1}{n} \sum_k \alpha_k x_k, \qquad
    \alpha_k = \operatorname{clip}_{[0, 1]} \kappa \Big( \ln \frac{a_k}{1 - a_k} + \frac{1}{2} \Big),$$

    $$a_k \propto 1 - \max_{j \ne k} c_{kj} \min\Big(1, \frac{v_k}{v_j}\Big)$$

    $c_{kj}$ is the cosine between two clients' sums, or zero if that is negative, and $v_k = \max_{j \ne k} c_{kj}$.
    The $a_k$ are scaled so that the largest is one. The rule does not bound an update's length, cannot see a lone
    attacker, and also turns down honest clients whose data are alike.

    The sum is divided by n, as in the authors' code for deep networks. That code compares only the output layer's
    weights. Here the whole model is compared, unless `last_layers` says how many of its last tensors to use. An update
    more than ten times the round's median length is remembered at the median length, so that it cannot fix its
    sender's direction for ever. Only the round's own clients are compared with each other.

    Paper: Fung, Yoon and Beschastnikh, "The Limitations of Federated Learning in Sybil Settings", RAID 2020.

    Examples:
        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[4.0, 0.0, 0.0], [0.0, 4.0, 0.0], [0.0, 0.0, 9.0], [0.0, 0.0, 9.0]])
        >>> make_rule("foolsgold")(updates)
        tensor([1., 1., 0.])
    """

    mechanisms = ("mean", "cosine similarity", "history")
    robust = False
    follows_clients = True
    rows_per_client = 1

    kappa: PositiveFloat = 1.0
    last_layers: PositiveInt | None = None

    def fewest_clients(self, f: int) -> int:
        return 1

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        starts = sorted(columns.start for columns in context.layers.values())[-(self.last_layers or 0) :]
        sums = _sums(updates[:, min(starts, default=0) :], context, state)
        weights = self._weights(gram(sums))
        update = combine(updates, weights / len(updates))
        require_finite(update)
        return Step(update, quotient(weights, weights.sum()), with_rows(state, "sum.", context.ids, sums))

    def _weights(self, products: np.ndarray) -> np.ndarray:
        lengths = norms(products)
        similarity = quotient(products, np.outer(lengths, lengths)).clip(0, 1)
        np.fill_diagonal(similarity, 0)
        closest = similarity.max(axis=1)
        # A client is pardoned its likeness to one who is still more like another.
        distinctness = 1 - (similarity * quotient(closest[:, None], closest).clip(max=1)).max(axis=1)
        if distinctness.max() < 1e-12:
            return np.ones(len(products))
        scaled = distinctness / distinctness.max()
        with np.errstate(divide="ignore"):
            return (self.kappa * (np.log(scaled / (1 - scaled)) + 0.5)).clip(0, 1)


def _sums(updates: Tensor, context: RoundContext, state: State) -> Tensor:
    """Each client's sum of updates, with this round's."""
    lengths, sums = row_norms(updates), updates.new_empty(updates.shape)
    median = float(np.median(lengths))
    for total, update, length, client in zip(sums, updates, lengths.tolist(), context.ids, strict=True):
        total.copy_(update.double() * (median / length) if length > _LONGEST_REMEMBERED * median else update)
        if (before := state.get(f"sum.{client}")) is not None:
            total.add_(before.to(total)).clamp_(-LIMIT, LIMIT)
    return sums
