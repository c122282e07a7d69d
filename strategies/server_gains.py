import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.numerics.geometry import clipping_factors, combine, norms_and_products, quotient
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.groups import excess
from hedgerow.strategies.ledger import Ledger
from hedgerow.strategies.rule import RULES, Step
from hedgerow.strategies.state import State
from hedgerow.strategies.trusting import Trusting

# The least share of a running average that the newest round has.
_SCORE_RATE, _RECENT_RATE, _LONG_RATE = 0.005, 0.02, 0.001
# A score counts for more as the evidence grows. The round's own gain counts too, to stop a client who turns at once.
_FIRST_TAU, _LAST_TAU, _PRESENT_TAU = 6.0, 300.0, 8.0
# Claims are judged in up to this many runs of layers. Each is another chance to fine an honest client.
_MOST_PARTS = 8
# A spread of claims may be a ten-thousandth of the radius, which would pass for rounding error.
_MAGNIFIED = 100


@RULES.register("server-gains")
class ServerGains(Trusting):
    r"""Learns a weight for each client, from how far its updates lead downhill on samples that only the server holds.

    Updates are clipped to the (f + 1)-th largest length $r$. Client $k$'s gain in a round is

    $$\gamma_k = \frac{\langle x_k, e \rangle}{r} - \text{fine}_k,$$

    where $e$ is the direction of the server's own recent updates. Fines are for groups of clients that stand out, and
    each is the logarithm of an excess as `steering-filter` defines it. A group pays for driving the model along its
    path or for opposing the server's present update, whichever costs more. It also pays for agreeing with the server's
    updates too well, but never more than its recent lead in $\langle x_k, e \rangle / r$ over the median client. With
    $s_k$ the running average of the gains less each round's median, the result is

    $$\sum_k w_k x_k, \qquad w_k = \min\left(\frac{1}{m}, \; c \, e^{\tau s_k + 8 \gamma_k}\right),$$

    where $m = \max(n - 3f, (n - f) / 3)$, $c$ makes the weights sum to one, and $\tau$ grows from 6 to 300. Whatever f
    clients send, its average gain is at most $\ln(n / (n - f)) / \tau$ below the honest clients'. With f = 0 it is the
    mean. This rule is Hedgerow's own, and was `validated` until release 0.2.0. It is kept so that those runs go on.

    Examples:
        On a bare matrix, set `reference` to the server's own update before each call.

        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> rule = make_rule("server-gains", f=1)
        >>> rule.reference = torch.tensor([1.0, 0.0])
        >>> rule(torch.tensor([[3.0, 4.0], [3.0, -4.0], [-900.0, 0.0]]))
        tensor([3., 0.])
    """

    mechanisms = ("mean", "clipping", "history", "server data")
    needs_f = True
    follows_clients = True
    withholds_samples = True

    samples: PositiveInt = 200

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        f, ledger, rounds = self.f or 0, Ledger.under("ledger", state), int(state.get("rounds", 0)) + 1
        own = _unit(self.reference_for(updates, context))
        trusted, recent, long = self._paths(updates, state)
        trusted = trusted.lerp(own.to(trusted), float(_rate(_RECENT_RATE, rounds)))
        (lengths, now), (_, descent) = (norms_and_products(updates, way) for way in (own, _unit(trusted)))
        progress = _progress(updates, (_unit(recent), _unit(long)), context)
        radius = float(np.sort(lengths)[-1 - f])
        # Everything that is remembered is in units of the radius, so no update can swell it.
        now, descent, progress = (quotient(products, lengths.clip(radius)) for products in (now, descent, progress))

        progress = np.vstack([progress, now, descent])
        seen, scores, *claims = ledger.read(context.ids, np.zeros((len(updates), 2 + len(progress)))).T
        seen = seen + 1
        rates = _rate(_RECENT_RATE, seen)
        claims = np.array(claims) + rates * (progress - claims)
        gains = descent - _fines(claims, rates, now, f)
        # Scores are relative to the median, so that a newcomer starts level with a typical client.
        scores = scores + _rate(_SCORE_RATE, seen) * (gains - np.median(gains) - scores)
        taus = np.minimum(_FIRST_TAU * np.sqrt(seen), _LAST_TAU)
        # With a lower cap, attackers who look like an average client could not be left out.
        cap = 1 / max(len(updates) - 3 * f, (len(updates) - f) / 3)
        weights = _capped_softmax(taus * scores + _PRESENT_TAU * gains, cap)
        update = combine(updates, weights * clipping_factors(lengths, radius))

        step = (update.double() / (radius or 1)).to(update)
        recent, long = (
            recent.lerp(step, float(_rate(_RECENT_RATE, rounds))),
            long.lerp(step, max(_LONG_RATE, 1 / rounds)),
        )
        ledger = ledger.written(context.ids, np.stack([seen, scores, *claims], axis=1))
        # A dead unit's values would decay to subnormal floats, which are slow.
        paths = torch.nn.functional.hardshrink(torch.stack([trusted, recent, long]), 1e-30)
        return Step(update, weights, {"rounds": torch.tensor(rounds), "paths": paths, "ledger": ledger})

    def _paths(self, updates: Tensor, state: State) -> Tensor:
        """Running averages: of the server's own direction, and of the rule's results over a short and a long time."""
        paths = state["paths"].to(updates) if "paths" in state else updates.new_zeros(3, updates.shape[1])
        if paths.shape[1] != updates.shape[1]:
            raise InputError(f"{self.name} remembers a model of {paths.shape[1]} values, but got {updates.shape[1]}")
        return paths


