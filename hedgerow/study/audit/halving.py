"""Spending a budget: many attacks briefly, the harmful ones for longer, and the worst at full length."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, zip_longest

from hedgerow.algorithms import make_algorithm
from hedgerow.experiment.plan import Plan

from .candidates import Candidate, variations
from .runs import Finding, Runs, worst_first

# Each stage's share of the budget. What one leaves goes to the runs at full length.
_SEEDED, _BRIEF, _SLOW, _LONGER = 0.15, 0.2, 0.27, 0.08
# A shorter run than this part of the whole, or than this many rounds, says little.
_SHORTEST_PART, _FEWEST_ROUNDS = 0.1, 5
_LONGER_PART = 0.35
_REFINEMENTS, _REFINED = 3, 4


def default_budget(plan: Plan) -> int:
    """Small federations are cheap enough for more."""
    config = plan.config
    steps = 1 if make_algorithm(config.algorithm).sends_gradients else 10 * config.local_epochs or config.local_steps
    work = config.rounds * config.per_round * steps * plan.layout.trained
    # A chain, or a memory of each client, can take as long as the training.
    least = 16 if len(plan.rule.parts) > 1 or plan.rule.rows_per_client else 20
    return min(max(int(4e9 / work), least), 100)


def cost_of(candidates: Sequence[Candidate]) -> float:
    return sum(candidate.cost for candidate in candidates)


def affordable(candidates: Sequence[Candidate], budget: float) -> list[Candidate]:
    """As many of the first as it pays for."""
    totals = accumulate(candidate.cost for candidate in candidates)
    return [candidate for candidate, total in zip(candidates, totals, strict=True) if total <= budget]


def search(
    runs: Runs,
    plan: Plan,
    standard: Sequence[Candidate],
    slow: Sequence[Candidate],
    quick: Sequence[Candidate],
    budget: float,
) -> list[Finding]:
    """The findings at full length, for about `budget` full runs. The standard attacks all run, beside that budget."""
    runs.queue("standard", standard)
    rounds, every = plan.config.rounds, [one for pair in zip_longest(quick, slow) for one in pair if one]
    brief = max(round(rounds * max(_BRIEF * budget / cost_of(quick), _SHORTEST_PART)), _FEWEST_ROUNDS)
    longer = max(round(_LONGER_PART * rounds), 2 * brief)
    if cost_of(every) <= budget or longer >= rounds:
        tried = affordable(every, budget) or every[:1]
        found = [*runs.run("full length", tried), *runs.run("standard", standard)]
        return _refined(runs, plan, found, budget - cost_of(tried))
    seeded = affordable(slow, _SEEDED * budget)
    slow = affordable(slow[len(seeded) :], _SLOW * budget * rounds / longer)
    quick = affordable(quick, _BRIEF * budget * rounds / brief) or quick[:1]
    runs.queue("full length", seeded)
    runs.queue("longer", slow, longer)
    leaders = _promising(runs.run("brief", quick, brief))
    promoted = affordable(leaders, _LONGER * budget * rounds / longer)
    ranked = list(dict.fromkeys([*_promising(runs.run("longer", [*promoted, *slow], longer)), *leaders]))
    budget -= cost_of(seeded) + (cost_of(quick) * brief + cost_of([*promoted, *slow]) * longer) / rounds
    # The worst runs whatever the budget, and so does one that needs the least knowledge.
    certain = [*ranked[:1], *[candidate for candidate in ranked if candidate.level == "own"][:1]]
    chosen = affordable(list(dict.fromkeys([*certain, *ranked])), budget)
    return runs.run("full length", list(dict.fromkeys([*standard, *seeded, *certain, *chosen])))


def _promising(findings: Sequence[Finding]) -> list[Candidate]:
    """The most harmful first, but a third of one kind waits for the other kinds, which may yet overtake it."""
    seen, ranked = Counter[str](), []
    for finding in worst_first(findings):
        seen[finding.candidate.kind] += 1
        ranked.append((seen[finding.candidate.kind] > 2, finding.candidate))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]


def _each_level_first(ranked: Sequence[Candidate]) -> list[Candidate]:
    firsts = {candidate.level: candidate for candidate in reversed(ranked)}.values()
    return sorted(ranked, key=lambda candidate: candidate not in firsts)


def _refined(runs: Runs, plan: Plan, findings: list[Finding], budget: float) -> list[Finding]:
    """What is left of the budget goes on neighbours of the worst attacks."""
    rounds = plan.config.rounds
    tried = {finding.config.attack for finding in findings} | runs.failures.keys()
    for left in range(_REFINEMENTS, 0, -1):
        leaders = _each_level_first(_promising(findings))[:_REFINED]
        near = {other.spec(rounds): other for leader in leaders for other in variations(plan, leader)}
        chosen = affordable([other for spec, other in near.items() if spec not in tried], budget / left)
        findings = findings + runs.run("refining", chosen)
        tried, budget = tried | {other.spec(rounds) for other in chosen}, budget - cost_of(chosen)
    return findings
