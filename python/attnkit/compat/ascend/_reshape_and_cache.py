"""ATB's ReshapeAndCache, with the compressing writes of per-head caches."""

from typing import Any

import numpy as np

from ..._arrays import dtype_of
from ..._caches import write_kv
from ..._types import Array, Cache, Context, Layout
from .._translate import (
    BadArgumentError,
    beside,
    called_as,
    cast,
    check_shape,
    check_stream,
    check_type,
    full,
    integer_within,
    to_numpy,
)
from ._inputs import cache_data, has_nz_shape, integers, layout_named, used_if

_K_ONLY, _NZ = 1, 2  # kv_cache_cfg
_MERGE = 2  # compress_type
_NAMES = {"k": "key", "v": "value", "k_cache": "key_cache", "v_cache": "value_cache"}


def _cache(name: str, data: Array, rows: Array, layout: Layout, heads: int) -> Cache:
    cache = Cache(cache_data(name, data, layout, heads, rows.shape[2]), layout=layout)
    check_type(name, data, dtype_of(rows))  # ATB copies, and never converts
    return cache


class _Compression:
    """Which tokens each head of each sequence keeps. The arrays are [B, G], on the host."""

    def __init__(self, key: Array, slots: Any, seq_len: Any, wins: Any, offset_index: Any) -> None:
        self.tokens, heads, _ = key.shape
        self.lengths = to_numpy(integers("seq_len", seq_len, "[batch]", None)).astype(np.int64)
        if (self.lengths < 0).any() or self.lengths.sum() > self.tokens:
            raise BadArgumentError("seq_len", f"is {self.lengths.tolist()}, but key has {self.tokens} tokens")
        self.firsts = self.lengths.cumsum() - self.lengths

        def per_head(name: str, given: Any) -> Any:
            values = integers(name, given, "[batch * kv_heads]", len(self.lengths) * heads)
            return to_numpy(values).astype(np.int64).reshape(len(self.lengths), heads)

        self.starts, self.wins = per_head("slots", slots), per_head("wins", wins)
        self.merges = offset_index is not None
        self.offsets = per_head("offset_index", offset_index) if self.merges else np.zeros_like(self.wins)
        written = self.starts >= 0
        for b, g in np.argwhere(written & (self.offsets < -1))[:1]:
            raise BadArgumentError("offset_index", f"is {self.offsets[b, g]} for sequence {b}, expected -1 or more")
        self.wins[~written | (self.offsets == -1)] = 0
        outside = (self.wins < 0) | ((self.wins > 0) & (self.offsets + self.wins > self.lengths[:, None]))
        for b, g in np.argwhere(outside)[:1]:
            place = f" from token {self.offsets[b, g]}" if self.merges else ""
            problem = f"is {self.wins[b, g]}{place} for head {g} of sequence {b}, which has {self.lengths[b]} tokens"
            raise BadArgumentError("wins", problem)

    def token_slots(self) -> Any:
        """[T, G]. A window's first token stands in for its mean, so that one check covers every slot."""
        sequence = np.repeat(np.arange(len(self.lengths)), self.lengths)
        place = (np.arange(len(sequence)) - self.firsts[sequence])[:, None]
        starts, wins, offsets = self.starts[sequence], self.wins[sequence], self.offsets[sequence]
        if self.merges:
            after = (wins > 0) & (place > offsets)
            entry = np.where(after, np.where(place < offsets + wins, -1, place - wins + 1), place)
        else:
            entry = place - (self.lengths[sequence, None] - wins)
        slots = np.full((self.tokens, self.starts.shape[1]), -1)
        slots[: len(sequence)] = np.where((starts >= 0) & (entry >= 0), starts + entry, -1)
        return slots

    def mean_slots(self) -> Any:
        return np.where(self.wins > 0, self.starts + self.offsets, -1)

    def means(self, rows: Array) -> Array:
        """The float32 mean [B, G, D] of each window."""
        means = full(rows, (*self.wins.shape, rows.shape[2]), 0, "float32")
        for b, g in np.argwhere(self.wins > 0).tolist():
            first = self.firsts[b] + self.offsets[b, g]
            means[b, g] = cast(rows[first : first + self.wins[b, g], g], "float32").mean(0)
        return means


def reshape_and_cache(
    key: Array,
    value: Array | None = None,
    key_cache: Array | None = None,
    value_cache: Array | None = None,
    slots: Array | None = None,
    *,
    wins: Array | list[int] | None = None,
    seq_len: Array | list[int] | None = None,
    offset_index: Array | list[int] | None = None,
    compress_type: int = 0,
    kv_cache_cfg: int = 0,
    input_layout: int | str = "BSND",
    context: Context | None = None,
) -> None:
    """ATB's ReshapeAndCache: copies token t of `key` and `value` [T, G, D] to `slots[t]`, unless that is negative.

    `kv_cache_cfg` is 0 for keys and values, 1 for keys alone, and 2 for NZ caches. With a `compress_type`, the caches
    are [N, P, 1, D], `seq_len` [B] divides the tokens, and head g of sequence b is written from `slots[b * G + g]` on:
    1 keeps its last `wins` tokens, and 2 replaces `wins` tokens from `offset_index` by their mean. These two read their
    lengths on the host, and a window outside its sequence is an error.
    """
    with called_as("reshape_and_cache", _NAMES):
        compress_type = integer_within("compress_type", compress_type, 0, 2)
        kv_cache_cfg = integer_within("kv_cache_cfg", kv_cache_cfg, 0, 2)
        with_values = kv_cache_cfg != _K_ONLY
        used_if("kv_cache_cfg", kv_cache_cfg, with_values, value=value, value_cache=value_cache)
        used_if("compress_type", compress_type, compress_type != 0, wins=wins, seq_len=seq_len)
        used_if("compress_type", compress_type, compress_type == _MERGE, offset_index=offset_index)
        tokens, heads, width = check_shape("key", key, "[tokens, kv_heads, channels]", None, None, None)
        check_stream(key, context)
        cache_heads = 1 if compress_type else max(heads, 1)
        layout = layout_named(input_layout)
        if kv_cache_cfg == _NZ or (layout is Layout.BSND and has_nz_shape(key_cache, cache_heads, width)):
            layout = Layout.NZ
        keys, values = _cache("key_cache", key_cache, key, layout, cache_heads), None
        if with_values:
            check_shape("value", value, "[tokens, kv_heads, channels]", tokens, heads, None)
            values = _cache("value_cache", value_cache, value, layout, cache_heads)
        else:
            value = None
        if not compress_type:
            check_shape("slots", slots, "[tokens]", tokens)
            write_kv(key, value, keys, values, slots, context=context)
            return

        compression = _Compression(key, slots, seq_len, wins, offset_index if compress_type == _MERGE else None)
        for name, rows in (("key", key), ("value", value)):
            if compression.merges and rows is not None:
                check_type(name, rows, "float16", "bfloat16", "float32")
        write_kv(key, value, keys, values, beside(key, "slots", compression.token_slots()), context=context)
        if compression.merges:
            key_means, value_means = compression.means(key), None if value is None else compression.means(value)
            mean_slots = beside(key, "slots", compression.mean_slots())
            write_kv(key_means, value_means, keys, values, mean_slots, context=context)
