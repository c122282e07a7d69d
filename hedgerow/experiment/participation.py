"""Who attacks, and who is drawn for each round."""

from collections.abc import Collection, Sequence

from hedgerow.common.randomness import Purpose, stream

from .config import Config

# The default f covers this share of the draws.
_COVERAGE = 0.99


def attackers_of(config: Config) -> Collection[int]:
    count = 0 if config.attack == "none" else config.byzantine
    if config.placement == "first" or count > config.clients:
        return range(count)
    return frozenset(stream(config.seed, Purpose.ATTACKERS).choice(config.clients, count, replace=False).tolist())


def drawn(config: Config, round_number: int) -> Sequence[int]:
    """In order of id. The cost does not depend on how many clients there are."""
    if config.per_round == config.clients:
        return range(config.clients)
    random = stream(config.seed, Purpose.SAMPLING, 0, round_number)
    return sorted(random.choice(config.clients, config.per_round, replace=False).tolist())


def chance_of_more(config: Config, attackers: int, f: int) -> float:
    """That a round draws more than f of the attackers."""
    if config.per_round == config.clients or not attackers:
        return float(attackers > f)
    from scipy.stats import hypergeom

    return float(hypergeom.sf(f, config.clients, attackers, config.per_round))


def likely_most(config: Config, attackers: int) -> int:
    """The fewest attackers that nearly no round exceeds."""
    return next(f for f in range(attackers + 1) if chance_of_more(config, attackers, f) <= 1 - _COVERAGE)
