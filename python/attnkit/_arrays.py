"""All that attnkit knows about array libraries. It never imports torch: a caller who holds a tensor already has."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16 and float8 with NumPy)
import numpy as np

from . import _native
from ._device_array import DeviceArray
from ._types import ArgumentError, Array, Cache, Format, Layout, spell

_DLPACK_GPUS = (2, 13)  # DLPack's codes for CUDA's device and managed memory
_DLPACK_VERSION = (1, 1)  # the first with float8
_DLPACK_DEFAULT_STREAM = 1  # CUDA's own 0 is forbidden
# These hand out immutable arrays in capsules that have no flag to say so.
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "tensorflow")
FORMAT_BLOCKS = dict(zip(list(Format)[1:], _native.format_blocks, strict=True))
"""The channels and the bytes of each packed format's smallest row."""
_PLAIN, _NZ = Format.PLAIN, Layout.NZ  # an enum is slow to look its members up
# NumPy cannot export these, so they travel as integers of the same size.
_NUMPY_EXTENSION_TYPES = {np.dtype(name): name for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")}

NO_GRADIENTS = "requires grad, but attnkit has no backward pass: use torch.no_grad(), or detach it"


class Result:
    """An array that a call is to make, once it knows that it will run. It has the shape and type of `like` by default.

    Asking torch for two shapes and a type costs a fifth of a tiny call. So the binding makes a result of a float tensor
    from its own views, if `size` is None, a shape, or a last extent: a number, or a tensor that has it.
    """

    __slots__ = ("dtype", "like", "size")

    def __init__(self, like: Array, size: tuple[int, ...] | None = None, dtype: str | None = None) -> None:
        self.like = like
        self.size: Any = size
        self.dtype = dtype

    def layout(self) -> tuple[tuple[int, ...], str | None]:
        return shape_of(self.like) if self.size is None else self.size, self.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout()[0]

    def allocate(self, operator_name: str) -> Array:
        return empty(operator_name, self.like, *self.layout())


class WeightedValues(Result):
    """Attention's result: the rows of q, with `width` channels or else as many as the values."""

    __slots__ = ("q_rope", "width")

    def __init__(self, q: Array, values: Cache | Array, width: int | None, q_rope: Array | None) -> None:
        is_plain = type(values) is Cache and values.format is _PLAIN and values.layout is not _NZ
        self.like = q
        self.size = width if width is not None else values.data if is_plain else values
        self.dtype = None
        self.width = width
        self.q_rope = q_rope

    def layout(self) -> tuple[tuple[int, ...], str | None]:
        width = cache_width(self.size) if self.width is None else self.width
        return (*shape_of(self.like)[:-1], width), result_type(self.like, self.q_rope)


def result_type(q: Array, q_rope: Array | None) -> str | None:
    """Attention's. None for q's own type, which serves unless q is int8."""
    size = getattr(getattr(q, "dtype", None), "itemsize", None)
    if size != 1 and (size is not None or dtype_of(q) != "int8"):
        return None
    return "bfloat16" if q_rope is None else dtype_of(q_rope)


class Kind(IntEnum):
    OTHER = 0
    TORCH = 1
    TORCH_SUBCLASS = 2
    """One that intercepts operators, and so may mean more than its memory, or have none."""
    RESULT = 3


def kind_of(array_type: Any) -> Kind:
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(array_type, torch.Tensor):
        return Kind.RESULT if issubclass(array_type, Result) else Kind.OTHER
    function = getattr(array_type.__torch_function__, "__func__", array_type.__torch_function__)
    plain = function in (torch.Tensor.__torch_function__.__func__, torch._C._disabled_torch_function_impl)
    return (
        Kind.TORCH
        if plain and array_type.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        else Kind.TORCH_SUBCLASS
    )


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


def is_compiling() -> bool:
    """Whether torch.compile is tracing this code, which then cannot call the extension."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def only_default_device() -> bool:
    """A default device is a torch function mode too, but concerns only factories."""
    modes = sys.modules["torch"].overrides._get_current_function_mode_stack()
    return all(type(mode).__name__ == "DeviceContext" for mode in modes)


def is_traced(array: Array) -> bool:
    """Whether torch records or intercepts what is done to `array`, whose values and memory may then not exist."""
    return bool(torch_of(array)) and (
        is_compiling() or _native.torch_is_watching() or kind_of(type(array)) is Kind.TORCH_SUBCLASS
    )


def export(array: Array, written: bool, stream: int) -> tuple[object, str | None, bool]:
    """A DLPack capsule; the element type, if the capsule's is a stand-in; whether the array is immutable."""
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray and hasattr(array, "mask"):
            raise TypeError("DLPack would drop the mask of a masked array")
        name = _NUMPY_EXTENSION_TYPES.get(array.dtype)
        return (
            (array.view(f"u{array.itemsize}") if name else array).__dlpack__(max_version=_DLPACK_VERSION),
            name,
            False,
        )
    if torch := torch_of(array):
        return torch.utils.dlpack.to_dlpack(array), None, False
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"a {type(array).__name__} does not support DLPack")
    on_gpu = is_on_gpu(array)
    ready_for = {"stream": stream or _DLPACK_DEFAULT_STREAM} if on_gpu else {}
    try:
        # A copy would lose what is written, and on a GPU could be freed before the kernels have run.
        capsule = array.__dlpack__(**ready_for, max_version=_DLPACK_VERSION, copy=False if written or on_gpu else None)
    except TypeError:  # a producer from before DLPack 1
        capsule = array.__dlpack__(**ready_for)
    return capsule, None, any(base.__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES for base in type(array).__mro__)


