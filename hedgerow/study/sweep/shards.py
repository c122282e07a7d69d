"""Several processes, perhaps on several machines, that each run a part of one sweep in one folder."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.files import writing
from hedgerow.common.locking import exclusive, is_held

_CLAIMS, _TURN = ".shards", ".turn.lock"


class Shard(NamedTuple):
    number: int
    """From 1."""
    total: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise InputError(f"--shard takes I/N with I from 1 to N, such as 1/4, and not {excerpt(text, 40)!r}")
        return cls(int(found[1]), int(found[2]))

    def share(self, names: Iterable[str]) -> set[str]:
        """In the order of the hashes that end the names, so that no shard gets all of one slow rule or attack."""
        return set(sorted(names, key=lambda name: name.rpartition("_")[::-1])[self.number - 1 :: self.total])


WHOLE = Shard(1, 1)


@contextmanager
def taking_turns(directory: Path) -> Iterator[None]:
    """For the work that shards share, such as listing the cells and downloading the data."""
    with ExitStack() as stack:
        with writing(directory):
            stack.enter_context(FileLock(directory / _TURN))
        yield


@contextmanager
def claimed(directory: Path, shard: Shard) -> Iterator[None]:
    """Hold the shard's cells, unless a running process may have some of them."""

    def claim(of: Shard) -> Path:
        return directory if of == WHOLE else directory / _CLAIMS / f"{of.number}-of-{of.total}"

    with exclusive(claim(shard)):
        # Each claims before it looks, so of two that start together at least one sees the other.
        others = [Shard.parse(path.name.replace("-of-", "/")) for path in directory.glob(f"{_CLAIMS}/*-of-*")]
        for other in (WHOLE, *others):
            if other.total != shard.total and is_held(claim(other)):
                user = "a sweep that has no --shard" if other == WHOLE else f"shard {other.number}/{other.total}"
                raise InputError(f"{directory} is in use by {user}, whose cells overlap these")
        yield
