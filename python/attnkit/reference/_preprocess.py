"""The operators on either side of MLA, and those that pad and unpad.

Sums are float64. Values are rounded only where the operators' definition rounds them between two stages.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arrays import dtype_of
from .._mla_weights import MlaWeights, Projection, WeightLayout, as_projection
from .._types import Array, Cache, Pairing
from ._arrays import Floats, to_floats, to_integers, to_numpy
from ._caches import Rows, read_cache, write_mla


def _rounded(x: Floats, dtype: str) -> Floats:
    return x.astype(dtype).astype(np.float64)


def _int8(x: NDArray[Any]) -> Floats:
    with np.errstate(over="ignore"):
        codes: Floats = np.rint(np.nan_to_num(x.astype(np.float16).astype(np.float64)).clip(-128, 127))
    return codes


def codes_of(given: Projection | Array, columns: int) -> Floats:
    """The elements of a matrix in any layout, as [..., rows, columns]."""
    projection = as_projection(given)
    weight = to_numpy(projection.weight)
    if projection.layout is WeightLayout.NZ:
        by_row = weight.swapaxes(-3, -2)
        weight = by_row.reshape(*by_row.shape[:-2], -1)[..., :columns]
    elif projection.layout is WeightLayout.TILED:
        group = {"int8": 4, "bfloat16": 2}.get(weight.dtype.name, 1)
        weight = weight.reshape(-1, columns // group, 16, group).swapaxes(1, 2).reshape(weight.shape)
    return weight.astype(np.float64)


def _norm(x: Floats, gain: Array, bias: Array | None, epsilon: float) -> Floats:
    root = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)
    normed: Floats = x / np.where(root == 0, 1, root) * to_floats(gain)
    return normed if bias is None else normed + to_floats(bias)


def _project(x: Floats, given: Projection | Array, dtype: str, scale: Array | None, offset: Array | None) -> Floats:
    projection = as_projection(given)
    weight = codes_of(projection, x.shape[-1])
    bias = 0 if projection.bias is None else to_floats(projection.bias)
    if dtype_of(projection.weight) != "int8":
        if projection.scale is not None:
            blocks = to_floats(projection.scale)
            blocks = blocks if len(blocks) == len(weight) else blocks.repeat(128, axis=0)[: len(weight)]
            weight *= blocks.repeat(128, axis=1)[:, : weight.shape[1]]
        return _rounded(_rounded(x, dtype) @ weight.T + bias, dtype)

    # The codes are defined in float32.
    x32, descale = x.astype(np.float32), to_numpy(projection.scale)
    descale = descale.astype(np.uint32).view(np.float32) if descale.dtype == np.int64 else descale
    step = np.abs(x32).max(axis=-1, keepdims=True) / np.float32(127) if scale is None else to_numpy(scale).reshape(1)
    shift = np.float32(0 if offset is None else to_numpy(offset).item())
    with np.errstate(divide="ignore", invalid="ignore"):
        sums = _int8(x32 * (1 / step.astype(np.float32)) + shift) @ weight.T
    if dtype_of(projection.bias) == "int32":
        return _rounded((sums + bias) * descale, dtype)
    return _rounded(sums * descale * (step if scale is None else 1) + bias, dtype)


def _rotate(x: Floats, cos: Array | None, sin: Array | None, pairing: Pairing) -> Floats:
    """x is [T, H, Dr]."""
    a, b = (x[..., 0::2], x[..., 1::2]) if pairing is Pairing.ADJACENT else np.split(x, 2, axis=-1)
    halves: Floats = np.concatenate([a, b], axis=-1)
    if cos is None:
        return halves
    return halves * to_floats(cos)[:, None] + np.concatenate([-b, a], axis=-1) * to_floats(sin)[:, None]


class Preprocessed(NamedTuple):
    out: Floats
    """[T, H, L + Dr]. With `out_scale`, the first L channels are int8 codes."""
    keys: Floats
    """[T, L + Dr]: each token's row, before the cache's format rounds it."""
    q_latent: Floats | None


def mla_preprocess(
    hidden: Array,
    weights: MlaWeights,
    cos: Array | None,
    sin: Array | None,
    cache: Cache | Array | None,
    slots: Array | None,
    *,
    out_scale: Array | None = None,
    **_: Any,
) -> Preprocessed:
    """Writes the cache in place, if there is one."""
    dtype, x, rank = dtype_of(hidden), to_floats(hidden), len(weights.kv_norm)
    if weights.input_norm is not None:
        x = _norm(x, weights.input_norm, weights.input_norm_bias, weights.input_epsilon)
    fixed = weights.hidden_scale, weights.hidden_offset
    kv = _project(x, weights.kv_down, dtype, *fixed)
    latent = None
    if weights.q_down is not None:
        down = _project(x, weights.q_down, dtype, *fixed)
        x = latent = _norm(down, weights.q_norm, weights.q_norm_bias, weights.latent_epsilon)
        fixed = weights.q_latent_scale, weights.q_latent_offset

    k_up = codes_of(weights.k_up, rank)
    heads, plain, _rank = k_up.shape
    q = _project(x, weights.q_up, dtype, *fixed).reshape(len(x), heads, plain + kv.shape[1] - rank)
    absorbed = (q[..., :plain].swapaxes(0, 1) @ k_up).swapaxes(0, 1)
    if out_scale is not None:
        absorbed = _int8((_rounded(absorbed, dtype) * to_floats(out_scale)[:, None]).astype(np.float32))
    out = np.concatenate([absorbed, _rotate(q[..., plain:], cos, sin, weights.pairing)], axis=-1)

    key_latent = _norm(kv[:, :rank], weights.kv_norm, None, weights.latent_epsilon)
    keys = np.hstack([key_latent, _rotate(kv[:, None, rank:], cos, sin, weights.pairing)[:, 0]])
    if cache is not None:
        rows, stored = Rows(cache), keys.copy()
        has_fixed_scales = rows.packed is None and rows.token_scales is None
        if has_fixed_scales and rows.codes.dtype == np.int8 and getattr(cache, "offset", None) is None:
            coded = stored[:, : rows.code_width]
            coded[:] = _int8(coded.astype(np.float32) * (1 / rows.fixed_scale)) * rows.fixed_scale
        write_mla(stored, None, cache, slots)
    return Preprocessed(out, keys, latent)


def mla_project_values(latents: Array, weights: MlaWeights, **_: Any) -> Floats:
    x = to_floats(latents)
    return (x.swapaxes(0, 1) @ codes_of(weights.v_up, x.shape[-1]).swapaxes(1, 2)).swapaxes(0, 1)


def mla_expand(cache: Cache | Array, slots: Array, weights: MlaWeights, **_: Any) -> tuple[Floats, Floats]:
    rank, rows = len(weights.kv_norm), read_cache(cache, slots)[:, 0]
    latents = _rounded(rows[:, :rank], dtype_of(as_projection(weights.k_up).weight))
    k, v = ((latents @ codes_of(up, rank).swapaxes(1, 2)).swapaxes(0, 1) for up in (weights.k_up, weights.v_up))
    return np.concatenate([k, rows[:, None, rank:].repeat(k.shape[1], axis=1)], axis=-1), v


def _used(lens: Array, places: int) -> NDArray[np.bool_]:
    return np.arange(places) < to_integers(lens)[:, None]


def unpad(padded: Array, lens: Array, **_: Any) -> NDArray[Any]:
    """This and the other copies keep the element type."""
    packed: NDArray[Any] = to_numpy(padded)[_used(lens, padded.shape[1])]
    return packed


def repad(packed: Array, lens: Array, max_len: int, **_: Any) -> NDArray[Any]:
    rows, used = to_numpy(packed), _used(lens, max_len)
    padded = np.zeros((*used.shape, *rows.shape[1:]), rows.dtype)
    padded[used] = rows[: used.sum()]
    return padded


def last_tokens(packed: Array, lens: Array, **_: Any) -> NDArray[Any]:
    rows, lengths = to_numpy(packed), to_integers(lens)
    last = np.zeros((len(lengths), *rows.shape[1:]), rows.dtype)
    last[lengths > 0] = rows[lengths.cumsum()[lengths > 0] - 1]
    return last


def la_preprocess(q: Array, k: Array, v: Array, *, align: int = 256, **_: Any) -> tuple[NDArray[np.float16], ...]:
    def prepare(array: Array) -> NDArray[np.float16]:
        with np.errstate(over="ignore", invalid="ignore"):
            x = to_floats(array).astype(np.float16).swapaxes(1, 2)
        return np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % align), (0, 0)])

    return prepare(q), prepare(k), prepare(v)
