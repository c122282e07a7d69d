"""Choosing on validation samples, and `hedgerow.load` of a sweep."""

import json
import random
from pathlib import Path

import pytest
from made_up_sweeps import OUT, made_up

from hedgerow import InputError, load
from hedgerow.study.report.grouping import blocks
from hedgerow.study.report.results import read_results
from hedgerow.study.report.tuning import Tuning
from hedgerow.study.report.writing import write_report
from hedgerow.study.sweep.grid import read_sweep

TUNED = "tune = ['learning_rate']\nlearning_rate = [0.1, 0.2]\nstrategy = 'median'\nattack = ['none', 'alie']\n"


def chosen():
    return set(load(OUT).query("chosen").learning_rate)


@pytest.mark.parametrize("seed", range(3))
def test_the_choice_has_the_best_worst_mean_on_validation_for_each_defence_and_condition(seed):
    text = """
    tune = ["strategy", "learning-rate"]
    strategy = ["momentum:beta=0.5+krum", "momentum+krum:f=3", "median"]
    learning_rate = [0.1, 1e-3]
    attack = ["none", "alie", "noise"]
    byzantine = [2, 4]
    seed = [0, 1]
    """
    draw = random.Random(seed).random
    made_up(text, lambda config: {"accuracy": draw(), "validation_accuracy": draw()})
    frame = load(OUT)
    for _, runs in frame.groupby(["byzantine", frame.strategy == "median"]):
        means = runs.pivot_table("validation_accuracy", ["strategy", "learning_rate"], "attack")
        winners = runs[runs.chosen]
        assert set(zip(winners.strategy, winners.learning_rate, strict=True)) == {means.min(axis=1).idxmax()}
    assert frame.chosen.sum() == 24 and (frame.accuracy.notna() == frame.chosen).all()
    assert len(blocks(Tuning(*read_results(OUT)).reported, ["strategy", "attack"])) == 2


def test_no_file_of_the_report_has_a_losers_test_score():
    def scores(config):
        loses = config.learning_rate == 0.2
        test = {"accuracy": 0.9876, "auc": 0.9876, "backdoor_success": 0.9876} if loses else {"accuracy": 0.5432}
        return test | {"validation_accuracy": 0.6 - 0.1 * loses}

    made_up(f"figures = ['ranking']\n{TUNED.replace(', ' + repr('alie'), '')}", scores)
    write_report(OUT, Path("report"))
    files = [path for path in Path("report").rglob("*") if path.suffix in (".csv", ".md", ".tex", ".html")]
    text = "".join(path.read_text() for path in files) + load(OUT).to_csv()
    assert "54.32" in text and "98.76" not in text and "0.9876" not in text


def test_nothing_is_chosen_until_every_candidate_has_met_every_attack():
    done = {"accuracy": 0.5, "validation_accuracy": 0.5}
    made_up(TUNED, lambda config: None if (config.learning_rate, config.attack) == (0.2, "alie") else done)
    assert not chosen() and load(OUT).accuracy.isna().all()
    assert "held back" in write_report(OUT, Path("report")).read_text() and not Path("report/paper").exists()
    made_up(TUNED, lambda config: done)
    assert chosen() == {0.1}
    made_up(f"{TUNED}seed = [0, 1]", lambda config: None if (config.learning_rate, config.seed) == (0.2, 1) else done)
    assert not chosen()


def test_a_candidate_that_fails_is_out_and_the_loss_decides_a_regression():
    def scores(config):
        fails = (config.learning_rate, config.attack) == (0.1, "alie")
        loss = None if config.learning_rate == 0.4 else config.learning_rate
        return "its own fault" if fails else {"accuracy": None, "validation_accuracy": None, "validation_loss": loss}

    made_up(TUNED.replace("0.1, 0.2", "0.4, 0.3, 0.1, 0.2"), scores)
    assert chosen() == {0.2}


def test_a_column_with_its_own_f_takes_the_choice_of_the_others():
    def scores(config):
        likes = 0.1 if config.attack == "none" else 0.2
        return {"accuracy": 0.5, "validation_accuracy": 1 - likes - 0.05 * (config.learning_rate != likes)}

    made_up(f"{TUNED}[[grid]]\nattack = 'alie'\n[[grid]]\nattack = 'none'\nf = 5", scores)
    assert chosen() == {0.2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tune = ['seed']\nseed = [0, 1]", "seed cannot be tuned"),
        ("tune = ['byzantine']\nbyzantine = [0, 1]", "byzantine cannot be tuned"),
        ("tune = ['lerning_rate']", "did you mean 'learning_rate'"),
        ("tune = ['learning_rate']", "only one value"),
        ("[tune]\nlearning_rate = [1, 2]", "a list of the axes"),
        (f"{TUNED}evaluate_on = 'test'", "unset evaluate_on"),
        ("labels = ['Ours']", "names in a paper"),
    ],
)
def test_a_sweep_file_that_cannot_be_tuned_is_refused(text, cause):
    Path("grid.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_sweep("grid.toml")


def test_a_real_sweep_shows_only_the_test_score_of_its_choice(hedgerow):
    Path("grid.toml").write_text("rounds = 4\nattack = 'none'\nlearning_rate = [0.001, 0.3]")
    output = hedgerow("sweep grid.toml --out sweep --jobs 1 --set tune=learning_rate")
    loser, winner = (json.loads(Path(run, "summary.json").read_text()) for run in load(OUT).directory)
    assert chosen() == {0.3} and f"validation accuracy {loser['validation_accuracy']:.2%}" in output
    assert f"{100 * winner['accuracy']:.2f}" in output and f"{100 * loser['accuracy']:.2f}" not in output


def test_load_has_a_row_for_each_run_and_a_column_for_every_axis():
    text = """
    preset = ["paper-mnist-fedsgd", "paper-mnist-fedavg"]
    learning_rate = [0.001, 0.002]
    weight_cap = [5]
    f = [1, 2]
    decay_after = [[1], [1, 2]]
    """
    made_up(text, lambda config: {"accuracy": 100 * config.learning_rate} if config.f == 1 else None)
    frame, axes = load(OUT), ["preset", "learning_rate", "weight_cap", "f", "decay_after"]
    assert len(frame) == len(frame.drop_duplicates(axes)) == 16 and frame.accuracy.dtype == float
    assert frame.groupby("learning_rate").accuracy.mean().to_dict() == pytest.approx({0.001: 0.1, 0.002: 0.2})
    assert set(frame[frame.accuracy.isna()].state) == {"not run"}
