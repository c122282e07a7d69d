"""The typed settings of a run. docs/configuration.md explains each.

A setting is one line, with its type, its group, any traits and its bounds.
After adding one, run .ci/declare_settings.py.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError

from hedgerow.common.errors import InputError, excerpt, unknown
from hedgerow.common.limits import MAX_SPEC_LENGTH, within_limits
from hedgerow.common.spec import SCHEMA_SPECS

from .defaults import NATURAL, dataset_spec, defaults_for
from .groups import TABLES, Group, Trait, flatten
from .recommended import TODAY, resolved

S = TypeVar("S", bound="Training")
Seconds = Annotated[float, Field(gt=0, le=10**6)]
Rate = Annotated[float, Field(gt=0, le=10**6)]
ClassWeight = Annotated[float, Field(ge=1e-6, le=10**6)]
BALANCED = "balanced"
DATA, TRAINING, THREAT, DEFENCE, SERVER, EVALUATION, RUNTIME = Group
MAY_CHANGE, KEEPS_CASE, NOT_FOR_FLWR = Trait


def _word(text: str) -> str:
    """One of our names in any spelling; or a number or a `module:function`, as it is."""
    return text.strip().lower().replace("-", "_") if text.strip()[:1].isalpha() and ":" not in text else text


class Training(BaseModel):
    """The settings that a server sends to its clients."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    dataset: Annotated[str, DATA] = "digits"
    partition: Annotated[str, DATA] = "iid"
    clients: Annotated[int, DATA, Field(ge=0, le=10**7)] = 20
    users: Annotated[tuple[str, ...], DATA] = ()
    augment: Annotated[bool, DATA] = True
    data_version: Annotated[int, DATA, NOT_FOR_FLWR, Field(ge=1, le=2)] = 2

    model: Annotated[str, TRAINING, KEEPS_CASE] = "reference"
    algorithm: Annotated[str, TRAINING] = "fedavg"
    local_epochs: Annotated[int, TRAINING, Field(ge=0, le=10_000)] = 0
    local_steps: Annotated[int, TRAINING, Field(ge=1, le=100_000)] = 5
    batch_size: Annotated[int, TRAINING, Field(ge=1, le=65_536)] = 32
    batch_fraction: Annotated[float, TRAINING, Field(gt=0, le=1)] = 1.0
    gradient_limit: Annotated[float, TRAINING, Field(ge=0)] = 0.0
    optimiser: Annotated[str, TRAINING] = "sgd"
    weight_decay: Annotated[float, TRAINING, Field(ge=0, le=10**6)] = 0.0
    class_weights: Annotated[tuple[ClassWeight | Literal["balanced"], ...], TRAINING] = ()
    loss: Annotated[str, TRAINING, KEEPS_CASE] = ""
    precision: Annotated[Literal["float32", "bfloat16"], TRAINING] = "float32"
    skew_correction: Annotated[bool, TRAINING, NOT_FOR_FLWR] = False
    privacy_clip: Annotated[float, TRAINING, Field(ge=0, le=1e12)] = 0.0
    privacy_noise: Annotated[float, TRAINING, Field(ge=0, le=1e12)] = 0.0
    compression: Annotated[Literal["none", "auto"], TRAINING] = "none"

    stages: Annotated[str, DEFENCE] = ""

    metrics: Annotated[tuple[Annotated[str, Field(max_length=120)], ...], EVALUATION, Field(max_length=16)] = ()
    evaluate_on: Annotated[Literal["test", "validation", "both"], EVALUATION] = "test"
    validation_share: Annotated[float, EVALUATION, Field(gt=0, le=0.5)] = 0.1

    batching: Annotated[Literal["auto", "vmap", "loop", "sparse"], RUNTIME] = "auto"
    seed: Annotated[int, RUNTIME, Field(ge=0, lt=2**32)] = 0

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: Any) -> Any:
        field = cls.model_fields[info.field_name]
        if isinstance(value, bool) and bool not in (field.annotation, *get_args(field.annotation)):
            raise PydanticCustomError("boolean", "this setting is not a switch")
        # A schema has a limit of its own.
        unlimited = info.field_name in LISTS or (info.field_name == "dataset" and str(value).startswith(SCHEMA_SPECS))
        if isinstance(value, str) and len(value) > MAX_SPEC_LENGTH and not unlimited:
            raise PydanticCustomError("long", "the limit is {limit} characters", {"limit": MAX_SPEC_LENGTH})
        if "\0" in str(value):
            raise PydanticCustomError("null", "it holds a null character")
        if info.field_name in LISTS and not isinstance(value, list | tuple):
            value = [item.strip() for item in str(value).strip("[] ").split(",") if item.strip()]
        if info.field_name == "users":
            return [str(name) for name in cast(list[Any], value)]
        if info.field_name in ("metrics", "class_weights"):
            return [_word(item) if isinstance(item, str) else item for item in cast(list[Any], value)]
        if not isinstance(value, str) or KEEPS_CASE in field.metadata:
            return value
        # On an axis of a sweep, this names the row without any.
        if info.field_name == "stages" and value.strip().lower() == "none":
            return ""
        return dataset_spec(value.strip()) if info.field_name == "dataset" else value.strip().lower()

    @field_validator("*")
    @classmethod
    def _as_converted(cls, value: Any) -> Any:
        """Text may have become a huge integer."""
        try:
            return within_limits(value)
        except OverflowError as error:
            raise PydanticCustomError("limit", "{reason}", {"reason": str(error)}) from None

    @property
    def natural(self) -> bool:
        return self.partition == NATURAL

    @property
    def scored_split(self) -> Literal["test", "validation"]:
        """The samples behind `accuracy` and `loss`."""
        return "validation" if self.evaluate_on == "validation" else "test"

    @property
    def own_functions(self) -> dict[str, str]:
        """The loss and the metrics that are the user's code, with the setting that names each."""
        return {name: "metric" for name in self.metrics if ":" in name} | ({self.loss: "loss"} if self.loss else {})

    @classmethod
    def of(cls: type[S], values: Mapping[str, Any]) -> S:
        """Validate `values`, grouped or flat, with an error that names the first wrong one."""
        values = flatten(values.items(), GROUPS)
        for key, value in values.items():
            try:
                within_limits(value)
            except OverflowError as error:
                raise InputError(f"{excerpt(key, 60)} is not valid: {error}") from None
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                if key in TABLES:
                    raise InputError(f"{key} is a group of settings: write [{key}] or {key}.NAME=VALUE") from None
                if isinstance(values[key], Mapping):
                    raise unknown("group of settings", key, (group.value for group in Group)) from None
                raise unknown("setting", key, cls.model_fields) from None
            if problem["type"] == "literal_error":
                raise unknown(key, excerpt(values[key], 60), get_args(cls.model_fields[key].annotation)) from None
            raise InputError(f"{key} = {excerpt(values.get(key), 60)} is not valid: {problem['msg'].lower()}") from None


