"""Compression for the clients of an ordinary Flower app."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MessageType, RecordDict
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Status

from hedgerow.aggregation.trail import mark_of, rebuilt
from hedgerow.common.errors import InputError
from hedgerow.numerics import one_bit

from .arrays import arrays_in, values_of
from .clients import taking_context
from .envelope import KEY, LACKS_MODEL, MOVED, SAME, Envelope, Large, joined, large_in, opened, parted, sealed
from .replies import says_delta


def compressed(client: Any, *, initial: Any = None) -> Any:
    """`client`, for a strategy that is protected with `compression="auto"`. With any other it is unchanged.

    It keeps the server's last model in its context's state. Make it the outermost wrapper, as in
    `compressed(private(app, ...))`.

    Args:
        client: A `ClientApp`, a `client_fn`, a `NumPyClient` or a `Client`.
        initial: The server's first model, if this node can load or build the very same: a state dict, a list of NumPy
            arrays or an `ArrayRecord`. That spares the first download. If it differs, the server's is sent.

    Examples:
        >>> from flwr.clientapp import ClientApp
        >>> isinstance(compressed(ClientApp()), ClientApp)
        True
    """
    try:
        first = large_in((initial if isinstance(initial, ArrayRecord) else ArrayRecord(initial or [])).values())
    except (TypeError, ValueError):
        raise InputError("initial must be a state dict, a list of NumPy arrays or an ArrayRecord") from None
    if isinstance(client, ClientApp):
        return _App(client, first)
    if isinstance(client, Client | NumPyClient):
        return _Client(client.to_client(), RecordDict(), first)
    if isinstance(client, type) or not callable(client):
        raise InputError(f"expected a ClientApp, a client_fn, a NumPyClient or a Client, not {client!r}")
    build = taking_context(client)

    def client_fn(context: Context) -> Client:
        return _Client(build(context).to_client(), context.state, first)

    return client_fn


class _Visit:
    """One request. `arrays` are what the app is to see, or None if this node cannot rebuild them."""

    def __init__(self, sent: Mapping[str, Array], state: RecordDict, first: Large) -> None:
        own, self.envelope = opened(sent)
        self.arrays: dict[str, Array] | None = own
        self.keys, self.model = list(own), Large()
        if self.envelope is None:
            return
        if markers := {place: a.data for place, a in enumerate(own.values()) if a.data in (MOVED, SAME)}:
            stored = state.array_records.get(KEY)
            held = {int(place): values_of(array) for place, array in stored.items()} if stored else first
            self.model = _caught_up(held, markers, self.envelope)
            self.arrays = own | {self.keys[p]: Array(array) for p, array in self.model.items()} if self.model else None
        else:
            self.model = large_in(own.values())
        if self.arrays:
            # Copies, since an app may empty the arrays of its request.
            state[KEY] = ArrayRecord({str(place): copy.copy(self.arrays[self.keys[place]]) for place in self.model})

    def reply(self, trained: Mapping[str, Array], is_delta: bool = False) -> dict[str, Array]:
        if self.envelope is None:
            return dict(trained)
        starts, changes = {self.keys[place]: array for place, array in self.model.items()}, Large()
        for place, (key, array) in enumerate(trained.items()):
            if key in starts and (values := values_of(array)).shape == starts[key].shape and values.dtype.kind == "f":
                with np.errstate(all="ignore"):
                    changes[place] = values if is_delta else values - starts[key]
        moved = {place: change for place, change in changes.items() if change.any()}
        code = one_bit.encode(joined(moved.values()), self.envelope.rotation).numpy().tobytes() if moved else b""
        return sealed(trained, {place: MOVED if place in moved else SAME for place in changes}, Envelope(code))


def _caught_up(held: Large, markers: Mapping[int, bytes], envelope: Envelope) -> Large:
    """Nothing if the steps do not lead from what is held to the server's model."""
    held = dict(sorted(held.items()))
    if held.keys() != markers.keys():
        return {}
    if mark_of(joined(held.values())) == envelope.mark:
        return held
    places = [place for place, marker in markers.items() if marker == MOVED]
    start = joined(held[place] for place in places)
    try:
        held |= parted(rebuilt(start, mark_of(start), envelope.body)[0], held, places)
    except ValueError:
        return {}
    return held if mark_of(joined(held.values())) == envelope.mark else {}


class _App(ClientApp):
    def __init__(self, app: ClientApp, first: Large) -> None:
        super().__init__()
        self.app, self.first = app, first
        # The wrapped app answers every message, so a handler that is added later must be its own.
        for decorator in ("train", "evaluate", "query", "lifespan"):
            setattr(self, decorator, getattr(app, decorator))

    def __call__(self, message: Message, context: Context) -> Message:
        records = message.content.array_records
        if (name := next((name for name, record in records.items() if opened(record)[1]), None)) is None:
            return self.app(message, context)
        if (visit := _Visit(records[name], context.state, self.first)).arrays is None:
            if name in ("fitins.parameters", "evaluateins.parameters"):
                # The older API's server forgets who sent an error, and remembers who sent a status.
                return ClientApp(lambda context: _Client(Client(), RecordDict(), {}))(message, context)
            return Message(Error(0, LACKS_MODEL), reply_to=message)
        message.content = RecordDict({**message.content, name: ArrayRecord(visit.arrays)})
        reply = self.app(message, context)
        if message.metadata.message_type.partition(".")[0] == MessageType.TRAIN and reply.has_content():
            for name, record in list(reply.content.array_records.items())[:1]:
                short = ArrayRecord(visit.reply(record, says_delta(reply.content)))
                reply.content = RecordDict({**reply.content, name: short})
        return reply


class _Client(Client):
    def __init__(self, client: Client, state: RecordDict, first: Large) -> None:
        self.client, self.state, self.first = client, state, first

    def get_properties(self, ins: Any) -> Any:
        return self.client.get_properties(ins)

    def get_parameters(self, ins: Any) -> Any:
        return self.client.get_parameters(ins)

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        lacking = EvaluateRes(Status(Code.EVALUATE_NOT_IMPLEMENTED, LACKS_MODEL), 0.0, 0, {})
        return self._call(self.client.evaluate, ins)[1] or lacking

    def fit(self, ins: FitIns) -> FitRes:
        visit, result = self._call(self.client.fit, ins)
        if result is None:
            return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, LACKS_MODEL), Parameters([], ""), 0, {})
        return with_arrays(result, visit.reply(arrays_in(result.parameters)))

    def _call(self, method: Callable[[Any], Any], ins: FitIns | EvaluateIns) -> tuple[_Visit, Any]:
        visit = _Visit(arrays_in(ins.parameters), self.state, self.first)
        return visit, None if visit.arrays is None else method(with_arrays(ins, visit.arrays))


def with_arrays(holder: Any, arrays: Mapping[str, Array]) -> Any:
    """A copy of the older API's instructions or result."""
    return replace(holder, parameters=replace(holder.parameters, tensors=[array.data for array in arrays.values()]))
