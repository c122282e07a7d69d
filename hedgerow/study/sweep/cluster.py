"""Running a sweep's cells on a Ray cluster, whose machines need not share a disk."""

import tempfile
from collections.abc import Generator, Mapping
from pathlib import Path

from hedgerow.common.files import write_atomically, writing
from hedgerow.engines.launch import run_experiment
from hedgerow.engines.ray_session import ray_session
from hedgerow.experiment.config import Config
from hedgerow.runs.records import SUMMARY
from hedgerow.runs.user_code_hashes import factories_of, own_components

from .grid import as_cell
from .manifest import cell_path, reason_for, record_failure
from .parcel import unpack

_CELLS_PER_WORKER = 50


def run_on_cluster(
    cells: Mapping[str, Config], directory: Path, address: str, parcel: bytes
) -> Generator[str, None, None]:
    """Yields each cell's name as it ends. A cell's files come back when it has finished."""
    with ray_session(address) as ray:
        has_gpus = bool(ray.cluster_resources().get("GPU"))
        # Starting a worker takes longer than a small cell. But a GPU's memory and a user's modules would carry over.
        has_own_code = any(c.plugins or any(own_components(c)) or any(factories_of(c)) for c in cells.values())
        task = ray.remote(max_calls=1 if has_gpus or has_own_code else _CELLS_PER_WORKER)(_run_cell)
        running = {
            task.options(num_cpus=config.threads or 1, num_gpus=int(has_gpus and config.device != "cpu")).remote(
                config, parcel
            ): name
            for name, config in cells.items()
        }
        while running:
            (reference,), _ = ray.wait(list(running))
            name = running.pop(reference)
            try:
                files = ray.get(reference)
            except ray.exceptions.RayError as error:
                record_failure(directory, name, reason_for(getattr(error, "cause", error)))
            else:
                for file, content in files.items():
                    with writing(directory):
                        (cell_path(directory, name) / file).parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(cell_path(directory, name) / file, content)
            yield name


def _run_cell(config: Config, parcel: bytes) -> dict[str, bytes]:
    unpack(parcel)
    with tempfile.TemporaryDirectory() as folder:
        run_experiment(as_cell(config), Path(folder))
        # The summary marks a run as finished, so it is last.
        files = sorted(filter(Path.is_file, Path(folder).rglob("[!.]*")), key=lambda path: path.name == SUMMARY)
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
