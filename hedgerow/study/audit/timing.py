"""A search over when to attack. A rule with a memory may trust a client that has behaved, or forgive one too soon."""

from collections.abc import Sequence
from dataclasses import replace

from hedgerow.experiment.plan import Plan

from .candidates import ABSENT, Candidate, is_built_in, usable
from .runs import Finding, Runs, worst_first

# Most rules catch this at once if it never rests, so its harm depends on its timing.
_CRUDE = Candidate("ipm:epsilon=10", "updates")
# The starts that are tried first, as parts of the run, and those to try beside whichever was the worst.
_BESIDE = {0.0: (0.25,), 0.5: (0.25, 0.7), 0.9: (0.7, 1.0)}


def search_timing(runs: Runs, plan: Plan, findings: Sequence[Finding]) -> list[Finding]:
    """The worst attack so far and a crude one start late or come in bursts, and the worst start is then moved."""
    ranked = (finding.candidate for finding in worst_first(findings))
    worst = next((one for one in ranked if one != ABSENT and is_built_in(one)), _CRUDE)
    worst, rounds = Candidate(worst.attack, worst.level), plan.config.rounds
    late = [*(replace(worst, start=start) for start in _BESIDE), replace(_CRUDE, start=0.9)]
    broken = usable(plan, [replace(worst, stop=0.5), worst.in_bursts(rounds), _CRUDE.in_bursts(rounds)])
    runs.queue("timing", broken)
    found = runs.run("timing", usable(plan, late))
    bests = [finding.candidate for finding in worst_first(found)[:1]]
    moved = [replace(best, start=start) for best in bests for start in _BESIDE[best.start]]
    return found + runs.run("timing", [*broken, *usable(plan, moved)])
