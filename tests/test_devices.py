"""The pretend device refuses what CUDA refuses, and Hedgerow copes with the cards that it can imitate."""

import gc
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from commands import model_gap
from pretend_cuda import CUDA, pretend_cuda
from torch import nn

import hedgerow
from hedgerow.common.devices import choose_device, free_memory, shared_copy
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.study.sweep import workers
from hedgerow.study.sweep.running import check_names
from hedgerow.tasks import DATASETS
from hedgerow.training.precision import has_bfloat16


@pytest.fixture
def card():
    with pretend_cuda() as mode:
        yield mode


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there, here: there + here,
        lambda there, here: torch.cat([here, there]),
        lambda there, here: here.add_(there.sum()),
        lambda there, here: (there * 2)[:1].view(-1).double() * here[:1],
        lambda there, here: torch.zeros_like(there) @ here,
        lambda there, here: here[there.long()],
        lambda there, here: nn.Linear(3, 1)(there),
        lambda there, here: nn.Linear(3, 1).cuda()(here),
        lambda there, here: torch.vmap(lambda row: row * here)(there[None]),
        lambda there, here: torch.autograd.grad(there.requires_grad_().sum(), there)[0] + here,
    ],
)
def test_mixed_devices_raise(card, mistake):
    with pytest.raises(RuntimeError, match="same device"):
        mistake(torch.ones(3).cuda(), torch.ones(3))


@pytest.mark.parametrize("convert", [lambda tensor: tensor.numpy(), np.asarray, lambda t: (t + 1).detach().numpy()])
def test_numpy_raises(card, convert):
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        convert(torch.ones(3, device="cuda"))


def test_what_cuda_allows_is_allowed(card):
    here = torch.arange(3.0)
    there = here.to("cuda")
    there[torch.tensor([0])] = torch.tensor(5.0)
    assert (there * torch.tensor(2)).cpu().numpy().tolist() == [10, 2, 4] and here[0] == 0
    assert (there.device, there.is_cuda, here.is_cuda, here.copy_(there).is_cpu) == (CUDA, True, False, True)
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        there.sum().item()


def test_a_card_without_kernels_is_passed_over_or_refused(card, caplog):
    assert choose_device("auto") == CUDA
    card.has_kernels = False
    assert hedgerow.run(rounds=1).summary["rounds"] == 1 and not card.uploads
    assert "no kernel image" in caplog.text
    with pytest.raises(InputError, match=r"^[^\n]*no kernel image[^\n]*device = cpu[^\n]*$"):
        choose_device("cuda")


def test_tf32_is_off(card):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    choose_device("auto")
    assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


def test_every_source_of_racing_sums_is_switched_off(card, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    choose_device("cuda")
    assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    assert not torch.backends.cuda.flash_sdp_enabled() and not torch.backends.cuda.mem_efficient_sdp_enabled()
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"


def test_a_sweeps_parent_runs_no_kernel(card, monkeypatch):
    monkeypatch.setattr(workers, "_probed_gpus", workers._probed_gpus.__wrapped__)
    monkeypatch.setattr(card, "_mark", lambda _: pytest.fail("a tensor was made on the card"))
    check_names(SimpleNamespace(cells={"cell": Config(device="cuda")}))
    # The child has no pretend device, so it finds the machine's own.
    assert all(gpu.type == "cuda" for gpu in workers.gpus_for({"cell": Config()}))


def test_bfloat16_is_probed_on_a_pytorch_without_the_avx512_question(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert has_bfloat16(torch.device("cpu")) in (True, False)


def test_a_jetson_may_use_what_the_host_can_free(card):
    card.free = 1000
    with pytest.raises(InputError, match="GB free"):
        hedgerow.run(rounds=1)
    card.properties.is_integrated = 1
    assert free_memory(CUDA) == pytest.approx(free_memory(torch.device("cpu")), rel=0.5)
    assert hedgerow.run(rounds=1).summary["rounds"] == 1


def test_a_leaf_corpus_is_uploaded_once(card):
    spec = "synthetic:tasks=30"
    hedgerow.run(dataset=spec, rounds=1, attack="none")
    assert card.uploads.count(DATASETS.build(spec).everything.inputs.nbytes) == 1


def test_a_shared_copy_never_stands_for_another_tensor(card):
    copies = []
    for value in range(20):
        copies.append(shared_copy(torch.full((2,), value), CUDA))
        gc.collect(0)
    assert [copy[0].item() for copy in copies] == list(range(20))


def test_running_out_of_memory_ends_a_run_in_one_line_and_it_resumes(card):
    def squeeze(record):
        card.largest_tensor = 10 if record["round"] == 2 else card.largest_tensor

    config = Config(rounds=4, checkpoint_seconds=0)
    with pytest.raises(HedgerowError, match=r"^out of memory \(CUDA out of memory[^\n]*--resume$"):
        run_experiment(config, Path("run"), on_round=squeeze)
    card.largest_tensor = 2**33
    run_experiment(config, Path("run"), resume=True)
    assert model_gap("run", run_experiment(config, Path("unbroken")).directory) == 0


@pytest.mark.parametrize("batching", ["auto", "vmap"])
def test_a_chunk_that_does_not_fit_shrinks_and_gives_the_same_model(card, batching):
    settings = {"rounds": 3, "clients": 2, "batch_size": 700, "algorithm": "client-momentum"}
    settings |= {"attack": "none", "strategy": "mean"}
    whole = hedgerow.run(**settings, batching=batching, out="whole")

    def squeeze(record):
        # One client's batch fits, and the updates of both do, but two batches do not.
        card.largest_tensor = 700 * 64 * 4 * 3 // 2

    run_experiment(Config(**settings, batching=batching), Path("shrunk"), on_round=squeeze)
    assert card.refusals and model_gap(whole.directory, "shrunk") < 1e-6
