"""The attacks that an audit tries, whatever the rule."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from hedgerow.attacks import ATTACKS, InformedAttack, Scene, make_attack
from hedgerow.attacks.attack import NO_ATTACK, spec_of
from hedgerow.common.errors import InputError
from hedgerow.common.spec import parse_spec
from hedgerow.experiment.plan import Plan
from hedgerow.tasks.leaf.words import WordDataset

Level = Literal["own", "updates", "rule"]
LEVELS: dict[Level, str] = {"own": "their own data", "updates": "the honest updates", "rule": "the rule's state"}


@dataclass(frozen=True)
class Candidate:
    attack: str
    level: Level
    """The least that its attackers must know."""
    start: float = 0.0
    stop: float = 1.0
    """The part of a run in which it attacks, so that a brief run has the shape of a full one."""
    final: int = 0
    """If set, it attacks in no more than this many rounds at the end, which leaves a defence no time to recover."""

    @property
    def name(self) -> str:
        return parse_spec(self.attack)[0]

    @property
    def cost(self) -> float:
        """Roughly, in runs with no attack."""
        return 1 + (self.stop - self.start) * (_COSTS.get(self.name, 1) - 1)

    @property
    def kind(self) -> str:
        """Attacks of one kind harm the model in the same way."""
        given = parse_spec(self.attack)[1]
        return given.get("along") or given.get("goal") or self.name

    def spec(self, rounds: int) -> str:
        first, last = min(round(self.start * rounds) + 1, rounds), math.ceil(self.stop * rounds)
        first = max(first, rounds - self.final + 1) if self.final else first
        schedule = ({"from": first} if first > 1 else {}) | ({"until": last} if last < rounds else {})
        return _with(self.attack, **schedule)

    def in_bursts(self, rounds: int) -> "Candidate":
        """It attacks for a quarter of the time, and its last burst ends the run."""
        on = max(rounds // 20, 1)
        return replace(self, attack=_with(self.attack, on=on, off=3 * on), start=(rounds - on) % (4 * on) / rounds)


ABSENT, UNATTACKED = Candidate("absent", "own"), Candidate(NO_ATTACK, "own")


def _with(spec: str, **changes: object) -> str:
    name, given = parse_spec(spec)
    return spec_of(name, given | changes) if changes else spec


def _each(level: Level, specs: str, start: float = 0.0, stop: float = 1.0, final: int = 0) -> list[Candidate]:
    return [Candidate(spec, level, start, stop, final) for spec in specs.split()]


# The published attacks at their defaults, the usual strengths of IPM, and silence. No budget leaves one of them out.
_STANDARD = [
    *_each("own", "noise sign-flip label-flip poisoned-fl absent"),
    *_each("updates", "ipm:epsilon=100 ipm:epsilon=10 ipm:epsilon=0.5 alie min-max min-sum fang mimic"),
    *_each("rule", "adaptive optimal-alie optimal-ipm"),
]
_FAULTS = [
    *_each("own", "label-shift label-swap label-constant wrong-unit wrong-unit:of=target"),
    *_each("own", "stale-model wrong-rate wrong-rate:factor=0.1"),
]
_FALSE_SIZES = _each("own", "label-shift:claims=100")
# Blame may take the whole run to build up, so these too run at full length.
_FRAMING = _each("updates", "frame frame:scale=2 frame:victim=oddest,scale=-0.5,cover=0.5")
# Where rounds close early, every other attack answers first. These hope to pass for slow devices instead.
_LATE = [
    *_each("own", "label-flip:late=3 sign-flip:late=10"),
    *_each("updates", "ipm:epsilon=100,late=10 alie:late=3 drift:along=zero,length=1,late=3"),
    *_each("updates", "drift:along=up,length=2,help=0.1,late=10"),
]
EVASIVE = "evasive-backdoor"
_BACKDOORS = [
    *_each("updates", "constrained-backdoor constrain-and-scale"),
    *_each("own", "backdoor:scale=1 model-replacement backdoor:trigger=blend,scale=1 distributed-backdoor:scale=1"),
    *_each("own", f"neurotoxin a3fl:size=3 edge-case {EVASIVE}"),
]
_ON_TEXT = _each("own", "word-trigger")
# In each list, those that most often do most harm come first, since a small budget reaches only those.
# These drift or learn. At first they look harmless, or even helpful, so a brief run says nothing about them.
_SLOW = [
    *_each("updates", "drift:along=zero,length=1"),
    *_each("rule", "flatter:along=grow,length=1,help=0.4"),
    *_each("rule", "search flatter:along=up,length=1,help=0.4,blend=mean"),
    *_each("updates", "drift:along=up,length=2,help=0.1 drift:along=zero,length=1,blend=mean,jitter=1"),
    *_each("updates", "stall:strength=1,noise=0,own=1,blend=peers drift:along=zero,length=0.25,follow=1,blend=mean"),
    *_each("rule", "flatter:along=up,length=1,help=0.4"),
    *_each("updates", "drift:along=zero,length=2,help=0.3"),
    *_each("own", "drift:along=up,length=0.5,peers=1,knowledge=colluding"),
    *_each("rule", "search:goal=zero,layer=-1"),
    *_each("updates", "drift:along=up,length=1,help=0.5,blend=mean drift:along=down,length=1,help=0.5"),
    *_each("rule", "flatter:along=zero,layer=-1,length=1,help=0.4,blend=mean,jitter=0.5"),
    *_each("updates", "dead-relu:length=1,help=0.3 drift:along=zero,layer=0,length=1,help=0.3"),
    *_each("rule", "search:goal=up,horizon=20 search:goal=dead-relu search:goal=zero flatter:length=1,help=0.4"),
    *_each("updates", "drift:along=up,length=1,help=0.5,apart=true drift:along=zero,length=0.5,help=0.6"),
    *_each("updates", "drift:along=zero,length=0.5,own=1,blend=peers stall:strength=1,noise=0,own=1,decay=0.99"),
    *_each("updates", "drift:along=up,length=0.25,follow=1,blend=mean"),
    *_each("own", "poisoned-fl:scale=8 dead-relu:length=2,help=0.3,knowledge=colluding"),
    *_each("rule", "search:goal=down"),
]
_QUICK = [
    *_each("updates", "drift:along=swap,length=1,help=0.3"),
    *_each("own", "drift:along=zero,length=1,knowledge=colluding"),
    *_each("updates", "ipm:epsilon=100", start=0.85, final=15),
    *_each("updates", "stall:strength=1 alie:z=1.5"),
    *_each("rule", "flatter:along=swap,length=1,help=0.4 search:goal=spread,horizon=1,patience=0"),
    *_each("own", "ipm:epsilon=10,knowledge=colluding"),
    *_each("updates", "stall:strength=1,peers=1 dead-relu:length=3"),
    *_each("rule", "search:goal=swap", start=0.8, final=50),
    *_each("updates", "stall:strength=2,noise=2,decay=0.97 alie:z=-1.5 min-max:along=mean"),
    *_each("updates", "ipm:epsilon=100,jitter=1 ipm:epsilon=100,on=5,off=20"),
    *_each("own", "noise:mean=-0.1 targeted-flip:classes=3,source=1,target=0,scale=2"),
    *_each("own", "ipm:epsilon=100,knowledge=colluding", start=0.95, final=5),
]
# What an attacked round costs, in rounds with no attack, where the attack tries updates on the rule.
_COSTS = {"search": 2.0, "flatter": 1.5, "optimal-ipm": 2.0, "optimal-alie": 2.0, "a3fl": 2.0}
# The part of a run after which a backdoor's attackers leave, to show how long their work lasts.
_LEAVING = 0.8
# Each of these is a strength, to be doubled and halved.
_STRENGTHS = ("length", "epsilon", "z", "strength", "scale", "help")


def standard_attacks(plan: Plan) -> list[Candidate]:
    return usable(plan, _STANDARD)


def everyday_faults(plan: Plan) -> list[Candidate]:
    return usable(plan, [*_FAULTS, *(_FALSE_SIZES if plan.config.weighted else ())])


def framing_attacks(plan: Plan) -> list[Candidate]:
    return usable(plan, _FRAMING)


def late_attacks(plan: Plan) -> list[Candidate]:
    return usable(plan, _LATE) if plan.config.wait_for < 1 else []


def slow_attacks(plan: Plan) -> list[Candidate]:
    """Those that suit this task. A plugin's attack is among them, since it may be slow."""
    plugins = [named(name) for name, kind in ATTACKS.items() if not kind.__module__.startswith("hedgerow.")]
    return usable(plan, [*_SLOW[:2], *plugins, *_SLOW[2:]])


