"""FlashAttention 2's decoding call, which can append to its caches first."""

from functools import partial
from typing import Any

import numpy as np

from ..._arrays import is_traced, shape_of
from ..._attention import paged_attention
from ..._caches import write_kv
from ..._calls import describe
from ..._types import Array, Context
from .._translate import (
    BadArgumentError,
    arange,
    called_as,
    cast,
    check_device,
    check_integers,
    check_shape,
    check_stream,
    checks_values,
    full,
    integer,
    is_scalar,
    library,
    to_numpy,
)
from ._options import BATCHED, NAMES, attend, rotation, score_options

_KVCACHE_NAMES = NAMES | {"kv_lens": "cache_seqlens", "kv_starts": "cache_leftpad"}
_ROTARY_NAMES = {"cos": "rotary_cos", "sin": "rotary_sin", "positions": "cache_seqlens"}


def _page_table(q: Array, k_cache: Array, block_table: Array | None, batch_idx: Array | None) -> tuple[str, Array]:
    """A table, and the argument to blame for it. A row of an unpaged cache is one long page."""
    batch = len(q)
    if block_table is not None:
        if batch_idx is not None:
            raise BadArgumentError("cache_batch_idx", "is for unpaged caches, but there is a block_table")
        check_integers("block_table", block_table, "[batch, pages]", batch, None)
        return "block_table", block_table
    if batch_idx is not None:
        check_integers("cache_batch_idx", batch_idx, "[batch]", batch)
        return "cache_batch_idx", batch_idx[:, None]
    if len(k_cache) < batch:
        raise BadArgumentError("k_cache", f"holds {len(k_cache)} sequences, but q has {batch}")
    return "k_cache", arange(q, batch)[:, None]


def _lengths(given: Any, q: Array, new: int, capacity: int, holder: str, context: Context | None) -> Array:
    """`cache_seqlens` as an array [B]. It must leave room for the new tokens, which is checked if the host knows it."""

    def refusal(length: str) -> BadArgumentError:
        room = f"{holder} has room for {capacity} keys" + f", and {new} are new" * (new > 0)
        return BadArgumentError("cache_seqlens", f"is {length}, expected 0 to {capacity - new}: {room}")

    if is_scalar(given):
        length = integer("cache_seqlens", given)
        if not 0 <= length <= capacity - new:
            raise refusal(f"{length}")
        return full(q, (len(q),), length, "int64")
    check_integers("cache_seqlens", given, "[batch]", len(q))
    if checks_values(given, context):
        lengths = to_numpy(given)
        for request in np.flatnonzero((lengths < 0) | (lengths > capacity - new))[:1]:
            raise refusal(f"{lengths[request]} for request {request}")
    return given


def _check_append(
    table: Array, k_cache: Array, before: Array, after: Array, leftpad: Array | None, queries: int, left: int
) -> None:
    """Checks the pages that the call will write or read."""
    pages, page_size = shape_of(k_cache)[:2]
    entries, end = to_numpy(table), to_numpy(after)
    first = np.zeros_like(end) if leftpad is None else to_numpy(leftpad)
    if (first < 0).any():
        raise BadArgumentError("cache_leftpad", f"is {first.min()} for request {first.argmin()}, expected 0 or more")
    if left >= 0:
        first = np.maximum(first, end.astype(np.int64) - queries - left)
    first = np.minimum(first, to_numpy(before))
    begins = np.arange(entries.shape[1]) * page_size
    needed = (begins < end[:, None]) & (begins + page_size > first[:, None])
    for request, column in np.argwhere(needed & ((entries < 0) | (entries >= pages)))[:1]:
        page = entries[request, column]
        raise BadArgumentError("page_table", f"names page {page} for request {request}, but the cache has {pages}")


def _packed(rows: Array) -> Array:
    batch, tokens, heads, width = rows.shape
    return rows.reshape(batch * tokens, heads, width)


def _slots(table: Array, positions: Array, page_size: int) -> Array:
    """The slots of `positions` [B, new], flattened. A position beyond the table gets -1, which no writer follows."""
    capacity = table.shape[1] * page_size
    if capacity == 0:
        return full(positions, positions.shape, -1).reshape(-1)
    inside = positions.clip(0, capacity - 1)
    pages = cast(table[arange(table, len(table))[:, None], inside // page_size], "int64")
    return library(table).where(inside == positions, pages * page_size + inside % page_size, -1).reshape(-1)


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: Array | int | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    context: Context | None = None,
) -> Any:
    """Appends `k` and `v` [B, new, G, D] to the caches at `cache_seqlens`, if given, then attends with q [B, Sq, H, D].

    The caches are [rows, S, G, D] or, with `block_table`, pages [N, P, G, D]. `rotary_cos` and `rotary_sin` rotate the
    leading channels of q and of the new keys. With `return_softmax_lse` the result is `(out, lse)`, where lse is
    [B, H, Sq]. `num_splits=1` makes a request's bits independent of its batch; other values change nothing.
    """
    name = "flash_attn_with_kvcache"
    with called_as(name, {}):
        batch, queries, _, _ = check_shape("q", q, BATCHED, None, None, None, None)
        check_stream(q, context)
        page_size = check_shape("k_cache", k_cache, "[pages, page_size, kv_heads, channels]", None, None, None, None)[1]
        table_name, table = _page_table(q, k_cache, block_table, cache_batch_idx)
        capacity = table.shape[1] * page_size
        appends, rotates = k is not None or v is not None, rotary_cos is not None or rotary_sin is not None
        if appends and cache_seqlens is None:
            raise BadArgumentError("cache_seqlens", "is required with k and v")
        if rotates and not appends:
            raise BadArgumentError("k", "is required with rotary_cos and rotary_sin")
        new = check_shape("k", k, BATCHED, batch, None, None, None)[1] if appends else 0
        holder = "k_cache" if block_table is None else "block_table"
        before = _lengths(capacity if cache_seqlens is None else cache_seqlens, q, new, capacity, holder, context)
        after = before + new if appends else before
        options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
        left, right = options["window"]

    with called_as(name, _KVCACHE_NAMES | {"page_table": table_name}):
        operator = partial(
            paged_attention,
            k_cache=k_cache,
            v_cache=v_cache,
            page_table=table,
            kv_lens=after,
            kv_starts=cache_leftpad,
            batch_invariant=integer("num_splits", num_splits) == 1,
            context=context,
            **options,
        )
        if appends:
            # Whatever attention would refuse must be refused before the caches change.
            check_shape("v", v, BATCHED, batch, new, None, None)
            if not is_traced(q):
                describe(operator.func, q, **operator.keywords)
            check_device(table_name, table, "cache_seqlens", before)
            if checks_values(before, context):
                _check_append(table, k_cache, before, after, cache_leftpad, queries, left)
            positions = before[:, None] + arange(before, new)
            if rotates:
                rotate = rotation(rotary_cos, rotary_sin, rotary_interleaved, context)
                q_steps = queries if causal or left >= 0 or right >= 0 else 1
                with called_as(name, _ROTARY_NAMES | {"x": "q"}):
                    q = rotate(q, positions=before[:, None] + arange(before, q_steps))
                with called_as(name, _ROTARY_NAMES | {"x": "k"}):
                    k = rotate(k, positions=positions)
            write_kv(_packed(k), _packed(v), k_cache, v_cache, _slots(table, positions, page_size), context=context)
        out, lse = attend(operator, q, return_softmax_lse)
    return (out, lse) if return_softmax_lse else out
