"""How many answers close a round."""

import logging
import math

from hedgerow.aggregation.tolerance import fewest_replies
from hedgerow.attacks.attack import terms_of
from hedgerow.common.errors import InputError

from .plan import Plan

log = logging.getLogger(__name__)


def share_of(clients: int, share: float) -> int:
    """Rounded up. In floating point, 0.7 of 10 is a little over 7."""
    return math.ceil(round(share * clients, 9))


def rounds_late(plan: Plan) -> int:
    """For how long the simulated attackers keep an update back."""
    return terms_of(plan.attack).late if plan.attack else 0


def check_waiting(plan: Plan, aggregates: bool) -> None:
    config = plan.config
    if config.arrivals_from and (plan.deployed or config.engine != "local"):
        raise InputError("arrivals_from replays a run on the local engine; set engine = local")
    if config.wait_for == 1:
        if config.arrivals_from or rounds_late(plan):
            needy = "arrivals_from" if config.arrivals_from else "an attack that is late"
            raise InputError(f"{needy} needs wait_for below 1, since a round otherwise waits for everyone")
        return
    if not aggregates:
        raise InputError(f"{config.algorithm} aggregates no updates, so wait_for does not apply to it")
    asked_for, fewest = share_of(config.per_round, config.wait_for), fewest_replies(plan.rule, plan.quorum)
    if fewest > asked_for or asked_for == config.per_round:
        why = f", as f = {plan.rule.f or 0} and the quorum need {fewest} usable replies" * (fewest > asked_for)
        log.warning(
            "With wait_for = %g, a round waits for %d of its %d clients%s.",
            *(config.wait_for, max(asked_for, fewest), config.per_round, why),
        )
