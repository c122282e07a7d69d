"""Wrapping a Flower client of any kind around an `Alteration`."""

import copy
import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MessageType, RecordDict
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Status

from hedgerow.common import protocol
from hedgerow.common.errors import InputError
from hedgerow.common.secrecy import WITHHELD, withholding_errors

from .alteration import Alteration, Arrays, Training, round_in, values_in
from .arrays import arrays_in
from .replies import says_delta

log = logging.getLogger(__name__)

# How Flower carries the older API's empty list of arrays in a message.
_NO_ARRAYS = "_empty"


def in_simulation() -> bool:
    """Flower's Simulation Runtime runs each client in a Ray actor. Nothing that a server sends can feign that."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())


def wrap(client: Any, alteration: Alteration, node: int = 0, *, discreet: bool = False) -> Any:
    """A `ClientApp` gives a `ClientApp`, and a `client_fn` a `client_fn`.

    A `NumPyClient` or `Client` object gives a `Client`. It has no context, so it is taken for partition `node`.
    A `discreet` client logs the text of each failure, and sends a fixed one.
    """
    if isinstance(client, ClientApp):
        return _App(client, alteration, discreet)
    if isinstance(client, Client | NumPyClient):
        context = Context(0, node, {"partition-id": node}, RecordDict(), {})
        return _Client(client.to_client(), alteration, context, None, discreet)
    if isinstance(client, type) or not callable(client):
        raise InputError(f"expected a ClientApp, a client_fn, a NumPyClient or a Client, not {client!r}")
    build = taking_context(client)

    def client_fn(context: Context) -> Client:
        with _guard(discreet):
            return _Client(build(context).to_client(), alteration, context, build, discreet)

    return client_fn


def taking_context(client_fn: Callable[[Any], Any]) -> Callable[[Context], Any]:
    """Flower still accepts `client_fn(cid: str)`, and tells it apart in this way."""
    first = next(iter(inspect.signature(client_fn).parameters.values()), None)
    if first and (first.name == "cid" or first.annotation is str):
        return lambda context: client_fn(str(context.node_config.get("partition-id", context.node_id)))
    return client_fn


def _guard(discreet: bool) -> AbstractContextManager[None]:
    return withholding_errors() if discreet else nullcontext()


class _App(ClientApp):
    def __init__(self, app: ClientApp, alteration: Alteration, discreet: bool) -> None:
        super().__init__()
        self.app, self.alteration, self.discreet = app, alteration, discreet
        # The wrapped app answers every message, so a handler that is added later must be its own.
        for decorator in ("train", "evaluate", "query", "lifespan"):
            setattr(self, decorator, getattr(app, decorator))

    def __call__(self, message: Message, context: Context) -> Message:
        if not self.alteration.applies(context):
            return self.app(message, context)
        with _guard(self.discreet):
            return self._altered(message, context)

    def _altered(self, message: Message, context: Context) -> Message:
        self.alteration.check(kind := message.metadata.message_type.partition(".")[0], context)
        # Copied first, because an app may empty its request.
        request = copy.deepcopy(message)
        reply = self.app(message, context)
        if not reply.has_content():
            if self.discreet:
                log.error("kept from the server: %s", reply.error.reason)
                reply.error = Error(reply.error.code, WITHHELD)
            return reply
        content = reply.content
        if kind == MessageType.TRAIN and (stored := _all_arrays(content)):
            number = round_in(*request.content.config_records.values(), {protocol.ROUND: request.metadata.group_id})
            training = Training(context, number, lambda other: self._train(request, other))
            sent = values_in(_all_arrays(request.content))
            sent = {key: np.zeros_like(array) for key, array in sent.items()} if says_delta(content) else sent
            altered = self.alteration.altered(training, sent, stored)
            for place, (name, record) in enumerate(list(content.array_records.items())):
                content[name] = ArrayRecord({key: altered.get(_named(place, key), a) for key, a in record.items()})
        self.alteration.filter(kind, content)
        return reply

    def _train(self, request: Message, context: Context) -> Arrays:
        return values_in(_all_arrays(self.app(copy.deepcopy(request), context).content))


def _all_arrays(content: RecordDict) -> dict[str, Array]:
    records = enumerate(content.array_records.values())
    return {_named(place, key): a for place, record in records for key, a in record.items() if key != _NO_ARRAYS}


def _named(place: int, key: str) -> str:
    return f"{place}/{key}" if place else key


class _Client(Client):
    def __init__(
        self, client: Client, alteration: Alteration, context: Context, client_fn: Any, discreet: bool
    ) -> None:
        self.client, self.alteration, self.node, self.client_fn = client, alteration, context, client_fn
        self.applies, self.discreet = alteration.applies(context), discreet

    def _call(self, method: str, kind: str, instructions: Any) -> Any:
        if self.applies:
            self.alteration.check(kind, self.node)
        return getattr(self.client, method)(instructions)

    def get_properties(self, ins: Any) -> Any:
        return self._call("get_properties", "get_properties", ins)

    def get_parameters(self, ins: Any) -> Any:
        return self._call("get_parameters", "get_parameters", ins)

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        if self.applies:
            self.alteration.check_loss()
        with _guard(self.discreet):
            return self._reported(self._call("evaluate", MessageType.EVALUATE, ins))

    def fit(self, ins: FitIns) -> FitRes:
        with _guard(self.discreet):
            return self._reported(self._fit(ins))

    def _fit(self, ins: FitIns) -> FitRes:
        request = copy.deepcopy(ins)
        result = self._call("fit", MessageType.TRAIN, ins)
        if not self.applies or result.status.code != Code.OK:
            return replace(result, parameters=Parameters([], "")) if self.discreet else result

        def train_as(other: Context) -> Arrays:
            return values_in(arrays_in(self.client_fn(other).to_client().fit(copy.deepcopy(request)).parameters))

        training = Training(self.node, round_in(request.config), self.client_fn and train_as)
        altered = self.alteration.altered(
            training, values_in(arrays_in(request.parameters)), arrays_in(result.parameters)
        )
        parameters = replace(result.parameters, tensors=[array.data for array in altered.values()])
        return replace(result, parameters=parameters)

    def _reported(self, result: Any) -> Any:
        if not self.applies:
            return result
        if self.discreet:
            if result.status.code != Code.OK:
                log.error("kept from the server: %s", result.status.message)
            result = replace(result, status=Status(result.status.code, ""))
        count = self.alteration.report({protocol.SAMPLES: result.num_examples})[protocol.SAMPLES]
        return replace(result, num_examples=count, metrics=self.alteration.report(result.metrics))
