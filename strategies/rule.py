"""What every aggregation rule shares."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor
from typing_extensions import Self

from hedgerow.common.attributes import plugin_classes, replace_attributes
from hedgerow.common.errors import CannotHoldError, InputError
from hedgerow.common.randomness import WORD, Purpose, globals_seeded, stream
from hedgerow.common.spec import Component, Registry
from hedgerow.numerics.columns import require_finite
from hedgerow.numerics.geometry import combine, quotient
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.hooks import Attributes, WritingHooks, may_write, undoing, undone
from hedgerow.strategies.state import State


class Aggregate(NamedTuple):
    update: Tensor
    trust: np.ndarray
    """Each row's share in the result: non-negative, and summing to one unless no row was used."""

    @classmethod
    def mean_of(cls, updates: Tensor, weights: np.ndarray, scales: np.ndarray | float = 1.0) -> "Aggregate":
        """The weighted mean of the rows, each scaled first; zero if all weights are."""
        shares = quotient(weights, weights.sum())
        return cls(combine(updates, shares * scales), shares)


class Step(NamedTuple):
    """An aggregate, and the state that the rule will have if the step is accepted."""

    update: Tensor
    trust: np.ndarray
    state: State

    @property
    def aggregate(self) -> Aggregate:
        return Aggregate(self.update, self.trust)


