"""What every aggregation rule shares."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from types import MappingProxyType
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
from hedgerow.strategies.hooks import Attributes, adapt, adapter, idle_hooks, unadapted, undoing
from hedgerow.strategies.state import State, copied, flattened

_BARE_MATRIX = RoundContext()


class Aggregate(NamedTuple):
    update: Tensor
    trust: np.ndarray
    """Each row's share in the result: non-negative, and summing to one unless no row was used."""

    @classmethod
    def mean_of(cls, updates: Tensor, weights: np.ndarray, scales: np.ndarray | float = 1.0) -> "Aggregate":
        """The weighted mean of the rows, each scaled first; zero if all weights are."""
        shares = quotient(weights, weights.sum())
        return cls(combine(updates, shares * scales), shares)


class Step(NamedTuple("Step", [("update", Tensor), ("trust", np.ndarray), ("state", State)])):
    """The `update` and `trust` of an aggregate, and the `state` that the rule will have if the step is accepted."""

    reasons: Mapping[int, str] = MappingProxyType({})
    """Why the rule doubts a client, by its id. It is not part of the tuple, so a step unpacks into three."""

    def __new__(cls, update: Tensor, trust: np.ndarray, state: State, reasons: Mapping[int, str] | None = None) -> Self:
        step = super().__new__(cls, update, trust, state)
        step.reasons = reasons or {}
        return step

    @property
    def aggregate(self) -> Aggregate:
        return Aggregate(self.update, self.trust)


