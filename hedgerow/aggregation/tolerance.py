"""How many attackers a federation is built to withstand, and how many replies a round then needs."""

from hedgerow.strategies.rule import Rule


def majority(clients: int) -> int:
    return clients // 2 + 1


def fewest_replies(rule: Rule, quorum: int) -> int:
    return max(quorum, rule.fewest_clients(rule.f or 0))


def assumed_attackers(rule: Rule, clients: int) -> int:
    """The f for a round of this many clients, where nobody gave one. It is 0 if the rule can withstand none.

    It is the largest that leaves the rule enough replies when all f stay silent, which is under a third. A federation
    too small for that still withstands one attacker if it can, and then needs nearly every reply.
    """
    if rule.linear:
        return 0
    for f in range((clients - 1) // 3, 0, -1):
        if rule.fewest_clients(f) <= clients - f:
            return f
    return int(clients >= max(rule.fewest_clients(1), 3))


def describe_choice(rule: Rule, clients: int, quorum: int) -> str:
    """What to tell the operator about a rule whose f came from `assumed_attackers`."""
    count = f"{clients} client{'s' * (clients != 1)}"
    if not rule.robust:
        return f"This federation has no defence: a few clients can steer {rule.name}."
    if not rule.f:
        return (
            f"This federation has no defence: {rule.name} needs {max(rule.fewest_clients(1), 3)} clients in a round "
            f"to withstand one attacker, and it has {count}."
        )
    return (
        f"Chose f = {rule.f} for {count}: {rule.name} withstands that many attackers, and a round needs "
        f"{fewest_replies(rule, quorum)} usable replies. Set f to change it."
    )


def defends(rule: Rule) -> bool:
    return bool(rule.f) and rule.robust
