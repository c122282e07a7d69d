"""The ledger of spent privacy on a client's disk."""

import configparser
import subprocess
import sys

import pytest
from commands import ROOT

from hedgerow.common.budget import Budget, ledger_path, read_ledger
from hedgerow.common.errors import InputError

SPENDER = """
from hedgerow.common.budget import Budget
from hedgerow.common.secrecy import RefusalError
for _ in range(40):
    try:
        Budget("shared", 50).spend(2.5)
        print("sent")
    except RefusalError:
        pass
"""


def test_processes_that_race_for_a_budget_spend_it_exactly():
    started = [
        subprocess.Popen([sys.executable, "-c", SPENDER], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        for _ in range(3)
    ]
    assert sum(process.communicate()[0].count(b"sent") for process in started) == 50
    assert read_ledger() == {"shared": {2.5: 50}}


def test_the_operator_sees_each_budget_and_renews_one(hedgerow):
    assert "No budget" in hedgerow("budget")
    for name, noise in (("north", 20), ("north", 10), ("south", 20)):
        Budget(name, 2).spend(noise)
    assert "north: sent 1 update at noise 20 and 1 update at noise 10" in hedgerow("budget")
    assert "did you mean 'north'" in hedgerow("budget --renew nort", 2)
    assert (Budget("north", 2).left(), Budget("north", 5).left()) == (0, 3)
    hedgerow("budget --renew north")
    assert (Budget("north", 2).left(), Budget("south", 2).left()) == (2, 1)


@pytest.mark.parametrize(
    "content",
    [
        "",
        "{}",
        '{"format_version": 1, "budgets": {"a": {"1": 1',
        '{"format_version": 1, "budgets": {"a": {"1": -5}}}',
        '{"format_version": 2, "budgets": {}}',
    ],
)
def test_a_damaged_ledger_refuses_and_is_left_as_it_is(hedgerow, content):
    Budget("a", 9).spend(1)
    ledger_path().write_text(content)
    with pytest.raises(InputError, match="damaged"):
        Budget("b", 9).spend(1)
    assert "damaged" in hedgerow("client --id 0 --privacy-clip 1 --privacy-noise 1 --privacy-rounds 2", 2)
    assert ledger_path().read_text() == content


def test_a_ledger_that_cannot_be_kept_refuses():
    ledger_path().parent.write_text("a file, where the folder should be")
    with pytest.raises(InputError, match="HEDGEROW_STATE"):
        Budget("a", 9).spend(1)


def test_the_service_keeps_the_ledger_in_the_folder_that_systemd_preserves():
    unit = configparser.ConfigParser(interpolation=None, strict=False)
    unit.read(ROOT / "deploy/hedgerow-client.service")
    assert f"HEDGEROW_STATE=/var/lib/{unit['Service']['StateDirectory']}" in unit["Service"]["Environment"].split()
