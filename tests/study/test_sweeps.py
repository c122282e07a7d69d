import csv
import json
import signal
from html.parser import HTMLParser
from pathlib import Path

import pytest
import scipy.stats
from commands import BIN, ROOT, free_port, model_gap, rounds_done, until

from hedgerow.attacks import ATTACKS
from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.migrations import respelt
from hedgerow.experiment.sources import preset_names, read_source
from hedgerow.study.report.figures import learning_curves
from hedgerow.study.report.published import KEYS, published
from hedgerow.study.report.results import read_results
from hedgerow.study.report.scoreboard import WORST, scoreboard
from hedgerow.study.report.tables import Table
from hedgerow.study.report.writing import write_report
from hedgerow.study.sweep.grid import SWEEP_PRESETS, read_sweep
from hedgerow.study.sweep.manifest import add_to_manifest, cell_path
from hedgerow.study.sweep.running import check_names, run_sweep

OUT = Path("sweep")


def sweep_of(text, *filters, **overrides):
    Path("grid.toml").write_text(text)
    return read_sweep("grid.toml", overrides, filters)


def run(sweep):
    ended = []
    return run_sweep(sweep, OUT, 2, lambda name, failure: ended.append(name)), ended


def test_table2_is_exactly_the_published_table():
    cells = read_sweep("paper-table2").cells.values()
    assert len(cells) == 504
    assert all(respelt(published(config).spelling) == config.model_dump(include=set(KEYS)) for config in cells)


def test_only_the_studys_own_settings_have_a_published_value():
    base = read_source("paper-mnist-fedsgd") | {
        "strategy": "krum:f=5",
        "attack": "ipm",
        "partition": "dirichlet:alpha=0.1",
    }
    assert published(Config.of(base | {"seed": 3})).percent == 52.28
    for change in ({"rounds": 5999}, {"strategy": "krum:power=4"}, {"byzantine": 4}, {"knowledge": "colluding"}):
        assert published(Config.of(base | change)) is None
    assert published(Config.of(base | {"strategy": "centered-clipping"})) is None


def test_recorded_results_are_full_length_cells_of_table2():
    rows = list(csv.DictReader((ROOT / "docs/results/table2.csv").read_text().splitlines()))
    assert rows
    for row in rows:
        preset = read_source(f"paper-{row['dataset']}-{row['algorithm']}")
        assert published(Config.of(preset | respelt({key: row[key] for key in (*KEYS, "rounds", "seed")})))


@pytest.mark.parametrize("preset", preset_names(SWEEP_PRESETS))
def test_presets_name_real_things(preset):
    check_names(sweep := read_sweep(preset))
    assert sweep.cells and sweep.title != preset


def test_axes_filters_and_overrides():
    text = (
        'decay_after = [1, 2]\n[grid]\nstrategy = ["mean", "krum"]\nattack = ["ipm:epsilon=1", "ipm:epsilon=2", "alie"]'
    )
    assert [config.decay_after for config in sweep_of(text).cells.values()] == [(1, 2)] * 6
    assert {config.decay_after for config in sweep_of(text, decay_after="3,4").cells.values()} == {(3, 4)}
    assert len(sweep_of(text, "attack=ipm", "strategy=krum", seed=[0, 1, 2]).cells) == 6
    assert len(sweep_of(text, "attack=alie", "attack=ipm:epsilon=2").cells) == 4
    assert sweep_of(text).cells.keys().isdisjoint(sweep_of(text, rounds=7).cells)
    with pytest.raises(InputError, match="did you mean 'krum'"):
        sweep_of(text, "strategy=kurm")
    with pytest.raises(InputError, match="the limit is"):
        sweep_of(text, seed=list(range(20_000)))
    with pytest.raises(InputError, match="did you mean 'median'"):
        run(sweep_of(text, strategy=["mean", "medain"]))
    assert not OUT.exists()


