"""The rules that `recommended` and `validated` named in release 0.2.0, for the states that were saved then."""

import copy
from collections.abc import Mapping

from torch import Tensor

from hedgerow.strategies.agreement_filter import AgreementFilter
from hedgerow.strategies.chain import Chain
from hedgerow.strategies.rule import Rule
from hedgerow.strategies.server_gains import ServerGains
from hedgerow.strategies.steering_filter import SteeringFilter
from hedgerow.strategies.validated import Validated

# Today's rule, the earlier one, and an entry that only the earlier one's state has.
_EARLIER = {AgreementFilter: (SteeringFilter, "debts.ids"), Validated: (ServerGains, "paths")}


def as_stored(rule: Rule, state: Mapping[str, Tensor]) -> Rule:
    """The rule that saved this state: `rule` itself, or its forerunner with the same arguments."""
    *steps, last = rule.parts
    kind, entry = _EARLIER.get(type(last), (None, ""))
    if kind is None or (f"{len(steps)}.{entry}" if steps else entry) not in state:
        return rule
    earlier = kind(**{name: getattr(last, name) for name in kind.parameters()})
    stored = Chain(steps=[copy.copy(step) for step in steps], last=earlier, f=rule.f) if steps else earlier
    vars(stored)["_key"] = vars(earlier)["_key"] = rule._key
    return stored
