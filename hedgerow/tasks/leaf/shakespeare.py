import logging
import string
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.errors import excerpt
from hedgerow.models.leaf import NextCharacter
from hedgerow.tasks.dataset import DATASETS, Samples
from hedgerow.tasks.download import Remote, download_and_unpack

from .corpus import Record, write_corpus
from .dataset import LeafDataset
from .plays import read_roles
from .store import Store, StoreWriter
from .windows import WINDOW, is_in_order, passage, put_in_order

log = logging.getLogger(__name__)

# Project Gutenberg has since replaced this edition with another, so the second source is MIT's copy of its text.
_TEXT = Remote(
    "https://ocw.mit.edu/ans7870/6/6.006/s08/lecturenotes/files/t8.shakespeare.txt", "a810f89e9f8e213aebd06b9f8c5157d8"
)
ARCHIVE = Remote(
    "https://www.gutenberg.org/files/100/old/old/1994-01-100.zip", "b8d60664a90939fa7b5d9f4dd064a1d5", _TEXT
)
# LEAF's 80 symbols, in its order. Any other character becomes the last, as its index of -1 does there.
ALPHABET = "".join(sorted("\n !\"&'(),-.:;>?[]}" + string.digits + string.ascii_letters))
_CODES = np.array([ALPHABET.find(chr(code)) % len(ALPHABET) for code in range(128)], np.uint8)


@DATASETS.register("shakespeare")
class Shakespeare(LeafDataset):
    """LEAF: the next character after 80 of a role's lines, by role and play."""

    gap = WINDOW - 1
    parser_version = 2

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (WINDOW,)

    @property
    def class_count(self) -> int:
        return len(ALPHABET)

    @cached_property
    def corpus(self) -> Store:
        corpus = self.from_files({})
        if "unjoined" in corpus:
            self.refuse_unless_resumed(
                f"shakespeare: in the JSON, the windows of {excerpt(', '.join(corpus['unjoined']), 100)} are out of "
                "order and do not join into one text, so test answers may be in the training set",
                "Give source=raw, or use JSON files that LEAF made without sampling",
            )
        if "reordered" in corpus:
            log.info(
                "shakespeare: in the JSON, windows are out of order or span two splits for %s. They were put in the "
                "text's order, and are split by position in it.",
                excerpt(", ".join(corpus["reordered"]), 100),
            )
        return corpus

    def write_corpus(self, store: StoreWriter, records: Iterator[Record]) -> None:
        roles: dict[str, list[Record]] = {}
        for record in records:
            roles.setdefault(record.user, []).append(record)
        mended: dict[str, list[str]] = {}
        for role, passages in roles.items():
            if not is_in_order(passages):
                roles[role], joined = put_in_order(passages)
                mended.setdefault("reordered" if joined else "unjoined", []).append(role)
        write_corpus(store, (record for passages in roles.values() for record in passages))
        for outcome, names in mended.items():
            store.append(outcome, np.array(names))

    @cached_property
    def everything(self) -> Samples:
        # The text is stored once, and the windows are a view of it.
        text = torch.from_numpy(self.corpus["x"])
        return Samples(text.unfold(0, WINDOW, 1)[:-1], text[WINDOW:])

    def prepare(self, inputs: Tensor) -> Tensor:
        return inputs.long()

    def model(self) -> nn.Module:
        return NextCharacter(len(ALPHABET), 8, 256, nn.Linear(256, len(ALPHABET)))

    def encode(self, user: str, x: list[Any], y: list[Any]) -> Iterable[Record]:
        passages: list[list[str]] = []
        expected = None
        for window, following in zip(x, y, strict=True):
            if not (isinstance(window, str) and len(window) == WINDOW and len(following + "") == 1):
                raise ValueError(f"each x must be {WINDOW} characters, and each y one")
            if window != expected:
                passages.append([window])
            passages[-1].append(following)
            expected = window[1:] + following
        return [_passage(user, "".join(pieces)) for pieces in passages]

    def decode(self, rows: np.ndarray) -> tuple[list[Any], list[Any]]:
        symbols = np.array(list(ALPHABET))
        windows, labels = self.everything.take(rows)
        return symbols[windows.numpy()].view(f"U{WINDOW}")[:, 0].tolist(), symbols[labels.numpy()].tolist()

    def raw_files(self) -> list[Path]:
        return sorted((self.folder / "raw").glob("*.txt"))[:1]

    def fetch_raw(self) -> None:
        download_and_unpack(ARCHIVE, self.folder / "raw", {"100.txt": "100.txt"})

    def read_raw(self) -> Iterator[Record]:
        (path,) = self.raw_files()
        for role, play, text in read_roles(path):
            if len(text) > WINDOW:
                yield _passage(role, text)._replace(group=play)


def _passage(user: str, text: str) -> Record:
    codes = _CODES[np.minimum(np.frombuffer(text.encode("utf-32-le", "replace"), "<u4"), 127)]
    return passage(user, codes.tobytes())