class Rule(Component, WritingHooks):
    """Turns an (n, d) matrix of updates into one (d,) update. `f` is how many rows may be Byzantine.

    Write `reduce` if the matrix is all that the rule needs, and `take_step` if it has a memory or reads the context.
    """

    mechanisms: ClassVar[tuple[str, ...]] = ()
    needs_f: ClassVar[bool] = False
    compares_pairs: ClassVar[bool] = True
    follows_clients: ClassVar[bool] = False
    geometric: ClassVar[bool] = False
    """Whether `trial` sees only lengths and angles, so that a search may run it in a few coordinates."""
    linear: ClassVar[bool] = False
    """Whether it is the plain weighted mean, which one of n clients moves by 1 / n of its update. Never inherited."""
    robust: ClassVar[bool] = True
    """Whether it is a defence: it judges the updates, and f of its `fewest_clients` have a bounded pull on it."""
    robust_once_clipped: ClassVar[bool] = False
    """Whether it drops attackers, and lacks only a limit on the length of an update that it keeps."""
    takes_weights: ClassVar[bool] = False
    """Whether it applies `context.weights` itself. Otherwise its rows come scaled by them."""
    rows_per_client: ClassVar[int] = 0
    """How many vectors of the model's size its state holds for each client, for the check of memory."""
    withholds_samples: ClassVar[bool] = False
    """Whether its `trusted_samples` are taken out of the clients' data, and not just copied from it."""
    _rule_state: ClassVar[Any] = {}
    _round_context: ClassVar[Any] = RoundContext()
    _key: ClassVar[Any] = None
    """The whole of the seed that it was made with, which may be a secret. A `seed` parameter has only 32 bits."""
    _calls: ClassVar[int] = 0

    f: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.needs_f and self.f is None:
            raise InputError(
                f"{self.name} needs f, the number of Byzantine clients to withstand, as in {self.name}:f=5"
            )

    def reduce(self, updates: Tensor) -> Aggregate:
        """The rule's formula, on a float32 or float64 matrix with enough rows. It must not write to `updates`."""
        return self._step_and_keep(updates, range(len(updates)))

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        """The aggregate and the new state. It writes to nothing: not to its arguments, and not to the rule.

        The state starts empty. If its values are tensors, it is checkpointed with no more code.
        """
        rule = self.in_round(context, state)
        return Step(*rule.reduce(updates), rule.current_state)

    @property
    def current_state(self) -> State:
        # A copy, so that a step that writes to the mapping after all does no harm.
        return dict(self._rule_state)

    def adopt_state(self, state: State) -> None:
        """Accept the step that gave this state."""
        if isinstance(state, Attributes):
            replace_attributes(self, state)
        else:
            vars(self)["_rule_state"] = state

    def state(self) -> dict[str, Tensor]:
        """What the rule remembers between rounds, as tensors."""
        return {key: value for key, value in self._rule_state.items() if value is not None}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """The inverse of `state`."""
        self.adopt_state(dict(state))

    def in_round(self, context: RoundContext, state: State | None = None) -> Self:
        """A cheap copy that knows the round's context, and may have another state."""
        rule = copy.copy(self)
        vars(rule).update(_round_context=context, _rule_state=self._rule_state if state is None else state)
        return rule

    def trial(self, updates: Tensor, ids: Sequence[int]) -> Tensor:
        """The update that these perceived rows would give, with nothing remembered. Attacks search with this."""
        if may_write(type(self)):
            return copy.deepcopy(self, {id(self._round_context): self._round_context}).reduce_named(updates, ids).update
        return self.take_step(updates, replace(self._round_context, ids=ids), self.current_state).update

    def perceive(self, updates: Tensor, ids: Sequence[int]) -> Tensor:
        """The rows that the rule would judge these clients by, such as their running averages."""
        return updates

    def disguise(self, wanted: Tensor, client: int) -> None:
        """The inverse of `perceive`: turn a row, in place, into the update from this client that is perceived so."""

    def clipping_radius_for(self, lengths: np.ndarray) -> float | None:
        """The length to which it would clip updates of these lengths, if it says."""
        return None

    @property
    def trusted_samples(self) -> int:
        """How many samples the server must hold for `context.server`."""
        return 0

    @property
    def needs_every_class(self) -> bool:
        """Whether its `trusted_samples` must hold each class of the task."""
        return False

    @property
    def parts(self) -> Sequence["Rule"]:
        """The links of a chain; or this rule alone."""
        return (self,)

    @property
    def has_plugin(self) -> bool:
        return any(plugin_classes(type(part)) for part in self.parts)

    @property
    def key(self) -> int:
        """What its draws come from: a secret seed if it has one, and otherwise its `seed` parameter or the run's."""
        key, own = self._key or 0, getattr(self, "seed", None)
        return own if key < WORD and isinstance(own, int) and own >= 0 else key

    def reseed(self, seed: int) -> None:
        """Draw from now on as if `make_rule` had been given this seed."""
        for part in (self, *self.parts):
            if "seed" in part.parameters() and vars(part)["seed"] == (part._key or 0) % WORD:
                vars(part)["seed"] = seed % WORD
            vars(part)["_key"] = seed

    def fewest_clients(self, f: int) -> int:
        return 2 * f + 1

    def check(self, clients: int) -> None:
        fewest = self.fewest_clients(self.f or 0)
        if clients < fewest:
            raise CannotHoldError(
                f"{self.name} with f = {self.f or 0} needs at least {fewest} clients, but has {clients}"
            )

    def propose(
        self,
        updates: Tensor,
        *,
        ids: Sequence[int] | None = None,
        weights: Sequence[float] | Tensor | None = None,
        context: RoundContext | None = None,
    ) -> Step:
        """The step for these updates. Nothing changes until its state is given to `adopt_state`.

        `ids` name the clients, by default 0 to n - 1, and break ties the same way whatever the order of the rows.
        `weights` scale row k by n w_k / sum(w). `context` gives the round, the layers and the server's data.
        """
        if type(self).aggregate is Rule.aggregate:
            return self._propose(updates, ids, weights, context)
        # A plugin has wrapped the whole call.
        known = context or self._round_context
        with self._drawing(known, updates.device, outer=True), undoing(self, known) as left:
            return Step(*self.aggregate(updates, ids=ids, weights=weights), left)

    def _propose(self, updates: Tensor, ids: Sequence[int] | None, weights: Any, context: RoundContext | None) -> Step:
        if updates.ndim != 2 or updates.shape[1] == 0:
            raise InputError(f"updates must be a (clients, parameters) matrix, not of shape {tuple(updates.shape)}")
        self.check(len(updates))
        rows = updates.detach() if updates.dtype == torch.float64 else updates.detach().float()
        ids = list(range(len(rows))) if ids is None else [int(client) for client in ids]
        order, scales = _order(ids, len(rows)), None if weights is None else _scales(weights, len(rows))
        if order is not None:
            rows, scales = rows[order], None if scales is None else scales[order]
        if self.has_plugin:
            # Hedgerow's own rules notice in a pass that they make anyway.
            require_finite(rows)
        given: RoundContext = self._round_context if context is None else context
        with self._drawing(given, rows.device):
            known = replace(given, ids=sorted(ids), weights=scales)
            update, trust, state = step_of(self, rows, known, self.current_state)
        if tuple(update.shape) != rows.shape[1:] or len(trust) != len(rows):
            raise InputError(
                f"{self.name} must give an update of shape ({rows.shape[1]},) and a trust for each of {len(rows)} "
                f"rows, not {tuple(update.shape)} and {len(trust)}"
            )
        if updates.is_floating_point():
            update = update.to(updates.dtype)
        return Step(update, trust if order is None else trust[np.argsort(order)], state)

    def _drawing(
        self, context: RoundContext, device: torch.device, *, outer: bool = False
    ) -> AbstractContextManager[object]:
        """Key the global generators for a plugin: by the round, or on a bare matrix by the number of the call."""
        if self._key is None or not self.has_plugin:
            return nullcontext()
        number = context.round
        if context is Rule._round_context:
            number = vars(self)["_calls"] = self._calls + 1
        return globals_seeded(stream(self.key, Purpose.PLUGIN_RULE, outer, number), device)

    def aggregate(
        self, updates: Tensor, *, ids: Sequence[int] | None = None, weights: Sequence[float] | Tensor | None = None
    ) -> Aggregate:
        """`propose` and `adopt_state` in one: the result, and the trust in each row."""
        step = self._propose(updates, ids, weights, None)
        self.adopt_state(step.state)
        return step.aggregate

    def __call__(self, updates: Any, *, ids: Sequence[int] | None = None, weights: Any = None) -> Any:
        """The aggregated update: a tensor for a tensor, a NumPy array for a NumPy array."""
        if isinstance(updates, np.ndarray):
            return self(torch.from_numpy(np.array(updates)), ids=ids, weights=weights).numpy()
        return self.aggregate(updates, ids=ids, weights=weights).update


def step_of(rule: Rule, updates: Tensor, context: RoundContext, state: State, *, first: bool = True) -> Step:
    """A rule's step on rows that are not yet weighted, whichever hooks it is written against."""
    if may_write(type(rule)):
        result, left = undone(rule, lambda rows: rule.reduce_named(rows, context.ids), updates, context, first=first)
        return Step(result[0], result[1], left)
    return rule.take_step(updates if rule.takes_weights else context.weigh(updates), context, state)


def _order(ids: list[int], rows: int) -> list[int] | None:
    """The permutation that sorts the rows by id, or None when they are sorted."""
    if len(ids) != rows or len(set(ids)) != rows:
        raise InputError(f"ids must name each of the {rows} rows once")
    return None if ids == sorted(ids) else sorted(range(rows), key=ids.__getitem__)


def _scales(weights: Sequence[float] | Tensor, rows: int) -> Tensor:
    shares = torch.as_tensor(weights, dtype=torch.float64)
    if shares.shape != (rows,) or not (shares.isfinite().all() and (shares >= 0).all() and shares.sum() > 0):
        raise InputError(f"weights must be {rows} finite, non-negative numbers that are not all zero")
    return shares / shares.mean()


RULES = Registry[Rule]("strategy")
