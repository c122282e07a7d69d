"""What a private client may say of a failure. The text of an exception can quote its data."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import HedgerowError, InputError

log = logging.getLogger(__name__)

WITHHELD = "a private client failed; its own log says how"


class RefusalError(InputError):
    """Its text depends on no data, so it may go to the server."""


def withheld(error: Exception) -> RefusalError:
    """The error to send in place of this one, which is logged here. Raise it `from None`."""
    if isinstance(error, RefusalError):
        return error
    log.error("kept from the server: %s", error, exc_info=None if isinstance(error, HedgerowError) else error)
    return RefusalError(WITHHELD)


@contextmanager
def withholding_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise withheld(error) from None
