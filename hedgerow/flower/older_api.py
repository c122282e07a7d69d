"""`protect` for the strategies of `flwr.server.strategy`. These classes are mixed into the strategy's own."""

# pyright: reportAttributeAccessIssue=false
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, MessageType
from flwr.common import Code, EvaluateRes, FitRes, GetParametersIns, Parameters

from hedgerow.aggregation.form import Reply
from hedgerow.aggregation.screener import Screener, sample_count
from hedgerow.aggregation.stages import Malformed
from hedgerow.common.errors import InputError, excerpt

from .arrays import NUMPY, arrays_in
from .compressing_proxies import Compressing
from .flat import first_model
from .metrics import Outline, outline_of, require_usual
from .protection import Average, Protected, Protection
from .replies import read_arrays
from .wrappers import flower_classes, planned_rounds

AGGREGATE = "aggregate_fit"

# A strategy is not told the server's timeout, so asking for the first model has its own.
_CONNECT_SECONDS = 60
_REPLY_SECONDS = 600

Fits = list[tuple[Any, FitRes]]
"""Each client's proxy, and its result."""
Aggregated = tuple[Parameters | None, dict[str, Any]]


class Screened(Protected):
    """Runs before the strategy's own methods."""

    def initialize_parameters(self, client_manager: Any) -> Parameters | None:
        parameters = super().initialize_parameters(client_manager)
        if parameters is not None or self.protection.rule.linear:
            return parameters
        return _ask_for_first_model(self.protection, client_manager)

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: Any) -> Any:
        protection = self.protection
        if server_round == 1:
            protection.begin_run(None)
        server_round = protection.start_round(server_round, _decoded(protection, parameters))
        requests = super().configure_fit(server_round, parameters, client_manager)
        protection.expect(MessageType.TRAIN, len(requests), client_manager.num_available())
        return requests

    def aggregate_fit(self, server_round: int, results: Fits, failures: list[Any]) -> Aggregated:
        protection, is_last = self.protection, server_round == planned_rounds()
        server_round, protection.names = protection.numbered(server_round), {}
        fits = _received(protection, MessageType.TRAIN, results, failures)
        if protection.overridden:
            protection.admit(fits.read(partial(_read, protection)))
        if protection.overridden or getattr(protection.strategy, "fit_metrics_aggregation_fn", None):
            require_usual(fits.read(lambda pair: outline_of(pair[1].metrics, finite=False)))
        admitted = list(fits.kept.values())
        for node, (_, fit) in _by_node(protection, [pair for pair in failures if isinstance(pair, tuple)]).kept.items():
            fits.dropped[node] = f"error: {excerpt(fit.status.message)}"
        own = partial(super().aggregate_fit, server_round, admitted, [] if protection.wrapped else failures)
        aggregated = protection.run_round(server_round, fits, own)
        if is_last:
            protection.require_training()
        return aggregated

    def configure_evaluate(self, server_round: int, parameters: Parameters, client_manager: Any) -> Any:
        requests = super().configure_evaluate(self.protection.numbered(server_round), parameters, client_manager)
        self.protection.expect(MessageType.EVALUATE, len(requests), client_manager.num_available())
        return requests

    def aggregate_evaluate(self, server_round: int, results: list[tuple[Any, EvaluateRes]], failures: list[Any]) -> Any:
        protection, server_round = self.protection, self.protection.numbered(server_round)
        evaluations = _received(protection, MessageType.EVALUATE, results, failures)
        require_usual(evaluations.read(lambda pair: _outline(pair[1])))
        if not protection.can_report(server_round, evaluations):
            return None, {}
        return super().aggregate_evaluate(server_round, list(evaluations.kept.values()), failures)

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        return super().evaluate(self.protection.numbered(server_round), parameters)


class InPlaceOfFedAvg:
    """Takes the place of `FedAvg.aggregate_fit`."""

    def aggregate_fit(self, server_round: int, results: Fits, failures: list[Any]) -> Aggregated:
        arrays, used, is_flowers = _average(self.protection, server_round, results)
        if arrays is None or (failures and not self.accept_failures):
            return None, {}
        if is_flowers:
            return super().aggregate_fit(server_round, used, failures)
        combine = self.fit_metrics_aggregation_fn
        metrics = combine([(fit.num_examples, fit.metrics) for _, fit in used]) if combine else {}
        return _encoded(self.protection, arrays), metrics


class BeforeOwnAverage:
    """Puts the rule's aggregate in every result, so that any average that the strategy takes gives it back."""

    def aggregate_fit(self, server_round: int, results: Fits, failures: list[Any]) -> Aggregated:
        arrays, used, is_flowers = _average(self.protection, server_round, results)
        if arrays is None:
            return None, {}
        if "FedAvgM" in flower_classes(self) and self.momentum_vector is None:
            server_round = 1  # It starts its momentum in round 1 only, and that round may have been skipped.
        if not is_flowers:
            used = [(proxy, replace(fit, parameters=_encoded(self.protection, arrays))) for proxy, fit in used]
        return super().aggregate_fit(server_round, used, failures)


