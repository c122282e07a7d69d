"""LEAF's flags: sample, then filter, then split."""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from hedgerow.common.errors import InputError
from hedgerow.common.spec import Component
from hedgerow.tasks.users import spans

from .store import Store

Fraction = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
TRAIN, VALIDATION, TEST, UNUSED = 0, 1, 2, -1
_SMALL = 0.05


class Selection(NamedTuple):
    """Corpus rows, user by user, with each one's owner and split."""

    rows: np.ndarray
    owners: np.ndarray
    splits: np.ndarray


class Flags(Component):
    size: Literal["small", "full"] = "full"
    s: Literal["niid", "iid"] = "niid"
    iu: Fraction = 0.01
    sf: Fraction | None = None
    k: Annotated[int, Field(ge=0, le=10**9)] = 0
    t: Literal["sample", "user"] | None = None
    tf: Annotated[float, Field(gt=0, lt=1)] | None = None
    vf: Annotated[float, Field(ge=0, lt=1)] = 0.0
    smplseed: Seed = 0
    spltseed: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._training_share + self.vf >= 1:
            raise InputError(f"{self.name}: tf={self._training_share} and vf={self.vf} leave nothing to test on")

    @property
    def _training_share(self) -> float:
        return self.tf or 0.9

    def select(self, corpus: Store, gap: int | None) -> Selection:
        """With a `gap`, a user's samples are split by position, and that many are left out between the parts."""
        if self.s == "iid" and gap:
            raise InputError(
                f"{self.name}: s=iid would put overlapping windows in both the training and the test set; "
                "use --partition iid, which deals out the training set alone"
            )
        # NumPy promises never to change the legacy generator's numbers.
        users, counts, entries = self._sample(corpus["counts"], np.random.RandomState(self.smplseed))
        given = corpus["splits"][entries]
        keeps_split = corpus["splits"].any() and (self.s, self.t, self.tf, self.vf) == ("niid", None, None, 0)
        fewest = 1 if keeps_split or self.t == "user" else 2 + (gap or 0) * (2 if self.vf else 1)
        enough = counts >= max(self.k, fewest)
        kept, users, counts = np.repeat(enough, counts), users[enough], counts[enough]
        random = np.random.RandomState(self.spltseed)
        if keeps_split:
            splits = given[kept]
        elif self.t == "user":
            splits = np.repeat(self._split(np.array([len(users)]), random, None), counts)
        else:
            splits = self._split(counts, random, gap)
        if not ((splits == TRAIN).any() and (splits == TEST).any()):
            raise InputError(f"{self.name}: these flags leave too few samples to train and test; raise sf or lower k")
        return Selection(corpus["rows"][entries[kept]], np.repeat(users, counts), splits)

    def _sample(self, counts: np.ndarray, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The users, how many samples each has, and those samples' places in the corpus's index."""
        quota = int((self.sf or (_SMALL if self.size == "small" else 1)) * counts.sum())
        if self.s == "iid":
            users = np.arange(max(round(self.iu * len(counts)), 1))
            shares = quota // len(users) + (users < quota % len(users))
            return users, shares, random.permutation(counts.sum())[:quota]
        users = random.permutation(len(counts))
        # Whole users until the quota is met; the last is cut short.
        taken = np.diff(np.minimum(counts[users].cumsum(), quota), prepend=0)
        return users, taken, spans((counts.cumsum() - counts)[users], taken)

    def _split(self, counts: np.ndarray, random: np.random.RandomState, gap: int | None) -> np.ndarray:
        """For consecutive groups of these sizes, each member's split."""
        groups = np.repeat(np.arange(len(counts)), counts)
        position = spans(np.zeros_like(counts), counts)
        if gap is None:
            position[np.lexsort((random.random_sample(len(groups)), groups))] = position.copy()
        gap = gap or 0
        usable = counts - gap * (2 if self.vf else 1)
        train = np.maximum(np.minimum((self._training_share * usable).astype(int), usable - 1), 1)
        validation = np.minimum((self.vf * usable).astype(int), usable - train - 1)
        splits = np.full(len(groups), UNUSED, np.int8)
        splits[position >= (train + validation + counts - usable)[groups]] = TEST
        position -= train[groups]
        splits[(position >= gap) & (position < gap + validation[groups])] = VALIDATION
        splits[position < 0] = TRAIN
        return splits
