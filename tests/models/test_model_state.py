"""Trained values, statistics and constants."""

import json
from pathlib import Path

import numpy as np
import own_models
import pytest
import torch
from commands import ROOT, records
from federations import Site, in_thread
from resuming import assert_resumes_exactly, crash
from safetensors.torch import load_file
from torch import nn
from traffic import Relay

import hedgerow as api
from hedgerow.aggregation.statistics import median_statistics
from hedgerow.client.participant import Participant
from hedgerow.common.errors import InputError
from hedgerow.common.tensors import pack, same_bytes
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.tasks import Digits, build_model

SMALL = {"clients": 5, "byzantine": 1, "rounds": 4, "device": "cpu", "strategy": "median", "attack": "noise"}


@pytest.fixture(autouse=True)
def _models_for_other_processes(monkeypatch):
    Path("own_models.py").symlink_to(ROOT / "tests/support/own_models.py")


def train(model, out="run", **settings):
    run_experiment(Config.of(SMALL | {"model": f"own_models:{model}"} | settings), Path(out))
    assert not any(line["dropped"] or line["skipped"] for line in records(out))
    return load_file(f"{out}/model.safetensors")


@pytest.mark.parametrize(
    "settings", [{"strategy": "mean"}, {"attack": "alie", "algorithm": "fedsgd", "batching": "vmap"}]
)
def test_constants_keep_their_exact_bytes(settings):
    saved, built = train("WithConstants", **settings), build_model("own_models:WithConstants", Digits(), 0).state_dict()
    assert {key for key in built if not same_bytes(saved[key], built[key])} == {"out.weight", "out.bias"}
    assert all(same_bytes(saved[key], value) for key, value in own_models.CONSTANTS.items())


def test_constants_of_a_model_in_another_precision_keep_theirs_too():
    model = own_models.WithConstants().double()
    model.frozen.weight.add_(1e-12)
    saved = api.run(model=model, out="run", **SMALL).state_dict()
    assert same_bytes(saved["frozen.weight"], model.frozen.weight) and same_bytes(saved["precise"], model.precise)


def test_statistics_move_in_their_own_types_alike_on_each_engine():
    saved = train("WithStatistics", evaluate_every=1)
    assert saved["steps"] == 2**60 + 20 and saved["norm.num_batches_tracked"] == saved["calls"] == 20 and saved["warm"]
    assert saved["highest"].dtype == torch.float64 and 0 < saved["highest"] < 1 and saved["teacher"].any()
    inputs = Digits().prepare(Digits().load("train").inputs).flatten(1)
    torch.testing.assert_close(saved["norm.running_mean"], inputs.mean(dim=0), atol=0.1, rtol=0)
    torch.testing.assert_close(train("WithStatistics", "grpc", engine="grpc", evaluation="clients"), saved)


def test_statistics_resume_exactly():
    assert_resumes_exactly(Config.of(SMALL | {"model": "own_models:WithStatistics", "strategy": "fltrust"}))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_a_minority_cannot_move_a_statistic_out_of_the_honest_range(dtype):
    random = np.random.default_rng(0)
    for clients in range(1, 9):
        honest = torch.tensor(random.integers(3, size=(clients, 20))).to(dtype)
        lie = torch.full((20,), torch.nan if dtype.is_floating_point else 255).to(dtype)
        reports = [{"x": row} for row in honest] + [{"x": lie, "y": lie}] * (clients - 1)
        median = median_statistics(reports, {"x": honest[0], "y": honest[0]})
        assert median.keys() == {"x"} and median["x"].dtype == dtype
        assert (honest.amin(dim=0) <= median["x"]).all() and (median["x"] <= honest.amax(dim=0)).all()


def test_a_buffer_that_changes_its_shape_is_named():
    class Growing(nn.Sequential):
        def forward(self, x):
            self.seen = torch.cat([self.seen, x.flatten()[:1]]) if self.training else self.seen
            return super().forward(x)

    model = Growing(nn.Flatten(), nn.Linear(64, 10))
    model.register_buffer("seen", torch.zeros(1))
    with pytest.raises(InputError, match="buffer seen"):
        api.run(model=model, **SMALL)


def test_a_run_keeps_constants_that_its_factory_draws_afresh():
    config = Config.of(SMALL | {"model": "own_models:drawn_afresh"})
    crash(config, 3)
    before = load_file("run/model.safetensors")["frozen.weight"].clone()
    run_experiment(config, Path("run"), resume=True)
    assert torch.equal(load_file("run/model.safetensors")["frozen.weight"], before)
    Path("run/model.safetensors").unlink()
    with pytest.raises(InputError, match=r"frozen weights or buffers .* have changed"):
        run_experiment(config, Path("run"), resume=True)


def test_resuming_a_finished_run_restores_its_model():
    train("WithStatistics")
    whole = (path := Path("run/model.safetensors")).read_bytes()
    path.unlink()
    api.run(out="run", resume=True)
    assert path.read_bytes() == whole


@pytest.mark.parametrize(("model", "trained"), [("Adapted", 258), ("drawn_afresh", 330), ("many_small_layers", 1850)])
def test_only_what_changes_travels(commands, model, trained):
    totals, name = [], f"own_models:{model}"

    class Metered(Participant):
        def handle(self, kind, arrays, config):
            totals.extend([meter.total] * (kind == "train"))
            return super().handle(kind, arrays, config)

    site = Site(commands, 1)
    site.serve(f"--set model={name} --strategy mean --rounds 4")
    meter, client = Relay(site.address), Metered(0, torch.device("cpu"), own_model=name)
    in_thread(take_part, client, meter.address, site.credential(0), 5)
    site.server.ends_with(0)
    assert not any(line["dropped"] for line in records("run"))
    assert all(8 * trained < used <= 1.2 * 8 * trained + 20_000 for used in np.diff(totals[-3:]))
    if model == "drawn_afresh":
        # Asked twice in the first round only, and then it holds the server's.
        assert len(totals) == 5
        assert torch.equal(
            client._session.state.model.frozen.weight, load_file("run/model.safetensors")["frozen.weight"]
        )
    else:
        assert meter.total < 4 * (8 * trained + 5000)


def test_a_reply_with_bad_statistics_is_dropped(commands):
    lies = {1: b"junk", 2: pack({"out.bias": torch.zeros(10)}), 3: pack({"steps": torch.tensor(1.0)}), 4: 7}

    class Lying(Participant):
        def handle(self, kind, arrays, config):
            reply = super().handle(kind, arrays, config)
            reply.attachments["statistics"] = lies.get(config.get("server-round"))
            return reply

    site, name = Site(commands, 3), "own_models:WithStatistics"
    site.serve(f"--set model={name} --strategy mean --rounds 4")
    for client in range(3):
        site.join(client, kind=Participant if client else Lying, own_model=name)
    site.server.ends_with(0)
    assert all("statistic" in line["dropped"]["0"] for line in records("run"))
    assert load_file("run/model.safetensors")["steps"] == 2**60 + 20


def test_a_client_takes_no_more_constants_than_its_model_has():
    client = Participant(0, torch.device("cpu"))
    with pytest.raises(InputError, match="larger than this client's model"):
        piece = {"constants": bytes(2**23), "constants-offset": 0}
        client.handle("query", {}, {"protocol": 1, "settings": json.dumps({}), **piece})
