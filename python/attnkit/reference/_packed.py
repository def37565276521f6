"""The packed formats' bytes, written out on purpose without the library's own description of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._types import Format
from ._arrays import Floats

_FLOAT8 = np.dtype("float8_e4m3fn")
_FLOAT4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_Array = NDArray[Any]


def _exponents(stored: _Array) -> Floats:
    return np.where(stored == 255, np.nan, 2 ** (stored.astype(np.float64) - 127))


def _as_floats(stored: _Array) -> Floats:
    return stored.astype(np.float64)


def _power_of_two(x: _Array) -> _Array:
    return np.asarray(2 ** np.ceil(np.log2(x.astype(np.float64))), np.float32)


def _float8_groups(x: _Array) -> tuple[_Array, _Array]:
    scale = _power_of_two(np.maximum(np.abs(x).max(axis=-1), 1e-4) / np.float32(448))
    return (x / scale[..., None]).clip(-448, 448), scale


def _float8_groups_by_exponent(x: _Array) -> tuple[_Array, _Array]:
    codes, scale = _float8_groups(x)
    return codes, np.log2(scale) + 127


def _extreme_or_nan(x: _Array) -> _Array:
    """V4.1's formats give a group that holds a NaN or an infinity a scale of NaN."""
    largest = np.abs(x).max(axis=-1)
    return np.where(np.isfinite(largest), largest, np.float32(np.nan))


def _exponent_bytes(scale: _Array) -> _Array:
    return np.where(np.isnan(scale), 255, np.log2(scale) + 127)


def _mxfp8_groups(x: _Array) -> tuple[_Array, _Array]:
    scale = _power_of_two(np.maximum(_extreme_or_nan(x), 1e-4) / np.float32(448))
    return np.where(np.isnan(scale)[..., None], np.nan, x / scale[..., None]), _exponent_bytes(scale)


def _float4_bytes(x: _Array) -> _Array:
    """The nearest E2M1 codes, the even one of two, and 0 for NaN. An even channel has the low half of its byte."""
    midpoints = (_FLOAT4_MAGNITUDES[:-1] + _FLOAT4_MAGNITUDES[1:]) / 2
    down, up = (np.searchsorted(midpoints, np.abs(x), side) for side in ("left", "right"))
    codes = np.where(np.isnan(x), 0, np.where(down % 2, up, down) + 8 * np.signbit(x))
    return np.asarray(codes[..., ::2] | codes[..., 1::2] << 4)


def float4_values(stored: _Array) -> Floats:
    codes = np.stack([stored & 15, stored >> 4], axis=-1).reshape(*stored.shape[:-1], 2 * stored.shape[-1])
    return np.asarray(np.concatenate([_FLOAT4_MAGNITUDES, -_FLOAT4_MAGNITUDES])[codes])


def _float4_groups(x: _Array) -> tuple[_Array, _Array]:
    scale = (_extreme_or_nan(x) / np.float32(6)).clip(2**-9, 448).astype(_FLOAT8)
    return _float4_bytes(x / scale.astype(np.float32)[..., None]), scale


def mxfp4_groups(x: _Array) -> tuple[_Array, _Array]:
    scale = _power_of_two(np.maximum(_extreme_or_nan(x) / np.float32(6), 2**-126))
    return _float4_bytes(x / scale[..., None]), _exponent_bytes(scale)


def _over(scale: _Array) -> _Array:
    return np.where(scale == 0, np.float32(0), 1 / scale)[..., None]


def q8_0_groups(x: _Array) -> tuple[_Array, _Array]:
    scale = np.abs(x).max(axis=-1) / np.float32(127)
    scaled = (x * _over(scale)).astype(np.float64)
    return np.trunc(scaled + np.copysign(0.5, scaled)), scale


def _q4_0_groups(x: _Array) -> tuple[_Array, _Array]:
    scale = np.take_along_axis(x, np.abs(x).argmax(axis=-1)[..., None], axis=-1)[..., 0] / np.float32(-8)
    nibbles = np.minimum(np.trunc(x * _over(scale) + np.float32(8.5)), 15).astype(np.uint8)
    return nibbles[..., :16] | nibbles[..., 16:] << 4, scale


