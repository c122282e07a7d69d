"""`protect` for the strategies of `flwr.server.strategy`. These classes are mixed into the strategy's own."""

# pyright: reportAttributeAccessIssue=false
import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, MessageType
from flwr.common import Code, EvaluateRes, FitRes, GetParametersIns, Parameters

from hedgerow.common.errors import InputError, excerpt

from .arrays import arrays_in
from .first_model import first_model
from .metrics import Outline, outline_of, usual_outline
from .protection import Average, Protected, Protection
from .replies import Reply, checked_weight
from .screening import Malformed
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
        server_round, dropped = protection.numbered(server_round), {}
        protection.names = {}
        fits = _by_node(protection, results)
        _count(protection, MessageType.TRAIN, len(fits) + len(failures))
        if protection.overridden:
            read, dropped = _each(fits, partial(_read, protection))
            dropped |= protection.admit(read)[1]
        if protection.overridden or getattr(protection.strategy, "fit_metrics_aggregation_fn", None):
            outlines = {n: outline_of(fit.metrics, finite=False) for n, (_, fit) in fits.items() if n not in dropped}
            dropped |= usual_outline(outlines)[1]
        admitted = [pair for node, pair in fits.items() if node not in dropped]
        for node, (_, fit) in _by_node(protection, [pair for pair in failures if isinstance(pair, tuple)]).items():
            dropped[node] = f"error: {excerpt(fit.status.message)}"
        own = partial(super().aggregate_fit, server_round, admitted, [] if protection.wrapped else failures)
        aggregated = protection.run_round(server_round, len(admitted), dropped, own)
        if is_last:
            protection.require_training()
        return aggregated

    def configure_evaluate(self, server_round: int, parameters: Parameters, client_manager: Any) -> Any:
        requests = super().configure_evaluate(self.protection.numbered(server_round), parameters, client_manager)
        self.protection.expect(MessageType.EVALUATE, len(requests), client_manager.num_available())
        return requests

    def aggregate_evaluate(self, server_round: int, results: list[tuple[Any, EvaluateRes]], failures: list[Any]) -> Any:
        def read(result: EvaluateRes) -> Outline:
            checked_weight(result.num_examples)
            metrics = outline_of(result.metrics, finite=True, under=("metrics",))
            return metrics | outline_of({"loss": result.loss}, finite=True)

        protection = self.protection
        server_round, evaluations = protection.numbered(server_round), _by_node(protection, results)
        outlines, dropped = _each(evaluations, read)
        dropped |= usual_outline(outlines)[1]
        admitted = [pair for node, pair in evaluations.items() if node not in dropped]
        _count(protection, MessageType.EVALUATE, len(evaluations) + len(failures))
        if not protection.can_report(server_round, len(admitted), {protection.names[n]: r for n, r in dropped.items()}):
            return None, {}
        return super().aggregate_evaluate(server_round, admitted, failures)

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        return super().evaluate(self.protection.numbered(server_round), parameters)


class InPlaceOfFedAvg:
    """Takes the place of `FedAvg.aggregate_fit`."""

    def aggregate_fit(self, server_round: int, results: Fits, failures: list[Any]) -> Aggregated:
        average, used = _average(self.protection, server_round, results)
        if average.arrays is None or (failures and not self.accept_failures):
            return None, {}
        if average.is_flowers:
            return super().aggregate_fit(server_round, used, failures)
        combine = self.fit_metrics_aggregation_fn
        metrics = combine([(fit.num_examples, fit.metrics) for _, fit in used]) if combine else {}
        return _encoded(self.protection, average.arrays), metrics


class BeforeOwnAverage:
    """Puts the rule's aggregate in every result, so that any average that the strategy takes gives it back."""

    def aggregate_fit(self, server_round: int, results: Fits, failures: list[Any]) -> Aggregated:
        average, used = _average(self.protection, server_round, results)
        if average.arrays is None:
            return None, {}
        if "FedAvgM" in flower_classes(self) and self.momentum_vector is None:
            server_round = 1  # It starts its momentum in round 1 only, and that round may have been skipped.
        if not average.is_flowers:
            used = [(proxy, replace(fit, parameters=_encoded(self.protection, average.arrays))) for proxy, fit in used]
        return super().aggregate_fit(server_round, used, failures)


