from importlib.util import find_spec
from pathlib import Path

from hedgerow.common.errors import InputError
from hedgerow.common.files import writing
from hedgerow.experiment.plan import Plan
from hedgerow.runs.run_directory import RunDirectory

from .observer import OBSERVERS, Observer, Record

# Beyond this a chart for each site is more than anyone can read.
_MAX_CHARTED = 100
_NOT_CHARTED = ("round", "worst_site", "scored_round")


@OBSERVERS.register("tensorboard")
class TensorBoard(Observer):
    """Writes each round's numbers, and each site's trust and score, to RUN/tensorboard or to `folder`."""

    folder: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if find_spec("tensorboard") is None:
            raise InputError("tensorboard is not installed; install Hedgerow with its `tensorboard` extra")
        self._writer = None

    def begin(self, plan: Plan, directory: RunDirectory) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        self._charts_sites = plan.config.clients <= _MAX_CHARTED
        with writing(folder := Path(self.folder or directory.path / "tensorboard")):
            # TensorBoard then hides the rounds that a resume or a rollback plays again.
            self._writer = SummaryWriter(str(folder.resolve()), purge_step=directory.resumed_after + 1, flush_secs=5)

    def on_round(self, record: Record) -> None:
        assert self._writer
        numbers = {key: value for key, value in record.items() if key not in _NOT_CHARTED}
        numbers["dropped"], trust = len(record["dropped"]), record["trust"]
        if self._charts_sites:
            sites = record.get("clients", range(len(trust)))
            numbers |= {f"site_trust/{site}": share * len(trust) for site, share in zip(sites, trust, strict=True)}
            for site, own in record.get("site_scores", {}).items():
                numbers |= {f"site_{key}/{site}": value for key, value in own.items() if key != "rows"}
        for tag, value in numbers.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(tag, value, record["round"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