def _q4_0_codes(stored: _Array) -> Floats:
    return np.concatenate([stored & 15, stored >> 4], axis=-1) - 8.0


@dataclass
class Packed:
    """Views of a cache: `codes` is [N, P, G, groups, bytes], `scales` [N, P, G, groups] and `rope` [N, P, G, 64]."""

    codes: _Array
    scales: _Array
    rope: _Array | None
    encode: Callable[[_Array], tuple[_Array, _Array]]
    """From float32 [..., groups, channels] to what `codes` and `scales` hold."""
    code_values: Callable[[_Array], Floats] = _as_floats
    scale_values: Callable[[_Array], Floats] = _as_floats
    per_byte: int = 1

    @property
    def width(self) -> int:
        return int(self.codes.shape[3] * self.codes.shape[4] * self.per_byte)

    def read(self, at: tuple[Any, ...]) -> Floats:
        values = self.code_values(self.codes[at]) * self.scale_values(self.scales[at])[..., None]
        return values.reshape(len(values), self.width)

    def write(self, at: tuple[Any, ...], x: _Array) -> None:
        groups = self.codes.shape[3]
        with np.errstate(all="ignore"):
            self.codes[at], self.scales[at] = self.encode(x.reshape(len(x), groups, self.width // groups))


def _groups(stored: _Array, size: int) -> _Array:
    return stored.reshape(*stored.shape[:-1], stored.shape[-1] // size, size, copy=False)


def _interleaved(data: _Array, body: int) -> tuple[_Array, _Array]:
    return data[..., :body], data[..., body:]


def _split(data: _Array, body: int) -> tuple[_Array, _Array]:
    """A page's rows of `body` bytes, and what follows them all for each."""
    pages, size, _, row_bytes = data.shape
    flat = data.reshape(pages, size * row_bytes)
    rows, rest = flat[:, : size * body], flat[:, size * body :]
    return rows.reshape(pages, size, 1, body), rest.reshape(pages, size, 1, row_bytes - body)


def unpack(data: NDArray[np.uint8], format: Format) -> Packed:
    """`data` is [N, P, G, bytes]."""
    match format:
        case Format.FP8_V32:
            codes, scales = _groups(data[..., :512].view(_FLOAT8), 128), data[..., 512:528].view(np.float32)
            return Packed(codes, scales, data[..., 528:].view("bfloat16"), _float8_groups)
        case Format.FP8_V4:
            rows, scales = _split(data, 576)
            codes, rope = _groups(rows[..., :448].view(_FLOAT8), 64), rows[..., 448:].view("bfloat16")
            return Packed(codes, scales[..., :7], rope, _float8_groups_by_exponent, scale_values=_exponents)
        case Format.FP8_INDEXER:
            rows, scales = _split(data, 128)
            return Packed(_groups(rows.view(_FLOAT8), 128), scales.view(np.float32), None, _float8_groups)
        case Format.Q8_0:
            blocks = _groups(data, 34)
            return Packed(blocks[..., 2:].view(np.int8), blocks[..., :2].view(np.float16)[..., 0], None, q8_0_groups)
        case Format.Q4_0:
            blocks = _groups(data, 18)
            halves = blocks[..., :2].view(np.float16)[..., 0]
            return Packed(blocks[..., 2:], halves, None, _q4_0_groups, _q4_0_codes, per_byte=2)
        case Format.FP8_V41 | Format.FP8_V41_SPLIT:
            rows, scales = (_interleaved if format is Format.FP8_V41 else _split)(data, 512)
            return Packed(_groups(rows.view(_FLOAT8), 32), scales, None, _mxfp8_groups, scale_values=_exponents)
        case Format.FP4_V41 | Format.FP4_V41_SPLIT:
            rows, scales = (_interleaved if format is Format.FP4_V41 else _split)(data, 256)
            return Packed(_groups(rows, 8), scales.view(_FLOAT8), None, _float4_groups, float4_values, per_byte=2)
        case Format.MXFP4_INDEXER:
            rows, scales = _split(data, 64)
            return Packed(_groups(rows, 16), scales, None, mxfp4_groups, float4_values, _exponents, per_byte=2)
    raise ValueError(f"{format} is not packed")
