"""`hedgerow check`: all that a client would do, short of sending anything of its own or taking a seat."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import grpc
import psutil

from hedgerow import __version__
from hedgerow.common import protocol
from hedgerow.common.errors import HedgerowError, InputError, excerpt
from hedgerow.common.memory import free_host_memory, within_free_memory

from . import certificates, reaching, wire
from .accounts import ACROSS_ACCOUNTS, is_own_server
from .addresses import Address
from .credentials import Credential, client_id
from .failures import new_credential, refusal
from .keeper import Keeper
from .proxies import proxy_for
from .stream import open_channel

if TYPE_CHECKING:
    from hedgerow.client.participant import Participant

_ANSWER_SECONDS = 120


class Finding(NamedTuple):
    step: str
    outcome: Literal["ok", "FAILED", "skipped"]
    text: str


@dataclass
class Check:
    address: Address
    credential: Path | None
    client: int | None
    insecure: bool
    make_participant: "Callable[[int], Participant]"
    _own: Credential | None = field(default=None, init=False)
    _told: dict[str, Any] = field(default_factory=dict, init=False)

    def findings(self) -> Iterator[Finding]:
        """A step is skipped if one that it needs has not passed."""
        steps: dict[str, tuple[Callable[[], str], list[str]]] = {
            "credential": (self._credential, []),
            "proxy": (self._proxy, []),
            "address": (self._address, ["proxy"]),
            "TLS": (self._tls, ["credential", "address"]),
            "admission": (self._admission, ["TLS"]),
            "versions": (self._versions, ["admission"]),
            "options": (self._options, ["credential"]),
            "data": (self._data, ["versions", "options"]),
            "memory": (self._memory, ["data"]),
        }
        passed: set[str] = set()
        for name, (step, needs) in steps.items():
            if missing := [need for need in needs if need not in passed]:
                yield Finding(name, "skipped", f"it needs {missing[0]}")
                continue
            try:
                yield Finding(name, "ok", step())
                passed.add(name)
            except HedgerowError as error:
                # An error about the data keeps its particulars apart, since they are not for the server.
                yield Finding(name, "FAILED", excerpt(getattr(error, "detail", None) or error, 2000))

    def _credential(self) -> str:
        try:
            self._own = self.credential and Keeper.open(self.credential).credential
        except InputError as error:
            raise InputError(f"{error}. Pass the credential.json that was made for this site") from None
        self.client = client_id(self._own, self.client, self.address, self.insecure)
        if not self._own:
            return f"none; this site will say that it is client {self.client}"
        # The server's clock decides, in the step of admission.
        return f"client {self.client}, until {certificates.date(self._own.ends)}"

    def _proxy(self) -> str:
        if proxy := proxy_for(self.address):
            reaching.reach_proxy(proxy, self.address)
        return f"{proxy} answers" if proxy else "none is used"

    def _address(self) -> str:
        reaching.connect(self.address, proxy_for(self.address)).close()
        return f"{self.address} answers"

    def _tls(self) -> str:
        with reaching.connect(self.address, proxy_for(self.address)) as connection:
            return reaching.shake_hands(connection, self._own)

    def _admission(self) -> str:
        own, address = self._own, self.address
        with open_channel(address, own) as channel:
            try:
                answer = channel.unary_unary(f"/{wire.SERVICE}/{wire.CHECK}")(b"", timeout=_ANSWER_SECONDS)
            except grpc.RpcError as error:
                raise InputError(self._why_not(error.code(), excerpt(error.details(), 400))) from None
            if address.is_loopback and not (own or self.insecure or is_own_server(address)):
                raise InputError(f"cannot tell whose process listens there; {ACROSS_ACCOUNTS}")
        self._told = wire.decode_request(answer).config
        return "the server would admit this client"

    def _why_not(self, code: grpc.StatusCode, details: str) -> str:
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return "the server is too old to be checked, or is not Hedgerow. Ask for an upgrade, or just try to join"
        if refused := refusal(self.address, self._own, code, details, met=False):
            return refused
        if self._own and self._own.ends < time.time():
            return f"the credential expired on {certificates.date(self._own.ends)}; {new_credential(self._own)}"
        advice = f"If that lasts, {new_credential(self._own)}" if self._own else "Check the address"
        return f"the server did not answer ({details}). Try again. {advice}"

    def _versions(self) -> str:
        from hedgerow.experiment.trusted_rows import ClientSettings

        theirs = excerpt(self._told.get(wire.RELEASE), 40)
        both = f"Hedgerow {__version__} here, and {theirs} on the server"
        if self._told.get(protocol.PROTOCOL) != protocol.VERSION:
            raise InputError(f"{both}, which speak different protocols. Install {theirs} here")
        try:
            ClientSettings.of(json.loads(self._told[protocol.SETTINGS]))
        except InputError as error:
            raise InputError(
                f"{both}, whose settings this one cannot follow ({error}). Install {theirs} here"
            ) from None
        return both

    def _options(self) -> str:
        assert self.client is not None
        self._participant = participant = self.make_participant(self.client)
        if (budget := participant.budget) and not budget.left():
            raise InputError(f"the privacy budget is spent. To renew it, run: {budget.renewal}")
        # Nothing leaves, so nothing is spent.
        participant.budget = None
        return f"it will train on {participant.device}"

    def _data(self) -> str:
        with within_free_memory("this site's data, with the model,"):
            self._session = self._participant.session_for(self._told)
        return f"{len(self._session.samples.labels):,} samples fit the run's schema and model"

    def _memory(self) -> str:
        """By a real round of training, whose update is thrown away."""
        import resource

        state, started = self._session.state, time.monotonic()
        config = {protocol.ROUND: 1, protocol.LEARNING_RATE: 1e-3, protocol.CONSTANTS_DIGEST: state.constants_digest}
        arrays = state.layout.on_the_wire.arrays(state.initial_values().weights)
        try:
            with within_free_memory("a round"):
                self._participant.handle(protocol.TRAIN, arrays, self._told | config)
        except InputError as error:
            advice = ". Free some memory, or ask the operator for a smaller batch_size or model"
            raise InputError(f"{error}{advice * ('memory' in str(error))}") from None
        held, peak = psutil.Process().memory_info().rss, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # A request and a reply are each held as arrays, as a message and in gRPC's buffers.
        needed, room = peak + 6 * sum(array.nbytes for array in arrays.values()), held + free_host_memory()
        amounts = f"about {needed / 1e6:,.0f} MB of the {room / 1e6:,.0f} MB that it can have"
        if needed > room:
            raise InputError(f"a client needs {amounts}. Free some memory, or ask the operator for a smaller model")
        return f"a round took {time.monotonic() - started:.1f} s, and a client needs {amounts}"
