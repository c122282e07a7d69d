"""The tables and figures that a report offers to a paper."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest
from made_up_sweeps import OUT, made_up
from scipy import stats

from hedgerow.study.report import paper_figures
from hedgerow.study.report.grouping import blocks
from hedgerow.study.report.latex import escaped
from hedgerow.study.report.paper_tables import by_attacks
from hedgerow.study.report.results import Names, read_results
from hedgerow.study.report.scoreboard import Score, scoreboard
from hedgerow.study.report.tables import Best, Table
from hedgerow.study.report.writing import write_report

PAPER = Path("report/paper")
ACCURACY = {
    ("median", "none"): [90, 92, 94],
    ("krum", "none"): [91, 89, 93],
    ("median", "alie"): [40, 50, 61],
    ("krum", "alie"): [45, 56, 66],
}
OWN_RATES = """
attack = ["none", "alie"]
seed = [0, 1, 2]
[[grid]]
strategy = "median"
learning_rate = 0.001
[[grid]]
strategy = "krum"
learning_rate = 0.3
"""
needs_tex = pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX")


def accuracy(config):
    return {"accuracy": ACCURACY[config.strategy, config.attack][config.seed] / 100}


def table():
    results = read_results(OUT)[1]
    return by_attacks(scoreboard(results), results, Names({"none": "no attack"}))


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def compiled(folder):
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], cwd=folder, check=True)
    return subprocess.check_output(["pdftotext", "-layout", folder / "paper.pdf", "-"], text=True)


def test_a_rate_for_each_defence_gives_one_table_with_the_best_marked():
    made_up(OWN_RATES, accuracy)
    assert len(blocks(read_results(OUT)[1], ["strategy", "attack"])) == 1
    assert table().header == ["defence", "learning rate", "no attack (f=0)", "alie", "worst case"]
    median, krum = table().rows
    # Krum's lead under ALIE is well inside both intervals, and only pairing by seed shows it.
    assert median == ["median", "0.001", "92.00 ± 4.97", "50.33 ± 26.09", "50.33 ± 26.09"]
    assert krum == ["krum", "0.3", "91.00 ± 4.97", "55.67 ± 26.09†", "55.67 ± 26.09†"]
    assert [cell for cell in median + krum if isinstance(cell, Best)] == [median[2], *krum[3:]]


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ("strategy = 'median'\nbyzantine = 2", "strategy = 'krum'\nbyzantine = 3", 2),
        ("strategy = 'median'\nrounds = 3", "strategy = 'krum'", 2),
        ("attack = 'alie'\nlearning_rate = 1", "attack = 'noise'\nlearning_rate = 2", 2),
        ("attack = 'alie'\nf = 1", "attack = 'noise'\nf = 2", 2),
        ("attack = 'alie'", "attack = 'none'\nf = 5", 1),
        ("strategy = 'median'\nlearning_rate = [1, 2]", "strategy = 'krum'\nlearning_rate = [1, 2]", 2),
    ],
)
def test_only_a_defences_own_settings_may_differ_within_a_table(first, second, count):
    made_up(f"[[grid]]\n{first}\n[[grid]]\n{second}", lambda config: None)
    assert len(blocks(read_results(OUT)[1], ["strategy", "attack"])) == count


def test_missing_runs_are_marked_and_an_upper_bound_is_never_best():
    missing = [("median", "alie", seed) for seed in range(3)] + [("krum", "none", 2)]
    made_up(f"f = 4\n{OWN_RATES}", lambda c: None if (c.strategy, c.attack, c.seed) in missing else accuracy(c))
    median, krum = table().rows
    assert table().header[2] == "no attack (f=4)" and krum[2] == "90.00 ± 12.71 (2 of 3 seeds)"
    assert median[4].startswith("≤") and not isinstance(median[4], Best) and not isinstance(krum[4], Best)


def test_the_files_agree_with_scipy_and_a_later_report_leaves_none_stale():
    def scores(config):
        return accuracy(config) | ({"backdoor_success": 0.1 * len(config.strategy)} if config.attack == "alie" else {})

    made_up(f"figures = ['ranking']\n{OWN_RATES}", scores)
    PAPER.mkdir(parents=True)
    (PAPER / "table-mine.tex").write_text("mine")
    write_report(OUT, Path("report"))
    worst, test = rows(PAPER / "comparisons.csv")[0], stats.ttest_rel(ACCURACY["median", "alie"], [45, 56, 66])
    assert [float(worst[key]) for key in ("low", "high")] == pytest.approx(test.confidence_interval(), abs=0.006)
    assert float(worst["p"]) == pytest.approx(test.pvalue, rel=0.01)
    first, interval = rows(PAPER / "scores.csv")[0], stats.ttest_1samp([90, 92, 94], 0).confidence_interval()
    assert [float(first[key]) for key in ("low", "high")] == pytest.approx(interval, abs=0.006)
    assert "| krum | 0.3 | **40.00 ± 0.00** |" in (PAPER / "backdoors.md").read_text()
    assert {row["learning_rate"] for row in rows(Path("report/gauntlet.csv"))} == {"0.001", "0.3"}
    assert (PAPER / "curves-alie.pdf").exists() and "\\toprule" in (PAPER / "table.tex").read_text()
    shutil.rmtree(OUT / "cells")
    write_report(OUT, Path("report"))
    assert [path.name for path in PAPER.glob("[!.]*")] == ["table-mine.tex"]


def test_curves_are_means_with_intervals_in_styles_that_need_no_colour():
    made_up(OWN_RATES, accuracy)
    runs = [run for run in read_results(OUT)[1] if run.config.attack == "none"]
    figure = paper_figures.curves(runs, paper_figures.line_styles(["median", "krum"], str))
    assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == pytest.approx([92, 91])
    band = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx(stats.ttest_1samp([90, 92, 94], 0).confidence_interval())
    styles = paper_figures.line_styles(map(str, range(40)), str).values()
    assert len({(style["marker"], style["linestyle"]) for style in styles}) == 40


def test_partitions_run_from_iid_to_the_most_heterogeneous():
    specs = ["dirichlet", "dirichlet:alpha=10", "iid", "dirichlet:alpha=2"]
    line = {spec: Score([float(place)], None) for place, spec in enumerate(specs)}
    (axes,) = paper_figures.against("partition", {"a": line}, paper_figures.line_styles("a", str), "test").axes
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["IID", "10", "2", "0.1"]
    assert list(axes.lines[0].get_ydata()) == [2, 1, 3, 0]


@needs_tex
def test_any_text_compiles_and_is_never_run(tmp_path):
    texts = [*map(chr, [*range(0x250), *range(0x391, 0x3CA), 0x2013, 0x202E, 0x9632, 0x1F600]), "[1cm]", "*", "a--b"]
    tables = [Table(["a"], [[Best(text)] for text in texts[start : start + 40]]) for start in range(0, len(texts), 40)]
    body = "\n".join([*(table.as_latex() for table in tables), escaped(r"\end{document} é")])
    head = "\\documentclass{article}\\usepackage{booktabs}\\begin{document}\n"
    (tmp_path / "paper.tex").write_text(f"{head}{body}\n\nthe end\\end{{document}}", encoding="ascii")
    text = compiled(tmp_path)
    assert all(part in text for part in ("the end", "[1cm]", "a--b", "[U+9632]", r"\end{document}"))


@needs_tex
@pytest.mark.slow
def test_the_whole_document_compiles_with_a_figure_for_each_axis():
    text = r"""
    title = 'R&D \undefined 100% $ é'
    strategy = ["median", "krum"]
    attack = "alie"
    byzantine = [1, 3]
    partition = ["iid", "dirichlet"]
    seed = [0, 1, 2]
    [labels]
    krum = '[Ours] #1 $x^{ \undefined'
    """
    made_up(text, accuracy)
    write_report(OUT, Path("report"))
    printed = compiled(PAPER)
    assert all(part in printed for part in (r"R&D \undefined 100%", "[Ours] #1", "55.67", "number of attackers"))
    for name in ("attackers-alie-partition-iid", "heterogeneity-worst-case-byzantine-3"):
        assert "234 x" in subprocess.check_output(["pdfinfo", PAPER / f"{name}.pdf"], text=True)
        assert b"/Subtype /Image" not in (PAPER / f"{name}.pdf").read_bytes()
