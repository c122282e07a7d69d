"""One client's own samples."""

from functools import lru_cache

import numpy as np

from hedgerow.experiment.config import Training
from hedgerow.experiment.shares import named, scored_shares, seated_users, training_shares
from hedgerow.experiment.trusted_rows import withheld_rows
from hedgerow.tasks import Dataset, Samples
from hedgerow.tasks.users import Users

_scored_shares = lru_cache(maxsize=1)(scored_shares)


def training_shard(
    dataset: Dataset,
    settings: Training,
    client: int,
    user: str | None = None,
    withheld: int = 0,
    every_class: bool = False,
) -> Samples:
    """A copy of the client's rows, so that the rest of the data set can be freed."""
    if user or settings.natural:
        samples, own = dataset.users("train")[0], _own(dataset, settings, client, user)[0]
    else:
        samples, rows = training_shares(dataset, settings)
        own = rows[client]
    if withheld:
        shares, labels = training_shares(dataset, settings).rows, samples.labels if every_class else None
        own = own[~np.isin(own, withheld_rows(shares, withheld, settings.seed, labels))]
    return samples.take(own)


def test_shard(dataset: Dataset, settings: Training, client: int, user: str | None = None) -> Samples:
    if user or settings.natural:
        samples, users = dataset.users(settings.scored_split)
        return samples.take(users.take(users.ids == _own(dataset, settings, client, user).ids[0]).pooled())
    samples, rows = _scored_shares(dataset, settings)  # pyright: ignore[reportArgumentType]  (they can be hashed)
    return samples.take(rows[client])


def _own(dataset: Dataset, settings: Training, client: int, user: str | None) -> Users:
    if user:
        return named(dataset.users("train")[1], (user,))
    return seated_users(dataset, settings)[1].take(slice(client, client + 1))
