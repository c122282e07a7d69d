"""The natural clients of a data set: writers, speakers, sites."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Users:
    """Who holds which rows in one split. The arrays may be memory-mapped, so one user costs only their rows."""

    ids: np.ndarray
    """Each user's place in `all_names` and `all_groups`, the same in every split."""
    starts: np.ndarray
    stops: np.ndarray
    rows: np.ndarray
    """User k holds rows[starts[k]:stops[k]]."""
    all_names: np.ndarray
    all_groups: np.ndarray
    """LEAF's hierarchies, such as a role's play; empty text where there is none."""

    @classmethod
    def grouped(cls, rows: np.ndarray, owners: np.ndarray, names: np.ndarray, groups: np.ndarray) -> "Users":
        """From rows that lie owner by owner."""
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        return cls(owners[starts], starts, np.append(starts, len(rows))[1:], rows, names, groups)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, user: int) -> np.ndarray:
        return np.array(self.rows[self.starts[user] : self.stops[user]], np.int64)

    @property
    def counts(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def names(self) -> np.ndarray:
        return self.all_names[self.ids]

    @property
    def groups(self) -> np.ndarray:
        return self.all_groups[self.ids]

    def take(self, users: np.ndarray | slice) -> "Users":
        return replace(self, ids=self.ids[users], starts=self.starts[users], stops=self.stops[users])

    def pooled(self) -> np.ndarray:
        """Everyone's rows, user by user."""
        return np.asarray(self.rows[spans(self.starts, self.counts)], np.int64)


def spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """range(start, start + count) for each pair, joined."""
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
