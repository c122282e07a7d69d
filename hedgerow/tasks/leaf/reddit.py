import html
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from hedgerow.common.errors import InputError
from hedgerow.models.leaf import StackedLSTM
from hedgerow.models.objectives import PADDING, NextToken, Objective
from hedgerow.tasks.dataset import DATASETS, Samples

from .corpus import Record
from .words import WordDataset

LENGTH = 10
_COMMENTS = range(5, 1001)
_NOT_PEOPLE = re.compile(r"\[deleted\]|automoderator|.*bot", re.IGNORECASE)
_REPLACED = {r"https?://\S+": "<URL>", r"/?\bu/[\w-]+": "<USER>", r"/?\br/\w+": "<SUBREDDIT>"}
_TOKEN = re.compile(r"<[A-Z]+>|\w+(?:['-]\w+)*|\S")


@DATASETS.register("reddit")
class Reddit(WordDataset):
    """LEAF: the next word of a comment, by author. A sample is ten consecutive tokens."""

    # By position, so that the pieces of a comment stay together.
    gap = 0

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (LENGTH,)

    @property
    def class_count(self) -> int:
        return len(self.known)

    @cached_property
    def objective(self) -> Objective:
        return NextToken()

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (LENGTH, self.class_count)

    def prepare(self, inputs: Tensor) -> Tensor:
        return self.translate(inputs)

    def batch(self, samples: Samples) -> tuple[Tensor, Tensor]:
        return self.translate(samples.inputs), self.translate(samples.labels)

    def model(self) -> nn.Module:
        model = StackedLSTM(self.class_count, 256, 256, nn.Linear(256, self.class_count))
        for parameter in model.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)
        return model

    def encode(self, user: str, x: list[Any], y: list[Any]) -> Iterable[Record]:
        inputs = [piece for comment in x for piece in comment]
        targets = [piece for label in y for piece in label["target_tokens"]]
        if len(inputs) != len(targets) or not all(isinstance(p, list) and len(p) == LENGTH for p in inputs + targets):
            raise ValueError(f"each x and its target_tokens must be as many lists of {LENGTH} tokens")
        return [self._record(user, inputs, targets)] if inputs else []

    def _record(self, user: str, inputs: list[list[str]], targets: list[list[str]]) -> Record:
        x, y = (np.array([self.numbered(piece, LENGTH) for piece in side], np.int32) for side in (inputs, targets))
        return Record(user, x, y)

    def decode(self, rows: np.ndarray) -> tuple[list[Any], list[Any]]:
        inputs, targets = (side.tolist() for side in self.everything.take(rows))
        labels = [
            {"target_tokens": [self._spelt(piece)], "count_tokens": [[int(token != PADDING) for token in piece]]}
            for piece in targets
        ]
        return [[self._spelt(piece)] for piece in inputs], labels

    def _spelt(self, piece: list[int]) -> list[str]:
        return [self.words[token] for token in piece]

    def raw_files(self) -> list[Path]:
        return sorted(path for path in (self.folder / "raw").glob("RC_*") if path.suffix in ("", ".jsonl", ".ndjson"))

    def fetch_raw(self) -> None:
        raise InputError(
            "Reddit has no stable download. Unpack LEAF's archive, from "
            f"https://drive.google.com/file/d/1ISzp69JmaIJqBpQCX-JJ8-kVyUns8M7o, as train/, val/ and test/ in "
            f"{self.folder}; or put an unpacked Pushshift file such as RC_2017-12 in {self.folder / 'raw'}"
        )

    def read_raw(self) -> Iterator[Record]:
        counts = Counter(author for author, _ in self._comments())
        for author, body in self._comments():
            if counts[author] in _COMMENTS:
                tokens = ["<BOS>", *_tokens(body), "<EOS>"]
                inputs, targets = (
                    [side[start : start + LENGTH] for start in range(0, len(side), LENGTH)]
                    for side in (tokens[:-1], tokens[1:])
                )
                yield self._record(author, inputs, targets)

    def _comments(self) -> Iterator[tuple[str, str]]:
        for path in self.raw_files():
            with path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    try:
                        comment = json.loads(line) if line.strip() else None
                        if comment is not None and not _NOT_PEOPLE.fullmatch(comment["author"]):
                            yield comment["author"], "" + comment["body"]
                    except (ValueError, KeyError, TypeError) as error:
                        raise InputError(f"{path}, line {number}: expected JSON with an author and a body") from error


def _tokens(body: str) -> list[str]:
    text = html.unescape(body).encode("ascii", "ignore").decode().lower()
    for pattern, token in _REPLACED.items():
        text = re.sub(pattern, f" {token} ", text)
    return _TOKEN.findall(text)
