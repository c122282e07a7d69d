"""Shards of one sweep, as real processes in one folder."""

import json
import random
import signal
from pathlib import Path

import pytest
from commands import model_gap, rounds_done, until

from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.study.sweep.grid import read_sweep
from hedgerow.study.sweep.manifest import cell_path
from hedgerow.study.sweep.shards import WHOLE, Shard, claimed

OUT = Path("sweep")


@pytest.mark.parametrize("total", [1, 2, 7, 168, 1000])
def test_shards_take_each_cell_once_and_evenly_in_any_order_of_the_grid(total):
    names = list(read_sweep("gauntlet-quick").cells)
    shares = [Shard(i + 1, total).share(random.Random(i).sample(names, len(names))) for i in range(total)]
    assert sorted(name for share in shares for name in share) == sorted(names)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize("text", ["0/4", "5/4", "1/0", "1", "/4", "-1/4", "1.5/4", "1/" + "9" * 5000])
def test_a_shard_counts_from_one(hedgerow, text):
    assert "I from 1 to N" in hedgerow(f"sweep gauntlet-quick --shard={text}", status=2)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_shards_that_start_together_fill_one_folder(commands, hedgerow):
    Path("grid.toml").write_text("rounds = 3\nattack = 'none'\nseed = [0, 1, 2]")
    shards = [commands.hedgerow(f"sweep grid.toml --out sweep --jobs 1 --shard {i}/2") for i in (1, 2)]
    outputs = [shard.ends_with(0) for shard in shards]
    cells = read_sweep("grid.toml").cells
    assert "2 of the 3 cells" in outputs[0] and "1 of the 3 cells" in outputs[1]
    assert all(sum(name in output for output in outputs) == 1 for name in cells)
    assert list(json.loads((OUT / "sweep.json").read_text())["cells"]) == list(cells)
    assert "0 still to run" in hedgerow("sweep grid.toml --out sweep")
    assert "0 finished, 0 failed" in hedgerow("sweep grid.toml --out sweep --shard 4/4")


def test_shards_that_could_share_a_cell_do_not_run_together():
    with claimed(OUT, Shard(1, 2)), claimed(OUT, Shard(2, 2)):
        for overlapping in (Shard(1, 2), Shard(3, 3), WHOLE):
            with pytest.raises(InputError, match="in use by"), claimed(OUT, overlapping):
                pass
    with claimed(OUT, WHOLE), pytest.raises(InputError, match="has no --shard"), claimed(OUT, Shard(1, 2)):
        pass


@pytest.mark.slow
def test_a_killed_shard_is_finished_under_another_count(commands, hedgerow):
    Path("grid.toml").write_text("rounds = 400\nthreads = 1\ncheckpoint_seconds = 0\nseed = [0, 1]")
    cells = read_sweep("grid.toml").cells
    (name,) = Shard(1, 2).share(cells)
    shard = commands.hedgerow("sweep grid.toml --out sweep --shard 1/2")
    until(lambda: rounds_done(cell_path(OUT, name)) > 5)
    assert "in use by shard 1/2" in hedgerow("sweep grid.toml --out sweep", status=2)
    shard.send_signal(signal.SIGKILL)
    shard.ends_with(-9)
    assert "2 finished, 0 failed" in commands.hedgerow("sweep grid.toml --out sweep").ends_with(0)
    assert model_gap(run_experiment(cells[name], Path("alone")).directory, cell_path(OUT, name)) == 0
