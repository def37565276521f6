"""Writing and reading caches, and merging partial results. docs/caches.md describes the layouts and formats."""

from collections.abc import Iterable
from typing import Any

from ._arrays import Result, cache_width, dtype_of, shape_of
from ._dispatch import run
from ._types import Array, Cache, Context, Layout

__all__ = ["merge_attention", "read_cache", "write_kv", "write_mla"]


def write_kv(
    k: Array,
    v: Array | None,
    k_cache: Cache | Array,
    v_cache: Cache | Array | None,
    slots: Array,
    *,
    context: Context | None = None,
) -> None:
    """Stores token t of `k` and `v` [T, G, D] at `slots[t]`, which is page * P + offset. Negative slots are skipped.

    Rows of the cache's own type are copied bit for bit, and other floats are converted or quantised. `v` and `v_cache`
    may both be None. With `slots` [T, G], each KV head has slots of its own.
    """
    run("write_kv", {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots, "context": context})


def write_mla(
    latent: Array, rope: Array | None, cache: Cache | Array, slots: Array, *, context: Context | None = None
) -> None:
    """Stores the channels of `latent` [T, L], then those of `rope` [T, Dr], as one row. Otherwise like `write_kv`.

    `rope` is None if `latent` holds the whole row. The cache may divide the row elsewhere, or not at all.
    """
    run("write_mla", {"latent": latent, "rope": rope, "cache": cache, "slots": slots, "context": context})


def read_cache(
    cache: Cache | Array, slots: Array, *, out: Array | None = None, context: Context | None = None
) -> Array:
    """The decoded rows [T, G, D] at `slots` [T] or [T, G]. A negative slot gives zeros.

    The result has the cache's type, or float32 if the cache is quantised. `out` may have any float type.
    """
    if out is None:
        data, layout = (cache.data, cache.layout) if isinstance(cache, Cache) else (cache, Layout.BSND)
        rows = shape_of(slots)
        if len(rows) == 1:
            shape = shape_of(data)
            has_heads = len(shape) == (5 if layout is Layout.NZ else 4)
            rows += (shape[2 if layout is Layout.BSND else 1] if has_heads else 1,)
        out = Result(
            data, (*rows, cache_width(cache)), None if dtype_of(data) in ("float16", "bfloat16") else "float32"
        )
    return run("read_cache", {"cache": cache, "slots": slots, "out": out, "context": context})["out"]


def merge_attention(
    outs: Iterable[Array],
    lses: Iterable[Array],
    *,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    context: Context | None = None,
) -> Any:
    """Joins 1 to 64 results of attention over disjoint sets of keys into the result over all of them.

    `outs` holds arrays [T, H, D] or [B, Sq, H, D], and `lses` their float32 LSEs; a stacked array will do for either.
    A row whose LSE is infinite is empty. `out` may be `outs[0]`, and `lse` may be `lses[0]`.
    """
    parts = list(outs)
    if parts and out is None:
        out = Result(parts[0])
    if parts and return_lse and lse is None:
        lse = Result(parts[0], shape_of(parts[0])[:-1], "float32")
    done = run("merge_attention", {"outs": parts, "lses": list(lses), "out": out, "lse": lse, "context": context})
    return (done["out"], done["lse"]) if return_lse else done["out"]
