"""Devices that are enrolled while a federation runs."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import free_port, records, summary, until
from federations import in_thread

from hedgerow.client.participant import Participant
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.grpc.enrolment import enroll
from hedgerow.engines.grpc.keeper import Keeper
from hedgerow.engines.grpc.serving import serve
from hedgerow.experiment.config import Config
from hedgerow.runs.event_log import read_log
from hedgerow.runs.records import read_config
from hedgerow.tasks.on_device import DataFile

KEYS, RUN = Path("keys"), Path("run")


class Federation:
    def __init__(self, **settings):
        self.address, self.ends_at = Address("127.0.0.1", free_port()), None
        own = {"dataset": "on-device:features=4,classes=2", "evaluation": "clients", "attack": "none", "device": "cpu"}
        self.settings = own | {"engine": "grpc", "rounds": 10**5, "evaluate_every": 5} | settings

    def serve(self, **settings):
        def on_round(record):
            time.sleep(0.01)
            if self.ends_at and self.ends_at(record):
                raise HedgerowError("enough")

        config = Config.of(self.settings | settings)
        return in_thread(serve, config, RUN, True, on_round, self.address, KEYS / "server")

    def join(self, client, features=4):
        x = np.random.default_rng(client).normal(size=(100, features)).astype("f4")
        np.savez(f"{client}.npz", x=x, y=(x[:, 0] > 0).astype(int))
        participant = Participant(client, torch.device("cpu"), data_file=DataFile(Path(f"{client}.npz")))
        return in_thread(take_part, participant, self.address, Keeper.open(KEYS / f"client-{client}"), 30)


def events(kind):
    return [event for event in read_log(RUN) if event["event"] == kind]


def test_newcomers_train_without_a_restart_and_the_same_command_resumes(caplog, hedgerow):
    enroll(KEYS, 2)
    federation = Federation(clients=2)
    server, clients = federation.serve(), [federation.join(client) for client in range(2)]
    until(lambda: ((RUN / "metrics.jsonl").exists() and records(RUN)) or server.done())
    # Neither a device that is never switched on, nor one far beyond the others, may cost the run its quorum.
    enroll(KEYS, 6, add=[40])
    clients += [federation.join(client) for client in (2, 3, 40)]
    until(lambda: "client 40 waits for a seat" in caplog.text or server.done())
    federation.ends_at = lambda record: len(record["trust"]) == 4
    assert "enough" in str(server.exception(120))
    assert read_config(RUN).clients == 4 and len(events("joined")) == 5

    federation.ends_at, last = None, len(records(RUN)) + 20
    (RUN / "config.toml").write_text((RUN / "config.toml").read_text().replace("100000", str(last)))
    federation.serve(rounds=last).result(120)
    lines = records(RUN)
    assert [line["round"] for line in lines] == list(range(1, last + 1))
    assert not any(line["skipped"] or line["dropped"] for line in lines)
    assert len(lines[0]["trust"]) == 2 and len(lines[-1]["trust"]) == 4
    assert summary(RUN)["f"] == 1 and summary(RUN)["accuracy"] > 0.8
    assert [client.result(30) for client in clients[:4]] == [None] * 4
    assert "Finished" in hedgerow("status run")


def test_who_is_not_let_in_and_who_rescues_a_waiting_run(caplog):
    enroll(KEYS, 2)
    enroll(KEYS, add=[3])
    federation = Federation(clients=2, strategy="mean", rounds=2)
    server, _ = federation.serve(), federation.join(0)
    with pytest.raises(InputError, match="not among this run's 2 clients"):
        federation.join(3).result(60)
    enroll(KEYS, add=[2])
    unfit = federation.join(2, features=5)
    until(lambda: "client 2 is not ready" in caplog.text)
    assert not events("grew")
    # Client 1 never comes.
    mended = federation.join(2)
    server.result(120)
    assert mended.result(30) is None and unfit.exception(30)
    assert records(RUN)[0]["dropped"] == {"1": "not connected"} and len(records(RUN)[0]["trust"]) == 3