def is_on_gpu(array: Array) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_GPUS


def _layout_of(array: Array) -> tuple[tuple[int, ...], str]:
    """From DLPack, which is all that some arrays have. What it cannot describe, the native call refuses by name."""
    try:
        return _native.layout_of(array) if hasattr(array, "__dlpack__") else ((), "float32")
    except Exception:
        return (), "float32"


def shape_of(array: Array) -> tuple[int, ...]:
    try:
        return tuple(array.shape)
    except AttributeError:
        return _layout_of(array)[0]


def dtype_of(array: Array) -> str:
    """The element type's name, as NumPy and torch spell it."""
    dtype = getattr(array, "dtype", None)
    return str(dtype).removeprefix("torch.") if torch_of(array) or isinstance(dtype, np.dtype) else _layout_of(array)[1]


def last_extent(array: Array) -> int:
    return (shape_of(array) or (0,))[-1]


def is_among(size: int, *choices: int) -> bool:
    """`size in choices`, which torch 2.11 traces as False whenever `size` is a number and its match is symbolic."""
    return any(size == choice for choice in choices)


def allows(given: int | None, size: int) -> bool:
    """`given in (None, size)`, for the same reason."""
    return given is None or given == size


def check_count(operator_name: str, name: str, value: Any, least: int, most: int = 2**31 - 1) -> None:
    """For a number that gives a result its size."""
    torch = sys.modules.get("torch")
    is_integer = isinstance(value, (int, np.integer, torch.SymInt) if torch else (int, np.integer))
    if not (is_integer and least <= value <= most):
        raise ArgumentError(operator_name, name, f"is {spell(value)}, expected an integer from {least} to {most}")


def cache_width(cache: Cache | Array) -> int:
    """The channels of a decoded row."""
    if not isinstance(cache, Cache):
        return (getattr(cache, "shape", None) or shape_of(cache) or (0,))[-1]
    if cache.format is not _PLAIN and cache.format in FORMAT_BLOCKS:
        channels, size = FORMAT_BLOCKS[cache.format]
        return max(last_extent(cache.data) // size, 1) * channels
    width = 0
    for part in (cache.data, cache.rope):
        if part is not None and len(shape := shape_of(part)) > 1:
            width += shape[-1] * shape[-3] if cache.layout is _NZ and len(shape) > 2 else shape[-1]
    return width


def empty(operator_name: str, like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
    """An uninitialised result on the device of `like`: a torch tensor for torch input, else a NumPy array."""
    if torch := torch_of(like):
        # torch parses a named size 2 µs sooner.
        return like.new_empty(size=shape, dtype=dtype and getattr(torch, dtype))
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype or like.dtype)
    if isinstance(like, DeviceArray):
        return like.new_empty(shape, dtype)
    if is_on_gpu(like):
        raise ArgumentError(operator_name, "out", f"is required: attnkit cannot make a {type(like).__name__} on a GPU")
    return np.empty(shape, dtype or dtype_of(like))


def current_stream(array: Array) -> int | None:
    """torch's current stream on a tensor's GPU. The emulator's GPU has none."""
    return int(torch_of(array).cuda.current_stream(array.device).cuda_stream) if array.is_cuda else None


def scratch(like: Array, size: int) -> Array:
    return empty("workspace", like, (size,), "uint8")
