"""What an attacker who knows the rule can work out, with no effect on the rule itself."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from hedgerow.common.attributes import copied_attributes, replace_attributes
from hedgerow.strategies.chain import PreAggregator
from hedgerow.strategies.five_debts import FiveDebts
from hedgerow.strategies.hooks import is_adapted
from hedgerow.strategies.mean import Mean
from hedgerow.strategies.momentum import Momentum
from hedgerow.strategies.rule import Rule, inputs_for


def detached(rule: Rule, like: Rule | None = None) -> Rule:
    """A copy that shares nothing which a step could write to. It is in the same round as `like`, if that is given."""
    copy = rule.in_round((like or rule)._round_context)
    for part in copy.parts:
        if is_adapted(part):
            replace_attributes(part, copied_attributes(part, "_round_context"))
    return copy


def afresh(rule: Rule) -> Rule:
    """A copy in the same round that remembers no earlier one."""
    copy = rule.in_round(rule._round_context)
    for part in copy.parts:
        if is_adapted(part):
            replace_attributes(part, vars(part._remade()) | {"_round_context": part._round_context, "_key": part._key})
        else:
            part.adopt_state({})
    return copy


def perceive(rule: Rule, updates: Tensor, ids: Sequence[int]) -> Tensor:
    """The rows that the rule would judge these clients by, such as their running averages."""
    first = rule.parts[0]
    return first.momenta(updates, ids, first._rule_state) if isinstance(first, Momentum) else updates


def disguise(rule: Rule, wanted: Tensor, client: int) -> None:
    """The inverse of `perceive`: turn a row, in place, into the update from this client that is perceived so."""
    if isinstance(first := rule.parts[0], Momentum):
        first.invert(wanted, client, first._rule_state)


def trial(rule: Rule, rows: Tensor, ids: Sequence[int]) -> Tensor:
    """The update that these perceived rows would give."""
    *links, last = (*rule.parts, Mean()) if isinstance(rule.parts[-1], PreAggregator) else rule.parts
    context = rule._round_context.of_rows(len(rows), ids)
    for link in links:
        if isinstance(link, PreAggregator) and not isinstance(link, Momentum):
            rows = link.prepare_step(*inputs_for(link, rows, context, dict(link._rule_state)))[0].rows
            context = context.of_rows(len(rows), ids[: len(rows)])
    if isinstance(last, FiveDebts):
        # Its whole step would want the model's own coordinates, which a search may have left.
        return last.clipped_mean(rows, context.ids, last._rule_state).update
    return last.take_step(*inputs_for(last, rows, context, dict(last._rule_state))).update


def clipping_radius(rule: Rule, lengths: np.ndarray) -> float | None:
    """The least length to which the rule's links would clip updates of these lengths, if any of them says."""
    radii = []
    for part in rule.parts:
        if (radius_for := getattr(part, "clipping_radius_for", None)) and (radius := radius_for(lengths)) is not None:
            radii.append(radius)
            lengths = lengths.clip(max=radius)
    return min(radii, default=None)
