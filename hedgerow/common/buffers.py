"""The tensors of a model that are outside its flat vector, and which of them move."""

from collections.abc import Iterable

from torch import Tensor, nn

from .errors import InputError
from .layout import Layout, stored_tensors
from .tensors import Tensors, same_bytes


def other_tensors(model: nn.Module, layout: Layout) -> dict[str, Tensor]:
    """Everything that is stored with the model and has no slot: masks, ids, counters and frozen layers."""
    slots = {slot.key for slot in layout.slots}
    return {key: tensor for key, tensor in stored_tensors(model).items() if key not in slots and tensor.numel()}


class Buffers:
    """Watches these tensors by value, since a model may change one in place, through `.data`, or by rebinding it."""

    def __init__(self, model: nn.Module, keys: Iterable[str]) -> None:
        tensors = stored_tensors(model)
        self.initial = {key: tensors[key].detach().clone() for key in keys}
        self.moved: set[str] = set()
        keys_by_id = {id(tensors[key]): key for key in self.initial}
        # A tied tensor has several homes.
        self._homes: dict[str, list[tuple[nn.Module, str]]] = {key: [] for key in self.initial}
        for module in model.modules():
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if id(tensor) in keys_by_id:
                    self._homes[keys_by_id[id(tensor)]].append((module, name))

    def load(self, values: Tensors) -> None:
        """Give the model these values, and their initial ones to all the others."""
        self.moved |= values.keys()
        for key in self.moved:
            value = values.get(key, self.initial[key]).clone()
            for module, name in self._homes[key]:
                if name in module._parameters:
                    getattr(module, name).data = value
                else:
                    setattr(module, name, value)

    def read(self) -> dict[str, Tensor]:
        """A copy of each tensor that has ever moved."""
        values = {}
        for key, initial in self.initial.items():
            value = getattr(*self._homes[key][0])
            if key in self.moved or value is None or not same_bytes(value, initial):
                if value is None or (value.shape, value.is_floating_point()) != (
                    initial.shape,
                    initial.is_floating_point(),
                ):
                    raise InputError(
                        f"the model changes the shape or the type of its buffer {key}, which then cannot be shared; "
                        "register it with persistent=False"
                    )
                self.moved.add(key)
                values[key] = value.detach().to(initial.dtype, copy=True)
        return values
