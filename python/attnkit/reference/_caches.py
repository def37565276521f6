"""Every cache layout and format, decoded and encoded. A slot is `page * page_size + offset`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import torch_of
from .._types import Array, Cache, Format, Layout
from ._arrays import Floats, Integers, to_floats, to_integers, to_numpy
from ._packed import unpack

_FLOAT8_MAX = 448


def _by_slot(array: Array, layout: Layout, ragged: bool) -> NDArray[Any]:
    """A view [N, P, G, D], or [N, P, G, D / C, C] for NZ."""
    data = to_numpy(array)
    if ragged and data.ndim < 4:
        data = data[None]
    if layout is Layout.NZ:
        return np.moveaxis(data if data.ndim == 5 else data[:, None], 3, 1)
    if data.ndim == 3:
        return data[:, :, None]
    return data.swapaxes(1, 2) if layout is Layout.BNSD else data


class Rows:
    """A cache on the host. Only the rows that are asked for are decoded."""

    def __init__(self, cache: Cache | Array, ragged: bool = False) -> None:
        cache = cache if isinstance(cache, Cache) else Cache(cache)
        self.codes = _by_slot(cache.data, cache.layout, ragged)
        self.packed = None if cache.format is Format.PLAIN else unpack(self.codes.view(np.uint8), cache.format)
        self.rope = None if cache.rope is None else _by_slot(cache.rope, cache.layout, ragged)
        self.offset = np.zeros((1, 1), np.float32) if cache.offset is None else to_numpy(cache.offset)
        self.token_scales: NDArray[Any] | None = None  # [N, P, G], chosen by the writer
        self.fixed_scale = np.ones((1, 1), np.float32)  # broadcasts to [G, D]
        self.code_width = int(np.prod(self.codes.shape[3:]))
        if self.packed:
            self.code_width, self.rope = self.packed.width, self.packed.rope
        elif cache.scale is not None:
            scale = to_numpy(cache.scale if hasattr(cache.scale, "__dlpack__") else np.float32(cache.scale))
            if scale.dtype == np.int64:
                scale = scale.astype(np.uint32).view(np.float32)
            if scale.ndim == 3:
                self.token_scales = scale
            else:
                self.fixed_scale = scale if scale.ndim == 2 else scale.reshape(-1, 1)
        self.pages, self.page_size, self.heads = self.codes.shape[:3]
        self.quantised = self.codes.itemsize == 1
        self.width = self.code_width + (0 if self.rope is None else int(np.prod(self.rope.shape[3:])))

    def read(self, slots: Integers, head: int) -> Floats:
        """[slots, D]. A cache of one head may serve several, which still have their own fixed scales."""
        at = (*np.divmod(slots, max(self.page_size, 1)), head % self.heads)
        rows = self.packed.read(at) if self.packed else self._read_plain(at, head)
        if self.rope is None:
            return rows
        return np.hstack([rows, self.rope[at].astype(np.float64).reshape(len(slots), self.width - self.code_width)])

    def write(self, slots: Integers, head: int, rows: Floats) -> None:
        """The formats define their scales and quotients in float32, so this does too."""
        at = (*np.divmod(slots, max(self.page_size, 1)), head % self.heads)
        x = rows[:, : self.code_width].astype(np.float32)
        if self.packed:
            self.packed.write(at, x)
        else:
            codes = self._quantise(at, head, x) if self.quantised else x
            self.codes[at] = codes.reshape(len(x), *self.codes.shape[3:])
        if self.rope is not None:
            self.rope[at] = rows[:, self.code_width :].reshape(len(x), *self.rope.shape[3:])

    def _read_plain(self, at: tuple[Any, ...], head: int) -> Floats:
        rows: Floats = self.codes[at].astype(np.float64).reshape(len(at[0]), self.code_width)
        if self.quantised:
            rows += self.offset[head % len(self.offset)]
            rows *= self.fixed_scale[head % len(self.fixed_scale)]
        return rows if self.token_scales is None else rows * self.token_scales[at][:, None]

    def _quantise(self, at: tuple[Any, ...], head: int, x: NDArray[Any]) -> NDArray[Any]:
        least, most = (-128, 127) if self.codes.dtype == np.int8 else (-_FLOAT8_MAX, _FLOAT8_MAX)
        scale = self.fixed_scale[head % len(self.fixed_scale)]
        if self.token_scales is not None:
            scale = np.abs(x).max(axis=1, keepdims=True) / np.float32(most)
            self.token_scales[at] = scale[:, 0]
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            x = np.where(scale == 0, 0, x / scale - self.offset[head % len(self.offset)].astype(np.float32))
        return (np.rint(x) if self.codes.dtype == np.int8 else x).clip(least, most)


def _per_head(slots: Array, rows: Rows) -> Integers:
    at = to_integers(slots)
    return at if at.ndim == 2 else np.tile(at[:, None], rows.heads)


def _write(values: Floats, cache: Cache | Array, slots: Array) -> None:
    fields = vars(cache if isinstance(cache, Cache) else Cache(cache))
    on_host: dict[str, Any] = {name: to_numpy(array) for name, array in fields.items() if torch_of(array)}
    rows = Rows(Cache(**fields | on_host))
    at = _per_head(slots, rows)
    values = values.reshape(*at.shape, rows.width)
    for head, own in enumerate(at.T):
        rows.write(own[own >= 0], head, values[own >= 0, head])
    for name, copy in on_host.items():
        array = fields[name]
        if array.device.type != "cpu" and array.ndim >= 3:
            array.copy_(torch_of(array).from_numpy(copy.view(f"i{copy.itemsize}")).view(array.dtype))


def write_kv(
    k: Array, v: Array | None, k_cache: Cache | Array, v_cache: Cache | Array | None, slots: Array, **_: Any
) -> None:
    """Writes in place. The rows are values to encode, whatever their type."""
    _write(to_floats(k), k_cache, slots)
    if v is not None:
        _write(to_floats(v), v_cache, slots)


def write_mla(latent: Array, rope: Array | None, cache: Cache | Array, slots: Array, **_: Any) -> None:
    _write(np.concatenate([to_floats(part) for part in (latent, rope) if part is not None], axis=-1), cache, slots)


def read_cache(cache: Cache | Array, slots: Array, **_: Any) -> Floats:
    rows = Rows(cache)
    at = _per_head(slots, rows)
    result = np.zeros((*at.shape, rows.width))
    for head, own in enumerate(at.T):
        result[own >= 0, head] = rows.read(own[own >= 0], head)
    return result