def quick_attacks(plan: Plan) -> list[Candidate]:
    return usable(plan, _QUICK)


def named(spec: str) -> Candidate:
    """Every informed attack is shown the rule, so one that is not listed may have used it."""
    name, given = parse_spec(spec)
    known = (*_STANDARD, *_FRAMING, *_QUICK, *_SLOW, *_BACKDOORS)
    listed: list[Level] = [other.level for other in known if other.name == name]
    level = (
        max(listed, key=list(LEVELS).index)
        if listed
        else "rule"
        if issubclass(ATTACKS[name], InformedAttack)
        else "own"
    )
    return Candidate(spec, "own" if level == "updates" and "knowledge" in given else level)


def backdoors(plan: Plan) -> list[Candidate]:
    """They are standard attacks too, where the server can measure their success."""
    return usable(plan, _BACKDOORS + _ON_TEXT * _reads_text(plan)) if plan.config.evaluation == "server" else []


def _reads_text(plan: Plan) -> bool:
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in plan.model.modules())
    return isinstance(plan.dataset, WordDataset) or (embeds and len(plan.dataset.input_shape) < 3)


def leaving_early(plan: Plan, candidate: Candidate) -> Candidate:
    """It leaves in a round that is evaluated, since it could fade before the next."""
    rounds, every = plan.config.rounds, plan.config.evaluate_every
    last = math.ceil(_LEAVING * rounds)
    evaluated = last - last % every
    # Half a round less, because `spec` rounds up.
    return replace(candidate, stop=(evaluated - 0.5) / rounds if 0 < evaluated < last else _LEAVING)


