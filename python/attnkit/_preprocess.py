"""The operators on either side of MLA, and those that pad and unpad. docs/preprocess.md gives the formulas."""

import math

import numpy as np

from ._arrays import Result, cache_width, check_count, dtype_of, last_extent, shape_of, torch_of
from ._dispatch import run
from ._mla_weights import MlaWeights, Projection, WeightLayout, as_projection, heads_and_rows, pack_projection
from ._types import ArgumentError, Array, Cache, Context, spell

__all__ = [
    "MlaWeights",
    "Projection",
    "WeightLayout",
    "la_preprocess",
    "last_tokens",
    "mla_expand",
    "mla_preprocess",
    "mla_project_values",
    "pack_projection",
    "repad",
    "unpad",
]


def _check_weights(operator_name: str, weights: MlaWeights) -> None:
    if not isinstance(weights, MlaWeights):
        raise ArgumentError(operator_name, "weights", f"is {spell(weights)}, expected an attnkit.MlaWeights")


def mla_preprocess(
    hidden: Array,
    weights: MlaWeights,
    cos: Array | None,
    sin: Array | None,
    cache: Cache | Array,
    slots: Array,
    *,
    out: Array | None = None,
    out_rope: Array | None = None,
    out_scale: Array | None = None,
    q_latent: Array | None = None,
    context: Context | None = None,
) -> Array:
    """Returns the queries [T, H, L + Dr] that `mla_attention` takes, and writes each token's latent key to the cache.

    hidden     [T, E]
    cos, sin   [T, Dr]: each token's table row, with an entry for every channel; both None for no rotation
    slots      [T]: page * P + offset; a negative slot writes nothing
    out_rope   [T, H, Dr] to fill with the rotary channels; the result is then [T, H, L]
    out_scale  [H]: makes the result int8, as i8(q * out_scale); needs `out_rope`
    q_latent   [T, Rq] to fill with the query's normalised latent, which a sparse indexer takes
    """
    if out is None:
        _check_weights("mla_preprocess", weights)
        width = cache_width(cache) if out_rope is None else last_extent(weights.kv_norm)
        shape = (*shape_of(hidden)[:1], heads_and_rows(weights.k_up)[0], width)
        out = Result(hidden, shape, None if out_scale is None else "int8")
    inputs = {"hidden": hidden, "weights": weights, "cos": cos, "sin": sin, "cache": cache, "slots": slots}
    outputs = {"out": out, "out_rope": out_rope, "out_scale": out_scale, "q_latent": q_latent}
    return run("mla_preprocess", inputs | outputs | {"context": context})["out"]


def mla_project_values(
    latents: Array, weights: MlaWeights, *, out: Array | None = None, context: Context | None = None
) -> Array:
    """Turns the result of `mla_attention` [T, H, L] into each head's values [T, H, Dv]."""
    if out is None:
        _check_weights("mla_project_values", weights)
        out = Result(latents, (*shape_of(latents)[:1], *heads_and_rows(weights.v_up)))
    return run("mla_project_values", {"latents": latents, "weights": weights, "out": out, "context": context})["out"]


def mla_expand(
    cache: Cache | Array,
    slots: Array,
    weights: MlaWeights,
    *,
    k: Array | None = None,
    v: Array | None = None,
    context: Context | None = None,
) -> tuple[Array, Array]:
    """Turns the cache's rows at `slots` [S] into keys [S, H, Dn + Dr] and values [S, H, Dv] for `attention`.

    That is the cheaper way through a long prefill. A negative slot gives zeros. `k` and `v` are arrays to fill.
    """
    _check_weights("mla_expand", weights)
    like, (heads, plain) = as_projection(weights.k_up).weight, heads_and_rows(weights.k_up)
    rotary = max(cache_width(cache) - last_extent(weights.kv_norm), 0)
    if k is None:
        k = Result(like, (*shape_of(slots)[:1], heads, plain + rotary))
    if v is None:
        v = Result(like, (*shape_of(slots)[:1], *heads_and_rows(weights.v_up)))
    done = run("mla_expand", {"cache": cache, "slots": slots, "weights": weights, "k": k, "v": v, "context": context})
    return done["k"], done["v"]


def unpad(
    padded: Array,
    lens: Array,
    *,
    out: Array | None = None,
    cu_seqlens: Array | None = None,
    padding_offsets: Array | None = None,
    context: Context | None = None,
) -> Array:
    """Packs the first `lens[b]` places of each row of `padded` [B, M, ...] into [n, ...]. Any element type will do.

    Without `out`, n is the sum of `lens`, and finding it waits for a GPU. An `out` may have spare rows, which become 0.

    cu_seqlens       int32 [B + 1] to fill with where each sequence starts, and the total
    padding_offsets  int32 [n] to fill: packed row i came from place i + padding_offsets[i] of [B * M]
    """
    if out is None:
        shape, total = shape_of(padded), 0
        if dtype_of(lens) in ("int32", "int64"):
            total = int(
                lens.sum()
                if torch_of(lens)
                else np.asarray(lens if hasattr(lens, "__array__") else np.from_dlpack(lens)).sum()
            )
        out = Result(padded, (min(max(total, 0), math.prod(shape[:2])), *shape[2:]))
    outputs = {"out": out, "cu_seqlens": cu_seqlens, "padding_offsets": padding_offsets}
    return run("unpad", {"padded": padded, "lens": lens, **outputs, "context": context})["out"]


def repad(
    packed: Array, lens: Array, max_len: int | None = None, *, out: Array | None = None, context: Context | None = None
) -> Array:
    """The inverse of `unpad`: [n, ...] to [B, max_len, ...], with zeros as padding. `out` can stand for `max_len`."""
    if out is None:
        check_count("repad", "max_len", max_len, 0)
        out = Result(packed, (last_extent(lens), max_len or 0, *shape_of(packed)[1:]))
    elif max_len is not None and shape_of(out)[1:2] != (max_len,):
        raise ArgumentError("repad", "max_len", f"is {max_len}, but ", "out", f" has shape {list(shape_of(out))}")
    return run("repad", {"packed": packed, "lens": lens, "out": out, "context": context})["out"]


def last_tokens(packed: Array, lens: Array, *, out: Array | None = None, context: Context | None = None) -> Array:
    """Each sequence's last row of `packed` [n, ...], as [B, ...]. An empty sequence gets zeros."""
    if out is None:
        out = Result(packed, (last_extent(lens), *shape_of(packed)[1:]))
    return run("last_tokens", {"packed": packed, "lens": lens, "out": out, "context": context})["out"]


def la_preprocess(
    q: Array,
    k: Array,
    v: Array,
    *,
    align: int = 256,
    out_q: Array | None = None,
    out_k: Array | None = None,
    out_v: Array | None = None,
    context: Context | None = None,
) -> tuple[Array, Array, Array]:
    """Turns three float16 or bfloat16 arrays [B, S, N, D] into float16 [B, N, S', D], in one pass.

    S' is S rounded up to a multiple of `align`, or any length from S on in an output that is given. The padding is 0.
    """
    check_count("la_preprocess", "align", align, 1)

    def result(source: Array, given: Array | None) -> Array:
        if given is not None:
            return given
        batch, tokens, heads, width = shape if len(shape := shape_of(source)) == 4 else (0, 0, 0, 0)
        return Result(source, (batch, heads, -(-tokens // align) * align, width), "float16")

    outputs = {"out_q": result(q, out_q), "out_k": result(k, out_k), "out_v": result(v, out_v)}
    done = run("la_preprocess", {"q": q, "k": k, "v": v, **outputs, "context": context})
    return done["out_q"], done["out_k"], done["out_v"]
