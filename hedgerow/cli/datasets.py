"""`hedgerow data`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from hedgerow.common.errors import InputError, excerpt

if TYPE_CHECKING:
    import numpy as np

    from hedgerow.tasks import Dataset

_FLAGS = ("size", "source", "s", "iu", "sf", "k", "t", "tf", "vf", "smplseed", "spltseed")
_BARS, _BAR_WIDTH = 10, 50


def data(
    context: typer.Context,
    name: Annotated[str, Argument(help="A data set's spec, such as mnist or femnist:sf=0.05, or a path.")],
    size: Annotated[str | None, Option(help="LEAF: full (the default), or small for 5% of the samples.")] = None,
    source: Annotated[str | None, Option(help="LEAF: split (train/ and test/), all_data or raw.")] = None,
    s: Annotated[
        str | None, Option("-s", help="LEAF: niid keeps the users; iid deals the samples to new ones.")
    ] = None,
    iu: Annotated[float | None, Option(help="LEAF: how many iid users, as a fraction of the original ones.")] = None,
    sf: Annotated[float | None, Option(help="LEAF: the fraction of samples to keep.")] = None,
    k: Annotated[int | None, Option("-k", help="LEAF: drop users with fewer samples.")] = None,
    t: Annotated[str | None, Option("-t", help="LEAF: split by sample, within each user, or by user.")] = None,
    tf: Annotated[float | None, Option(help="LEAF: the fraction for training; 0.9 unless given.")] = None,
    vf: Annotated[float | None, Option(help="LEAF: the fraction for validation.")] = None,
    smplseed: Annotated[int | None, Option(help="LEAF: the seed of the sampling.")] = None,
    spltseed: Annotated[int | None, Option(help="LEAF: the seed of the split.")] = None,
    export: Annotated[Path | None, Option(metavar="DIR", help="LEAF: write the splits as LEAF's JSON.")] = None,
    users: Annotated[bool, Option("--users", help="List each client's id, user and training samples.")] = False,
) -> None:
    """Fetch and prepare a data set in $HEDGEROW_DATA, and print its statistics."""
    from hedgerow.experiment.defaults import dataset_spec
    from hedgerow.tasks import DATASETS
    from hedgerow.tasks.dataset import data_root
    from hedgerow.tasks.leaf import LeafDataset

    flags = ",".join(f"{key}={context.params[key]}" for key in _FLAGS if context.params[key] is not None)
    spec = dataset_spec(name.strip())
    spec += ("," if ":" in spec else ":") + flags if flags else ""
    dataset = DATASETS.build(spec)
    if export and not isinstance(dataset, LeafDataset):
        raise InputError(f"--export is for LEAF's data sets, and {dataset.name} is not one")
    if users:
        listed = dataset.users("train")[1]
        for client, (user, count) in enumerate(zip(listed.names, listed.counts, strict=True)):
            print(client, excerpt(user), count, sep="\t")
        return
    if isinstance(dataset, LeafDataset) or getattr(dataset, "client", None):
        _describe_users(dataset)
    else:
        train, test = (len(dataset.load(split).labels) for split in ("train", "test"))
        print(f"{dataset.name}: {train:,} training and {test:,} test samples, {dataset.class_count} outputs.")
    if export and isinstance(dataset, LeafDataset):
        dataset.export(export)
        print(f"LEAF's JSON is in {export}")
    if not dataset.is_private:
        print(f"Its files are kept in {data_root()}")
    print(f"To train on it: hedgerow run --dataset {shlex.quote(spec)}")


def _describe_users(dataset: "Dataset") -> None:
    import numpy as np

    splits = {split: dataset.users(split)[1] for split in ("train", "validation", "test")}
    ids, counts = (np.concatenate([getattr(users, key) for users in splits.values()]) for key in ("ids", "counts"))
    totals = np.bincount(ids, counts).astype(int)[np.unique(ids)]
    print(f"{dataset.name}: {len(totals):,} users, {totals.sum():,} samples, {dataset.class_count:,} outputs")
    for split, users in splits.items():
        if len(users):
            print(f"  {split:<11}{len(users):>10,} users {users.counts.sum():>12,} samples")
    mean, spread = totals.mean(), totals.std()
    skew = ((totals - mean) ** 3).mean() / spread**3 if spread else 0
    print(f"Samples for each user: mean {mean:,.2f}, standard deviation {spread:,.2f}, skewness {skew:.2f}")
    _histogram(totals)
    labels = dataset.users("train")[0].labels
    training, test = (labels[splits[split].pooled()] for split in ("train", "test"))
    if test.ndim == 1 and not test.is_floating_point():
        share = (test == training.long().bincount().argmax()).double().mean()
        print(f"Always guessing the commonest training label scores {share:.2%} on the test samples.")


def _histogram(totals: "np.ndarray") -> None:
    import numpy as np

    # Sizes are heavy-tailed, so the bins widen.
    edges = np.unique(np.geomspace(totals.min(), totals.max() + 1, _BARS + 1).round().astype(int))
    heights = np.histogram(totals, edges)[0]
    for low, high, height in zip(edges, edges[1:] - 1, heights, strict=False):
        print(f"  {low:>7,} to {high:<7,} {height:>9,} {'#' * -(-_BAR_WIDTH * height // heights.max())}")
