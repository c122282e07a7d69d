"""Reading text within a limit on its size."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hedgerow.common.errors import InputError


def parse_json(text: str, origin: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not JSON: {error}") from None


def read_text(path: Path, limit: int) -> str:
    with reading(path, limit):
        return path.read_text(encoding="utf-8-sig")


@contextmanager
def reading(path: Path, limit: int) -> Iterator[None]:
    try:
        require_size(path, path.stat().st_size, limit)
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def require_size(origin: object, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{origin} is larger than the limit of {limit / 2**20:g} MiB")