class BeforeAverageLoss:
    """Puts the median loss in every result, so that any average that the strategy takes gives it back."""

    def aggregate_evaluate(self, server_round: int, results: list[tuple[Any, EvaluateRes]], failures: list[Any]) -> Any:
        if results and not self.protection.rule.linear:
            loss = float(np.median([float(result.loss) for _, result in results]))
            results = [(proxy, replace(result, loss=loss)) for proxy, result in results]
        return super().aggregate_evaluate(server_round, results, failures)


COMPRESSING = Compressing
LAST_BASES = ()
BEFORE_OTHER_AVERAGES = {"aggregate_evaluate": BeforeAverageLoss}


def on_record(function: Callable[[Any], Any]) -> Callable[[ArrayRecord], Any]:
    """In this API, `server_update` and `server_loss` take a list of NumPy arrays, and the first returns one."""

    def call(record: ArrayRecord) -> Any:
        result = function(record.to_numpy_ndarrays())
        return ArrayRecord(result) if isinstance(result, list) else result

    return call


def _average(protection: Protection, server_round: int, results: Fits) -> Average:
    return protection.average(server_round, _by_node(protection, results), partial(_read, protection))


def _received(protection: Protection, kind: str, results: list[Any], failures: list[Any]) -> Screener[tuple[Any, Any]]:
    """Flower's workflows do not count a silent node as a failure, and an app may aggregate without configuring."""
    received = _by_node(protection, results)
    protection.expect(kind, max(protection.asked[kind], len(received.kept) + len(failures)))
    return received


def _ask_for_first_model(protection: Protection, client_manager: Any) -> Parameters:
    """From as many nodes as a round would ask. Flower would take one node's model, whatever it held."""
    strategy, choices = protection.strategy, protection.choices
    client_manager.sample(1, max(getattr(strategy, name, 1) for name in ("min_available_clients", "min_fit_clients")))
    client_manager.wait_for(choices.needed(MessageType.TRAIN, 1), _CONNECT_SECONDS)
    count = connected = client_manager.num_available()
    if hasattr(strategy, "num_fit_clients"):
        count = strategy.num_fit_clients(connected)[0]
    choices.note(MessageType.TRAIN, count, connected)
    needed = choices.needed(MessageType.TRAIN, count)
    proxies = client_manager.sample(min(max(count, needed), connected))

    def read(asked: tuple[Any, Any]) -> Reply:
        if error := asked[1].exception():
            raise Malformed(f"error: {excerpt(error)}")
        # To Flower, a client with no `get_parameters` has an empty model.
        answer = asked[1].result()
        return read_arrays(_decoded(protection, answer.parameters) if answer.status.code == Code.OK else {})

    with ThreadPoolExecutor() as pool:
        asked = [(p, pool.submit(p.get_parameters, GetParametersIns({}), _REPLY_SECONDS, 0)) for p in proxies]
    replies = Screener(dict(sorted(_by_node(protection, asked).kept.items()))).read(read)
    form, dropped = protection.fit_to_form(replies), replies.dropped
    if len(usable := replies.kept.values()) < needed:
        example = "".join(f" (node {protection.names[node]}: {dropped[node]})" for node in list(dropped)[:1])
        raise InputError(
            f"the first model needs {needed} usable replies, and {len(proxies)} nodes gave {len(usable)}{example}; "
            "give the strategy initial_parameters, or raise its min_available_clients"
        )
    return _encoded(protection, first_model(form, usable))


def _by_node(protection: Protection, results: list[tuple[Any, Any]]) -> Screener[tuple[Any, Any]]:
    """A rule knows each client by a number, which must be the same in every round."""
    numbered: dict[int, tuple[Any, Any]] = {}
    for proxy, result in results:
        name = str(proxy.cid)
        hashed = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "big")
        node = int(name) if name.isdecimal() and int(name) < 2**64 and str(int(name)) == name else hashed
        numbered[node], protection.names[node] = (proxy, result), proxy.cid
    return Screener(numbered)


def _read(protection: Protection, result: tuple[Any, FitRes]) -> Reply:
    return read_arrays(_decoded(protection, result[1].parameters), result[1].num_examples)


def _outline(result: EvaluateRes) -> Outline:
    sample_count(result.num_examples)
    return outline_of(result.metrics, finite=True, under=("metrics",)) | outline_of({"loss": result.loss}, finite=True)


def _decoded(protection: Protection, parameters: Parameters) -> dict[str, Array]:
    if "FedAvgAndroid" not in flower_classes(protection.strategy):
        return arrays_in(parameters)
    try:
        return dict(ArrayRecord(protection.strategy.parameters_to_ndarrays(parameters)))
    except ValueError:
        raise Malformed("its bytes are not float32 values") from None


def _encoded(protection: Protection, arrays: dict[str, Array]) -> Parameters:
    if "FedAvgAndroid" not in flower_classes(protection.strategy):
        return Parameters([array.data for array in arrays.values()], NUMPY)
    return protection.strategy.ndarrays_to_parameters([array.numpy() for array in arrays.values()])
