"""Keeping control characters off the terminal, in the processes that Hedgerow itself runs."""

import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO, cast

from .text import printable

_LAYOUT = "\t\n"


class PrintableFormatter(logging.Formatter):
    def __init__(self, prefix: str = "") -> None:
        super().__init__()
        self.prefix = prefix

    def formatMessage(self, record: logging.LogRecord) -> str:
        return self.prefix + printable(record.message)

    def formatException(self, ei: Any) -> str:
        return printable(super().formatException(ei), _LAYOUT)


class _PrintableStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text, _LAYOUT))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def show_log(prefix: str = "", level: int = logging.INFO) -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("hedgerow")
    handler.setFormatter(PrintableFormatter(prefix))
    log.handlers = [handler]
    log.setLevel(level)


@contextmanager
def guarded_terminal() -> Iterator[None]:
    """Covers standard output, warnings and a last traceback. Progress bars need the rest of standard error as it is."""
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *parts, **named: printable(format_warning(*parts, **named), _LAYOUT)
    try:
        with redirect_stdout(cast(TextIO, _PrintableStream(sys.stdout))):
            yield
    except Exception:
        sys.exit(printable(traceback.format_exc().rstrip(), _LAYOUT))
    finally:
        warnings.formatwarning = format_warning
