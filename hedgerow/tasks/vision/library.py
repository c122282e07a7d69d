"""Reaching torchvision, which is an extra."""

from types import ModuleType

from hedgerow.common.errors import InputError


def torchvision() -> ModuleType:
    try:
        import torchvision
    except ImportError as error:
        raise InputError(f"{error}; install Hedgerow with its `torchvision` extra") from error
    return torchvision