class BeforeAverageLoss:
    """Puts the median loss in every result, so that any average that the strategy takes gives it back."""

    def aggregate_evaluate(self, server_round: int, results: list[tuple[Any, EvaluateRes]], failures: list[Any]) -> Any:
        if results and not self.protection.rule.linear:
            loss = float(np.median([float(result.loss) for _, result in results]))
            results = [(proxy, replace(result, loss=loss)) for proxy, result in results]
        return super().aggregate_evaluate(server_round, results, failures)


LAST_BASES = ()
BEFORE_OTHER_AVERAGES = {"aggregate_evaluate": BeforeAverageLoss}


def on_record(function: Callable[[Any], Any]) -> Callable[[ArrayRecord], Any]:
    """In this API, `server_update` and `server_loss` take a list of NumPy arrays, and the first returns one."""

    def call(record: ArrayRecord) -> Any:
        result = function(record.to_numpy_ndarrays())
        return ArrayRecord(result) if isinstance(result, list) else result

    return call


def _average(protection: Protection, server_round: int, results: Fits) -> tuple[Average, Fits]:
    fits = _by_node(protection, results)
    average = protection.average(server_round, *_each(fits, partial(_read, protection)), len(fits))
    return average, [fits[node] for node in average.nodes]


def _count(protection: Protection, kind: str, answered: int) -> None:
    """Flower's workflows do not count a silent node as a failure, and an app may aggregate without configuring."""
    protection.expect(kind, max(protection.asked[kind], answered))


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

    def read(answer: Any) -> Reply:
        if error := answer.exception():
            raise Malformed(f"error: {excerpt(error)}")
        # To Flower, a client with no `get_parameters` has an empty model.
        has_model = answer.result().status.code == Code.OK
        return Reply.of_arrays(_decoded(protection, answer.result().parameters) if has_model else {}, None)

    with ThreadPoolExecutor() as pool:
        asked = [(p, pool.submit(p.get_parameters, GetParametersIns({}), _REPLY_SECONDS, 0)) for p in proxies]
    replies, dropped = _each(dict(sorted(_by_node(protection, asked).items())), read)
    form, misfits = protection.fitting(replies)
    dropped |= misfits
    if len(usable := [reply for node, reply in replies.items() if node not in dropped]) < needed:
        example = "".join(f" (node {protection.names[node]}: {dropped[node]})" for node in list(dropped)[:1])
        raise InputError(
            f"the first model needs {needed} usable replies, and {len(proxies)} nodes gave {len(usable)}{example}; "
            "give the strategy initial_parameters, or raise its min_available_clients"
        )
    return _encoded(protection, first_model(form, usable))


def _by_node(protection: Protection, results: list[tuple[Any, Any]]) -> dict[int, tuple[Any, Any]]:
    """A rule knows each client by a number, which must be the same in every round."""
    numbered: dict[int, tuple[Any, Any]] = {}
    for proxy, result in results:
        name = str(proxy.cid)
        hashed = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "big")
        node = int(name) if name.isdecimal() and int(name) < 2**64 and str(int(name)) == name else hashed
        numbered[node], protection.names[node] = (proxy, result), proxy.cid
    return numbered


def _each(results: Mapping[int, tuple[Any, Any]], read: Callable[[Any], Any]) -> tuple[dict[int, Any], dict[int, str]]:
    accepted, dropped = {}, {}
    for node, (_, result) in results.items():
        try:
            accepted[node] = read(result)
        except Malformed as reason:
            dropped[node] = str(reason)
    return accepted, dropped


def _read(protection: Protection, fit: FitRes) -> Reply:
    return Reply.of_arrays(_decoded(protection, fit.parameters), fit.num_examples)


def _decoded(protection: Protection, parameters: Parameters) -> dict[str, Array]:
    if "FedAvgAndroid" not in flower_classes(protection.strategy):
        return arrays_in(parameters)
    try:
        return dict(ArrayRecord(protection.strategy.parameters_to_ndarrays(parameters)))
    except ValueError:
        raise Malformed("its bytes are not float32 values") from None


def _encoded(protection: Protection, arrays: dict[str, Array]) -> Parameters:
    if "FedAvgAndroid" not in flower_classes(protection.strategy):
        return Parameters([array.data for array in arrays.values()], "numpy.ndarray")
    return protection.strategy.ndarrays_to_parameters([array.numpy() for array in arrays.values()])
