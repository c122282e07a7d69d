"""Starting or joining Ray without the calls to the outside that it makes by default."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hedgerow.common.errors import InputError
from hedgerow.tasks.dataset import data_root


@contextmanager
def ray_session(address: str | None) -> Iterator[Any]:
    """Yields the `ray` module, connected to the cluster at `address` or to a new one on loopback."""
    if find_spec("ray") is None:
        raise InputError("Ray is not installed; install Hedgerow with its `ray` extra")
    with tempfile.TemporaryDirectory(prefix="hedgerow-") as home:
        # Ray asks cloud metadata addresses where it is, unless HOME holds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        changes = {"HOME": home, "HEDGEROW_DATA": str(data_root())}
        # Ray's coming default; it warns until this is set.
        os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
        if address is None:
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        with _environment(changes):
            import ray

            options: dict[str, Any] = {} if address else {"include_dashboard": False}
            try:
                ray.init(address or "local", logging_level=logging.ERROR, **options)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"cannot reach a Ray cluster at {address}: {error}") from error
            try:
                yield ray
            finally:
                ray.shutdown()


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)
