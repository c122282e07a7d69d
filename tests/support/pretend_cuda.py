"""A stand-in for a CUDA device. It proves where tensors are placed, and nothing about kernels or speed.

Tensors stay on the CPU. The storage of those "on CUDA" carries a mark, so views share it, and each operation is
checked as PyTorch would check it.
"""

import contextlib
import types
import warnings
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
MIXED = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
# These take tensors from either side, or only look at another tensor's shape.
EITHER_SIDE = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}
# These keep their lengths on the CPU.
PACKED = {"_pack_padded_sequence", "_pad_packed_sequence"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
WAITS = {"item", "tolist", "nonzero", "unique", "equal", "__bool__", "__int__", "__float__", "__index__"}


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _on_cuda(tensor):
    return getattr(_storage(tensor), "on_cuda", False)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _device(value):
    return torch.device("cuda", value) if isinstance(value, int) else torch.device(value)


class PretendCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.properties = types.SimpleNamespace(name="Pretend", total_memory=2**31, is_integrated=0, major=8, minor=0)
        self.free = 2**33
        self.largest_tensor = 2**33
        """A larger one is out of memory."""
        self.refusals = 0
        self.has_kernels = True
        self.may_wait = True
        self.uploads = []
        """The size in bytes of each."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__class__.__name__ == "getset_descriptor":
            return self._attribute(func, args[0])
        if func in (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as):
            return self._move(func, *args, **kwargs)
        if func is Tensor.pin_memory:
            return args[0].clone()
        if func in (torch._C._nn._parse_to, torch.device):
            return func(*args, **kwargs)
        if name == "_cudnn_rnn_flatten_weight":
            for weight in args[0]:
                _storage(weight).packed = True
            return None
        tensors = _tensors(args, kwargs)
        on_cuda = any(map(_on_cuda, tensors))
        if on_cuda:
            self._check(name, args, kwargs, tensors)
        if kwargs.get("device") is not None and _device(kwargs["device"]).type != "meta":
            wanted, kwargs["device"] = _device(kwargs["device"]).type == "cuda", "cpu"
            if name in ("tensor", "as_tensor", "asarray"):
                return self._placed(func(*args, **kwargs), wanted, waits=True)
            on_cuda = wanted
        if on_cuda and getattr(kwargs.get("generator"), "device", CUDA).type == "cpu":
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if on_cuda and not self.has_kernels:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice.")
        result = func(*args, **kwargs)
        if on_cuda:
            given = [_storage(tensor) for tensor in tensors]
            for tensor in _tensors(result[0] if name in PACKED else result):
                if not any(_storage(tensor) is storage for storage in given):
                    self._mark(tensor)
        return result

    def _attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if name in ("device", "is_cuda", "is_cpu") and _on_cuda(tensor):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]
        return self._mark(value) if name == "grad" and value is not None and _on_cuda(tensor) else value

    def _check(self, name, args, kwargs, tensors):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        self._wait(name in WAITS)
        if name in RECURRENT:
            weights = next(part for part in args[2:] if isinstance(part, list))
            if not all(getattr(_storage(weight), "packed", False) for weight in weights):
                warnings.warn("RNN module weights are not part of single contiguous chunk of memory.", stacklevel=1)
        if name in ("__getitem__", "__setitem__"):
            indices = _tensors(args[1])
            if not _on_cuda(args[0]) and any(_on_cuda(index) and index.ndim for index in indices):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            # Assigning to a slice is a copy, which may cross devices.
            tensors = _tensors(args[0], args[2:]) if indices else []
        if name in EITHER_SIDE | PACKED or not any(map(_on_cuda, tensors)):
            return
        # A CPU tensor with no dimensions counts as a number, unless it is written to.
        writes = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        written = _tensors(args[:1] if writes else (), kwargs.get("out"))
        if not all(map(_on_cuda, [*written, *(tensor for tensor in tensors if tensor.ndim)])):
            raise RuntimeError(f"{MIXED} ({name})")

    def _move(self, func, tensor, *args, **kwargs):
        if func in (Tensor.cuda, Tensor.cpu):
            return self._placed(tensor, func is Tensor.cuda, waits=not kwargs.get("non_blocking"))
        if args and isinstance(args[0], Tensor):
            return self._placed(tensor, _on_cuda(args[0]), waits=True, dtype=args[0].dtype)
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return func(tensor, *args, **kwargs)
        wanted = _on_cuda(tensor) if device is None else device.type == "cuda"
        return self._placed(tensor, wanted, waits=not non_blocking, dtype=dtype, copy=copy, memory_format=layout)

    def _placed(self, tensor, on_cuda, waits, copy=False, **changes):
        moves = _on_cuda(tensor) != on_cuda
        self._wait(moves and waits)
        result = tensor.to(copy=copy or moves, **{key: value for key, value in changes.items() if value is not None})
        if moves and on_cuda:
            self.uploads.append(result.numel() * result.element_size())
        return self._mark(result) if on_cuda else result

    def _mark(self, tensor):
        if (size := _storage(tensor).nbytes()) > self.largest_tensor and not _on_cuda(tensor):
            self.refusals += 1
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes. GPU 0 has\nless.")
        _storage(tensor).on_cuda = True
        return tensor

    def _wait(self, waits):
        if waits and not self.may_wait:
            raise RuntimeError("called a synchronizing CUDA operation")


@contextlib.contextmanager
def pretend_cuda():
    """For the calling thread."""
    mode = PretendCuda()
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": lambda device: contextlib.nullcontext(),
        "get_device_properties": lambda device=None: mode.properties,
        "mem_get_info": lambda device=None: (mode.free, mode.properties.total_memory),
        "get_rng_state": lambda device=None: torch.zeros(0),
        "set_sync_debug_mode": lambda choice: setattr(mode, "may_wait", choice != "error"),
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
    }
    idle = ("set_rng_state", "manual_seed", "synchronize", "empty_cache", "memory_reserved", "memory_allocated")
    try:
        with mock.patch.multiple(torch.cuda, **answers, **{name: lambda *_, **__: 0 for name in idle}), mode:
            yield mode
    finally:
        # Choosing the device set these for the whole process, and they would change later results on the CPU.
        if torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(False)
            torch.backends.cuda.enable_flash_sdp(True)
