"""The streams of one head that the compressor writes and the indexer reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._caches import read_cache
from .._types import KeyStream
from .device import Device, to_host
from .pages import Pages, page_table, slots_of


@dataclass
class Rows:
    """A causal stream of normal values, equally long for all requests."""

    pages: Pages
    table: NDArray[np.int32]
    length: int
    stream: KeyStream
    rewritten: bool = False  # a compressor replaces each request's last row

    def slots(self, request: int, positions: NDArray[Any]) -> NDArray[Any]:
        return slots_of(self.table[request, None], positions, self.pages.page_size)

    def last_row(self, device: Device, request: int) -> NDArray[np.float64]:
        slot = device.put(self.slots(request, np.array([self.length - 1])))
        return np.asarray(to_host(read_cache(self.pages.cache, slot))[0, 0], np.float64)

    def read(self, device: Device, request: int, positions: NDArray[Any]) -> NDArray[np.float64]:
        rows = self.pages.read(self.slots(request, positions))
        if self.rewritten:
            rows[positions == self.length - 1] = self.last_row(device, request)
        return rows


def random_rows(
    device: Device, shape: tuple[int, int, int], page_size: int, dtype: str, storage: str, ratio: int
) -> Rows:
    requests, length, width = shape
    table = page_table(device, [length] * requests, page_size)
    pages = Pages(device, (table.size, page_size, 1, width), dtype, storage)
    lengths = device.put([length] * requests, "int32")
    return Rows(pages, table, length, KeyStream(pages.cache, device.put(table), lengths, causal=True, ratio=ratio))
