"""Hands out pages. The bookkeeping is NumPy on the host, so that none of it waits for a GPU."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ..._types import Cache, Format

Integers: TypeAlias = NDArray[np.integer[Any]]

PAGE_SIZE = 64
# By a row's channels and its rotary ones: the format that DeepSeek trained with, and its bytes.
_PACKED_FP8 = {(576, 64): (Format.FP8_V32, 656), (512, 64): (Format.FP8_V4, 584)}


def new_pool(pages: int, like: torch.Tensor, heads: int, width: int, rotary: int, codes: torch.dtype | None) -> Cache:
    """Rows of the type of `like`, or of `codes` with a scale each and their last `rotary` channels unquantised."""
    rows = (pages, PAGE_SIZE, heads)
    if codes is None:
        return Cache(like.new_empty(*rows, width))
    if codes == torch.float8_e4m3fn and (width, rotary) in _PACKED_FP8:
        format, size = _PACKED_FP8[width, rotary]
        return Cache(like.new_empty(*rows, size, dtype=torch.uint8), format=format)
    return Cache(
        like.new_empty(*rows, width - rotary, dtype=codes),
        scale=like.new_empty(rows, dtype=torch.float32),
        rope=like.new_empty(*rows, rotary) if rotary else None,
    )


def _parts(pool: Cache) -> dict[str, torch.Tensor]:
    return {name: part for name, part in vars(pool).items() if isinstance(part, torch.Tensor)}


def _as_bytes(part: torch.Tensor) -> torch.Tensor:
    """A row of bytes for each page: torch cannot index float8 on every device."""
    return part.flatten(1).view(torch.uint8)


class Pages:
    """One page table, and the pools of all the layers that use it.

    A page is free when no entry names it, so dropping, reordering or repeating requests only edits the table.
    Requests with a common past share its pages, and a page is copied when one of them is about to write to it.
    """

    def __init__(self, requests: int) -> None:
        self.table: Integers = np.full((requests, 0), -1, np.int32)
        self.capacity = 0
        self.pools: dict[Hashable, Cache] = {}

    def release_before(self, rows: Integers) -> bool:
        """Gives up each request's pages that end before its entry of `rows`. Says whether there were any."""
        behind = (np.arange(self.table.shape[1]) < rows[:, None] // PAGE_SIZE) & (self.table >= 0)
        self.table[behind] = -1
        return bool(behind.any())

    def reserve(self, begins: Integers, ends: Integers) -> None:
        """Makes rows `begins` to `ends` of each request its own to write, and its last."""
        end_pages = -(-ends[:, None] // PAGE_SIZE)
        if (missing := end_pages.max(initial=1) - self.table.shape[1]) > 0:
            self.table = np.pad(self.table, ((0, 0), (0, missing)), constant_values=-1)
        columns = np.arange(self.table.shape[1])
        self.table[columns >= end_pages] = -1  # left by rejected draft tokens
        written = (columns >= begins[:, None] // PAGE_SIZE) & (columns < end_pages) & (ends > begins)[:, None]

        users = self._users()
        shared = written & (users[self.table] > 1)
        wanted = shared | written & (self.table < 0)
        needed = int(np.count_nonzero(users) + wanted.sum())
        # With a quarter to spare, growing copies each row about four times in all.
        roomy = needed + needed // 4 + len(ends)
        if not needed <= self.capacity <= 2 * roomy or not self.capacity:
            self._move_to(roomy, np.flatnonzero(users))
            users = self._users()

        sources = self.table[shared]
        self.table[wanted] = np.flatnonzero(users == 0)[: wanted.sum()]
        if len(sources):
            self._copy(sources, self.table[shared])

    def _users(self) -> Integers:
        """How many entries name each page, and then a 0 for the entries that are -1."""
        return np.bincount(self.table[self.table >= 0], minlength=self.capacity + 1)

    @torch.inference_mode()  # pools that were made in this mode can be written only in it
    def _copy(self, sources: Integers, targets: Integers) -> None:
        if parts := [_as_bytes(part) for pool in self.pools.values() for part in _parts(pool).values()]:
            source, target = torch.as_tensor(np.stack([sources, targets]), dtype=torch.int64, device=parts[0].device)
            for part in parts:
                part[target] = part[source]

    def _move_to(self, capacity: int, live: Integers) -> None:
        """Moves the `live` pages to the front of new pools, one pool at a time so that little is held twice."""
        for name, pool in self.pools.items():
            pages = torch.as_tensor(live, device=pool.data.device)
            moved: dict[str, Any] = {}
            for field, part in _parts(pool).items():
                moved[field] = part.new_empty(capacity, *part.shape[1:])
                torch.index_select(_as_bytes(part), 0, pages, out=_as_bytes(moved[field])[: len(live)])
            self.pools[name] = replace(pool, **moved)
        used = self.table >= 0
        self.table[used] = np.searchsorted(live, self.table[used])
        self.capacity = capacity
