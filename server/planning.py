"""A run's settings turned into its parts, with every check that can be made before training."""

import logging
from functools import partial

from hedgerow.aggregation.tolerance import assumed_attackers, defends, describe_choice, majority
from hedgerow.algorithms import make_algorithm
from hedgerow.algorithms.stages import make_stages
from hedgerow.attacks import Scene, make_attack
from hedgerow.attacks.adversary import Adversary
from hedgerow.common.devices import choose_device
from hedgerow.common.errors import InputError
from hedgerow.common.user_code import load_plugins
from hedgerow.experiment.config import Config
from hedgerow.experiment.participation import attackers_of, chance_of_more, likely_most
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.shares import check_source, dataset_of, seated_users
from hedgerow.experiment.waiting import check_waiting
from hedgerow.models.building import build
from hedgerow.models.state import ModelState
from hedgerow.observers import make_observers
from hedgerow.server.memory import check_memory
from hedgerow.strategies import Rule, make_rule
from hedgerow.strategies.chain import build_rule
from hedgerow.tasks import PARTITIONS
from hedgerow.training.losses import training_objective
from hedgerow.training.metrics import metrics_of
from hedgerow.training.precision import warn_if_emulated

log = logging.getLogger(__name__)

MAX_NETWORK_CLIENTS = 100_000


def make_plan(config: Config, *, deployed: bool = False, secret: int | None = None) -> Plan:
    """`deployed` is a server for clients that it did not start: with no attack set, it cannot assume that f = 0.

    The rule draws from the `secret` if there is one, and otherwise from the run's seed.
    """
    load_plugins(config.plugins)
    dataset, attack = dataset_of(config), make_attack(config.attack, config.seed)
    # Names are checked before any data is prepared.
    PARTITIONS.build(config.partition)
    build_rule(config.strategy, f=0)
    make_observers(config.observers)
    device, algorithm = choose_device(config.device), make_algorithm(config.algorithm)
    algorithm.check(config, deployed)
    algorithm.check_training(config)
    if not deployed:
        warn_if_emulated(config.precision, device)
    if not config.natural and (config.users or not config.clients):
        raise InputError(f"{'users' if config.users else 'clients = 0, for every user,'} needs partition = natural")
    check_source(dataset, config, deployed)
    _check_validation(config)
    if config.natural:
        config = config.model_copy(update={"clients": len(seated_users(dataset, config)[1])})
    attackers = attackers_of(config)
    _check_counts(config, config.byzantine if config.same_f else len(attackers))
    expected = config.byzantine if config.same_f else None if deployed and not attack else len(attackers)
    rule = _rule(config, expected, config.seed if secret is None else secret)
    if config.trusted_data and not rule.trusted_samples:
        log.warning("%s uses no samples on the server, so trusted_data has no effect.", rule.name)
    state = ModelState(build(config.model, dataset, config.seed), dataset, device)
    stages = make_stages(config, algorithm, state.layout, device)
    if config.privacy_noise and config.weighted:
        raise InputError("private clients withhold their sample counts; set weighted to false")
    training_objective(config, dataset)
    metrics_of(config.metrics, dataset)
    attack = attack if attackers else None
    colluding, rate = config.knowledge == "colluding", partial(algorithm.server_rate, config)
    adversary = Adversary(attack, attackers, colluding, state.layout, rate)
    plan = Plan(config, dataset, state, rule, adversary, stages, deployed)
    if attack:
        attack.check(Scene(config.per_round, max(len(attackers) * config.per_round // config.clients, 1), rule))
        attack.check_batch(*dataset.batch(dataset.blank(2)), dataset.class_count)
    check_waiting(plan, algorithm.aggregates)
    check_memory(plan, algorithm)
    return plan


def _check_validation(config: Config) -> None:
    if config.evaluate_on == "both" and config.stop_at_target:
        raise InputError("stop_at_target would let the test samples steer a validated run; unset it")
    by_clients = ("test", "validation") if config.natural else ("test",)
    if config.evaluation == "clients" and config.evaluate_on not in by_clients:
        raise InputError(f"evaluate_on = {config.evaluate_on} needs evaluation = server, which has those samples")


def _check_counts(config: Config, attackers: int) -> None:
    if attackers >= config.clients:
        raise InputError(
            f"byzantine = {attackers} leaves none of the {config.clients} clients honest; try --attack none"
        )
    if (config.quorum or 0) > config.per_round:
        raise InputError(f"quorum = {config.quorum} is more than the {config.per_round} clients in a round")
    if config.engine != "local" and config.clients > MAX_NETWORK_CLIENTS:
        raise InputError(f"{config.engine} serves at most {MAX_NETWORK_CLIENTS:,} clients; set clients or users")


def _rule(config: Config, attackers: int | None, seed: int) -> Rule:
    """`attackers` is None where nobody knows how many there are."""
    f, probe = config.f, build_rule(config.strategy, 0)
    chooses = f is None and attackers is None and build_rule(config.strategy, 1).f != probe.f
    if chooses:
        f = assumed_attackers(probe, config.per_round)
    elif f is None and attackers is not None:
        f = likely_most(config, attackers)
        while f and config.per_round < min(config.clients, probe.fewest_clients(f)):
            f -= 1
    rule = make_rule(config.strategy, f, seed)
    rule.check(config.per_round)
    if chooses:
        told = describe_choice(rule, config.per_round, config.quorum or majority(config.per_round))
        log.log(logging.INFO if defends(rule) else logging.WARNING, "%s", told)
    if attackers and config.attack != "none" and config.per_round < config.clients:
        withstood = (rule.f or 0) if rule.fewest_clients(1) > 1 else 0
        chance = chance_of_more(config, attackers, withstood)
        log.log(
            logging.WARNING if withstood and chance > 0.01 else logging.INFO,
            "A draw of %d from %d clients has a %.3g%% chance of more than f = %d attackers: about %.1f of %d rounds.",
            *(config.per_round, config.clients, 100 * chance, withstood, chance * config.rounds, config.rounds),
        )
    return rule
