"""One forward pass as its attention layers see it: packed tokens, and tables that are made once for all of them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._calls import make_plan
from ..._types import ArgumentError, Cache, KeyStream
from . import _pages
from ._history import History
from ._inference import untraced
from ._pages import Integers, Pages


@dataclass(eq=False)
class Rows:
    """Where the layers of one kind keep their rows, this step's included."""

    step: "Step"
    pages: Pages
    ratio: int
    window: tuple[int, int]

    def __post_init__(self) -> None:
        self.table = self.step.tensor(self.pages.table)
        self.lens, self.residual = self.step.tensor(np.stack(np.divmod(self.step.ends, self.ratio)))

    @cached_property
    def new_slots(self) -> Tensor:
        return self.slots_from(self.step.begins)

    @cached_property
    def all_slots(self) -> Tensor:
        return self.slots_from(0 * self.step.begins)

    def slots_from(self, begins: Integers) -> Tensor:
        counts = self.step.ends - begins
        requests = np.repeat(np.arange(len(counts)), counts)
        page, offset = np.divmod(
            np.arange(len(requests)) + (self.step.ends - counts.cumsum())[requests], _pages.PAGE_SIZE
        )
        return self.step.tensor(self.pages.table[requests, page] * _pages.PAGE_SIZE + offset)

    def pool(self, name: Hashable, like: Tensor, heads: int, width: int, rotary: int = 0, exact: bool = False) -> Cache:
        """A layer's cache, made on first use. An `exact` one is never quantised."""
        if (pool := self.pages.pools.get(name)) is None:
            if self.step.history.columns:
                raise ArgumentError("accelerate", "cache", "was filled by another model")
            pool = _pages.new_pool(self.pages.capacity, like, heads, width, rotary, None if exact else self.step.codes)
            if self.step.keeps_rows:
                self.pages.pools[name] = pool
        return pool

    def stream(self, pool: Cache, indices: Tensor | None = None) -> KeyStream:
        selection: dict[str, Any] = {"causal": True, "window": self.window, "indices": indices}
        if self.ratio > 1:
            selection |= {"ratio": self.ratio, "residual": self.residual}
        return KeyStream(pool, self.table, self.lens, **selection)


class Step:
    """Adds the columns `real` [requests, new tokens], False for padding, to `history`."""

    def __init__(
        self,
        history: History,
        real: NDArray[np.bool],
        device: torch.device,
        codes: torch.dtype | None,
        keeps_rows: bool,
    ) -> None:
        self.history, self.real, self.device, self.codes, self.keeps_rows = history, real, device, codes, keeps_rows
        if not history.columns:
            history.clear()
            history.real = real[:, :0]
        if history.least_columns > history.columns:
            raise ArgumentError("accelerate", "cache", "lost its compressors' states in a call that did not finish")
        self.counts = real.sum(axis=1)
        self.begins = history.lengths()
        self.ends = self.begins + self.counts
        self.cu_seqlens_q = self.offsets(self.counts)
        self._places = None if real.all() else torch.as_tensor(np.flatnonzero(real), device=device)
        self._rows: dict[tuple[int, int | None], Rows] = {}
        self._plans: dict[Hashable, Tensor] = {}

    @untraced
    def finish(self) -> None:
        self.history.real = np.concatenate([self.history.real, self.real], axis=1)

    def tensor(self, values: Integers) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(self.device)

    def offsets(self, counts: Integers) -> Tensor:
        return self.tensor(np.concatenate([[0], counts.cumsum()]))

    def pack(self, x: Tensor) -> Tensor:
        """[requests or 1, new tokens, ...] to [real tokens, ...]."""
        if x.shape[0] != len(self.real):
            x = x.expand(len(self.real), *x.shape[1:])
        x = x.flatten(0, 1)
        return x if self._places is None else x[self._places]

    def unpack(self, x: Tensor) -> Tensor:
        """The inverse of `pack`, with zeros for padding."""
        if self._places is not None:
            x = x.new_zeros(self.real.size, *x.shape[1:]).index_copy_(0, self._places, x)
        return torch.unflatten(x, 0, self.real.shape)

    def rows(self, *, ratio: int = 1, window: int | None = None) -> Rows:
        """A row for every `ratio` tokens, or for each of the last `window`."""
        if (ratio, window) not in self._rows:
            history = self.history
            pages = history.pages.setdefault((ratio, window), Pages(len(self.real)))
            if window:
                certain = history.accepted if history.recording else history.columns
                if pages.release_before(history.lengths(certain) - (window - 1)):
                    history.least_columns = max(history.least_columns, certain)
            pages.reserve(self.begins // ratio, self.ends // ratio)
            self._rows[ratio, window] = Rows(self, pages, ratio, (window - 1, 0) if window else (-1, -1))
        return self._rows[ratio, window]

    def compressor_state(self, name: Hashable, values: Tensor, pooled: int) -> Tensor:
        """The ring of `compress_kv`, with room for the `pooled` tokens of a row and for all that may be taken back."""
        history = self.history
        columns = history.columns + self.real.shape[1]
        history.least_columns = history.accepted if history.recording else columns
        needed = pooled + columns - history.least_columns
        size = 1 << (needed - 1).bit_length()
        state = history.states.get(name)
        if state is None:
            state = values.new_empty(len(self.real), size, 2 * values.shape[-1])
        elif not needed <= state.shape[1] <= 2 * size:
            last = self.begins[:, None] - 1
            tokens = last - (last - np.arange(size)) % size  # the latest that belongs in each place of the new ring
            state = state.take_along_dim(self.tensor(tokens % state.shape[1]).long()[..., None], dim=1)
        history.states[name] = state
        return state

    def attend(self, kind: Hashable, operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Calls an attention operator for the packed tokens. Layers of one `kind` share a plan."""
        options["cu_seqlens_q"] = self.cu_seqlens_q
        if kind not in self._plans:
            self._plans[kind] = make_plan(operator, *args, **options)
        return operator(*args, plan=self._plans[kind], **options)
