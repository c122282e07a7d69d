"""torchvision's classification models, with random initial weights."""

import math
from types import ModuleType
from typing import Any, Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from hedgerow.common.errors import InputError, unknown
from hedgerow.common.spec import Component, Registry

from .task import Task

MODELS = Registry["TorchvisionModel"]("model")


def torchvision() -> ModuleType:
    try:
        import torchvision
    except ImportError as error:
        raise InputError(f"{error}; install Hedgerow with its `torchvision` extra") from error
    return torchvision


@MODELS.register("torchvision")
class TorchvisionModel(Component):
    """A model's name and options, as in `torchvision:resnet18,norm=group`."""

    name_: str = ""
    norm: Literal["batch", "group"] = "batch"
    groups: PositiveInt = 2
    stem: Literal["standard", "small"] = "standard"

    def build(self, task: Task) -> nn.Module:
        models, shape = torchvision().models, task.input_shape
        if self.name_ not in (names := models.list_models(models)):
            raise unknown("torchvision model", self.name_, names)
        if len(shape) < 2 or shape[:-2] not in ((), (1,), (3,)):
            raise InputError(f"{self.name_} takes images, and the samples of {task.name} have shape {shape}")
        model = models.get_model(self.name_, weights=None, num_classes=task.class_count, **self._arguments(shape))
        if self.stem == "small":
            self._shrink_stem(model)
        if self.norm == "group":
            self._use_group_norm(model)
        if shape[:-2] != (3,):
            model.register_forward_pre_hook(_grey_as_colour)
        return model

    def _arguments(self, shape: tuple[int, ...]) -> dict[str, Any]:
        if self.name_ in ("googlenet", "inception_v3"):
            # The objective reads one output, so the auxiliary heads would never train.
            return {"aux_logits": False, "init_weights": True}
        return {"image_size": shape[-1]} if self.name_.startswith("vit_") else {}

    def _shrink_stem(self, model: Any) -> None:
        """The usual change for 32 x 32 images, which the standard stem would cut to 8 x 8 at once."""
        if not isinstance(model, torchvision().models.ResNet):
            raise InputError(f"stem=small is for ResNets, and {self.name_} is not one")
        model.conv1, model.maxpool = nn.Conv2d(3, model.conv1.out_channels, 3, padding=1, bias=False), nn.Identity()
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")

    def _use_group_norm(self, model: nn.Module) -> None:
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.BatchNorm2d)}
        if not layers:
            raise InputError(f"{self.name_} has no batch norm for norm=group to replace")
        for name, layer in layers.items():
            parent, _, child = name.rpartition(".")
            norm = nn.GroupNorm(math.gcd(self.groups, layer.num_features), layer.num_features, layer.eps)
            norm.weight, norm.bias = layer.weight, layer.bias
            setattr(model.get_submodule(parent), child, norm)


def _grey_as_colour(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
    (images,) = arguments
    return images.reshape(len(images), 1, *images.shape[-2:]).expand(-1, 3, -1, -1)
