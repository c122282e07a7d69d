"""What the dashboard says, and to whom. Its behaviour in a browser is in test_dashboard_browser.py."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from commands import ROOT, records
from resuming import crash
from watching import fetch, headlines, start_dashboard

from hedgerow import run
from hedgerow.experiment.config import Config
from hedgerow.numerics.privacy import epsilon
from hedgerow.study.dashboard.history import MOST_POINTS, History, rounds_of_client, thinned
from hedgerow.study.dashboard.parts import Curves
from hedgerow.study.dashboard.serving import Page
from hedgerow.study.dashboard.view import View
from hedgerow.study.report.page import write_page

RUN = Path("run")


def test_only_the_printed_address_opens_the_page_and_nothing_is_written(commands, hedgerow):
    result = run(clients=5, byzantine=1, rounds=5, out=RUN)
    before = {path: path.stat().st_mtime_ns for path in RUN.rglob("*")}
    dashboard, address = start_dashboard(commands)
    status, page = fetch(address)
    assert status == 200 and headlines(page)["Accuracy"][0] == f"{result.accuracy:.1%}"
    assert headlines(page)["Doubted"][0] == "Client 0" and "contradict" in headlines(page)["Doubted"][1]
    base, _, query = address.partition("?")
    wrong = [base, address[:-1], address + "x", f"{base}?token=", f"{base}?token=%ff", f"{base}config.toml?{query}"]
    refusals = [*map(fetch, wrong), fetch(address, method="POST"), fetch(address, headers={"Host": "other.invalid"})]
    assert {status for status, _ in refusals} == {403} and query[6:] not in str(refusals)
    assert [fetch(f"{address}&client={client}")[0] for client in (4, 5, -1, "x", "9" * 5000)] == [
        200,
        404,
        404,
        400,
        400,
    ]
    (listener,) = (c.laddr for c in psutil.Process(dashboard.pid).net_connections() if c.status == "LISTEN")
    assert listener.ip == "127.0.0.1" and "cannot listen" in hedgerow(f"dashboard run --port {listener.port}", status=2)
    assert {path: path.stat().st_mtime_ns for path in RUN.rglob("*")} == before
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write("nonsense\n")
    assert fetch(address)[0] == 503
    dashboard.send_signal(signal.SIGTERM)
    assert dashboard.ends_with(-signal.SIGTERM).strip() == address
    assert "is not a run" in hedgerow("dashboard nowhere", status=2)


def test_privacy_counts_every_round_that_was_sent():
    crash(Config.of({"clients": 2, "attack": "none", "privacy_clip": 1, "privacy_noise": 20}), 3)
    assert headlines(Page(View(RUN)).render())["Privacy spent"][0] == f"ε = {epsilon(20, 3):.3g}"


@pytest.mark.parametrize("stored", ["runs-0.1.0/finished", "runs-0.1.0/recommended", "tables-0.2.0/visits"])
def test_an_earlier_releases_run_opens(stored):
    shutil.copytree(ROOT / "tests/released" / stored, RUN)
    page = Page(View(RUN))
    assert "<polyline" in page.render() and "<polyline" in page.render(client=0)


def test_the_reports_writer_takes_the_same_document():
    run(clients=5, byzantine=1, rounds=3, out=RUN)
    assert "Client 0 is doubted since round 3" in write_page(View(RUN).overview(), Path("report")).read_text()


def test_the_history_follows_a_record_that_grows_is_cut_and_grows_past_its_old_end():
    def shown(*losses, rest=""):
        lines = (json.dumps({"round": number, "loss": loss}) + "\n" for number, loss in enumerate(losses, 1))
        Path("metrics.jsonl").write_text("".join(lines) + rest)
        history.catch_up()
        return history.points("loss").tolist()

    history = History(Path())
    assert shown() == [] and shown(9, None, rest='{"round": 3') == [[1, 9]]
    assert shown(9, None, 7) == [[1, 9], [3, 7]] and shown(9) == [[1, 9]]
    assert shown(5, 4, 3, 2) == [[1, 5], [2, 4], [3, 3], [4, 2]]


def test_one_bad_round_among_100000_stays_on_the_curve():
    points = np.column_stack([np.arange(100_000), np.random.default_rng(0).uniform(0.8, 0.9, 100_000)])
    points[54_321, 1] = 0.1
    assert len(kept := thinned(points)) <= MOST_POINTS and [54_321, 0.1] in kept.tolist()


@pytest.mark.parametrize("values", [[0], [1, 1], [0.3, 0.31], [-2, 5], [1e-9, 3e-9], [1, 3e38], [1e30, 1e30]])
def test_each_point_is_drawn_where_the_axis_says(values):
    drawing = Curves([], [["line", number, value] for number, value in enumerate(values, 1)]).drawing()
    places, labels = zip(*drawing.up, strict=True)
    read = np.interp([y for _, y in drawing.lines["line"]], places[::-1], list(map(float, labels[::-1])))
    assert read == pytest.approx(values, abs=(float(labels[-1]) - float(labels[0])) / 1000)


def test_a_sampled_clients_history_has_its_own_rounds_and_any_client_can_be_found():
    run(clients=120, clients_per_round=30, attack="none", strategy="median", rounds=6, out=RUN)
    for client in (1, 11, 119):
        drawn = [line for line in records(RUN) if client in line["clients"]]
        expected = [(line["round"], 30 * line["trust"][line["clients"].index(client)]) for line in drawn]
        assert [(own["round"], own["trust"]) for own in rounds_of_client(RUN, client, 9)] == expected
    view = View(RUN)

    def listed(*query):
        return [row[0].client for row in view.overview(*query).sections[2].parts[0].rows]

    assert sorted(listed("", 1) + listed("", 2) + listed("", 99)) == list(range(120)) and listed("19") == [19, 119]