def _progress(updates: Tensor, paths: Sequence[Tensor], context: RoundContext) -> np.ndarray:
    """The updates' products with each path: a row for each part of the model, and one for the whole.

    In the whole alone, harm to one layer could be balanced by help to another.
    """
    # A layer usually has two tensors, its weights and its bias.
    starts = sorted(columns.start for columns in context.layers.values())[::2] or [0]
    edges = [*starts[:: math.ceil(len(starts) / _MOST_PARTS)], updates.shape[1]]
    parts = (
        (updates[:, start:stop].contiguous(), slice(start, stop)) for start, stop in pairwise(edges) if start < stop
    )
    products = np.array([[norms_and_products(part, path[columns])[1] for path in paths] for part, columns in parts])
    return np.concatenate([*products, products.sum(axis=0)])


def _fines(claims: np.ndarray, rates: np.ndarray, now: np.ndarray, f: int) -> np.ndarray:
    """`claims` holds recent average products: with each path, then the server's present update, then its recent ones.

    An update's product with the model's path is how fast its sender says that its loss is falling. Honest clients agree
    on that far better than on their updates, and those who push the model off course do not. A loner gets much room,
    and a low claim is free: fining honest clients whose data is ignored would leave their weight to the attackers.
    """
    gaps = claims - np.median(claims, axis=1, keepdims=True)
    # A newcomer's average is over fewer rounds, so chance moves it further.
    readings = np.vstack([gaps[:-1] * np.sqrt(np.median(rates) / rates).clip(max=1), -now])
    *driving, flattering, opposing = np.log(excess(_MAGNIFIED * readings.T, f)).T
    # The honest holders of a neglected class also agree with the server, so flattery costs no more than it earns.
    return np.max([*driving, opposing], axis=0) + np.minimum(flattering, gaps[-1].clip(0))


def _capped_softmax(logits: np.ndarray, cap: float) -> np.ndarray:
    """min(cap, c exp(logits)), with c such that they sum to one."""
    # Each number of capped weights gives a lower bound on c, and the right number gives c itself.
    room = 1 - cap * np.arange(len(logits))
    tails = np.logaddexp.accumulate(np.sort(logits))[::-1]
    shift = (np.log(room[room > 0]) - tails[room > 0]).max()
    return np.exp(np.minimum(logits + shift, np.log(cap)))


def _rate(least: float, rounds: np.ndarray | int) -> np.ndarray:
    """At first, the rate of an average in which round t has weight t."""
    return np.maximum(least, 2 / (rounds + 1))


def _unit(vector: Tensor) -> Tensor:
    """In float64. Zero stays zero."""
    vector = vector.double()
    return vector / vector.norm().clamp(min=1e-300)
