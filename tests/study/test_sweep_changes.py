"""What a sweep compares: the same f, the same data, and the cells of its file."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import hedgerow as api
from hedgerow.common.errors import HedgerowError
from hedgerow.study.report.grouping import blocks
from hedgerow.study.report.results import read_results
from hedgerow.study.sweep.grid import read_sweep
from hedgerow.study.sweep.running import run_sweep

OUT, SWEEP = Path("out"), "sweep grid.toml --out out --jobs 1"
SMALL = 'clients = 3\nrounds = 1\nattack = "none"\n'


def grid(text):
    Path("grid.toml").write_text(text)
    return list(read_sweep("grid.toml").cells.values())


def points(seed, width=2):
    inputs = np.random.default_rng(seed).normal(size=(60, width)).astype(np.float32)
    return inputs, (inputs[:, 0] > 0).astype(int)


def table(seed):
    rows = (f"{x:.3f},{y:.3f},{label}\n" for (x, y), label in zip(*points(seed), strict=True))
    Path("data.csv").write_text("x,y,label\n" + "".join(rows))
    return 'dataset = "data.csv"\n'


def arrays(seed):
    np.savez("data.npz", **dict(zip("xy", points(seed), strict=True)))
    return 'dataset = "data.npz"\n'


def pictures(seed):
    for number, pixels in enumerate(np.random.default_rng(seed).integers(256, size=(30, 8, 8, 3), dtype=np.uint8)):
        (folder := Path("data", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return 'dataset = "images:path=data,size=8"\n'


def trusted(seed):
    np.savez("data.npz", **dict(zip("xy", points(seed), strict=True)))
    return table(0) + 'trusted_data = "data.npz"\nstrategy = "fltrust:samples=10"\n'


def start(seed):
    shapes = api.run(rounds=1, out="first", resume=True).state_dict()
    save_file({key: torch.full_like(value, seed / 10) for key, value in shapes.items()}, "data.safetensors")
    return 'start_from = "data.safetensors"\n'


def test_an_unattacked_cell_has_the_f_of_the_attacked_ones(hedgerow):
    grid('rounds = 1\nstrategy = "krum"\n[[grid]]\nattack = "none"\n[[grid]]\nattack = "noise"\nbyzantine = 3')
    hedgerow(SWEEP)
    results = read_results(OUT)[1]
    assert [result.summary["f"] for result in results] == [3, 3]
    assert len(blocks(results, ["strategy", "attack"])) == 1


def test_same_f_stays_off_where_it_is_refused_or_has_nothing_to_match():
    assert not any(cell.same_f for cell in grid('same_f = false\nattack = ["none", "noise"]'))
    assert not any(cell.same_f for cell in grid(SMALL + "seed = [0, 1]"))
    assert [cell.same_f for cell in grid(f'[[grid]]\n{SMALL}[[grid]]\nattack = "noise"')] == [False, True]
    assert not any(cell.same_f for cell in read_sweep("paper-table2").cells.values())


def test_a_filter_does_not_change_a_cell():
    grid('attack = ["none", "noise"]')
    assert read_sweep("grid.toml", filters=["attack=none"]).cells.items() <= read_sweep("grid.toml").cells.items()


@pytest.mark.parametrize("write", [table, arrays, pictures, trusted, start])
def test_a_sweep_stops_when_a_file_has_changed_and_goes_on_when_it_is_back(hedgerow, write):
    grid(SMALL + write(0) + "seed = [0, 1]")
    hedgerow(f"{SWEEP} --only seed=0")
    write(1)
    assert "has changed" in hedgerow(f"{SWEEP} --only seed=1", status=2)
    assert len(list(OUT.glob("cells/*"))) == 1
    write(0)
    assert "2 cells, 1 still to run" in hedgerow(f"{SWEEP} --dry-run")


def test_changed_data_may_be_run_again_but_never_mixed(hedgerow):
    grid(SMALL + table(0))
    hedgerow(SWEEP)
    (cell,) = OUT.glob("cells/*")
    before = load_file(cell / "model.safetensors")
    table(1)
    assert "data has changed" in hedgerow(f"{SWEEP} --set on_code_change=continue", status=2)
    hedgerow(f"{SWEEP} --set on_code_change=restart")
    torch.testing.assert_close(load_file(cell / "superseded/1/model.safetensors"), before)
    assert api.load(cell).data["sha256"] != api.load(cell / "superseded/1").data["sha256"]


def test_a_change_while_it_runs_stops_it_and_the_report_keeps_the_versions_apart(hedgerow):
    grid(SMALL + table(0) + 'strategy = ["mean", "median"]')
    with pytest.raises(HedgerowError, match=r"data has changed .* while the sweep ran"):
        run_sweep(read_sweep("grid.toml"), OUT, 1, lambda *_: table(1))
    finished = [result for result in read_results(OUT)[1] if result.summary]
    tables = blocks(finished, ["strategy", "attack"]).values()
    assert [[run.config.strategy for run in runs] for runs in tables] == [["mean"], ["median"]]
    assert "each version has tables of its own" in hedgerow("report out")


def test_cells_leave_the_report_with_the_file_and_come_back_without_running(hedgerow):
    def reported():
        return sorted((run.config.strategy, run.config.seed) for run in read_results(OUT)[1])

    grid(SMALL + 'strategy = ["mean", "median"]')
    hedgerow(SWEEP)
    hedgerow(f"{SWEEP} --set seed=1 --only strategy=median")
    assert reported() == [("mean", 0), ("median", 0), ("median", 1)]
    grid(SMALL + 'strategy = "mean"')
    hedgerow(SWEEP)
    assert reported() == [("mean", 0)] and len(list(OUT.glob("cells/*/summary.json"))) == 3
    grid(SMALL + 'strategy = ["mean", "median"]')
    assert "0 still to run" in hedgerow(SWEEP)
    assert len(reported()) == 3
