"""What Sent140 and Reddit share: a vocabulary of the commonest training words."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hedgerow.models.objectives import PADDING, UNKNOWN

from .corpus import Record, write_corpus
from .dataset import LeafDataset
from .store import StoreWriter

SPECIAL = {"<PAD>": PADDING, "<UNK>": UNKNOWN}
_ROWS_AT_ONCE = 100_000


class WordDataset(LeafDataset):
    """The corpus numbers every word that it meets. A selection ranks them, and the model knows the first few."""

    vocabulary: Annotated[int, Field(ge=3, le=400_000)] = 10_000

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return dict(SPECIAL)

    def numbered(self, words: Sequence[str], length: int) -> list[int]:
        if not all(isinstance(word, str) for word in words):
            raise ValueError("a token is not text")
        numbers = [self._numbers.setdefault(word, len(self._numbers)) for word in words[:length]]
        return numbers + [PADDING] * (length - len(numbers))

    def write_corpus(self, store: StoreWriter, records: Iterator[Record]) -> None:
        write_corpus(store, records)
        words = [word.encode(errors="replace") for word in self._numbers]
        store.append("words", np.frombuffer(b"".join(words), np.uint8))
        store.append("word_lengths", np.array([len(word) for word in words], np.uint32))
        del self._numbers

    @cached_property
    def words(self) -> list[str]:
        """By their number in the corpus."""
        text, ends = self.corpus["words"].tobytes(), self.corpus["word_lengths"].cumsum().tolist()
        return [text[start:end].decode() for start, end in zip([0, *ends], ends, strict=False)]

    def learn_from(self, store: StoreWriter, training_rows: np.ndarray) -> None:
        counts, tokens = np.zeros(len(self.words), np.int64), self.corpus["x"]
        for start in range(0, len(training_rows), _ROWS_AT_ONCE):
            counts += np.bincount(tokens[training_rows[start : start + _ROWS_AT_ONCE]].ravel(), minlength=len(counts))
        seen = [number for number in np.flatnonzero(counts).tolist() if number > UNKNOWN]
        # Ties go by spelling, so the order of the source files does not matter.
        seen.sort(key=lambda number: (-counts[number], self.words[number]))
        store.append("ranking", np.array([PADDING, UNKNOWN, *seen], np.int32))

    @cached_property
    def known(self) -> np.ndarray:
        """The corpus's number for each of the model's words."""
        return self.prepared["ranking"][: self.vocabulary]

    def translate(self, tokens: Tensor) -> Tensor:
        """The corpus's numbers as the model's."""
        return self._tables(tokens.device)[tokens.long()]

    @cached_property
    def _tables(self) -> Any:
        table = np.full(len(self.corpus["word_lengths"]), UNKNOWN)
        table[self.known] = np.arange(len(self.known))
        return cache(torch.from_numpy(table).to)

    def notes(self) -> dict[str, Any]:
        return super().notes() | {"vocabulary": [self.words[number] for number in self.known]}
