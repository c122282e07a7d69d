"""What the server sends a networked client, and how it reads the update that comes back."""

from collections.abc import Mapping, Sequence

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from torch import Tensor

from hedgerow.aggregation.updates import Updates
from hedgerow.algorithms import make_algorithm
from hedgerow.common import protocol
from hedgerow.common.errors import excerpt
from hedgerow.common.tensors import pack, unpack, vector_of
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.trusted_rows import ClientSettings
from hedgerow.flower.screening import Answer, screen
from hedgerow.models.state import Values

# Room beside the numbers for each array's name and header, and for the reply's metrics.
_ARRAY_OVERHEAD = 256
_REPLY_OVERHEAD = 4096
# What an attacker may hand back of an attack's memory: this many vectors of the model's size, and a mebibyte.
_ATTACK_VECTORS = 16


def settings_text(plan: Plan) -> str:
    """Defaults are left out, so that an older client can join a run that uses nothing new."""
    every_class = bool(plan.withheld) and plan.rule.needs_every_class
    settings = ClientSettings(**dict(plan.config.training), withheld=plan.withheld, every_class=every_class)
    return settings.model_dump_json(exclude_defaults=True)


def briefing(plan: Plan) -> dict[str, str]:
    """What a client needs to load its data, and to check it."""
    digest = plan.dataset.preparation
    return {protocol.SETTINGS: settings_text(plan)} | ({protocol.PREPARATION: digest} if digest else {})


def request(plan: Plan, round_number: int, values: Values) -> RecordDict:
    arrays = {key: Array(array) for key, array in plan.layout.on_the_wire.arrays(values.weights).items()}
    config = ConfigRecord({protocol.PROTOCOL: protocol.VERSION, **briefing(plan)})
    config.update({protocol.ROUND: round_number, protocol.LEARNING_RATE: plan.config.rate(round_number)})
    if plan.state.constants_digest:
        config[protocol.CONSTANTS_DIGEST] = plan.state.constants_digest
    if values.statistics:
        config[protocol.STATISTICS] = pack(values.statistics)
    return RecordDict({protocol.ARRAYS: ArrayRecord(arrays), protocol.CONFIG: config})


def extended(request: RecordDict, extra: Mapping[str, bytes | int]) -> RecordDict:
    if not extra:
        return request
    return RecordDict({**request, protocol.CONFIG: ConfigRecord({**request.config_records[protocol.CONFIG], **extra})})


def largest_reply(plan: Plan) -> int:
    """In bytes."""
    layout, watched = plan.layout, plan.state.watched
    size = 4 * layout.size + _ARRAY_OVERHEAD * len(layout.slots) + _REPLY_OVERHEAD
    size += sum(tensor.nbytes + len(key) + _ARRAY_OVERHEAD for key, tensor in watched.items())
    size += 4 * layout.trained * make_algorithm(plan.config.algorithm).remembers_clients
    return size + (4 * layout.size * _ATTACK_VECTORS + 2**20 if plan.attack and plan.attack.takes_turns else 0)


def attachment(answer: Answer | None, key: str) -> object:
    return answer.config_records.get(protocol.CONFIG, {}).get(key) if isinstance(answer, RecordDict) else None


def screen_updates(
    answers: Mapping[int, Sequence[Answer]], plan: Plan, weights: Tensor, *, consume: bool = False
) -> Updates:
    """The well-formed replies, with their statistics and memories, on the plan's device."""
    layout = plan.layout.on_the_wire
    updates, malformed = screen(answers, layout.arrays(weights), layout, consume=consume), {}
    updates.matrix = updates.matrix.to(plan.device)
    remembers = make_algorithm(plan.config.algorithm).remembers_clients
    for client in updates.ids:
        statistics, memory = (attachment(answers[client][0], key) for key in (protocol.STATISTICS, protocol.MEMORY))
        try:
            if statistics is not None:
                updates.statistics[client] = _statistics(statistics, plan)
            if remembers:
                updates.memories[client] = _memory(memory, plan)
        except ValueError as error:
            malformed[client] = str(error)
    return updates.without(malformed)


def _statistics(content: object, plan: Plan) -> dict[str, Tensor]:
    try:
        statistics = unpack(content, plan.device)
    except ValueError as error:
        raise ValueError(f"its statistics are unreadable: {error}") from None
    if (misfit := plan.state.misfit(statistics)) is not None:
        raise ValueError(f"its statistic {excerpt(misfit, 40)!r} does not fit the model")
    return statistics


def _memory(content: object, plan: Plan) -> Tensor:
    if (memory := vector_of(content, plan.layout.trained, plan.device)) is None:
        raise ValueError("its memory for the algorithm is missing or of another size")
    return memory
