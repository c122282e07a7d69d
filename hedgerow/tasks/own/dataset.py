"""What all of a user's data sets share: classes, scaling, a held-out fifth and natural clients."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.memory import within_free_memory
from hedgerow.tasks.dataset import Described, Samples, Split
from hedgerow.tasks.description import MAX_CLASSES, Description, magnitude_of, one_label_each
from hedgerow.tasks.users import Users

from .plausibility import refuse_placeholders, refuse_quantities, refuse_row_numbers
from .splitting import every_fifth, first_groups, groups_of
from .windows import split_in_time

log = logging.getLogger(__name__)

NOBODY = "(test set)"
"""The client of the samples in a test set that belongs to none."""


@dataclass
class Contents:
    inputs: np.ndarray
    labels: np.ndarray
    """Numbers or text."""
    owners: np.ndarray | None = None
    """Each row's client, by any name."""
    held_out: np.ndarray | None = None
    """Which rows are the test set, where the source says so."""
    people: np.ndarray | None = None
    """Whose each row is, by any name. Once the rows are split, a number that a row also shares with its copies."""

    def take(self, rows: np.ndarray) -> "Contents":
        arrays = {key: value[rows] for key, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)


class OwnDataset(Described):
    is_private = True
    holds_arrays: ClassVar[bool] = False
    """Not a table, which finds its own people and classes."""

    person: str | None = None
    """What says whose each sample is. With `none`, the split has no regard for people or for time."""
    task: Literal["classification", "regression"] = "classification"
    hidden: Annotated[int, Field(ge=1, le=4096)] = 64
    standardise: bool = True
    _exact_type: torch.dtype | None = field(default=None, init=False, repr=False)

    def read(self) -> Contents:
        raise NotImplementedError

    @property
    def origin(self) -> str:
        """How messages name the source."""
        return getattr(self, "path", self.name)

    @cached_property
    @within_free_memory("the data set")
    def contents(self) -> Contents:
        with within_free_memory(self.origin):
            contents = self.read()
        contents.labels = one_label_each(contents.labels, self.origin)
        inputs, labels = contents.inputs, contents.labels
        if inputs.ndim < 2 or len(inputs) != len(labels) or not inputs.size:
            raise InputError(f"{self.origin} must hold one label and one row of features for each sample")
        if (
            inputs.dtype.kind not in "fiub"
            or not np.abs([inputs.min(), inputs.max()]).max() <= np.finfo(np.float32).max
        ):
            raise InputError(f"{self.origin}: the features must be finite numbers")
        if labels.dtype.kind not in "fiubU" or (labels.dtype.kind == "f" and not np.isfinite(labels).all()):
            raise InputError(f"{self.origin}: the labels must be finite numbers or text")
        if contents.owners is not None and contents.owners.shape != labels.shape:
            raise InputError(f"{self.origin} must name one client for each sample")
        if contents.people is not None and contents.people.shape != labels.shape:
            raise InputError(f"{self.origin} must name one person for each sample")
        if self.reads_as_released:
            contents.people = None
        elif self.holds_arrays:
            if self.standardise:
                refuse_placeholders(inputs, self.origin)
            refuse_row_numbers(inputs, labels, self.origin)
            contents = self._kept_apart(contents)
        if contents.held_out is None:
            contents.held_out = every_fifth(len(labels), contents.owners, contents.people)
            if contents.people is not None and len(labels) >= 5 and not contents.held_out.any():
                contents.held_out = first_groups(contents.people, 1)
        if contents.held_out.all() or not contents.held_out.any():
            raise InputError(f"{self.origin} has too few samples to train on some and test on others")
        return contents

    def _kept_apart(self, contents: Contents) -> Contents:
        """With its people and copies as groups, and without the test samples whose group is trained on."""
        # One who is a client, a class or the whole data set is meant to be on both sides.
        classes = contents.labels if self.task == "classification" else None
        known = (contents.owners, classes, np.zeros(len(contents.labels)))
        people = None if any(_same_groups(contents.people, other) for other in known) else contents.people
        if (test := contents.held_out) is not None and (test.all() or not test.any()):
            return contents
        if test is not None and self.task == "classification":
            self._require_trained_classes(contents.labels[~test], contents.labels[test])
        if people is None and self.person != "none" and (split := split_in_time(contents.inputs, self.origin, test)):
            return replace(contents, held_out=split.held_out, people=split.groups).take(split.kept)
        contents.people = groups = groups_of(contents.inputs, people)
        if test is None:
            return contents
        if not (seen := test & np.isin(groups, groups[~test])).any():
            return contents
        # What is left of a test set that has lost much may be no fair sample.
        if seen.sum() > test.sum() / 5:
            log.info("%s shares people or samples between its splits, so it is split afresh.", self.origin)
            contents.held_out = None
            if contents.owners is not None and NOBODY in contents.owners.tolist():
                return contents.take(~test)
            return contents if people is not None else contents.take(~seen)
        log.info("%s: %d test samples are left out, as their person or a copy is trained on.", self.origin, seen.sum())
        return contents.take(~seen)

    def _require_trained_classes(self, training: np.ndarray, test: np.ndarray) -> None:
        # A rare class may fall to the test set by chance. Another spelling or numbering does not.
        unknown = test[~np.isin(test, training)]
        quantities = test.dtype.kind == "f" and (test % 1).any()
        if len(unknown) > (0 if test.dtype.kind == "U" else len(test) / 20) and not quantities:
            raise InputError(
                f"{self.origin} has test samples, but none to train on, of the classes "
                f"{excerpt(np.unique(unknown).tolist(), 80)}; label both sets alike, or add task=regression"
            )

    def people(self, split: Split) -> np.ndarray | None:
        return None if self.contents.people is None else self.contents.people[self._rows(split)]

    def fetch(self) -> None:
        _ = self.description

    def _rows(self, split: Split) -> np.ndarray:
        return np.flatnonzero((self.contents.held_out == (split == "test")) & (split != "validation"))

    @cached_property
    def classes(self) -> np.ndarray:
        """In the order of the model's outputs."""
        classes = np.unique(self.contents.labels)
        if len(classes) > MAX_CLASSES or (classes.dtype.kind == "f" and (classes % 1).any()):
            raise InputError(
                f"{self.origin} has {len(classes):,} different labels that do not look like classes; "
                "to predict a quantity, add task=regression"
            )
        if len(classes) < 2:
            raise InputError(f"{self.origin} has only one class")
        if self.holds_arrays and not self.reads_as_released:
            refuse_quantities(classes, len(self.contents.labels), self.origin)
        counted = classes.dtype.kind != "U" and classes[0] >= 0 and classes[-1] < 2 * len(classes)
        gapless = counted and len(classes) == classes[-1] + 1
        return np.arange(int(classes[-1]) + 1) if gapless or (counted and self.reads_as_released) else classes

    def number_classes(self, outputs: int) -> bool:
        """A model for ten digits also trains on data that has no 3."""
        classes = self.classes if self.task == "classification" and self.holds_arrays else np.array([""])
        if classes.dtype.kind == "U" or classes[0] < 0 or not len(classes) < outputs == classes[-1] + 1:
            return False
        self.classes = np.arange(outputs)
        self._describe_again()
        return True

    @within_free_memory("the data set")
    def describe(self) -> Description:
        inputs, classifies = self.contents.inputs, self.task == "classification"
        exact = self._exact_type and ("bool" if self._exact_type == torch.bool else "int64")
        return Description(
            shape=inputs.shape[1:],
            classes=self.classes.tolist() if classifies else None,
            target=(0, 1) if classifies else self._target(),
            scaling=self._scaling().tolist(),
            stored_as=exact or ("uint8" if inputs.dtype == np.uint8 else "float32"),
            magnitude=magnitude_of(inputs),
        )

    def _target(self) -> tuple[float, float]:
        if self.contents.labels.dtype.kind == "U":
            raise InputError(f"{self.origin}: task=regression needs labels that are numbers")
        targets = self.contents.labels[self._rows("train")].astype(float)
        return float(targets.mean()), float(targets.std()) or 1.0

    def _scaling(self) -> np.ndarray:
        """What to subtract and what to divide by: for each feature of a vector, or for each channel that has a unit."""
        inputs = self.contents.inputs
        if self._exact_type:
            return np.array([0.0, 1.0])
        if self.standardise and (inputs.ndim == 2 or not (inputs.dtype == np.uint8 or self.reads_as_released)):
            training = inputs[self._rows("train")]
            over = {"axis": (0, *_axes_of_one_unit(training)) if inputs.ndim > 2 else 0, "keepdims": True}
            mean, spread = training.mean(dtype=np.float64, **over)[0], training.std(dtype=np.float64, **over)[0]
            # Rounding gives a constant a spread, which would magnify any other value beyond all bounds.
            least = 0 if self.reads_as_released else 1e-12 * np.abs(mean)
            return np.stack([mean, np.where(spread > least, spread, 1)])
        return np.array([0.0, 255.0 if self.standardise and inputs.dtype == np.uint8 else 1.0])

    def input_types(self) -> Sequence[torch.dtype]:
        """Whole numbers may be measurements, or token ids and masks, which must reach the model as they are."""
        stored = self.contents.inputs.dtype
        exact = {"b": [torch.bool, torch.int64], "f": []}.get(stored.kind, [torch.int64])
        too_long = exact and not self.standardise and np.abs(self.contents.inputs).max() > 2**24
        return [*exact, torch.float32] if too_long else [torch.float32, *exact]

    def give_inputs_as(self, dtype: torch.dtype) -> None:
        if (exact := None if dtype.is_floating_point else dtype) != self._exact_type:
            self._exact_type = exact
            self._describe_again()

    def _describe_again(self) -> None:
        for stale in ("description", "everything", "preparation"):
            vars(self).pop(stale, None)

    def blank(self, count: int) -> Samples:
        """Real samples where they are whole numbers, since zeros may not be valid ids or masks."""
        if self._exact_type:
            return self.everything.take(np.arange(count) % len(self.everything.labels))
        return super().blank(count)

    @cached_property
    @within_free_memory("the data set")
    def everything(self) -> Samples:
        return Samples(self.description.store(self.contents.inputs), torch.from_numpy(self.outcomes()))

    def samples_of(self, inputs: np.ndarray, labels: np.ndarray) -> Samples:
        return (super() if self.reads_as_released else self.description).samples_of(inputs, labels)

    @cached_property
    def preparation(self) -> str:
        return "" if self.reads_as_released and self.holds_arrays else self.description.digest()

    def difference_from(self, preparation: str) -> str:
        return (difference := self.description.difference_from(preparation)) and f"{self.origin} {difference}"

    def outcomes(self) -> np.ndarray:
        """Each sample's class number, or its quantity."""
        labels = self.contents.labels
        return labels.astype(float) if self.task == "regression" else np.searchsorted(self.classes, labels)

    def load(self, split: Split) -> Samples:
        return self.everything.take(self._rows(split))

    def users(self, split: Split) -> tuple[Samples, Users]:
        if self.contents.owners is None:
            return super().users(split)
        names, owners = np.unique(self.contents.owners.astype(str), return_inverse=True)
        rows = self._rows(split)
        rows = rows[owners[rows].argsort(kind="stable")]
        return self.everything, Users.grouped(rows, owners[rows], names, np.full(len(names), ""))

    def notes(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for side in self.everything:
            digest.update(side.numpy().data)
        if not self.reads_as_released:
            digest.update(self.contents.held_out.tobytes())  # pyright: ignore[reportOptionalMemberAccess]
            if (owners := self.contents.owners) is not None:
                digest.update(np.unique(owners.astype(str), return_inverse=True)[1].astype("<i8").tobytes())
        described = self.description
        (shift, scale), (target_shift, target_scale) = described.scaling, described.target
        notes = {"features": described.features} if described.features else {}
        notes |= {"input_shift": shift, "input_scale": scale, "sha256": digest.hexdigest()}
        if described.classes:
            return notes | {"classes": described.classes}
        return notes | {"target_shift": target_shift, "target_scale": target_scale}


def _same_groups(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    if one is None or other is None:
        return False
    codes = np.stack([np.unique(side, return_inverse=True)[1] for side in (one, other)])
    return (codes.max(axis=1) + 1 == np.unique(codes, axis=1).shape[1]).all()


def _axes_of_one_unit(training: np.ndarray) -> tuple[int, ...]:
    """The axes, such as time or a picture's rows, along which every place covers much of the whole range."""
    lows, highs, axes = training.min(axis=0).astype(float), training.max(axis=0).astype(float), []
    background = (training == lows.min()).mean(axis=0)
    for axis in range(lows.ndim):
        others = tuple(other for other in range(lows.ndim) if other != axis)
        wide = highs.max(axis=others) - lows.min(axis=others) >= (highs.max() - lows.min()) / 4
        # A picture's margin is nearly blank, and has no unit of its own.
        if (wide | (background.mean(axis=others) > 0.95)).all():
            axes.append(axis + 1)
    return tuple(axes)
