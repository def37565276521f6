"""A minimal GPU array, so that `attnkit bench` and `attnkit verify` need no array library on a GPU."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike, NDArray

from . import _native

_DLPACK_CUDA = 2
_DLPACK_CODES = {"int": 0, "uint": 1, "float8_e4m3": 10, "float8_e5m2": 12, "float": 2, "bfloat": 4, "bool": 6}


class DeviceArray:
    """GPU memory with NumPy's views (slices, `reshape`, `transpose`, `view`), copies, and DLPack export."""

    def __init__(self, memory: Any, layout: NDArray[Any]) -> None:
        self._memory = memory
        # NumPy does the stride arithmetic on an array that holds the GPU address. Nothing may read its elements.
        self._layout = layout
        self.shape, self.dtype, self.flags = layout.shape, layout.dtype, layout.flags
        self.ndim, self.size, self.nbytes = layout.ndim, layout.size, layout.nbytes
        self.address: int = layout.__array_interface__["data"][0]

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DTypeLike, index: int) -> "DeviceArray":
        size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
        memory = _native.bench.GpuMemory(max(size, 1), index)
        interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (memory.address, False)}
        return cls(memory, np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype).reshape(shape))

    def new_empty(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> "DeviceArray":
        return self.empty(shape, dtype or self.dtype, self._memory.device)

    def __len__(self) -> int:
        return len(self._layout)

    def __getitem__(self, key: Any) -> "DeviceArray":
        parts = key if isinstance(key, tuple) else (key,)
        if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
            raise TypeError("a DeviceArray takes only ints and slices as indices")
        # Without an ellipsis, NumPy would read an element that all of its indices name.
        return DeviceArray(self._memory, self._layout[parts if ... in parts else (*parts, ...)])

    def reshape(self, *shape: Any) -> "DeviceArray":
        return DeviceArray(self._memory, self._layout.reshape(*shape, copy=False))

    def transpose(self, *axes: Any) -> "DeviceArray":
        return DeviceArray(self._memory, self._layout.transpose(*axes))

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        return DeviceArray(self._memory, self._layout.view(dtype))

    def __setitem__(self, key: Any, source: "DeviceArray | NDArray[Any]") -> None:
        """Copies between contiguous arrays of one shape and type."""
        target = self[key]
        alike = target.shape == source.shape and target.dtype == source.dtype
        if not (alike and target.flags.c_contiguous and source.flags.c_contiguous):
            raise ValueError("a DeviceArray copies only between contiguous arrays of one shape and type")
        address = source.address if isinstance(source, DeviceArray) else source.ctypes.data
        _native.bench.gpu_copy(target.address, address, target.nbytes)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """A copy on the host, once the default stream's work is done."""
        if self.size == 0:
            return np.empty(self.shape, self.dtype)
        low, high = byte_bounds(self._layout)
        span = np.empty(high - low, np.uint8)
        _native.bench.gpu_copy(span.ctypes.data, low, span.size)
        return np.ndarray(self.shape, self.dtype, span, self.address - low, self._layout.strides)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._memory.device

    def __dlpack__(self, **_: Any) -> object:
        code = next(code for prefix, code in _DLPACK_CODES.items() if self.dtype.name.startswith(prefix))
        size = self.dtype.itemsize
        strides = [stride // size for stride in self._layout.strides]
        return _native.bench.gpu_capsule(self._memory, self.address, self.shape, strides, code, 8 * size)
