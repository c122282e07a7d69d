"""A real server process on loopback, with clients on real sockets. Most clients are threads, to start quickly."""

import threading
from concurrent.futures import Future
from pathlib import Path

import torch
from commands import free_port, until

from hedgerow.attacks import make_attack
from hedgerow.client.participant import Participant
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.grpc.credentials import Credential
from hedgerow.engines.grpc.enrolment import enroll


def in_thread(function, *arguments):
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


class Site:
    def __init__(self, commands, clients, secure=True):
        self.commands, self.clients, self.secure = commands, clients, secure
        self.address = Address("127.0.0.1", free_port())
        self.folder = Path("credentials").resolve()
        if secure:
            enroll(self.folder, clients)

    def serve(self, options, **process):
        access = f"--credentials {self.folder}" if self.secure else f"--clients {self.clients}"
        self.server = self.commands.hedgerow(
            f"server --address {self.address} {access} --out run --device cpu {options}", **process
        )
        until(lambda: "listening" in self.server.output or self.server.poll() is not None)
        return self.server

    def credential(self, client):
        return Credential.read(self.folder / f"client-{client}", "client") if self.secure else None

    def join(self, client, attack="none", kind=Participant, patience=60, **options):
        participant = kind(client, torch.device("cpu"), make_attack(attack), **options)
        return in_thread(take_part, participant, self.address, self.credential(client), patience)

    def peak_megabytes(self):
        status = Path(f"/proc/{self.server.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1000


class Gate:
    """Holds a run at a round: clients of kind `Held` wait there until the test opens the gate."""

    def __init__(self, round_number):
        self.reached, self.opened = threading.Event(), threading.Event()
        gate = self

        class Held(Participant):
            def handle(self, kind, arrays, config):
                if config.get("server-round") == round_number:
                    gate.reached.set()
                    assert gate.opened.wait(120)
                return super().handle(kind, arrays, config)

        self.Held = Held