class Rule(Component):
    """Turns an (n, d) matrix of updates into one (d,) update. `f` is how many rows may be Byzantine.

    Write `reduce` if the matrix is all that the rule needs, and `take_step` if it has a memory or reads the context.
    """

    mechanisms: ClassVar[tuple[str, ...]] = ()
    needs_f: ClassVar[bool] = False
    compares_pairs: ClassVar[bool] = True
    follows_clients: ClassVar[bool] = False
    geometric: ClassVar[bool] = False
    """Whether it sees only lengths and angles, so that a search may run it in a few coordinates."""
    linear: ClassVar[bool] = False
    """Whether it is the plain weighted mean, which one of n clients moves by 1 / n of its update. Never inherited."""
    robust: ClassVar[bool] = True
    """Whether it is a defence: it judges the updates, and f of its `fewest_clients` have a bounded pull on it."""
    robust_once_clipped: ClassVar[bool] = False
    """Whether it drops attackers, and lacks only a limit on the length of an update that it keeps."""
    takes_weights: ClassVar[bool] = False
    """Whether it applies `context.weights` itself. Otherwise its rows come scaled by them."""
    counts_broken: ClassVar[bool] = False
    """Whether a reply that was not finite counts as one of its f, so that a round then needs fewer rows."""
    rows_per_client: ClassVar[int] = 0
    """How many vectors of the model's size its state holds for each client, for the check of memory."""
    trusted_samples = 0
    """How many samples the server must hold for `context.server`."""
    _adjustable = ("trusted_samples", "needs_f", "takes_weights")
    _rule_state: ClassVar[Any] = {}
    _round_context: ClassVar[Any] = _BARE_MATRIX
    _key: ClassVar[Any] = None
    """The whole of the seed that it was made with, which may be a secret. A `seed` parameter has only 32 bits."""
    _calls: ClassVar[int] = 0
    _left_open: ClassVar[Any] = {}
    """The parameters that it was not given, and that a plugin may go on to derive from f."""

    f: NonNegativeInt | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        adapt(cls, "take_step", ("reduce", "reduce_named"), _adapted_step)

    @classmethod
    def _idle_hooks(cls) -> dict[str, str]:
        idle = dict.fromkeys(("aggregate", "__call__", "receive", "trial"), "a server calls only reduce or take_step")
        idle |= dict.fromkeys(("prepare", "prepare_step"), "only a PreAggregator prepares rows, so extend that class")
        return idle | idle_hooks(cls, Rule, "take_step", "reduce_named", "reduce")

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["_left_open"] = {key: None for key in self.parameters().keys() - {"f"} if getattr(self, key) is None}
        if self.needs_f and self.f is None:
            raise InputError(
                f"{self.name} needs f, the number of Byzantine clients to withstand, as in {self.name}:f=5"
            )

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        """The aggregate and the new state. It writes to nothing: not to its arguments, and not to the rule.

        The state starts empty. If its values are tensors, it is checkpointed with no more code.
        """
        return Step(*self.reduce(updates), state)

    def reduce(self, updates: Tensor) -> Aggregate:
        """The rule's formula, on a float32 or float64 matrix with enough rows. It must not write to `updates`."""
        return self._reduce_by_step(updates, self._round_context.ids)

    def reduce_named(self, updates: Tensor, ids: Sequence[int]) -> Aggregate:
        """`reduce`, with the client of each row."""
        return self._reduce_by_step(updates, ids) if type(self).reduce is Rule.reduce else self.reduce(updates)

    def _reduce_by_step(self, updates: Tensor, ids: Sequence[int]) -> Aggregate:
        """What `super().reduce` means in the subclass of a rule that is written as a step."""
        if (take_step := unadapted(type(self), "take_step")) is Rule.take_step:
            raise NotImplementedError(f"{self.name} must define reduce or take_step")
        step = take_step(self, updates, self._round_context.of_rows(len(updates), ids), dict(self._rule_state))
        self.adopt_state(step.state)
        return step.aggregate

    def adopt_state(self, state: State) -> None:
        """Accept the step that gave this state."""
        if isinstance(state, Attributes):
            replace_attributes(self, state)
        else:
            vars(self)["_rule_state"] = state

    def state(self) -> dict[str, Tensor]:
        """What the rule remembers between rounds, as tensors."""
        return flattened(self._rule_state)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """The inverse of `state`."""
        self.adopt_state(dict(state))

    def in_round(self, context: RoundContext) -> Self:
        """A cheap copy that takes this context whenever it is given none."""
        rule = copy.copy(self)
        vars(rule)["_round_context"] = context
        return rule

    def _remade(self, **changes: Any) -> Self:
        """A new rule with these parameters, which remembers nothing."""
        return type(self)(**{name: getattr(self, name) for name in self.parameters()} | self._left_open | changes)

    @property
    def parts(self) -> Sequence["Rule"]:
        """The links of a chain; or this rule alone."""
        return (self,)

    @property
    def _has_plugin(self) -> bool:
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
        `weights` scale row k by n w_k / sum(w). `context` gives the round, the model and the server's data.
        """
        if updates.ndim != 2 or updates.shape[1] == 0:
            raise InputError(f"updates must be a (clients, parameters) matrix, not of shape {tuple(updates.shape)}")
        given = context or self._round_context
        self.check(len(updates) + given.broken)
        rows = updates.detach() if updates.dtype == torch.float64 else updates.detach().float()
        ids = list(range(len(rows))) if ids is None else [int(client) for client in ids]
        order, scales = _order(ids, len(rows)), None if weights is None else _scales(weights, len(rows))
        known = given.of_rows(len(rows), ids, weights=scales)
        if order is not None:
            rows, known = rows[order], known.reordered(order)
        if self._has_plugin:
            # Hedgerow's own rules notice in a pass that they make anyway.
            require_finite(rows)
        with self._drawing(given, rows.device):
            step = self.take_step(*inputs_for(self, rows, known, dict(self._rule_state)))
        update, trust = _as_aggregate(self, step[:-1]) if self._has_plugin else step[:2]
        state = step[-1]
        if tuple(update.shape) != rows.shape[1:] or len(trust) != len(rows):
            raise InputError(
                f"{self.name} must give an update of shape ({rows.shape[1]},) and a trust for each of {len(rows)} "
                f"rows, not {tuple(update.shape)} and {len(trust)}"
            )
        if updates.is_floating_point():
            update = update.to(updates.dtype)
        return Step(update, trust if order is None else trust[np.argsort(order)], state, getattr(step, "reasons", None))

    def _drawing(self, context: RoundContext, device: torch.device) -> AbstractContextManager[object]:
        """Key the global generators for a plugin: by the round, or on a bare matrix by the number of the call."""
        if self._key is None or not self._has_plugin:
            return nullcontext()
        number = context.round
        if context is _BARE_MATRIX:
            number = vars(self)["_calls"] = self._calls + 1
        return globals_seeded(stream(self.key, Purpose.PLUGIN_RULE, 0, number), device)

    def aggregate(
        self, updates: Tensor, *, ids: Sequence[int] | None = None, weights: Sequence[float] | Tensor | None = None
    ) -> Aggregate:
        """`propose` and `adopt_state` in one: the result, and the trust in each row."""
        step = self.propose(updates, ids=ids, weights=weights)
        self.adopt_state(step.state)
        return step.aggregate

    def __call__(self, updates: Any, *, ids: Sequence[int] | None = None, weights: Any = None) -> Any:
        """The aggregated update: a tensor for a tensor, a NumPy array for a NumPy array."""
        if isinstance(updates, np.ndarray):
            return self(torch.from_numpy(np.array(updates)), ids=ids, weights=weights).numpy()
        return self.aggregate(updates, ids=ids, weights=weights).update


def inputs_for(rule: Rule, updates: Tensor, context: RoundContext, state: State) -> tuple[Tensor, RoundContext, State]:
    """What a step takes: the rows weighted, and for a plugin, copies of the model and the state."""
    if plugin_classes(type(rule)):
        model = None if context.model is None else context.model.to(updates, copy=True)
        context, state = replace(context, model=model), copied(state)
    return updates if rule.takes_weights else context.weigh(updates), context, state


def _as_aggregate(rule: Rule, result: Any) -> Aggregate:
    """A plugin's update and trust, with the trust as shares."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
        raise InputError(f"{rule.name} must give its update as a tensor, and then a trust for each row")
    trust = np.asarray(result[1].detach().cpu() if isinstance(result[1], Tensor) else result[1], float)
    if trust.ndim != 1 or (trust < 0).any():
        raise InputError(f"{rule.name} must give a trust for each row, and none may be negative")
    return Aggregate(result[0], trust if np.isclose(trust.sum(), 1) else quotient(trust, trust.sum()))


@adapter
def _adapted_step(rule: Rule, updates: Tensor, context: RoundContext, state: State) -> Step:
    with undoing(rule, context) as left:
        update, trust = _as_aggregate(rule, rule.reduce_named(updates, context.ids))
    return Step(update, trust, left)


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
