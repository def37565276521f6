"""Brings any array to NumPy."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._arrays import dtype_of, torch_of
from .._types import Array

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]


def to_numpy(array: Array) -> NDArray[Any]:
    """The same elements and type. Host memory is shared, and device memory is copied."""
    if torch := torch_of(array):
        same_size = getattr(torch, f"int{8 * array.element_size()}")  # torch gives NumPy no bfloat16 or float8
        return np.asarray(array.detach().view(same_size).cpu().numpy()).view(dtype_of(array))
    if hasattr(array, "__array__") or not hasattr(array, "__dlpack__"):
        return np.asarray(array)
    return np.from_dlpack(array, device="cpu")


def to_floats(array: Array) -> Floats:
    return to_numpy(array).astype(np.float64)


def to_integers(array: Array) -> Integers:
    return to_numpy(array).astype(np.int64)
