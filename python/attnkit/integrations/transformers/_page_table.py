"""Hands out pages. The bookkeeping is NumPy on the host, so that none of it waits for a GPU.

A table never changes, and each edit is remembered for a while. So layers with the same past hold the same table, and
only the first of them works out the next.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._ranges import Booleans, Integers

PAGE_SIZE = 64
_remembered = lru_cache(maxsize=16)  # more than a model has kinds of layer


def on_device(values: Integers, device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.int32)).to(device)


@dataclass(frozen=True, eq=False)
class PageTable:
    """Where each column of a batch is stored, padding included: a later mask may show it.

    A page is free when no entry names it, so dropping, reordering or repeating requests only edits the table.
    Requests with a common past share its pages, and a page is copied when one of them is about to write to it.
    """

    entries: Integers
    """[requests, pages], with -1 behind a window."""
    columns: int
    capacity: int
    device: torch.device
    notes: Integers
    """[requests, at most `columns`]: 1 where a token came as a real one, -1 as padding, and 0 if nobody said."""
    owns_last_pages: bool = False
    """True if it is known that no two requests share the page that they write next."""

    @cached_property
    def tensor(self) -> Tensor:
        return on_device(self.entries, self.device)

    @cached_property
    def lengths(self) -> Tensor:
        return on_device(np.full(len(self.entries), self.columns), self.device)

    def slots(self, start: int) -> Tensor:
        """Of the columns from `start` on, request by request."""
        page, offset = np.divmod(np.arange(start, self.columns), PAGE_SIZE)
        return on_device((self.entries[:, page] * PAGE_SIZE + offset).ravel(), self.device)

    def all_notes(self) -> Integers:
        notes = np.zeros((len(self.notes), self.columns), np.int8)
        notes[:, : self.notes.shape[1]] = self.notes
        return notes

    def padding(self) -> Booleans:
        return self.all_notes() < 0


class Growth(NamedTuple):
    """A table with more columns, and what a layer must do to its pools, in this order, before it uses it."""

    table: PageTable
    kept: Integers | None
    """Move these pages to the front of pools of the table's capacity."""
    copies: Integers | None
    """[2, n]: copy these pages to those."""
    slots: Tensor
    """Write the new rows here."""


@_remembered
def empty(requests: int, columns: int, device: torch.device) -> PageTable:
    """One that begins after `columns`."""
    entries = np.full((requests, -(-columns // PAGE_SIZE)), -1, np.int32)
    return PageTable(entries, columns, 0, device, np.zeros((requests, 0), np.int8))


@_remembered
def edited(table: PageTable, requests: tuple[int, ...], columns: int) -> PageTable:
    """These requests, which may repeat, up to that column."""
    entries, notes = table.entries[list(requests), : -(-columns // PAGE_SIZE)], table.notes[list(requests), :columns]
    return replace(table, entries=entries, columns=columns, notes=notes, owns_last_pages=False)


@_remembered
def noted(table: PageTable, shown: bytes) -> PageTable:
    """`shown` [requests, n] says which of the last columns are real tokens."""
    notes, last = table.all_notes(), np.frombuffer(shown, bool).reshape(len(table.notes), -1)
    notes[:, -last.shape[1] :] = np.where(last, 1, -1)
    return replace(table, notes=notes)


@_remembered
def grown(table: PageTable, count: int, window: tuple[int, int] | None) -> Growth:
    """Adds `count` columns. With a `window` (size, column), it keeps only what a query from that column on can see."""
    requests, columns = len(table.entries), table.columns + count
    if count == 1 and table.owns_last_pages and table.columns % PAGE_SIZE and not window:  # most steps of decoding
        longer = replace(table, columns=columns)
        return Growth(longer, None, None, longer.slots(table.columns))
    entries = np.full((requests, -(-columns // PAGE_SIZE)), -1, np.int32)
    entries[:, : table.entries.shape[1]] = table.entries
    if window:
        size, column = window
        real = ~table.padding()[:, :column]
        behind = (real[:, ::-1].cumsum(1) >= size).sum(1)
        entries[np.arange(entries.shape[1]) < behind[:, None] // PAGE_SIZE] = -1

    def count_users(capacity: int) -> Integers:
        """How many entries name each page, and then a 0 for the entries that are -1."""
        return np.bincount(entries[entries >= 0], minlength=capacity + 1)

    capacity, kept, users = table.capacity, None, count_users(table.capacity)
    written = entries[:, table.columns // PAGE_SIZE :]
    shared = users[written] > 1
    wanted = shared | (written < 0)
    needed = int(np.count_nonzero(users) + wanted.sum())
    # With a quarter to spare, growing copies each row about four times in all.
    roomy = needed + needed // 4 + requests
    if not needed <= capacity <= 2 * roomy:
        capacity, kept = roomy, np.flatnonzero(users)
        entries[entries >= 0] = np.searchsorted(kept, entries[entries >= 0])
        users = count_users(capacity)

    sources = written[shared]
    written[wanted] = np.flatnonzero(users == 0)[: wanted.sum()]
    copies = np.stack([sources, written[shared]]) if len(sources) else None
    longer = PageTable(entries, columns, capacity, table.device, table.notes, owns_last_pages=True)
    return Growth(longer, kept, copies, longer.slots(table.columns))
