from hedgerow.experiment.plan import Plan
from hedgerow.experiment.shares import seated_users
from hedgerow.runs.client_scores import write_table
from hedgerow.runs.run_directory import RunDirectory

from .observer import Observer, Record


class RecordWriter(Observer):
    """Writes the run directory: the settings, a line for each round, and the summary."""

    def begin(self, plan: Plan, directory: RunDirectory) -> None:
        self.directory = directory
        directory.begin()
        if plan.config.natural:
            users = seated_users(plan.dataset, plan.config)[1]
            write_table(directory.path, "trained", name=users.names, hierarchy=users.groups, samples=users.counts)

    def on_round(self, record: Record) -> None:
        self.directory.append(record)

    def end(self, summary: Record) -> None:
        self.directory.finish(summary)
