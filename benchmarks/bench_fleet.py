"""`hedgerow server` with thousands of TLS clients, and with links that are thin or dead. Linux only, on loopback.

The fleet's clients are coroutines in this process. Each has a credential and a connection of its own, and answers at
once with a prepared update, so all replies arrive together.
"""

import asyncio
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import grpc
import numpy as np
import psutil
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from measuring import megabytes, table

from hedgerow.client.participant import Reply
from hedgerow.common import protocol
from hedgerow.common.npy import read_npy, write_npy
from hedgerow.engines.grpc import wire
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.grpc.credentials import Credential
from hedgerow.engines.grpc.enrolment import client_folder, enroll
from hedgerow.engines.grpc.grid import StreamGrid
from hedgerow.engines.grpc.server import StreamServer
from hedgerow.engines.grpc.stream import open_channel
from hedgerow.runs.event_log import read_log
from hedgerow.runs.records import read_metrics

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from traffic import Relay  # pyright: ignore[reportMissingImports]

# The clients, and the inputs of their perceptron: as many as the digits have, or MNIST.
FLEETS = [(2000, 64), (5000, 64), (5000, 784)]
PER_ROUND, ROUNDS, LIMIT_SECONDS = 200, 10, 1500
# With the default rule and evidence. After the last round, every client scores the model.
TASK = f"--set evaluation=clients --device cpu --rounds {ROUNDS} --set clients_per_round={PER_ROUND}"
TASK += f" --set join_timeout={LIMIT_SECONDS}"
CALLING_AT_ONCE = 200


@cache
def update(shapes: tuple[tuple[int, ...], ...], variant: int) -> bytes:
    random = np.random.default_rng(variant)
    arrays = [write_npy(random.standard_normal(shape, np.float32) / 1000) for shape in shapes]
    values = {protocol.SAMPLES: 1, protocol.KIND: protocol.DELTA}
    return wire.encode_response(protocol.TRAIN, wire.Response(arrays, values))


def answer(request: wire.Request, client: int) -> bytes:
    if request.kind == protocol.TRAIN:
        return update(tuple(read_npy(array).shape for array in request.arrays.values()), client % 500)
    scores = {protocol.SAMPLES: 1, protocol.ACCURACY: 0.5, protocol.LOSS: 1.0}
    return wire.encode_response(request.kind, wire.Response(values=scores | {wire.BEATS: True}))


async def stand_in(address: Address, credential: Credential, calling: asyncio.Semaphore) -> None:
    """It connects again as a real client would, since on a busy machine a ping can go unanswered."""
    while True:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            return await converse(address, credential, calling)
        await asyncio.sleep(1)


async def converse(address: Address, credential: Credential, calling: asyncio.Semaphore) -> None:
    channel: Any = open_channel(address, credential, grpc.aio)
    async with channel:
        async with calling:
            call = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")()
            content = await call.read()
        while content != wire.FAREWELL:
            if content == wire.NOTICE:
                await call.write(wire.BEAT)
            elif content != wire.BEAT:
                if len(reply := answer(wire.decode_request(content), credential.client)) > 4096:
                    await call.write(wire.NOTICE)
                await call.write(reply)
            del content
            content = await call.read()


async def watch(server: psutil.Popen, address: Address, folder: Path, clients: int) -> tuple[int, float, float]:
    """The server's most threads, its peak in MB, and its seconds of CPU."""
    calling = asyncio.Semaphore(CALLING_AT_ONCE)
    own = [Credential.read(client_folder(folder, client), "client") for client in range(clients)]
    fleet = asyncio.gather(*(stand_in(address, each, calling) for each in own))
    threads, peak, seconds = 0, 0.0, 0.0
    async with asyncio.timeout(LIMIT_SECONDS):
        while server.poll() is None:
            # A process that has just ended has no figures.
            with suppress(IndexError, psutil.Error):
                threads, peak = max(threads, server.num_threads()), megabytes("VmHWM", server.pid)
                seconds = sum(server.cpu_times()[:2])
            if fleet.done():
                fleet.result()
            await asyncio.sleep(0.05)
    fleet.cancel()
    with suppress(asyncio.CancelledError):
        await fleet
    return threads, peak, seconds


