"""All that attnkit knows about array libraries. It never imports torch: a caller who holds a tensor already has."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16 and float8 with NumPy)
import numpy as np

from ._device_array import DeviceArray
from ._types import ArgumentError, Array, Cache, Format, Layout

_CPU_DEVICES = (1, 3)  # DLPack's codes for host and pinned host memory
_PACKED_WIDTHS = {Format.FP8_V32: 576, Format.FP8_V4: 512, Format.FP8_INDEXER: 128}
# NumPy cannot export these, so they travel as integers of the same size.
_NUMPY_EXTENSION_TYPES = {np.dtype(name): name for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")}

NO_GRADIENTS = "requires grad, but attnkit has no backward pass: use torch.no_grad(), or detach it"


def torch_of(array: Array) -> Any:
    """The torch module if `array` is a torch tensor, else None."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(array, torch.Tensor) else None


def records_gradients(array: Array) -> bool:
    """Whether autograd expects to hear of what is computed from `array`."""
    torch = torch_of(array)
    return bool(torch and array.requires_grad and torch.is_grad_enabled())


def no_gradients() -> AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else nullcontext()


def is_traced(array: Array) -> bool:
    """Whether torch records or intercepts what is done to `array`, whose values and memory may then not exist."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return False
    if torch.compiler.is_compiling():
        return True
    return type(array) is not torch.Tensor and type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def export(array: Array) -> tuple[object, str | None, bool]:
    """A DLPack capsule; the element type, if the capsule's is a stand-in; whether to treat the memory as read-only."""
    if torch := torch_of(array):
        return torch.utils.dlpack.to_dlpack(array), None, False
    if isinstance(array, np.ndarray) and (name := _NUMPY_EXTENSION_TYPES.get(array.dtype)):
        return array.view(f"u{array.itemsize}").__dlpack__(max_version=(1, 0)), name, False
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"a {type(array).__name__} does not support DLPack")
    return array.__dlpack__(max_version=(1, 0)), None, not hasattr(array, "flags")


def shape_of(array: Array) -> tuple[int, ...]:
    """The shape, or () for what is no array: the native call then refuses it by name."""
    return tuple(getattr(array, "shape", ()))


def dtype_of(array: Array) -> str:
    """The element type's name, which NumPy and torch spell alike."""
    return str(getattr(array, "dtype", "float32")).removeprefix("torch.")


def last_extent(array: Array) -> int:
    shape = getattr(array, "shape", ())
    return shape[-1] if shape else 0


def is_among(size: int, *choices: int) -> bool:
    """`size in choices`, which torch 2.11 traces as False whenever `size` is a number and its match is symbolic."""
    return any(size == choice for choice in choices)


def allows(given: int | None, size: int) -> bool:
    """`given in (None, size)`, for the same reason."""
    return given is None or given == size


def cache_width(cache: Cache | Array) -> int:
    """The channels of a decoded row."""
    if not isinstance(cache, Cache):
        return last_extent(cache)
    if cache.format in _PACKED_WIDTHS:
        return _PACKED_WIDTHS[cache.format]
    # Under Python 3.11, torch.compile cannot trace a := in a comprehension.
    shapes = [shape for shape in (shape_of(cache.data), shape_of(cache.rope)) if len(shape) > 1]
    return sum(shape[-1] * (shape[-3] if cache.layout is Layout.NZ and len(shape) > 2 else 1) for shape in shapes)


def empty(operator_name: str, like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
    """An uninitialised result on the device of `like`: a torch tensor for torch input, else a NumPy array."""
    if torch := torch_of(like):
        if dtype is None and shape:
            return like.new_empty(*shape)  # torch parses this form in half the time
        return like.new_empty(shape, dtype=dtype and getattr(torch, dtype))
    if isinstance(like, DeviceArray):
        return like.new_empty(shape, dtype)
    if hasattr(like, "__dlpack_device__") and like.__dlpack_device__()[0] not in _CPU_DEVICES:
        raise ArgumentError(operator_name, "out", f"is required: attnkit cannot make a {type(like).__name__} on a GPU")
    return np.empty(shape, dtype or dtype_of(like))


def current_stream(array: Array) -> int | None:
    """The current CUDA stream of the array's library, if attnkit knows the library."""
    torch = torch_of(array)
    return int(torch.cuda.current_stream(array.device).cuda_stream) if torch and array.is_cuda else None


def scratch(like: Array, size: int) -> Array:
    return empty("workspace", like, (size,), "uint8")
