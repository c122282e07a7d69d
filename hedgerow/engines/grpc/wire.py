"""Flower's gRPC stream protocol, `FlowerService.Join`.

Flower has deprecated this stream. Its names are used here and nowhere else, and are the same in flwr 1.12 to 1.42.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flwr.proto import transport_pb2
from google.protobuf.message import DecodeError

from hedgerow.common import protocol

SERVICE = "flwr.proto.FlowerService"
METHOD = "Join"
# One request and its answer, for `hedgerow check`. An older server would give a seat to a check that called `Join`.
CHECK = "Check"
DISMISS = "dismiss"

# In a greeting and in its answer: what this end can do that older ones cannot.
BEATS = "beats"
RENEWS = "renews"
# In queries: the server's offer of a renewal, the client's signing request, and what comes of it.
RENEW = "renew"
SIGNING_REQUEST = "signing-request"
CERTIFICATE = "certificate"
AUTHORITY = "authority"
# In the answer to a check.
RELEASE = "release"

_pb: Any = transport_pb2
_KEYS = "keys"
_FIELDS = {protocol.TRAIN: "fit", protocol.EVALUATE: "evaluate", protocol.QUERY: "get_properties"}
_SCALAR_FIELDS = {bool: "bool", int: "sint64", float: "double", str: "string", bytes: "bytes"}
_FAILED = 3  # The stream's codes name only missing methods, so any failure is sent as this one.

FAREWELL: bytes = _pb.ServerMessage(reconnect_ins={}).SerializeToString()
# Either end may send these, as liveness.py explains. They are an empty message, and an empty `get_parameters`.
BEAT = b""
NOTICE: bytes = _pb.ServerMessage(get_parameters_ins={}).SerializeToString()


@dataclass
class Request:
    kind: str
    arrays: dict[str, bytes] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)


@dataclass
class Response:
    tensors: Sequence[bytes] = ()
    """In the order of the request's arrays."""
    values: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def encode_request(request: Request) -> bytes:
    if request.kind == DISMISS:
        return FAREWELL
    message = _pb.ServerMessage()
    body = getattr(message, f"{_FIELDS[request.kind]}_ins")
    body.SetInParent()
    _put_scalars(body.config, request.config)
    if request.kind != protocol.QUERY:
        body.parameters.tensor_type = "numpy.ndarray"
        body.parameters.tensors.extend(request.arrays.values())
        body.config[_KEYS].string = json.dumps(list(request.arrays))
    return message.SerializeToString()


def decode_request(content: bytes) -> Request:
    message = _pb.ServerMessage.FromString(content)
    if message.HasField("reconnect_ins"):
        return Request(DISMISS)
    kind = {f"{name}_ins": kind for kind, name in _FIELDS.items()}[message.WhichOneof("msg")]
    body = getattr(message, message.WhichOneof("msg"))
    config = _get_scalars(body.config)
    if kind == protocol.QUERY:
        return Request(kind, config=config)
    return Request(kind, dict(zip(json.loads(config.pop(_KEYS)), body.parameters.tensors, strict=True)), config)


def encode_response(kind: str, response: Response) -> bytes:
    message = _pb.ClientMessage()
    body = getattr(message, f"{_FIELDS[kind]}_res")
    body.SetInParent()
    values = dict(response.values)
    if response.error is not None:
        body.status.code, body.status.message = _FAILED, response.error
    if kind != protocol.QUERY:
        body.num_examples = values.pop(protocol.SAMPLES, 0)
    if kind == protocol.TRAIN:
        body.parameters.tensors.extend(response.tensors)
    _put_scalars(body.properties if kind == protocol.QUERY else body.metrics, values)
    return message.SerializeToString()


def decode_response(kind: str, content: bytes) -> Response:
    """Never raises: whatever is wrong with the bytes becomes the response's error."""
    try:
        message = _pb.ClientMessage.FromString(content)
    except DecodeError:
        return Response(error="its reply is not a Flower message")
    if message.WhichOneof("msg") != f"{_FIELDS[kind]}_res":
        return Response(error="its reply answers another kind of request")
    body = getattr(message, message.WhichOneof("msg"))
    if body.status.code:
        return Response(error=body.status.message)
    if kind == protocol.QUERY:
        return Response(values=_get_scalars(body.properties))
    values = _get_scalars(body.metrics) | {protocol.SAMPLES: body.num_examples}
    if kind == protocol.EVALUATE:
        return Response(values={protocol.LOSS: body.loss} | values)
    return Response(body.parameters.tensors, values)


def _put_scalars(target: Any, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        setattr(target[key], _SCALAR_FIELDS[type(value)], value)


def _get_scalars(source: Any) -> dict[str, Any]:
    return {key: getattr(scalar, name) for key, scalar in source.items() if (name := scalar.WhichOneof("scalar"))}