def fleet_row(clients: int, features: int) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = Address(*probe.getsockname())
    with TemporaryDirectory() as name:
        enroll(folder := Path(name), clients)
        options = f"server --address {address} --dataset on-device:features={features},classes=10 {TASK}".split()
        command = [sys.executable, "-m", "hedgerow", *options, "--credentials", name, "--out", f"{name}/run"]
        with (folder / "log").open("w") as log:
            server = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        try:
            while "listening" not in (folder / "log").read_text():
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.1)
            idle = megabytes("VmRSS", server.pid)
            threads, peak, seconds = asyncio.run(watch(server, address, folder, clients))
        except Exception as error:
            error.add_note(f"The server's log ends: {(folder / 'log').read_text()[-2000:]}")
            raise
        finally:
            with suppress(psutil.Error):
                server.kill()
        lost = sum(event["event"] == "left" for event in read_log(folder / "run"))
        records = list(read_metrics(folder / "run"))
    assert len(records) == ROUNDS and not any(record["skipped"] for record in records)
    assert records[-1]["accuracy"] == 0.5
    pace = median(record["seconds"] for record in records)
    sizes = clients, 64 * (features + 11) + 10, lost, threads, idle, peak
    return [*(f"{size:,.0f}" for size in sizes), f"{pace:.1f}", f"{seconds:.0f}"]


class Echo:
    def __init__(self, client: int) -> None:
        self.client = client

    def handle(self, kind: str, arrays: Any, config: Any) -> Reply:
        return Reply(dict(arrays))


# What the link does; its bytes a second down and up; its buffer; the message's size; when it stalls, and for how long.
LINKS = [
    ("12 kB/s, a modem's buffer", 12_000, 12_000, 8192, 400_000, None, None),
    ("8 kB/s, a proxy's buffer", 8000, 8000, None, 400_000, None, None),
    ("1 kB/s", 1000, 1000, 8192, 50_000, None, None),
    ("8 kB/s, and a pause of 15 s", 8000, 8000, None, 300_000, 5, 15),
    ("dies while idle", None, None, None, 0, 5, None),
    ("dies in a download", 10**5, None, 8192, 2**23, 5, None),
    ("dies in an upload", None, 10**5, 8192, 2**23, 5, None),
]


def link_row(server: StreamServer, folder: Path, client: int) -> list[str]:
    name, down, up, buffer, size, stalls_at, pause = LINKS[client]
    echo: Any = Echo(client)
    with ThreadPoolExecutor(1) as pool, Relay(server.address, up, down, buffer) as relay:
        ended = pool.submit(take_part, echo, relay.address, Credential.read(client_folder(folder, client), "client"), 0)
        while not (link := server.links().get(client)):
            time.sleep(0.05)
        grid, arrays = StreamGrid(server), ArrayRecord({"w": Array(np.ones(size, np.uint8))})
        if size:
            grid.send(protocol.TRAIN, {client: RecordDict({"arrays": arrays, "config": ConfigRecord()})}, LIMIT_SECONDS)
        started = time.monotonic()
        if stalls_at:
            time.sleep(stalls_at)
            relay.stall()
        if stalls_at and not pause:
            noticed: dict[str, float] = {}
            while len(noticed) < 2 and (now := time.monotonic() - started - stalls_at) < LIMIT_SECONDS:
                ends = {"server": link.verdict, "client": ended.done()}
                noticed = {end: now for end, knows in ends.items() if knows} | noticed
                time.sleep(0.05)
            return [name, ", ".join(f"the {end} notices after {at:.1f} s" for end, at in sorted(noticed.items()))]
        time.sleep(pause or 0)
        relay.resume()
        arrived = isinstance(grid.receive(LIMIT_SECONDS)[client], RecordDict)
        outcome = f"{size // 1000} kB arrive each way" if arrived else "cut"
        return [name, f"{outcome} after {time.monotonic() - started:.0f} s"]


def link_rows() -> Iterator[list[str]]:
    with TemporaryDirectory() as name:
        enroll(folder := Path(name), len(LINKS))
        server = StreamServer(Address("127.0.0.1", 0), len(LINKS), 2**24, folder / "server")
        try:
            with ThreadPoolExecutor(len(LINKS)) as pool:
                yield from pool.map(lambda client: link_row(server, folder, client), range(len(LINKS)))
        finally:
            server.stop()


def main(device: str) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    header = "Clients | Parameters | Links lost | Most threads | Idle, MB | Peak, MB | Round, s | CPU in all, s"
    table(f"A fleet with TLS, {PER_ROUND} clients a round", header, (fleet_row(*fleet) for fleet in FLEETS))
    table("Thin and dead links, with TLS", "Link | Outcome", link_rows())
