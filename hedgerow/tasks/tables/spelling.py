"""When two names, or two texts, are the same."""

import unicodedata
from contextlib import suppress
from functools import lru_cache


def fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


@lru_cache(2**12)
def key(name: str) -> str:
    """Names are the same in any letter case, and however their words are joined."""
    return " ".join(fold(name).replace("_", " ").replace("-", " ").split())


def loose(text: str) -> str:
    """Texts are the same in any letter case, width or spacing, and with a full stop. So are 1, 01 and 1.0."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return (text.removesuffix(".") or text) if (number := whole_number(text)) is None else str(number)


def whole_number(text: str) -> int | None:
    with suppress(ValueError):
        if "_" not in text and (number := float(text)).is_integer() and abs(number) < 2**53:
            return int(number)
    return None
