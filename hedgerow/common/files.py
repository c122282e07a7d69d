"""Writing files so that a crash or a full disk leaves the old content whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import HedgerowError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into an error that names it."""
    try:
        yield
    except OSError as error:
        raise HedgerowError(f"cannot write {path}: {error.strerror or error}") from error


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_atomically(path: Path, content: bytes, *, private: bool = False, durable: bool = True) -> None:
    with staged(path, content, private=private, durable=durable):
        pass


@contextmanager
def staged(path: Path, content: bytes, *, private: bool = False, durable: bool = True) -> Iterator[None]:
    """Put `content` on the disk now, and give it the name `path` once the block has ended well."""
    partial = partial_path(path)
    mode = 0o600 if private else 0o666
    with writing(path):
        partial.unlink(missing_ok=True)
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            yield
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
