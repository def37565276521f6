"""Arrays on the CPU or a GPU, made in the same way on both."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._arrays import dtype_of, torch_of
from .._device_array import DeviceArray
from .._types import Array, DeviceInfo

# A prime, so that no two rows or pages of an array that repeats these values are alike.
_DISTINCT_NORMALS = 2_097_169
_PAGE_BYTES = 4096


@functools.cache
def _normals(dtype: str, scale: float) -> NDArray[Any]:
    if (dtype, scale) == ("float32", 1):
        return np.random.default_rng(0).standard_normal(_DISTINCT_NORMALS, np.float32)
    values = _normals("float32", 1) * scale
    return np.asarray(np.clip(np.rint(values), -127, 127) if dtype == "int8" else values, dtype)


class Device:
    """Makes NumPy arrays on the CPU, and `DeviceArray`s on a GPU. Types are named as in NumPy, "bfloat16" included."""

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.type, _, index = info.device.partition(":")
        self.index = int(index or 0)
        self.rng = np.random.default_rng(0)
        self.threads = 1  # for peers that must know as they prepare; a `Machine` sets it
        if self.type == "cuda":
            _native.bench.use_gpu(self.index)

    @contextmanager
    def limited_to(self, multiprocessors: int) -> Iterator[None]:
        """Makes the process's CUDA calls divide their work as for a GPU with so few."""
        before = _native.bench.limit_multiprocessors(multiprocessors)
        try:
            yield
        finally:
            _native.bench.limit_multiprocessors(before)

    def empty(self, shape: Sequence[int], dtype: str = "bfloat16") -> Array:
        if self.type == "cuda":
            return DeviceArray.empty(shape, dtype, self.index)
        # NumPy aligns to 16 bytes only, which would make every vector load straddle two cache lines.
        size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
        memory = np.empty(size + _PAGE_BYTES, np.uint8)
        return memory[-memory.ctypes.data % _PAGE_BYTES :][:size].view(dtype).reshape(shape)

    def tile(self, values: NDArray[Any], shape: Sequence[int]) -> Array:
        """An array that repeats `values`, like `np.resize`. They cross to a GPU only once."""
        array = self.empty(shape, values.dtype.name)
        flat = array.reshape(-1)
        filled = min(values.size, flat.size)
        flat[:filled] = np.ascontiguousarray(values).reshape(-1)[:filled]
        while filled < flat.size:
            count = min(filled, flat.size - filled)
            flat[filled : filled + count] = flat[:count]
            filled += count
        return array

    def put(self, values: Any, dtype: str | None = None) -> Array:
        """A contiguous copy of host values."""
        values = np.asarray(values, dtype)
        return self.tile(values, values.shape)

    def zeros(self, shape: Sequence[int], dtype: str = "bfloat16") -> Array:
        return self.tile(np.zeros(1 << 16, dtype), shape)

    def host_normal(self, shape: Sequence[int], dtype: str = "bfloat16", scale: float = 1) -> NDArray[Any]:
        """Normal values with a standard deviation of `scale`, at the speed of a copy."""
        start = int(self.rng.integers(_DISTINCT_NORMALS))
        values, size = _normals(dtype, scale), int(np.prod(shape, dtype=np.int64))
        if start + size <= values.size:
            return values[start : start + size].reshape(shape).copy()
        return np.resize(np.roll(values, -start), shape)

    def normal(self, shape: Sequence[int], dtype: str = "bfloat16", scale: float = 1) -> Array:
        """`host_normal`, on this device."""
        size = min(int(np.prod(shape, dtype=np.int64)), _DISTINCT_NORMALS)
        return self.tile(self.host_normal((size,), dtype, scale), shape)

    def spoil(self, array: Array) -> None:
        """Sets every bit of a contiguous array: NaN in floats, and -1 in integers."""
        if isinstance(array, DeviceArray):
            _native.bench.gpu_fill(array.address, 0xFF, array.nbytes)
        else:
            array.reshape(-1).view(np.uint8)[:] = 0xFF


def to_host(array: Array) -> NDArray[Any]:
    """A NumPy array from one of any kind. Slice a large array first."""
    if torch := torch_of(array):
        raw = array.contiguous().reshape(-1).view(torch.uint8).cpu().numpy()
        return np.asarray(raw).view(dtype_of(array)).reshape(tuple(array.shape))
    return np.asarray(array)


def to_torch(array: Array) -> Any:
    """A torch tensor on the same memory, for a peer."""
    import torch

    same_size = "uint8" if array.dtype.itemsize == 1 else f"int{8 * array.dtype.itemsize}"
    return torch.utils.dlpack.from_dlpack(array.view(same_size).__dlpack__()).view(getattr(torch, dtype_of(array)))
