"""Which cache rows each query selects."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._types import Array, IndexMode, KeyStream, MaskRows
from ._arrays import Floats, Integers, to_integers, to_numpy
from ._caches import Rows


def _optional(array: Array | None) -> Integers | None:
    return None if array is None else to_integers(array)


def request_tokens(shape: tuple[int, ...], cu_seqlens_q: Array | None, q_lens: Array | None) -> list[Integers]:
    """The tokens that each request uses, numbered through q's token axes `shape`."""
    offsets = _optional(cu_seqlens_q)
    if offsets is None:
        offsets = np.arange(shape[0] + 1) * (shape[1] if len(shape) == 2 else 1)
    lengths = np.diff(offsets) if q_lens is None else to_integers(q_lens)
    return [first + np.arange(length) for first, length in zip(offsets, lengths, strict=False)]


def _positions_of(blocks: Integers, size: int, length: int) -> Integers:
    """Those below `length` of each block in turn."""
    size = min(size, length)
    positions = (blocks[(blocks >= 0) & (blocks < length), None] * size + np.arange(size)).ravel()
    return np.asarray(positions[positions < length])


@dataclass
class Selection:
    """What some queries of one request select from a stream."""

    query_positions: Integers  # [queries]
    key_positions: Integers  # [keys]: those that any of the queries sees
    slots: Integers  # [keys]
    visible: NDArray[np.bool_]  # [queries, keys]: to any head
    terms: Floats  # [queries, 1 or the heads of a group, keys]: the mask's, with -inf for all that is hidden


class Stream:
    """A `KeyStream` on the host."""

    def __init__(self, given: KeyStream, token_shape: tuple[int, ...], heads: int = 1, **options: Any) -> None:
        """`options` are those of an operator that has only this stream."""
        self.given = given
        self.keys = Rows(given.cache, ragged=given.cu_seqlens_kv is not None)
        self.table = _optional(given.page_table)
        self.offsets = _optional(given.cu_seqlens_kv)
        self.lengths = _optional(given.kv_lens)
        self.starts = _optional(options.get("kv_starts"))
        self.ranges = _optional(given.key_ranges)
        self.mask = None if given.mask is None else to_numpy(given.mask)
        self.heads, self.options = heads, options
        self.residual = _optional(given.residual)
        self.positions = _optional(given.q_positions)
        self.indices = _optional(given.indices)
        self.index_lens = _optional(given.index_lens)
        self.token_shape = token_shape
        self.kv_heads = self.table.shape[1] if self.table is not None and self.table.ndim == 3 else self.keys.heads

    def select(self, request: int, kv_head: int, tokens: Integers, from_end: Integers) -> Selection:
        """`from_end` is -1 for the request's last query. A stream with index lists takes one query at a time."""
        given, at = self.given, np.unravel_index(tokens, self.token_shape)
        listed = None if self.indices is None else self._index_list(self.indices, at, kv_head)
        if given.index_mode is IndexMode.PHYSICAL and listed is not None:
            slots = listed[(listed >= 0) & (listed < self.keys.pages * self.keys.page_size)]
            return Selection(from_end, slots, slots, np.ones((1, len(slots)), bool), np.zeros((1, 1, len(slots))))

        length = self._length(request, kv_head)
        covered = length * given.ratio + (0 if self.residual is None else self.residual[request])
        p = (covered + from_end if self.positions is None else self.positions[at])[:, None]
        j = np.arange(length) if listed is None else _positions_of(listed, given.block_size, length)
        left, right = given.window[0], 0 if given.causal else given.window[1]
        visible = np.tile(j >= (0 if self.starts is None else self.starts[request]), (len(p), 1))
        if left >= 0:
            visible &= p - j <= left
        if right >= 0:
            last_token = (j + 1) * given.ratio - 1
            visible &= last_token - p <= right
        if self.ranges is not None:
            first, last = np.broadcast_to(self.ranges, (*self.token_shape, 2))[at].T
            visible &= (first[:, None] <= j) & (j <= last[:, None])
        j, visible = j[visible.any(axis=0)], visible[:, visible.any(axis=0)]
        terms = np.where(visible[:, None], self._terms(request, kv_head, at, p[:, 0], j), -np.inf)
        visible = (terms != -np.inf).any(axis=1)
        seen = visible.any(axis=0)
        return Selection(p[:, 0], j[seen], self._slots(request, kv_head, j[seen]), visible[:, seen], terms[..., seen])

    def _terms(self, request: int, kv_head: int, at: tuple[Any, ...], positions: Integers, keys: Integers) -> Any:
        if (mask := self.mask) is None or len(keys) == 0:
            return 0.0
        by = self.options.get("mask_rows", MaskRows.TOKEN)
        rows = {MaskRows.TOKEN: at, MaskRows.REQUEST: (np.full_like(positions, request),)}.get(by, (positions,))
        # Clipping broadcasts an axis of size 1, and gives some row to a query that sees no key.
        picked = mask[tuple(row.clip(0, extent - 1) for row, extent in zip(rows, mask.shape, strict=False))]
        picked = picked.reshape(len(positions), -1, mask.shape[-1])[..., keys]
        terms = np.where(picked, 0, -np.inf) if mask.dtype == bool else picked.astype(np.float64)
        heads, planes = np.arange(self.heads).reshape(self.kv_heads, -1)[kv_head], terms.shape[1]
        if planes > 1:
            terms = terms[:, heads % planes if self.options.get("cycle_mask_heads") else heads * planes // self.heads]
        if (scale := self.options.get("mask_scale")) is None:
            return terms
        hidden = terms == -np.inf
        return np.where(hidden, -np.inf, np.where(hidden, 0, terms) * to_numpy(scale).astype(np.float64)[heads, None])

    def _index_list(self, indices: Integers, token: tuple[Any, ...], kv_head: int) -> Integers:
        lists = np.atleast_2d(indices[token][0])
        entries: Integers = lists[kv_head % len(lists)]
        if (lens := self.index_lens) is None:
            return entries
        by_head = lens if lens.ndim > len(self.token_shape) else lens[..., None]
        return entries[: max(np.broadcast_to(by_head, (*self.token_shape, self.kv_heads))[token][0, kv_head], 0)]

    def _length(self, request: int, kv_head: int) -> int:
        if self.lengths is not None:
            return int(self.lengths[request] if self.lengths.ndim == 1 else self.lengths[request, kv_head])
        if self.offsets is not None:
            return int(self.offsets[request + 1] - self.offsets[request])
        return int(self.keys.page_size * (1 if self.table is None else self.table.shape[-1]))

    def _slots(self, request: int, kv_head: int, positions: Integers) -> Integers:
        size = self.keys.page_size
        if self.table is None:
            return positions + int(request * size if self.offsets is None else self.offsets[request])
        pages = (self.table[request] if self.table.ndim == 2 else self.table[request, kv_head])[positions // size]
        if (pages < 0).any():
            raise IndexError(f"request {request} selects a row of page {pages.min()}")
        return np.asarray(pages * size + positions % size)
