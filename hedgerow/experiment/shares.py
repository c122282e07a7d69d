"""Which samples each client holds."""

from typing import NamedTuple

import numpy as np

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.randomness import Purpose, stream
from hedgerow.tasks import DATASETS, PARTITIONS, Dataset, Samples, partition
from hedgerow.tasks.dataset import Split
from hedgerow.tasks.own.splitting import first_groups
from hedgerow.tasks.users import Users

from .config import Config, Training


class Shares(NamedTuple):
    samples: Samples
    rows: list[np.ndarray] | Users
    """By client id."""


def dataset_of(settings: Training, copy: str | None = None) -> Dataset:
    """The data set as this run reads it. `copy` is a client's spec for it, in place of the server's."""
    dataset = DATASETS.build(copy or settings.dataset)
    dataset.reads_as_released, dataset.is_dealt = settings.data_version == 1, not settings.natural
    return dataset


def check_source(dataset: Dataset, config: Config, deployed: bool) -> None:
    """Refuse settings that need samples where there are none."""
    if dataset.is_schema and not (deployed and config.evaluation == "clients"):
        dataset.load("train")
    if config.hold_out_rounds and not dataset.is_schema:
        raise InputError("hold_out_rounds is for sites with their own tables, under `hedgerow server --schema`")
    # A deployed client may stand for any user.
    if config.natural and config.evaluation == "clients" and not deployed:
        scored, trained = (dataset.users(split)[1].ids for split in (config.scored_split, "train"))
        if not np.isin(scored, trained).any():
            raise InputError(f"no client that trains has {config.scored_split} samples; set evaluation = server")


def training_shares(dataset: Dataset, settings: Training) -> Shares:
    if settings.natural:
        return Shares(*seated_users(dataset, settings))
    samples = dataset.load("train")
    labels = samples.labels.numpy()
    if PARTITIONS.build(settings.partition).needs_classes and (labels.ndim != 1 or labels.dtype.kind == "f"):
        raise InputError(f"{settings.partition} needs one class for each sample; choose iid, quantity-skew or natural")
    if settings.evaluate_on == "test":
        return Shares(samples, partition(settings.partition, labels, settings.clients, settings.seed))
    dealt = np.delete(np.arange(len(labels)), validation_rows(len(labels), settings, dataset.people("train")))
    shares = partition(settings.partition, labels[dealt], settings.clients, settings.seed)
    return Shares(samples, [dealt[rows] for rows in shares])


def validation_rows(count: int, settings: Training, groups: np.ndarray | None = None) -> np.ndarray:
    """The training samples that no client gets. They depend on the seed alone, so every defence meets the same."""
    if not (held := round(count * settings.validation_share)):
        raise InputError(f"validation_share = {settings.validation_share} holds out none of {count} training samples")
    order = stream(settings.seed, Purpose.VALIDATION).permutation(count)
    return np.sort(order[:held] if groups is None else order[first_groups(groups[order], held)])


def held_out_samples(dataset: Dataset, settings: Training, split: Split) -> Samples:
    """For clients that are dealt their samples. Natural clients have the data set's own splits."""
    if split == "test":
        return dataset.load("test")
    samples = dataset.load("train")
    return samples.take(validation_rows(len(samples.labels), settings, dataset.people("train")))


def scored_shares(dataset: Dataset, settings: Training) -> Shares:
    """The test samples of clients that are dealt theirs. Each class is shared out as its training samples were."""
    samples, clients = dataset.load("test"), settings.clients
    count = len(samples.labels)
    if dataset.reads_as_released or not PARTITIONS.build(settings.partition).needs_classes:
        return Shares(samples, [np.arange(client % count, count, clients) for client in range(clients)])
    training, shares = training_shares(dataset, settings)
    trained, labels = training.labels.numpy(), samples.labels.numpy()
    held = [trained[shares[client]] for client in range(clients)]
    holders, held_labels = np.repeat(np.arange(clients), list(map(len, held))), np.concatenate(held)
    owners = np.arange(count) % clients
    for label in np.intersect1d(labels, held_labels):
        rows, theirs = np.flatnonzero(labels == label), holders[held_labels == label]
        rows = stream(settings.seed, Purpose.PARTITION, 1, int(label)).permutation(rows)
        owners[rows] = theirs[(2 * np.arange(len(rows)) + 1) * len(theirs) // (2 * len(rows))]
    dealt = np.split(owners.argsort(kind="stable"), np.bincount(owners, minlength=clients).cumsum()[:-1])
    for client in (client for client, rows in enumerate(dealt) if not len(rows)):
        # Too small to earn a sample, it shares one of its commonest class.
        affinity = np.bincount(held[client], minlength=labels.max() + 1)[labels]
        best = np.flatnonzero(affinity == affinity.max())
        dealt[client] = best[[client % len(best)]]
    return Shares(samples, dealt)


def seated_users(dataset: Dataset, settings: Training) -> tuple[Samples, Users]:
    """Client k is the k-th of the users that the settings name, or else of the data set's."""
    samples, users = dataset.users("train")
    if settings.users:
        if settings.clients not in (0, len(settings.users)):
            raise InputError(f"clients = {settings.clients}, but users names {len(settings.users)}")
        return samples, named(users, settings.users)
    if settings.clients > len(users):
        raise InputError(f"clients = {settings.clients:,}, but {dataset.name} has {len(users):,} users to train on")
    return samples, users.take(slice(settings.clients or None))


def named(users: Users, names: tuple[str, ...]) -> Users:
    known = users.names
    places = [np.flatnonzero(known == name) for name in names]
    for name in (name for name, place in zip(names, places, strict=True) if not len(place)):
        raise InputError(f"there is no user {excerpt(name, 60)!r}; `hedgerow data NAME --users` lists them")
    return users.take(np.concatenate(places))


def held_out_users(dataset: Dataset, seated: Users, split: Split) -> tuple[Samples, Users]:
    """The held-out samples of these users, and those of users who never train."""
    samples, users = dataset.users(split)
    users = users.take(np.isin(users.ids, seated.ids) | ~np.isin(users.ids, dataset.users("train")[1].ids))
    if not len(users):
        raise InputError(f"these users of {dataset.name} have no {split} samples" + "; set vf" * (split != "test"))
    return samples, users
