"""Training under a plugin's algorithm or attack, which may draw from the global generators."""

from collections.abc import Callable

from hedgerow.common.randomness import Purpose, globals_seeded, stream

from .work import LocalWork


def train_keyed(train: Callable[[LocalWork], None], work: LocalWork, client: int) -> bool:
    """Train with the generators keyed by `client`, who is the first of the work's.

    If several clients shared those draws, their updates would depend on the cohort, and so on the engine. The work is
    then undone and the result is False: they must train one by one. A plugin that draws nothing keeps its speed.
    """
    # Clients with no memory share one zero.
    memory = work.memory.clone() if len(work.memory) > 1 and work.memory.stride(0) else None
    source = stream(work.settings.seed, Purpose.PLUGIN_TRAINING, client, work.round)
    with globals_seeded(source, work.weights.device) as has_drawn:
        work._follow(train)
        if len(work.memory) == 1 or not has_drawn():
            return True
    if memory is not None:
        work.memory.copy_(memory)
    return False