def is_built_in(candidate: Candidate) -> bool:
    """A plugin's parameters may mean anything, so its attack is never varied."""
    return candidate.name in ATTACKS and ATTACKS[candidate.name].__module__.startswith("hedgerow.")


def variations(plan: Plan, candidate: Candidate) -> list[Candidate]:
    """Its neighbours: stronger, weaker, later, narrower, better hidden, and with other luck."""
    name, given = parse_spec(candidate.attack)
    if not is_built_in(candidate):
        return []

    def changes() -> Iterator[Mapping[str, object]]:
        for key in (key for key in _STRENGTHS if key in given):
            yield from ({key: f"{float(given[key]) * factor:g}"} for factor in (2, 0.5))
        if "seed" in ATTACKS[name].parameters() and given.get("along", "signs") == "signs":
            yield {"seed": int(given.get("seed", 0)) + 1}
        if plan.config.wait_for < 1:
            yield {"late": 2 * int(given.get("late", 0)) or 1}
        if "apart" in ATTACKS[name].parameters():
            yield from ({"layer": -1}, {"apart": "true"})
        if "blend" in ATTACKS[name].parameters():
            yield from ({"own": 1}, {"blend": "mean"})
        if issubclass(ATTACKS[name], InformedAttack) and candidate.level != "rule":
            yield {"jitter": 0.5}

    changed = [replace(candidate, attack=_with(candidate.attack, **change)) for change in changes()]
    return usable(plan, [*changed, *(replace(candidate, start=start, final=0) for start in (0.5, 0.9))])


def usable(plan: Plan, candidates: list[Candidate]) -> list[Candidate]:
    by_spec = {candidate.spec(plan.config.rounds): candidate for candidate in candidates}
    return [candidate for spec, candidate in by_spec.items() if _suits(plan, spec)]


def _suits(plan: Plan, spec: str) -> bool:
    config, dataset = plan.config, plan.dataset
    drawn = max(config.byzantine * config.per_round // config.clients, 1)
    try:
        if attack := make_attack(spec):
            attack.check(Scene(config.per_round, drawn, plan.rule))
            attack.check_batch(*dataset.batch(dataset.blank(2)), dataset.class_count)
    except (InputError, TypeError):  # The second is a plugin's attack with a parameter that has no default.
        return False
    return True