class Config(Training):
    """Every setting: those that clients receive, and those that stay on the server."""

    strategy: Annotated[str, DEFENCE] = TODAY
    f: Annotated[int | None, DEFENCE, Field(ge=0)] = None
    same_f: Annotated[bool, DEFENCE] = False
    weighted: Annotated[bool, DEFENCE] = False
    weight_cap: Annotated[float, DEFENCE, Field(ge=1)] = 5.0
    trusted_data: Annotated[str | None, DEFENCE, KEEPS_CASE] = None

    attack: Annotated[str, THREAT] = "ipm:epsilon=100"
    byzantine: Annotated[int, THREAT, Field(ge=0)] = 5
    placement: Annotated[Literal["first", "random"], THREAT] = "first"
    knowledge: Annotated[Literal["omniscient", "colluding"], THREAT] = "omniscient"

    rounds: Annotated[int, SERVER, Field(ge=1, le=10**7)] = 100
    clients_per_round: Annotated[int, SERVER, Field(ge=0)] = 0
    server_rate: Annotated[Rate, SERVER] = 1.0
    server_momentum: Annotated[float, SERVER, Field(ge=0, lt=1)] = 0.0
    quorum: Annotated[int | None, SERVER, Field(ge=1)] = None
    wait_for: Annotated[float, SERVER, Field(gt=0, le=1)] = 1.0
    slow_share: Annotated[float, SERVER, NOT_FOR_FLWR, Field(ge=0, le=1)] = 0.2
    slowdown: Annotated[float, SERVER, NOT_FOR_FLWR, Field(ge=1, le=10**6)] = 10.0
    arrivals_from: Annotated[str | None, SERVER, KEEPS_CASE, NOT_FOR_FLWR] = None

    start_from: Annotated[str | None, TRAINING, KEEPS_CASE] = None
    privacy_delta: Annotated[float, TRAINING, Field(gt=0, lt=1)] = 1e-5
    learning_rate: Annotated[Rate, TRAINING] = 0.1
    decay_after: Annotated[tuple[Annotated[int, Field(ge=1)], ...], TRAINING] = ()
    decay: Annotated[float, TRAINING, Field(gt=0, le=1)] = 0.5
    adapt_steps: Annotated[int, TRAINING, NOT_FOR_FLWR, Field(ge=1, le=100_000)] = 50
    local_rates: Annotated[tuple[Rate, ...], TRAINING, NOT_FOR_FLWR] = ()
    mocha_lambda: Annotated[Rate, TRAINING, NOT_FOR_FLWR] = 1.0
    mocha_relate_every: Annotated[int, TRAINING, NOT_FOR_FLWR, Field(ge=0)] = 10
    mocha_least_work: Annotated[float, TRAINING, NOT_FOR_FLWR, Field(ge=0, le=1)] = 0.1

    evaluation: Annotated[Literal["server", "clients"], EVALUATION] = "server"
    evaluate_every: Annotated[int, EVALUATION, Field(ge=1)] = 10
    hold_out_rounds: Annotated[int | None, EVALUATION, NOT_FOR_FLWR, Field(ge=1, le=10**7)] = None
    evaluate_clients: Annotated[int, EVALUATION, Field(ge=0)] = 0
    target_accuracy: Annotated[float | None, EVALUATION, Field(gt=0, le=1)] = None
    stop_at_target: Annotated[bool, EVALUATION] = False
    record_cosines: Annotated[bool, EVALUATION] = False

    plugins: Annotated[tuple[str, ...], RUNTIME] = ()
    # Left out of what is stored, so that one decision does not cover later changes.
    on_code_change: Annotated[Literal["stop", "restart", "continue"], RUNTIME, MAY_CHANGE, Field(exclude=True)] = "stop"
    observers: Annotated[tuple[str, ...], RUNTIME, MAY_CHANGE, KEEPS_CASE] = ()
    engine: Annotated[Literal["local", "grpc", "ray"], RUNTIME, NOT_FOR_FLWR] = "local"
    device: Annotated[str, RUNTIME, MAY_CHANGE] = "auto"
    threads: Annotated[int | None, RUNTIME, MAY_CHANGE, Field(ge=1, le=1024)] = None
    round_timeout: Annotated[Seconds, RUNTIME, MAY_CHANGE] = 600.0
    join_timeout: Annotated[Seconds, RUNTIME, MAY_CHANGE] = 300.0
    checkpoint_seconds: Annotated[float, RUNTIME, MAY_CHANGE, Field(ge=0)] = 5.0
    keep_checkpoints: Annotated[int | None, RUNTIME, MAY_CHANGE, Field(ge=0, le=10_000)] = None
    keep_megabytes: Annotated[float, RUNTIME, MAY_CHANGE, Field(gt=0)] = 1000.0
    evidence: Annotated[bool | None, RUNTIME, MAY_CHANGE] = None
    evidence_megabytes: Annotated[float, RUNTIME, MAY_CHANGE, Field(ge=0.001, le=10**7)] = 100.0
    ray_address: Annotated[str | None, RUNTIME, MAY_CHANGE, KEEPS_CASE, NOT_FOR_FLWR] = None
    client_cpus: Annotated[int, RUNTIME, MAY_CHANGE, NOT_FOR_FLWR, Field(ge=1, le=1024)] = 1
    client_gpus: Annotated[float | None, RUNTIME, MAY_CHANGE, NOT_FOR_FLWR, Field(ge=0)] = None

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return resolved(defaults_for(given) | given, TODAY)

    @property
    def per_round(self) -> int:
        return min(self.clients_per_round or self.clients, self.clients)

    def evaluates(self, round_number: int) -> bool:
        return round_number % self.evaluate_every == 0 or round_number in (self.rounds, self.hold_out_rounds)

    @property
    def training(self) -> Training:
        return Training.of({key: getattr(self, key) for key in Training.model_fields})

    def rate(self, round_number: int) -> float:
        return self.learning_rate * self.decay ** sum(round_number > last for last in self.decay_after)

    def values(self) -> dict[str, Any]:
        """Every setting that has a value, as TOML and JSON hold them."""
        return self.model_dump(mode="json", exclude_none=True)

    def differences(self, other: "Config") -> list[str]:
        """The settings that would make a run under `other` a different experiment."""
        keys = [key for key in Config.model_fields if key not in OPERATIONAL]
        pairs = ((key, getattr(self, key), getattr(other, key)) for key in keys)
        changed = ((key, repr(old), repr(new)) for key, old, new in pairs if old != new)
        # Such as a schema, which is too long to quote.
        return [
            f"{key} has changed" if len(old) > 300 else f"{key} was {old} and is now {new}" for key, old, new in changed
        ]


def settings_with(mark: Group | Trait) -> list[str]:
    return [key for key, field in Config.model_fields.items() if mark in field.metadata]


GROUPS = {key: group for group in Group for key in settings_with(group)}
OPERATIONAL = frozenset(settings_with(MAY_CHANGE))
# The settings whose value is itself a list.
LISTS = tuple(key for key, field in Config.model_fields.items() if get_origin(field.annotation) is tuple)
