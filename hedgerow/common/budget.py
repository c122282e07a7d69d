"""The ledger on a client's own disk, which counts the private updates that have left it."""

import logging
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import platformdirs
from filelock import FileLock
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from .errors import InputError, unknown
from .files import write_atomically, writing
from .secrecy import RefusalError

log = logging.getLogger(__name__)

_LOCK_SECONDS = 60

Spending = dict[PositiveFloat, PositiveInt]
"""The number of updates that were sent at each noise."""


class _Ledger(BaseModel):
    format_version: Literal[1]
    budgets: dict[str, Spending]


@dataclass(frozen=True)
class Budget:
    name: str
    """Made only of what the client's operator chose, so that no server can ask for a fresh one."""
    rounds: int

    def left(self) -> int:
        """Raises if the ledger is damaged or could not be written."""
        with _held():
            return max(self.rounds - sum(read_ledger().get(self.name, {}).values()), 0)

    def spend(self, noise: float) -> None:
        """Count one update, or refuse it. The count is on the disk when this returns."""
        with _held():
            budgets = read_ledger()
            spending = Counter(budgets.get(self.name))
            if spending.total() >= self.rounds:
                log.warning("The budget in %s is spent. To renew it, run: %s", ledger_path(), self.renewal)
                raise spent(self.rounds)
            spending[noise] += 1
            _write(budgets | {self.name: dict(spending)})

    @property
    def renewal(self) -> str:
        return f"hedgerow budget --renew {shlex.quote(self.name)}"


def spent(rounds: int) -> RefusalError:
    return RefusalError(f"this client has spent its privacy budget of {rounds} rounds")


def ledger_path() -> Path:
    folder = os.environ.get("HEDGEROW_STATE") or platformdirs.user_state_dir("hedgerow")
    return Path(folder).expanduser() / "budgets.json"


def read_ledger() -> dict[str, Spending]:
    try:
        return _Ledger.model_validate_json(ledger_path().read_bytes()).budgets
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"cannot read the privacy ledger {ledger_path()}: {error.strerror}") from error
    except ValidationError as error:
        raise InputError(
            f"the privacy ledger {ledger_path()} is damaged or is from a newer Hedgerow, so no update may leave. "
            "Restore it from a copy, or delete it to renew every budget"
        ) from error


def renew(name: str) -> Spending:
    """Start a budget again. Returns what it had spent."""
    with _held():
        if name not in (budgets := read_ledger()):
            raise unknown("budget", name, budgets)
        spending = budgets.pop(name)
        _write(budgets)
    return spending


@contextmanager
def _held() -> Iterator[None]:
    folder = ledger_path().parent
    # The folder keeps others out. The lock is open to all, so that root's use of it cannot shut a service out.
    lock = FileLock(folder / "budgets.lock", timeout=_LOCK_SECONDS, mode=0o666)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise InputError(
            f"cannot keep the privacy ledger in {folder}: {error.strerror or error}. "
            "Set HEDGEROW_STATE to a folder that this account can write, and that lasts"
        ) from error
    try:
        yield
    finally:
        lock.release()


def _write(budgets: dict[str, Spending]) -> None:
    path = ledger_path()
    write_atomically(path, _Ledger(format_version=1, budgets=budgets).model_dump_json(indent=1).encode() + b"\n")
    # Otherwise a power cut could bring the old count back. Windows cannot open a folder.
    if os.name == "posix":
        with writing(path):
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
