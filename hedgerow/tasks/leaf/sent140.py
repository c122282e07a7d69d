import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.errors import InputError
from hedgerow.models.leaf import Sentiment
from hedgerow.models.objectives import UNKNOWN
from hedgerow.tasks.dataset import DATASETS
from hedgerow.tasks.download import Remote, download_and_unpack

from .corpus import Record
from .leaf_json import labels_of
from .words import WordDataset

ARCHIVE = Remote(
    "https://cs.stanford.edu/people/alecmgo/trainingandtestdata.zip", "1647eb110dd2492512e27b9a70d5d1bc"
).mirrored_in("https://zenodo.org/records/11116734/files")
_MEMBERS = {"training.1600000.processed.noemoticon.csv": "training.csv", "testdata.manual.2009.06.14.csv": "test.csv"}
_WORD = re.compile(r"[\w']+|[.,!?;]")
_STORED_WORDS, _LSTM_WORDS = 32, 25
_TEXT = 4


@DATASETS.register("sent140")
class Sent140(WordDataset):
    """LEAF: whether a tweet is positive (Go, Bhayani and Huang), by author."""

    reader: Literal["bag", "lstm"] = "bag"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (len(self.known) if self.reader == "bag" else _LSTM_WORDS,)

    @property
    def class_count(self) -> int:
        return 2

    def prepare(self, inputs: Tensor) -> Tensor:
        words = self.translate(inputs)
        if self.reader == "lstm":
            return words[:, :_LSTM_WORDS]
        bags = torch.zeros(len(words), len(self.known), device=words.device)
        return bags.scatter_add_(1, words, (words > UNKNOWN).float())

    def model(self) -> nn.Module:
        if self.reader == "lstm":
            return Sentiment(len(self.known), 100, 100, nn.Sequential(nn.Linear(100, 128), nn.Linear(128, 2)))
        return nn.Sequential(nn.Flatten(), nn.Linear(len(self.known), 2))

    def encode(self, user: str, x: list[Any], y: list[Any]) -> Iterable[Record]:
        if not all(isinstance(tweet, list) and len(tweet) > _TEXT and isinstance(tweet[_TEXT], str) for tweet in x):
            raise ValueError("each x must be [id, date, query, user, text, source]")
        return [self._record(user, x, labels_of(y, 2))]

    def _record(self, user: str, tweets: list[list[str]], labels: np.ndarray) -> Record:
        tokens = [self.numbered(_WORD.findall(tweet[_TEXT].lower()), _STORED_WORDS) for tweet in tweets]
        return Record(user, np.array(tokens, np.int32), labels, originals=[json.dumps(tweet) for tweet in tweets])

    def raw_files(self) -> list[Path]:
        return sorted((self.folder / "raw").glob("*.csv"), reverse=True)

    def fetch_raw(self) -> None:
        download_and_unpack(ARCHIVE, self.folder / "raw", _MEMBERS)

    def read_raw(self) -> Iterator[Record]:
        # As in LEAF, the few neutral tweets count as negative.
        labels = {polarity: np.array([polarity == "4"], np.int16) for polarity in "024"}
        for path in self.raw_files():
            # The published file has a few broken characters.
            with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                lines = csv.reader(file)
                try:
                    for row in filter(any, lines):
                        if len(row) != 6 or row[0] not in labels:
                            raise csv.Error("expected polarity (0, 2 or 4), id, date, query, user and text")
                        yield self._record(row[4], [[*row[1:], path.stem]], labels[row[0]])
                except csv.Error as error:
                    raise InputError(f"{path}, line {lines.line_num}: {error}") from error
