"""`protect(..., compression="auto")` for the strategies of `flwr.server.strategy`."""

# pyright: reportAttributeAccessIssue=false
import logging
import time
from dataclasses import replace
from typing import Any

from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Status

from hedgerow.aggregation.stages import Malformed
from hedgerow.common.errors import excerpt

from .arrays import arrays_in
from .compressed import with_arrays
from .compressed_link import UNWRAPPED, Arrays, CompressedLink, same
from .envelope import LACKS_MODEL, Envelope
from .protection import Protection

log = logging.getLogger("flwr")


class Compressing:
    """The strategy's first base, so that the screening and the app's own code see whole arrays."""

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: Any) -> Any:
        self.protection.compressing().enter(arrays_in(parameters))
        requests = super().configure_fit(server_round, parameters, client_manager)
        return _through_link(self.protection, server_round, requests)

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        link = self.protection.compressing()
        if results and not link.is_idle and not any(getattr(proxy, "was_called", False) for proxy, _ in results):
            log.warning("round %d was not compressed: a workflow, or arrays for each node, bypassed it", server_round)
        parameters, metrics = super().aggregate_fit(server_round, _plain(results), _plain(failures))
        return parameters and _parameters(parameters, self.protection.compressed(self, arrays_in(parameters))), metrics

    def configure_evaluate(self, server_round: int, parameters: Parameters, client_manager: Any) -> Any:
        requests = super().configure_evaluate(server_round, parameters, client_manager)
        return _through_link(self.protection, server_round, requests)

    def aggregate_evaluate(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        return super().aggregate_evaluate(server_round, _plain(results), _plain(failures))


def _parameters(like: Parameters, arrays: Arrays) -> Parameters:
    return replace(like, tensors=[array.data for array in arrays.values()])


def _through_link(protection: Protection, server_round: int, requests: list[Any]) -> list[Any]:
    link, number = protection.compressing(), protection.numbered(server_round)
    seats = {cid: seat for seat, cid in enumerate(sorted(str(proxy.cid) for proxy, _ in requests))}
    return [
        (proxy, ins)
        if link.is_idle or not same(arrays_in(ins.parameters), link.model)
        else (_Proxy(proxy, link, link.envelope(seats[str(proxy.cid)], number)), ins)
        for proxy, ins in requests
    ]


def _plain(results: list[Any]) -> list[Any]:
    """With the proxies that the strategy chose."""
    return [(r[0].proxy, r[1]) if isinstance(r, tuple) and isinstance(r[0], _Proxy) else r for r in results]


class _Proxy:
    """A client's proxy for one request. If the client lacks the model, it is sent whole within the same timeout."""

    def __init__(self, proxy: Any, link: CompressedLink, envelope: Envelope) -> None:
        self.proxy, self.link, self.envelope, self.was_called = proxy, link, envelope, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.proxy, name)

    def evaluate(self, ins: EvaluateIns, timeout: float | None, group_id: int | None) -> EvaluateRes:
        return self._ask(self.proxy.evaluate, ins, timeout, group_id)

    def fit(self, ins: FitIns, timeout: float | None, group_id: int | None) -> FitRes:
        try:
            result = self._ask(self.proxy.fit, ins, timeout, group_id)
            if result.status.code != Code.OK:
                return result
            return with_arrays(result, self.link.restored(arrays_in(result.parameters), self.envelope))
        except Malformed as error:
            reason = str(error)
        except Exception as error:  # Flower raises whatever the client did.
            if self.proxy.cid in self.link.holds:
                raise
            reason = f"{excerpt(error, 120)}; {UNWRAPPED}"
        return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, reason), Parameters([], ""), 0, {})

    def _ask(self, method: Any, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        node, started, self.was_called = self.proxy.cid, time.monotonic(), True
        result = method(with_arrays(ins, self.link.request(node, self.envelope)), timeout, group_id)
        if result.status.message == LACKS_MODEL:
            left = timeout and max(timeout - (time.monotonic() - started), 1)
            result = method(with_arrays(ins, self.link.request(node, self.envelope, whole=True)), left, group_id)
        if result.status.code == Code.OK:
            self.link.answered(node)
        return result
