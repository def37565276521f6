"""Large paged caches that are quick to make and to check, because they repeat a few pages that the host keeps."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import reference
from .._caches import read_cache, write_kv
from .._types import Array, Cache, Format, Layout
from ..reference._caches import Rows
from .device import Device, to_torch

_DISTINCT_ROWS = 127 * 64  # a prime number of pages of 64, so that no overflow of an offset lands on a twin
_PACKED = {format.name.lower(): format for format in Format if format is not Format.PLAIN}
GGML_FORMATS = (Format.Q8_0, Format.Q4_0)  # for the CPU only
STORAGE = ("plain", "subnormal", "int8", "fp8", *_PACKED)
_FLASH_MLA_STRIDE = 576  # it wants V4's pages a multiple of this many bytes apart


def page_table(device: Device, lengths: Sequence[int], page_size: int, shuffle: bool = True) -> NDArray[np.int32]:
    """Gives each request pages of its own, numbered from 0. Spare entries are 0."""
    if page_size < 1:
        raise ValueError("this case is paged, so page_size must be 1 or more")
    used = -(-np.array(lengths) // page_size)
    table = np.zeros((len(used), used.max()), np.int32)
    table[np.arange(used.max()) < used[:, None]] = (device.rng.permutation if shuffle else np.arange)(used.sum())
    return table


def slots_of(table: NDArray[Any], positions: NDArray[Any], page_size: int) -> NDArray[Any]:
    """The slots of `positions` [B, ...] in the requests' streams."""
    pages, offsets = np.divmod(positions.reshape(len(table), -1), page_size)
    return np.asarray(np.take_along_axis(table, pages, axis=1) * page_size + offsets).reshape(positions.shape)


class Pages:
    """A cache of normal values, whose rows are [pages, page size, heads, channels] in any layout and storage."""

    def __init__(
        self, device: Device, shape: tuple[int, int, int, int], dtype: str, storage: str = "plain", layout: str = "bsnd"
    ) -> None:
        self._device, self._shape, self._dtype = device, shape, dtype
        pages, self.page_size, heads, width = shape
        distinct = min(pages, -(-_DISTINCT_ROWS // self.page_size))
        rows = (distinct, self.page_size, heads, width)
        self._slots = distinct * self.page_size
        self._is_plain = storage == "plain" and layout == "bsnd"
        order = Layout[layout.upper()]

        if storage in _PACKED:
            format = _PACKED[storage]
            head_bytes = format.row_bytes(width)
            self.row_bytes = heads * head_bytes
            self._host = Cache(np.zeros((*rows[:3], head_bytes), np.uint8), format=format)
            write_kv(device.host_normal((self._slots, heads, width)), None, self._host, None, np.arange(self._slots))
            flat = self._host.data.reshape(distinct, -1)
            padded = np.pad(flat, ((0, 0), (0, -flat.shape[1] % _FLASH_MLA_STRIDE if storage == "fp8_v4" else 0)))
            data = device.tile(padded, (pages, padded.shape[1]))[:, : flat.shape[1]]
            self.cache = Cache(data.reshape(*shape[:3], head_bytes), format=format, layout=order)
            return

        element = {"int8": "int8", "fp8": "float8_e4m3fn"}.get(storage, dtype)
        spread = {"plain": 1, "subnormal": 1e-39}.get(storage, 30)
        data = device.host_normal(rows, element, spread)
        self.row_bytes = heads * width * data.itemsize
        if order is Layout.BNSD:
            data = data.transpose(0, 2, 1, 3)
        elif order is Layout.NZ:  # strips of 32 bytes, as on Ascend
            data = data.reshape(*rows[:3], -1, 32 // data.itemsize).transpose(0, 2, 3, 1, 4)
        scale = None if spread <= 1 else (device.rng.uniform(0.8, 1.2, (heads, width)) / spread).astype(np.float32)
        self._host = Cache(np.ascontiguousarray(data), layout=order, scale=scale)
        on_device = device.tile(self._host.data, (pages, *data.shape[1:]))
        self.cache = Cache(on_device, layout=order, scale=None if scale is None else device.put(scale))

    def channels(self, part: slice) -> "Pages":
        """A view of some channels of each plain row."""
        view = copy.copy(self)
        view.cache, view._host = (replace(each, data=each.data[..., part]) for each in (self.cache, self._host))
        view._shape = (*self._shape[:3], view._host.data.shape[-1])
        view.row_bytes = self.row_bytes * view._shape[3] // self._shape[3]
        return view

    def distinct(self, slots: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The slots that hold different rows, and how often each row is among `slots`."""
        return np.unique(slots % self._slots, return_counts=True)

    def read(self, slots: NDArray[Any], head: int = 0) -> NDArray[np.float64]:
        return Rows(self._host).read(slots % self._slots, head)

    def for_torch(self) -> Any:
        """The decoded rows as a tensor [slots, heads, channels]."""
        data: Array = self.cache.data
        if not self._is_plain:
            decoded = np.empty((self._slots, *self._shape[2:]), self._dtype)
            data = self._device.tile(read_cache(self._host, np.arange(self._slots), out=decoded), self._shape)
        return to_torch(data).flatten(0, 1)


def attend(q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], counts: NDArray[Any], **options: Any) -> Any:
    """The reference for heads q [H, D] of one token, over rows k and v [S, D] that each occur `counts` times."""
    return reference.attention(q[None], k[None, :, None], v[None, :, None], mask=np.log(counts)[None], **options)[0]


def sample_tokens(device: Device, requests: int, tokens: int) -> list[tuple[int, int]]:
    """The first and the last (request, token), and one at random."""
    somewhere = (int(device.rng.integers(requests)), int(device.rng.integers(tokens)))
    return sorted({(0, 0), somewhere, (requests - 1, tokens - 1)})


def tolerance(dtype: str) -> float:
    """For `row_error`: some four times what rounding the weights and the output comes to."""
    return {"bfloat16": 1e-2, "float16": 2e-3, "float32": 2e-5}[dtype]
