"""What the server sends a networked client, and how it reads the update that comes back."""

from collections.abc import Mapping
from functools import partial

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from torch import Tensor

from hedgerow.aggregation.form import Form, Reply
from hedgerow.aggregation.origin import Origin
from hedgerow.aggregation.screener import Screener, sample_count, screen
from hedgerow.aggregation.stages import Malformed
from hedgerow.aggregation.trail import mark_of
from hedgerow.aggregation.updates import Updates
from hedgerow.common import protocol
from hedgerow.common.errors import excerpt
from hedgerow.common.tensors import pack, unpack, vector_bytes, vector_of
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.trusted_rows import ClientSettings
from hedgerow.flower.messages import Answer
from hedgerow.flower.metrics import is_finite
from hedgerow.flower.replies import content_of, metrics_of, read_content
from hedgerow.models.state import Values
from hedgerow.server.rounds import Assignment
from hedgerow.server.site_scores import Report

# Room beside the numbers for each array's name and header, and for the reply's metrics.
_ARRAY_OVERHEAD = 256
_REPLY_OVERHEAD = 4096
# What an attacker may hand back of an attack's memory: this many vectors of the model's size, and a mebibyte.
_ATTACK_VECTORS = 16
# The user's own metrics may add 256 numbers to the usual scores, each with a name of up to 160 characters.
_MOST_METRICS, _METRIC_BYTES = 300, 200


def settings_text(plan: Plan) -> str:
    """Defaults are left out, so that an older client can join a run that uses nothing new."""
    every_class = bool(plan.withheld) and plan.needs_every_class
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
    if plan.stages.compresses:
        config[protocol.MARK] = mark_of(values.weights[: plan.layout.trained])
        if len(running := values.weights[plan.layout.trained :]):
            config[protocol.RUNNING] = vector_bytes(running)
    return RecordDict({protocol.ARRAYS: ArrayRecord(arrays), protocol.CONFIG: config})


def extended(request: RecordDict, extra: Mapping[str, bytes | int]) -> RecordDict:
    if not extra:
        return request
    return RecordDict({**request, protocol.CONFIG: ConfigRecord({**request.config_records[protocol.CONFIG], **extra})})


def largest_reply(plan: Plan) -> int:
    """In bytes."""
    layout, watched = plan.layout, plan.state.watched
    size = plan.stages.update_bytes + _ARRAY_OVERHEAD * len(layout.slots) + _REPLY_OVERHEAD
    size += sum(tensor.nbytes + len(key) + _ARRAY_OVERHEAD for key, tensor in watched.items())
    size += 4 * plan.stages.memory_size + _MOST_METRICS * _METRIC_BYTES * bool(plan.config.metrics)
    return size + (4 * layout.size * _ATTACK_VECTORS + 2**20 if plan.attack and plan.attack.takes_turns else 0)


def attachment(answer: Answer | None, key: str) -> object:
    config = answer.get(protocol.CONFIG) if isinstance(answer, RecordDict) else None
    return config.get(key) if isinstance(config, ConfigRecord) else None


def screen_updates(
    answers: Mapping[int, Answer | None], plan: Plan, assignment: Assignment, *, consume: bool = False
) -> Updates:
    """The well-formed answers to an assignment, with their statistics and memories, on the plan's device.

    `consume` empties the answers, so that each update is freed as its row is written.
    """
    contents = Screener(answers).read(content_of)
    replies, reports = contents.read(_read_payload if plan.stages.encodes else read_content), contents.read(read_report)
    statistics = contents.read(lambda content: _statistics(content, plan))
    memories = contents.read(lambda content: _memory(content, plan)).kept if plan.stages.memory_size else {}
    for content in contents.replies.values() if consume else ():
        content.clear()
    layout, version, weights = plan.layout.on_the_wire, assignment.round, assignment.values.weights
    model = layout.arrays(weights)
    origins = {version: Origin(Form.of_model(model), model, layout)}
    decode = partial(plan.decode, weights=weights) if plan.stages.encodes else None
    updates = screen(replies, origins, dict.fromkeys(answers, version), decode)
    updates.matrix, updates.memories = updates.matrix.to(plan.device), memories
    updates.metrics = {client: metrics for client, (_, metrics) in reports.kept.items()}
    updates.statistics = {client: own for client, own in statistics.kept.items() if own}
    return updates


def read_report(content: RecordDict) -> Report:
    """The claimed sample count, if any, and the finite scalar metrics."""
    claims = metrics_of(content)
    samples = sample_count(claims.pop(protocol.SAMPLES, None), whole=True)
    scalars = [(key, float(value)) for key, value in claims.items() if not isinstance(value, list) and is_finite(value)]
    return None if samples is None else int(samples), dict(scalars[:_MOST_METRICS])


def _read_payload(content: RecordDict) -> Reply:
    return Reply({}, read_report(content)[0], payload=attachment(content, protocol.PAYLOAD))


def _statistics(content: RecordDict, plan: Plan) -> dict[str, Tensor]:
    packed = attachment(content, protocol.STATISTICS)
    try:
        statistics = {} if packed is None else unpack(packed, plan.device)
    except ValueError as error:
        raise Malformed(f"its statistics are unreadable: {error}") from None
    if (misfit := plan.state.misfit(statistics)) is not None:
        raise Malformed(f"its statistic {excerpt(misfit, 40)!r} does not fit the model")
    return statistics


def _memory(content: RecordDict, plan: Plan) -> Tensor:
    if (memory := vector_of(attachment(content, protocol.MEMORY), plan.stages.memory_size, plan.device)) is None:
        raise Malformed("its memory for the algorithm is missing or of another size")
    return memory
