from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch.utils.data import IterableDataset

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.user_code import resolve
from hedgerow.models.calling import Part
from hedgerow.tasks.dataset import DATASETS
from hedgerow.tasks.description import MAX_BYTES

from .dataset import NOBODY, Contents, OwnDataset
from .splitting import names_people

_LABELS = ("labels", "label", "target", "y")
_CLIENT = "client"


@DATASETS.register("torch")
class Torch(OwnDataset):
    """Your PyTorch Dataset, from factory=module:function, which returns it or a (train, test) pair.

    An item is (input, label), (input, label, client), or a dictionary with a `labels` entry. An input may have several
    parts, such as token ids and a mask: a tuple gives the model's arguments, and a dictionary its keywords. Each item
    is read once, so a random transform is drawn once.
    """

    holds_arrays = True

    factory: str = ""
    label: PositiveInt | None = None
    """The label's place in an item, from 1. What comes before it is the input, and what follows it the client."""
    standardise: bool | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """By default the inputs are standardised for the reference model, and reach a user's model as they are."""
    _parts: tuple[Part, ...] = field(default=(), init=False, repr=False)

    @property
    def origin(self) -> str:
        return self.factory

    def read(self) -> Contents:
        source = resolve("factory", self.factory)
        try:
            # The same draws in every process.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                made = source() if callable(source) else source
                sets = [self._items(one) for one in (made if isinstance(made, tuple) else [made])]
            items = [item for one in sets for item in one]
            if _CLIENT in items[0]:
                for item in items[len(sets[0]) :]:
                    item.setdefault(_CLIENT, np.array(NOBODY))
            # Test items need not say whose they are.
            keys = [key for key in items[0] if key != "person" or all(key in item for item in items)]
            for key in (key for key in keys if any(key not in item for item in items)):
                raise InputError(f"{self.factory}: some of its training items have a {key}, and others lack one")
            sides = {key: np.stack([item[key] for item in items]) for key in keys}
        except InputError:
            raise
        except Exception as error:  # The user's own code can raise anything.
            raise InputError(f"{self.factory} must give (input, label) items of one shape: {excerpt(error)}") from error
        held_out = np.arange(len(items)) >= len(sets[0]) if len(sets) > 1 else None
        return Contents(
            sides["input"],
            sides["label"],
            sides.get(_CLIENT),
            held_out,
            people=None if self.person == "none" else sides.get("person"),
        )

    def suit_reference_model(self) -> None:
        if self.standardise is None and not self.reads_as_released:
            self.standardise = True  # pyright: ignore[reportIncompatibleVariableOverride]
            self._describe_again()

    def input_parts(self) -> Sequence[Sequence[Part]]:
        """Unnamed parts of one shape may also be the rows of one input."""
        stacked = self.contents.inputs.ndim > 2 or not any(part.name or part.shape for part in self._parts)
        if not self._parts or (self.standardise and stacked):
            return [()]
        if self.standardise:
            raise InputError(f"{self.factory} has inputs of several parts, which standardise=true would spoil")
        return [(), self._parts] if stacked else [self._parts]

    def _items(self, dataset: Any) -> list[dict[str, np.ndarray]]:
        items, size = [], 0
        for item in dataset if isinstance(dataset, IterableDataset) else map(dataset.__getitem__, range(len(dataset))):
            inputs, rest = self._named_fields(item) if isinstance(item, Mapping) else self._placed_fields(item)
            items.append({"input": self._joined(inputs)} | {key: _array(value) for key, value in rest.items()})
            if (size := size + sum(part.nbytes for part in items[-1].values())) > MAX_BYTES:
                raise ValueError(f"they pass the limit of {MAX_BYTES // 2**30} GiB")
        return items

    def _named_fields(self, item: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The input; and the label, with the client and the person if there are any."""
        labels = [key for key in _LABELS if key in item]
        if not labels or (len(labels) > 1 and not self.reads_as_released):
            raise ValueError(f"a dictionary needs its label under just one of {', '.join(_LABELS)}")
        keys = {"label": labels[0]} | ({_CLIENT: _CLIENT} if _CLIENT in item else {})
        # A recommender takes its user as an input.
        people = [key for key in item if names_people(key) and not key.lower().startswith(("user", "group"))]
        if people and not self.reads_as_released:
            keys["person"] = people[0]
        inputs = {key: value for key, value in item.items() if key not in keys.values()}
        return inputs, {role: item[key] for role, key in keys.items()}

    def _placed_fields(self, item: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        place = self.label or self._label_place(item)
        if not 2 <= place <= len(item):
            raise ValueError(f"an item of {len(item)} has no input with a label in place {place}")
        inputs = item[0] if place == 2 else tuple(item[: place - 1])
        return inputs, dict(zip(("label", _CLIENT), item[place - 1 :], strict=False))

    def _label_place(self, item: Sequence[Any]) -> int:
        """A label is one value, so whatever has more is an input, as in TensorDataset(ids, mask, labels)."""
        if len(item) <= 2:
            return 2
        single = [place for place in range(2, len(item) + 1) if _array(item[place - 1]).size == 1]
        if self.reads_as_released:
            return 2 if 2 in single else len(item)
        if single in ([], [len(item)]):
            return len(item)
        ends_in_client = not self.is_dealt or _array(item[-1]).dtype.kind == "U"
        if ends_in_client and single == [len(item) - 1, len(item)]:
            return single[0]
        raise InputError(
            f"cannot tell the label in the items of {self.factory}: add {' or '.join(f'label={p}' for p in single)} "
            "for its place. What comes before it is the input, as in (ids, length, label), and what follows it is the "
            "client, as in (input, label, client), which --partition natural assumes"
        )

    def _joined(self, inputs: Any) -> np.ndarray:
        if isinstance(inputs, Mapping):
            named = [(name, _array(inputs[name])) for name in sorted(inputs)]
        elif isinstance(inputs, tuple | list) and any(np.ndim(_array(part)) for part in inputs):
            named = [(None, _array(part)) for part in inputs]
        else:
            return _array(inputs)
        parts = tuple(Part(name, array.shape, _type_of(name, array)) for name, array in named)
        if self._parts not in ((), parts):
            raise ValueError("the parts of their inputs differ; pad them to one length")
        self._parts, arrays = parts, [array for _, array in named]
        whole = [array for array in arrays if array.dtype.kind != "f"]
        if len(whole) < len(arrays) and any(np.abs(array.astype(float)).max() > 2**24 for array in whole):
            raise ValueError("beside fractions, whole numbers may be at most 2**24")
        if len({part.shape for part in parts}) == 1 and not parts[0].name:
            return np.stack(arrays)
        return np.concatenate([array.ravel() for array in arrays])


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    return np.asarray(value)


def _type_of(name: str | None, array: np.ndarray) -> torch.dtype:
    if array.dtype.kind not in "fbiu":
        raise ValueError(f"the input {name or 'part'} is not numbers")
    return {"f": torch.float32, "b": torch.bool}.get(array.dtype.kind, torch.int64)
