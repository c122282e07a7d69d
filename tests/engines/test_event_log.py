"""The log says who did what and when, whatever happens to the run."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from pathlib import Path

from commands import ROOT, records
from resuming import crash

from hedgerow import run
from hedgerow.common.locking import is_unused
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.runs import event_log
from hedgerow.runs.event_log import BURST, EVENTS, log_event, log_omissions, read_log
from hedgerow.runs.standing import read_standing

RUN = Path("run")
TURNING = {"clients": 5, "byzantine": 1, "attack": "noise:from=3", "rounds": 10, "checkpoint_seconds": 0}


def story():
    return [(event["event"], event.get("round")) for event in read_log(RUN)]


def test_each_round_has_the_time_at_which_it_ended():
    times = [datetime.now(timezone.utc).replace(microsecond=0)]
    run_experiment(Config.of({"rounds": 3}), RUN, on_round=lambda record: (RUN / EVENTS).read_bytes())
    times += [*(datetime.fromisoformat(record["time"]) for record in records(RUN)), datetime.now(timezone.utc)]
    assert len(times) == 5 and times == sorted(times)


def test_the_log_outlives_a_crash_and_a_rollback_which_alone_raises_a_doubt_again(hedgerow):
    crash(Config.of(TURNING), 8)
    run(**TURNING, out=RUN, resume=True)
    before, doubted = (RUN / EVENTS).read_bytes(), story()[1]
    assert story() == [("started", 0), doubted, ("failed", 8), ("resumed", 7), ("finished", 10)]
    hedgerow("rollback run --to 2")
    assert not read_standing(RUN).doubted
    run(**TURNING, out=RUN, resume=True)
    assert story()[5:] == [("rolled back", 2), ("resumed", 2), doubted, ("finished", 10)]
    assert (RUN / EVENTS).read_bytes().startswith(before)
    assert hedgerow("log run").count("rolled back by") == 1
    assert [json.loads(line)["event"] for line in hedgerow("log run --client 0 --json").splitlines()] == ["doubted"] * 2


def test_strangers_get_a_ration_that_leaves_the_clients_theirs(monkeypatch):
    now = [event_log.time.monotonic() + 1]
    monkeypatch.setattr(event_log.time, "monotonic", lambda: now[0])
    RUN.mkdir()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: log_event(RUN, "refused", reason=f"{n}\n" * 1000), range(2000)))
    log_event(RUN, "refused", client=3)
    assert len(read_log(RUN)) == BURST + 1 and event_log.log_path(RUN).stat().st_size < 10_000
    now[0] += 601
    for _ in range(5):
        log_event(RUN, "refused")
    log_omissions(RUN)
    assert read_log(RUN)[-2]["omitted"] == 2000 - BURST and read_log(RUN)[-1]["refused"] == 4
    assert is_unused(RUN), "a run that never began can be started again"


def test_half_a_line_loses_no_other_and_foreign_text_stays_text(hedgerow):
    RUN.mkdir()
    (RUN / EVENTS).write_text('[]\n{"time": "2020-01-01T00:00:00.000+00:00", "event": "new", "x": "\\u001b[2J"}\n{"ti')
    log_event(RUN, "left", client=1, reason="[{client}]\x1b\n")
    log_event(RUN, "revoked", client=2, at=1e9)
    assert [line.partition("  ")[2] for line in hedgerow("log run").splitlines()] == [
        "Client 2 was revoked.",
        r"New: x \x1b[2J.",
        "Client 1 left: [{client}]  .",
    ]


def test_a_log_that_cannot_be_written_stops_nobody(caplog):
    log_event(Path("gone"), "enrolled", client=0)
    assert "cannot write to the log" in caplog.text


def test_an_earlier_release_has_its_few_events_and_a_mistake_is_named(hedgerow):
    shutil.copytree(ROOT / "tests/released/privacy-0.2.0/second", RUN)
    assert "took its first model" in hedgerow("log run")
    assert "is not a run" in hedgerow("log nowhere", status=2)
