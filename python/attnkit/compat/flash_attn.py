"""FlashAttention 2's inference calls. Each also takes `context=`. docs/migrating.md lists the differences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._arrays import is_traced, shape_of
from .._attention import attention, paged_attention
from .._caches import write_kv
from .._calls import describe
from .._sparse_inputs import rope
from .._types import Array, Context, Pairing
from ._translate import (
    BadArgumentError,
    arange,
    called_as,
    cast,
    check_device,
    check_integers,
    check_shape,
    checks_values,
    full,
    head_major_lse,
    library,
    mark_empty_rows_positive,
    to_numpy,
)

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_BATCHED = "[batch, tokens, heads, channels]"
_NAMES = {"scale": "softmax_scale", "window": "window_size", "page_table": "block_table"}
_VARLEN_NAMES = _NAMES | {"k_cache": "k", "v_cache": "v", "cu_seqlens_kv": "cu_seqlens_k", "kv_lens": "cu_seqlens_k"}
_KVCACHE_NAMES = _NAMES | {"kv_lens": "cache_seqlens", "kv_starts": "cache_leftpad"}
_ROTARY_NAMES = {"cos": "rotary_cos", "sin": "rotary_sin", "positions": "cache_seqlens"}


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise BadArgumentError("dropout_p", f"is {dropout_p}, but attnkit is for inference and has no dropout")


def _attend(operator: Callable[..., Array], q: Array, with_lse: bool) -> tuple[Array, Array]:
    if not with_lse:
        return operator(q), None
    lse, token_major = head_major_lse(q)
    return operator(q, lse=token_major), mark_empty_rows_positive(lse)


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    context: Context | None = None,
) -> Any:
    """Attention of q [B, Sq, H, D] over k and v [B, S, G, D].

    With `return_attn_probs` the result is `(out, lse, None)`, where lse is [B, H, Sq].
    """
    with called_as("flash_attn_func", _NAMES):
        _refuse_dropout(dropout_p)
        check_shape("q", q, _BATCHED, None, None, None, None)
        operator = partial(
            attention,
            k=k,
            v=v,
            scale=softmax_scale,
            causal=causal,
            window=window_size,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            context=context,
        )
        out, lse = _attend(operator, q, return_attn_probs)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
    *,
    context: Context | None = None,
) -> Any:
    """Attention of packed q [T, H, D] over ragged k and v [rows, G, D] or, with `block_table`, pages [N, P, G, D].

    With `return_attn_probs` the result is `(out, lse, None)`, where lse is [H, T]. The two maxima are not needed.
    """
    with called_as("flash_attn_varlen_func", _VARLEN_NAMES):
        _refuse_dropout(dropout_p)
        check_shape("q", q, "[tokens, heads, channels]", None, None, None)
        (entries,) = check_integers("cu_seqlens_q", cu_seqlens_q, "[batch + 1]", None)
        check_integers("cu_seqlens_k", cu_seqlens_k, "[batch + 1]", entries)
        if block_table is None:
            operator = partial(attention, k=k, v=v, cu_seqlens_kv=cu_seqlens_k)
        else:
            lengths = cu_seqlens_k[1:] - cu_seqlens_k[:-1]
            operator = partial(paged_attention, k_cache=k, v_cache=v, page_table=block_table, kv_lens=lengths)
        operator = partial(
            operator,
            cu_seqlens_q=cu_seqlens_q,
            scale=softmax_scale,
            causal=causal,
            window=window_size,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            context=context,
        )
        out, lse = _attend(operator, q, return_attn_probs)
    return (out, lse, None) if return_attn_probs else out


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


def _check_lengths(before: Array, after: Array, capacity: int) -> None:
    old, new = to_numpy(before), to_numpy(after)
    for request in np.flatnonzero((old < 0) | (new > capacity))[:1]:
        room = capacity - (new[request] - old[request])
        raise BadArgumentError("cache_seqlens", f"is {old[request]} for request {request}, expected 0 to {room}")


def _check_append(
    table: Array, k_cache: Array, before: Array, after: Array, leftpad: Array | None, queries: int, left: int
) -> None:
    """Checks the lengths, and the pages that the call will write or read."""
    pages, page_size = shape_of(k_cache)[:2]
    _check_lengths(before, after, table.shape[1] * page_size)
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
        batch, queries, _, _ = check_shape("q", q, _BATCHED, None, None, None, None)
        page_size = check_shape("k_cache", k_cache, "[pages, page_size, kv_heads, channels]", None, None, None, None)[1]
        table_name, table = _page_table(q, k_cache, block_table, cache_batch_idx)
        capacity = table.shape[1] * page_size
        appends, rotates = k is not None or v is not None, rotary_cos is not None or rotary_sin is not None
        if appends and cache_seqlens is None:
            raise BadArgumentError("cache_seqlens", "is required with k and v")
        if rotates and not appends:
            raise BadArgumentError("k", "is required with rotary_cos and rotary_sin")
        before: Any = capacity if cache_seqlens is None else cache_seqlens
        if isinstance(before, (int, np.integer)):
            before = full(q, (batch,), before, "int64")
        check_integers("cache_seqlens", before, "[batch]", batch)
        new = check_shape("k", k, _BATCHED, batch, None, None, None)[1] if appends else 0
        after = before + new if appends else before
        if block_table is None and checks_values(before, context):
            _check_lengths(before, after, capacity)

    with called_as(name, _KVCACHE_NAMES | {"page_table": table_name}):
        operator = partial(
            paged_attention,
            k_cache=k_cache,
            v_cache=v_cache,
            page_table=table,
            kv_lens=after,
            kv_starts=cache_leftpad,
            scale=softmax_scale,
            causal=causal,
            window=window_size,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            batch_invariant=num_splits == 1,
            context=context,
        )
        if appends:
            # Whatever attention would refuse must be refused before the caches change.
            check_shape("v", v, _BATCHED, batch, new, None, None)
            if not is_traced(q):
                describe(operator.func, q, **operator.keywords)
            check_device(table_name, table, "cache_seqlens", before)
            if checks_values(before, context):
                _check_append(table, k_cache, before, after, cache_leftpad, queries, window_size[0])
            positions = before[:, None] + arange(before, new)
            if rotates:
                pairing = Pairing.ADJACENT if rotary_interleaved else Pairing.HALVES
                rotate = partial(rope, cos=rotary_cos, sin=rotary_sin, pairing=pairing, leading=True, context=context)
                q_steps = queries if causal or max(window_size) >= 0 else 1
                with called_as(name, _ROTARY_NAMES | {"x": "q"}):
                    q = rotate(q, positions=before[:, None] + arange(before, q_steps))
                with called_as(name, _ROTARY_NAMES | {"x": "k"}):
                    k = rotate(k, positions=positions)
            write_kv(_packed(k), _packed(v), k_cache, v_cache, _slots(table, positions, page_size), context=context)
        out, lse = _attend(operator, q, return_softmax_lse)
    return (out, lse) if return_softmax_lse else out