def test_failed_and_diverged_cells_stop_no_other_and_finished_ones_are_kept():
    sweep = sweep_of('clients = 12\nrounds = 80\n[grid]\nstrategy = ["krum", "mean", "median"]')
    krum, mean, median = sweep.cells
    failures, ended = run(sweep)
    assert set(ended) == set(sweep.cells) and list(failures) == [krum] and "at least 13" in failures[krum]
    assert json.loads((cell_path(OUT, mean) / "summary.json").read_text())["diverged"]
    run_experiment(sweep.cells[median], Path("alone"))
    assert model_gap("alone", cell_path(OUT, median)) < 1e-5
    assert run(sweep)[1] == [krum]
    assert [result.state.split()[0] for result in read_results(OUT)[1]] == ["cannot", "diverged", "finished"]


def test_a_curve_ends_in_a_cross_where_its_run_diverged():
    run(sweep_of('clients = 12\nrounds = 80\n[grid]\nstrategy = ["mean", "median"]'))
    mean, median = results = read_results(OUT)[1]
    figure = learning_curves("", results, "attack", "strategy")
    crosses = [line.get_xydata().tolist() for line in figure.axes[0].lines if line.get_marker() == "x"]
    assert crosses == [[[mean.rounds_done, mean.percent]]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["mean", "median", "diverged"]
    assert len(learning_curves("", [median], "attack", "strategy").legends[0].texts) == 1


def test_a_failed_cell_gives_its_cause_and_the_exit_status(hedgerow):
    sweep_of("rounds = 2\n[grid]\nbyzantine = [1, 20]")
    output = hedgerow("sweep grid.toml --out sweep", status=1)
    assert "1 finished, 1 failed." in output
    assert read_results(OUT)[1][1].state.startswith("failed: byzantine = 20 leaves none")


@pytest.mark.parametrize("preset", ["gauntlet", "gauntlet-quick"])
def test_the_gauntlet_holds_every_attack(preset):
    attacks = {config.attack.partition(":")[0] for config in read_sweep(preset).cells.values()}
    assert attacks == {"none", *(name for name, kind in ATTACKS.items() if kind.__module__.startswith("hedgerow."))}


def test_the_gauntlet_ranks_by_worst_case(hedgerow):
    rules = """--set 'strategy=["mean","bulyan","recommended"]'"""
    output = hedgerow(
        f"sweep gauntlet-quick {rules} --only attack=noise --only attack=backdoor --set rounds=60 --out sweep"
    )
    ranks = [line.split() for line in output.partition("backdoor success\n")[2].splitlines()[:3]]
    assert [rank[0] for rank in ranks] == ["agreement-filter", "mean", "bulyan"]
    assert ranks[1][2] == "noise" and float(ranks[1][3]) > 50 and ranks[2][1:] == ["cannot", "hold"]
    assert "cannot hold" in write_report(OUT, Path("report")).read_text()
    rows = list(csv.DictReader(Path("report/gauntlet.csv").read_text().splitlines()))
    assert len(rows) == 4 and list(rows[0]) == [*KEYS, "accuracy_percent", "seed", "rounds", "f"]


@pytest.mark.slow
def test_a_stopped_sweep_resumes(commands):
    sweep = sweep_of("rounds = 400\nthreads = 1\n[grid]\nseed = [0, 1]")
    name = next(iter(sweep.cells))
    command = commands.hedgerow("sweep grid.toml --out sweep --jobs 1")
    until(lambda: rounds_done(cell_path(OUT, name)) > 5)
    command.send_signal(signal.SIGINT)
    command.ends_with(130)
    assert "0 of 2 runs finished" in write_report(OUT, Path("report")).read_text()
    assert "2 finished, 0 failed" in commands.hedgerow("sweep grid.toml --out sweep").ends_with(0)
    run_experiment(sweep.cells[name], Path("alone"))
    assert model_gap("alone", cell_path(OUT, name)) == 0


@pytest.mark.slow
def test_a_dry_run_needs_no_data_and_writes_nothing(commands):
    only = "--only dataset=mnist --only algorithm=fedsgd --only strategy=mean --only attack=noise"
    output = commands.hedgerow(f"sweep paper-table2 {only} --dry-run").ends_with(0)
    assert "2 cells" in output and "The sweep takes about" in output and "Training takes about" in output
    assert not Path("runs").exists() and not Path("data").exists()


@pytest.mark.slow
def test_a_sweep_and_a_run_on_an_existing_ray_cluster(commands, flower_environment):
    address = f"127.0.0.1:{(port := free_port())}"
    options = ["--node-ip-address=127.0.0.1", f"--port={port}", "--include-dashboard=false", "--num-cpus=2"]
    head = commands.start(
        BIN / "ray", "start", "--head", "--block", *options, env=flower_environment | {"PYTHONUNBUFFERED": "1"}
    )
    until(lambda: "Ray runtime started" in head.output)
    sweep = sweep_of('rounds = 3\nclients = 11\n[grid]\nstrategy = ["median", "krum"]')
    output = commands.hedgerow(
        f"sweep grid.toml --out sweep --ray-address {address}", env=flower_environment
    ).ends_with(0)
    assert "1 finished, 0 failed, 1 where the rule cannot hold" in output and "at least 13" in output
    line = f"run --engine ray --set ray_address={address} --rounds 3 --clients 11 --strategy median --out run"
    commands.hedgerow(line, env=flower_environment).ends_with(0)
    assert model_gap("run", cell_path(OUT, next(iter(sweep.cells)))) < 1e-5


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.names, self.sources = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.names.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]


