"""What every observer shares."""

import copy
import logging
import re
from collections.abc import Callable, Iterable
from typing import Any

from hedgerow.common.errors import excerpt
from hedgerow.common.spec import Component, Registry
from hedgerow.experiment.plan import Plan
from hedgerow.runs.run_directory import RunDirectory

log = logging.getLogger(__name__)

Record = dict[str, Any]


class Observer(Component):
    """Receives each round's record. It cannot change a result, so a resumed run may have other observers."""

    def open(self, plan: Plan, directory: RunDirectory) -> None:
        """Before the server waits for its clients. The directory may still be empty, and must be left so."""

    def begin(self, plan: Plan, directory: RunDirectory) -> None:
        """Before the first round, and again when a run resumes. Rounds after the last checkpoint then come again."""

    def on_round(self, record: Record) -> None:
        """A line of metrics.jsonl."""

    def end(self, summary: Record) -> None:
        """After the last round."""

    def close(self) -> None:
        """However the run ends, once `begin` or an `open` of its own has returned."""


class Callback(Observer):
    """Calls a function with each record."""

    function: Callable[[Record], object]

    def on_round(self, record: Record) -> None:
        self.function(record)


class _Guarded(Observer):
    """Once a run has begun, an observer that fails is left out, and training goes on."""

    inner: Any

    def open(self, plan: Plan, directory: RunDirectory) -> None:
        self._failed, self._has_begun = False, False
        self.inner.open(plan, directory)

    def begin(self, plan: Plan, directory: RunDirectory) -> None:
        self.inner.begin(plan, directory)
        self._has_begun = True

    def on_round(self, record: Record) -> None:
        self._tell(self.inner.on_round, record)

    def end(self, summary: Record) -> None:
        self._tell(self.inner.end, summary)

    def close(self) -> None:
        if self._has_begun or type(self.inner).open is not Observer.open:
            self.inner.close()

    def _tell(self, hook: Callable[[Record], None], news: Record) -> None:
        try:
            if not self._failed:
                hook(copy.deepcopy(news))
        except Exception as error:  # The user's own code can raise anything.
            self._failed = True
            log.warning("going on without observer %s: %s: %s", self.inner.name, type(error).__name__, excerpt(error))


OBSERVERS = Registry[Observer]("observer")


def make_observers(specs: Iterable[str]) -> list[Observer]:
    # A list that was typed as one text has also been cut at the commas between a spec's parameters.
    whole = re.sub(r"\n(?=[\w\s-]*=)", ",", "\n".join(specs))
    return [_Guarded(inner=OBSERVERS.build(spec)) for spec in whole.splitlines()]
