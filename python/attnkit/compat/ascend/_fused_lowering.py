"""Lowers FusedInferAttentionScore to a native call. A layout names its axes by letters, as Ascend does."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import _attention as native
from ..._arrays import cache_width, dtype_of, empty, is_among, is_traced, shape_of
from ..._types import Array, Cache, Context, Layout
from .._translate import (
    BadArgumentError,
    beside,
    cast,
    check_device,
    check_integers,
    check_shape,
    check_stream,
    check_type,
    integer,
    integer_within,
    library,
    mark_empty_rows_positive,
    offsets_ending_at,
    on_host,
    real,
    to_numpy,
)
from ._inputs import check_choice, integers, unless_empty

UNBOUNDED = 2**31 - 1

_LAYOUTS = ("TND", "BSND", "BNSD", "TND_NTD", "BSND_NBSD", "BNSD_NBSD")
_AXES = {"T": "tokens", "B": "batch", "S": "tokens", "N": "heads", "D": "channels"}
_GIVEN_MASK, _CAUSAL, _BAND = 0, 3, 4  # sparse_mode
_TEMPLATE = (2048, 2048)  # the triangle from which Ascend's kernels cut their causal and band masks
_FLOATS, _CODES = ("float16", "bfloat16", "float32"), ("int8", "float8_e4m3fn")


def _token_major(name: str, array: Array, layout: str, extents: dict[str, int]) -> Array:
    """A view as TND or BSND. The array must have those `extents` that are given."""
    check_shape(name, array, f"[{', '.join(_AXES[axis] for axis in layout)}]", *(extents.get(axis) for axis in layout))
    if layout[0] == "N":
        array = array.swapaxes(0, 1)
    return array.swapaxes(1, 2) if layout in ("BNSD", "NBSD") else array


def _pages(name: str, data: Array, heads: int, page_size: int) -> Cache:
    """The rank tells the layout."""
    shape = shape_of(data)
    if len(shape) == 5:
        check_shape(
            name, data, "[pages, kv_heads, strips, block_size, strip_width]", None, heads, None, page_size, None
        )
        return Cache(data, layout=Layout.NZ)
    if len(shape) == 4:
        check_shape(name, data, "[pages, kv_heads, block_size, channels]", None, heads, page_size, None)
        return Cache(data, layout=Layout.BNSD)
    pages, _, channels = check_shape(name, data, "[pages, block_size, kv_heads * channels]", None, page_size, None)
    if channels % heads != 0:
        raise BadArgumentError(name, f"has rows of {channels} channels, which {heads} KV heads cannot share")
    return Cache(data.reshape(pages, page_size, heads, channels // heads))  # splitting an axis never copies


def _scaled(name: str, cache: Cache, heads: int, scale: Array) -> Cache:
    count, shape = math.prod(shape_of(scale)), (heads, cache_width(replace(cache, rope=None)))
    if not is_among(count, 1, heads * shape[1]):
        raise BadArgumentError(name, f"has {count} entries, expected 1 or [kv_heads, channels] = {list(shape)}")
    return replace(cache, scale=cast(scale, "float32").reshape((1,) if count == 1 else shape))


class FusedCall:
    """Takes a call's arguments in the order of its methods. Nothing is written before `run`."""

    def __init__(self, query: Array, rope: Array | None, layout: str, heads: int, context: Context | None) -> None:
        check_choice("input_layout", layout, *_LAYOUTS)
        self._layout, self._out_layout = layout.split("_")[0], layout.split("_")[-1]
        self._packed = self._layout == "TND"
        self._q = _token_major("query", query, self._layout, {})
        check_stream(query, context)
        self._extents = dict(zip(self._layout[:-1], shape_of(query)[:-1], strict=True))
        if integer("num_heads", heads) != self._extents["N"]:
            raise BadArgumentError("num_heads", f"is {heads}, but query has {self._extents['N']} heads")
        self._rope: Array = None
        if rope is not None and shape_of(rope) != (0,):
            self._rope = _token_major("query_rope", rope, self._layout, self._extents)
        # Ascend gives such a call to an older kernel, which reads neither the queries' lengths nor a band.
        self._plain_decode = layout in ("BSND", "BNSD") and self._extents["S"] == 1 and self._rope is None
        self._options: dict[str, Any] = {"context": context}

    def set_keys(
        self, key: Array, rope: Array | None, value: Array, heads: int, table: Array | None, page_size: int
    ) -> None:
        heads = integer_within("num_key_value_heads", heads, 0, self._extents["N"]) or max(self._extents["N"], 1)
        self._kv_heads, self._shares_rows = heads, value is key
        self._table: Array = None if shape_of(table) == (0,) else table
        if self._table is not None:
            check_integers("block_table", table, "[batch, pages]", None, None)
            self._page_size = integer_within("block_size", page_size, 1, UNBOUNDED)

        def rows(name: str, data: Array) -> Cache:
            if self._table is not None:
                return _pages(name, data, heads, self._page_size)
            return Cache(_token_major(name, data, self._layout, {"N": heads}))

        self._keys, self._values = rows("key", key), rows("value", value)
        if self._rope is None:
            if unless_empty(rope) is not None:
                raise BadArgumentError("query_rope", "is required with key_rope")
            return
        rotary = rows("key_rope", rope)
        if rotary.layout is not self._keys.layout or cache_width(rotary) != self._rope.shape[-1]:
            problem = f"has shape {list(shape_of(rope))}, expected key's layout and {self._rope.shape[-1]} channels"
            raise BadArgumentError("key_rope", problem)
        self._keys = replace(self._keys, rope=rotary.data)

    def set_scales(self, query_scale: Array, key_scale: Array, value_scale: Array) -> None:
        query_scale, key_scale, value_scale = (unless_empty(each) for each in (query_scale, key_scale, value_scale))
        check_type("query", self._q, *(_FLOATS if query_scale is None else _CODES))
        for name, cache, scale in (("key", self._keys, key_scale), ("value", self._values, value_scale)):
            check_type(name, cache.data, dtype_of(self._q), *(_CODES if query_scale is None else ()))
            if (dtype_of(cache.data) in _CODES) != (scale is not None):
                verdict = "is required" if scale is None else "has no use"
                raise BadArgumentError(f"{name}_scale", f"{verdict} for a {name} of type {dtype_of(cache.data)}")
            if scale is not None:
                check_shape(f"{name}_scale", scale, "any shape", *shape_of(scale))  # refuses a plain number
                check_type(f"{name}_scale", scale, *_FLOATS)
                check_device(f"{name}_scale", scale, "query", self._q)
        if query_scale is not None:
            self._fold_scales(query_scale, key_scale, value_scale)
            return
        if key_scale is not None:
            self._keys = _scaled("key_scale", self._keys, self._kv_heads, key_scale)
        if value_scale is not None:
            self._values = _scaled("value_scale", self._values, self._kv_heads, value_scale)
            self._shares_rows = False

    def _fold_scales(self, query_scale: Array, key_scale: Array, value_scale: Array) -> None:
        """Ascend scales the sum of the quantised and the rotary product, and the native q_scale only the first."""
        if self._rope is None:
            raise BadArgumentError("query_rope", "is required with ", "query_scale")
        for name, scale in (("key_scale", key_scale), ("value_scale", value_scale)):
            if math.prod(shape_of(scale)) != 1:
                raise BadArgumentError(name, f"has shape {list(shape_of(scale))}, expected [1] with ", "query_scale")
        check_shape("query_scale", query_scale, "query's shape without its channels", *self._extents.values())
        check_device("query_scale", query_scale, "query", self._q)
        check_device("query_rope", self._rope, "query", self._q)
        factor = _token_major("query_scale", query_scale[..., None], self._layout, {})
        factor = cast(factor, "float32") * cast(key_scale, "float32").reshape(1)
        self._rope = cast(self._rope * factor, dtype_of(self._rope))
        if dtype_of(self._q) == "int8":
            self._options["q_scale"] = factor[..., 0]
        else:
            self._q = cast(cast(self._q, "float32") * factor, dtype_of(self._rope))
        self._options["out_scale"] = library(value_scale).broadcast_to(value_scale.reshape(1), (self._extents["N"],))

    def _lengths(self, name: str, given: Any, batch: int | None, most: int, totals: bool = False) -> Array:
        """[B] on the queries' device. Plain lengths may be one for all requests, or more than there are requests."""
        lengths = integers(name, given, "[batch]", batch if totals else None, self._q)
        if batch is not None and not totals:
            if len(lengths) != 1 and len(lengths) < batch:
                raise BadArgumentError(name, f"has {len(lengths)} entries, but there are {batch} requests")
            lengths = lengths[[0] * batch] if len(lengths) < batch else lengths[:batch]
        if on_host(lengths) and not is_traced(lengths):  # a native call on a GPU could not check them
            values = to_numpy(lengths)
            least = np.concatenate([[0], values[:-1]]) if totals else np.zeros_like(values)
            for b in np.flatnonzero((values < least) | (values > most))[:1]:
                kind = "a running total from" if totals else "from"
                raise BadArgumentError(name, f"is {values[b]} for request {b}, expected {kind} {least[b]} to {most}")
        return beside(self._q, name, lengths)

    def set_lengths(self, q_lens: Any, kv_lens: Any) -> None:
        if self._packed:
            ends = self._lengths("q_lens", q_lens, None, self._extents["T"], totals=True)
            batch, self._options["cu_seqlens_q"] = len(ends), offsets_ending_at(ends)
        else:
            batch = self._extents["B"]
            if unless_empty(q_lens) is not None and not self._plain_decode:
                self._options["q_lens"] = self._lengths("q_lens", q_lens, batch, self._extents["S"])

        if self._table is not None:
            self._table = self._table[:batch]
            self._options["kv_lens"] = self._lengths("kv_lens", kv_lens, batch, self._table.shape[1] * self._page_size)
        elif self._packed:
            ends = self._lengths("kv_lens", kv_lens, batch, len(self._keys.data), totals=True)
            self._options["cu_seqlens_kv"] = offsets_ending_at(ends)
        elif unless_empty(kv_lens) is not None:
            self._options["kv_lens"] = self._lengths("kv_lens", kv_lens, batch, self._keys.data.shape[1])

    def set_mask(self, sparse_mode: int, mask: Array | None, before: int, after: int) -> None:
        sparse_mode, mask = integer("sparse_mode", sparse_mode), unless_empty(mask)
        check_choice("sparse_mode", sparse_mode, _GIVEN_MASK, _CAUSAL, _BAND)
        before, after = integer("pre_tokens", before), integer("next_tokens", after)
        if sparse_mode == _GIVEN_MASK:
            if mask is not None:
                self._options["mask"] = self._visible(mask, before, after)
            return
        if sparse_mode == _BAND and self._plain_decode:
            raise BadArgumentError("sparse_mode", "is 4, which Ascend ignores for one query in this layout: use TND")
        # Any other mask was meant to be read, and would not be.
        if shape_of(mask)[-2:] != _TEMPLATE and not (mask is None and self._plain_decode):
            raise BadArgumentError("atten_mask", f"must be the 2048 x 2048 triangle with sparse_mode {sparse_mode}")
        if sparse_mode == _CAUSAL:
            self._options["causal"] = True
            return
        for name, side in (("pre_tokens", before), ("next_tokens", after)):
            if side < 0:
                raise BadArgumentError(name, f"is {side}, but a band that leaves out the query is not supported")
        self._options["window"] = before, after

    def _visible(self, mask: Array, before: int, after: int) -> Array:
        """Bools [B or 1, Sq, S], from a mask that may have spare rows and columns."""
        if self._packed:
            raise BadArgumentError("atten_mask", "is not supported with sparse_mode 0 under TND")
        batch, queries, shape = self._extents["B"], self._extents["S"], shape_of(mask)
        check_type("atten_mask", mask, "bool", "int8", "uint8")
        if len(shape) == 2:
            mask = mask[:, None] if queries == 1 else mask[None]
        elif len(shape) == 4 and shape[1] == 1:
            mask = mask[:, 0]
        if len(mask.shape) != 3 or not is_among(len(mask), 1, batch) or mask.shape[1] < queries:
            raise BadArgumentError("atten_mask", f"has shape {list(shape)}, expected [{batch}, {queries}, keys]")
        for name, side, extent in (("pre_tokens", before, queries), ("next_tokens", after, mask.shape[2])):
            if side < extent - 1 and not self._plain_decode:
                raise BadArgumentError(name, f"is {side}, but a band within a mask of sparse_mode 0 is not supported")
        return mask[:, :queries] == 0

    def run(self, scale: float, sinks: Array | None, with_lse: bool, given: Sequence[Array] | None) -> tuple[Any, Any]:
        extents = self._extents | {"D": cache_width(self._values)}
        lse_layout = "TND" if self._packed else "BNSD"
        if given is None:
            dtype = dtype_of(self._q if self._rope is None else self._rope)
            out = empty("", self._q, [extents[axis] for axis in self._out_layout], dtype)
            lse = empty("", self._q, [*(extents[axis] for axis in lse_layout[:-1]), 1] if with_lse else [0], "float32")
        elif isinstance(given, (list, tuple)) and len(given) == 2:
            out, lse = given
        else:
            raise BadArgumentError("out", "must be the pair [attention_out, softmax_lse]")

        options: dict[str, Any] = self._options | {
            "scale": real("scale", scale),
            "q_rope": self._rope,
            "sinks": unless_empty(sinks),
        }
        options["out"] = _token_major("out", out, self._out_layout, extents)
        if with_lse:
            options["lse"] = _token_major("softmax_lse", lse, lse_layout, extents | {"D": 1})[..., 0]
        if self._table is None:
            native.attention(self._q, self._keys, self._values, **options)
        elif self._shares_rows and self._rope is not None:
            native.mla_attention(self._q, self._keys, self._table, **options)
        else:
            native.paged_attention(self._q, self._keys, self._values, self._table, **options)
        return out, mark_empty_rows_positive(lse) if with_lse else lse