def test_report_on_a_sweep():
    text = """
    title = "<script>alert(1)</script> $x^$"
    figures = ["attackers", "loss", "partition"]
    rounds = 4
    record_cosines = true
    [grid]
    strategy = ["mean", "median"]
    attack = ["none", "noise"]
    seed = [0, 1]
    """
    sweep = sweep_of(text)
    OUT.mkdir()
    add_to_manifest(OUT, sweep)
    accuracy = {}
    for name, config in list(sweep.cells.items())[:6]:
        accuracy[config.strategy, config.attack, config.seed] = (
            100 * run_experiment(config, cell_path(OUT, name)).summary["accuracy"]
        )

    board = scoreboard(read_results(OUT)[1])
    seeds = [[accuracy["mean", attack, seed] for seed in (0, 1)] for attack in ("none", "noise")]
    low, high = scipy.stats.ttest_1samp(seeds[1], 0).confidence_interval()
    assert board["mean"]["noise"].text == f"{sum(seeds[1]) / 2:.2f} ± {(high - low) / 2:.2f}"
    assert board["mean"][WORST].percents == min(seeds, key=sum) and not board["mean"][WORST].partial
    assert board["median"][WORST].text.startswith("≤")

    html = write_report(OUT, Path("report")).read_text()
    tags = Tags(html)
    assert "script" not in tags.names and "6 of 8 runs finished" in html
    assert all(source.startswith(("data:", "#")) for source in tags.sources)
    for name in (
        "heat-map.png",
        "trust.pdf",
        "partition.png",
        "cosines-map.png",
        "accuracy.tex",
        "list.csv",
        "list.md",
    ):
        assert list(Path("report").glob(f"*{name}")), name
    assert not Path("report/table2.csv").exists()


def test_report_on_one_run_with_an_odd_name():
    run_experiment(Config(rounds=2), Path("<b>$x^$"))
    assert "b" not in Tags(write_report(Path("<b>$x^$"), Path("report")).read_text()).names
    with pytest.raises(InputError, match="not a run or a sweep"):
        write_report(Path("report"), Path("again"))


def test_names_stay_text_in_tables():
    table = Table(["name", "value"], [["=1+1", -1.0], ["a|b\n<i>", None], [r"\input{x}_%", 2]])
    assert list(csv.reader(table.as_csv().splitlines()))[1] == ["'=1+1", "-1.00"]
    assert r"| a\|b \<i\> |  |" in table.as_markdown()
    assert r"\textbackslash{}input\{x\}\_\% & 2 \\" in table.as_latex()
