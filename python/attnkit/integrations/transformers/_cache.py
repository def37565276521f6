"""Keeps the keys and values of transformers' dynamic cache layers in pages. All else about a layer stays its own."""

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from attnkit import ArgumentError

from . import _page_table
from ._compressed import CompressedRows
from ._inference import untraced, without_backward, working_type
from ._lazy import Recipe, real
from ._page_table import PageTable
from ._pools import Pools, Storage
from ._ranges import Booleans

_APPENDS = (DynamicLayer.update, DynamicSlidingWindowLayer.update)


class Stored(Recipe):
    """The keys and values that a layer's `update` returns: its columns from `start` on, of which `new` just came."""

    def __init__(self, layer: "PagedLayer", start: int, new: int) -> None:
        assert layer.table and layer.pools
        self.layer, self.table, self.pools, self.window = layer, layer.table, layer.pools, layer.window
        self.start, self.new = start, new
        self.inputs: tuple[Tensor | None, ...] = (layer.trained,)
        """What autograd must take the rows to depend on."""

    def make(self) -> Sequence[Tensor]:
        slots, requests = self.table.slots(self.start), len(self.table.entries)
        made: Sequence[Tensor] = without_backward(lambda: tuple(self.pools.read(slots, requests)), self.inputs)
        return made


def _lent(part: int) -> Any:
    def get(layer: "PagedLayer") -> Tensor | None:
        return layer.lend()[part]

    def put(layer: "PagedLayer", x: Tensor | None) -> None:
        layer.lend()[part] = x

    return property(get, put)


def _mirrored(name: str) -> Callable[..., None]:
    def edit(layer: "PagedLayer", *args: Any, **kwargs: Any) -> None:
        layer.mirror(lambda: getattr(super(PagedLayer, layer), name)(*args, **kwargs))

    return edit


class PagedLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Goes in front of a layer's own class, which may have a window, or the states of a hybrid or a compressor."""

    storage = Storage(None)
    table: PageTable | None = None
    pools: Pools | None = None
    first = 0
    """The first column that the layer's own class would still hold."""
    dense: list[Tensor | None] | None = None
    """Keys and values as that class holds them. While they exist, they count and the pages do not."""
    trained: Tensor | None = None
    """A leaf that stands for cached rows that required gradients."""
    _returned: weakref.ref[Stored] | None = None

    keys, values = _lent(0), _lent(1)
    crop, reorder_cache = _mirrored("crop"), _mirrored("reorder_cache")
    batch_select_indices = _mirrored("batch_select_indices")
    batch_repeat_interleave = _mirrored("batch_repeat_interleave")

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.is_sliding else None  # type: ignore[attr-defined]

    @untraced
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = real(key_states), real(value_states)
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        past = self.get_seq_length()
        if self.dense is not None:
            self._take_back()
        if self._returned and (kept := self._returned()):
            kept.tensors()  # someone still holds them, and their pages may now be written
        stored = self.append(*self._as_rows(keys, values, past), len(keys))
        if torch.is_grad_enabled():
            stored.inputs += (keys, values)
        self._returned = weakref.ref(stored)
        length = stored.table.columns - stored.start
        return (
            stored.lazy(0, (*keys.shape[:2], length, keys.shape[3]), keys.dtype, keys.device),
            stored.lazy(1, (*values.shape[:2], length, values.shape[3]), values.dtype, keys.device),
        )

    def takes(self, x: Tensor, mask_shape: tuple[int, ...]) -> bool:
        """Whether the rows of one token `x` [B, 1, E] can go straight to `append`, and that mask fits the result."""
        if self.dense is not None or self.table is None or self.pools is None or (self._returned and self._returned()):
            return False
        fits = mask_shape == (len(self.table.entries), 1, 1, self.get_mask_sizes(1)[0])
        return fits and working_type(x) == x.dtype == self.pools.dtype

    def append(self, keys: Tensor, values: Tensor, requests: int) -> Stored:
        """Adds rows [B * n, G, D] to the pages."""
        assert self.table
        past, new, start = self.table.columns, len(keys) // requests, self.first
        self._write(keys, values, requests)
        if window := self.window:
            start, self.cumulative_length = max(start, past - window + 1), past + new
            if not getattr(self, "record_past", False):
                self.first = max(start, past + new - window + 1)
        return Stored(self, start, new)

    def get_seq_length(self) -> int:
        return self.table.columns if self.table and self.dense is None else super().get_seq_length()

    def reset(self) -> None:
        self._forget()
        super().reset()

    def note_padding(self, shown: Booleans, new: int) -> None:
        """Remembers which of the `new` last columns came as real tokens."""
        if self.table and self.table.notes.shape[1] < self.table.columns:
            self.table = _page_table.noted(self.table, shown[:, -new:].tobytes())

    def lend(self) -> list[Tensor | None]:
        if self.dense is None:
            self.dense = list(Stored(self, self.first, 0).make()) if self.table else [None, None]
        return self.dense

    def mirror(self, edit: Callable[[], None]) -> None:
        """Runs the class's own edit on stand-ins that name each request and column, and does the same to the table."""
        if self.table and self.dense is not None:
            self._take_back()
        if (table := self.table) is None:
            return edit()
        requests = torch.arange(len(table.entries), device=table.device)[:, None, None, None]
        columns = torch.arange(self.first, table.columns, device=table.device)[:, None]
        self.dense = list(torch.broadcast_tensors(requests, columns))
        try:
            edit()
            requests, columns = self.keys, self.values
        finally:
            self.dense = None
        if not columns.numel():
            return self._forget()
        if isinstance(self, CompressedRows):
            self.select_history(requests[:, 0, 0, 0])
        first, last = int(columns[0, 0, 0, 0]), int(columns[0, 0, -1, 0])
        self.first, self.table = first, _page_table.edited(table, tuple(requests[:, 0, 0, 0].tolist()), last + 1)

    def _forget(self) -> None:
        self.table, self.pools, self.trained, self.dense, self.is_initialized = None, None, None, [None, None], False

    def _take_back(self) -> None:
        """Whoever held the dense keys and values may have changed them."""
        columns, (keys, values) = self.get_seq_length(), self.lend()
        if keys is None or values is None or not keys.numel():
            self.table = self.pools = self.dense = None
            return
        self.dense = None
        if self.table and self.table.columns == columns and self.table.device == keys.device:
            is_newly_trained = self.trained is None and (keys.requires_grad or values.requires_grad)
            if not is_newly_trained and all(map(torch.equal, Stored(self, self.first, 0).make(), (keys, values))):
                return
        self.table = self.pools = None
        is_one_row = self.storage.rotary and torch.equal(keys, values)
        self._write(*self._as_rows(keys, keys if is_one_row else values, columns - keys.shape[2]), len(keys))

    def _as_rows(self, keys: Tensor, values: Tensor, past: int) -> tuple[Tensor, Tensor]:
        """[B, G, n, D] to [B * n, G, D]. The first of them give the pages their form, after `past` columns."""
        if self.table is None:
            self.table, self.first = _page_table.empty(len(keys), past, keys.device), past
            self.pools = Pools(keys, values, self.storage)
        if keys.requires_grad or values.requires_grad:
            self.trained = torch.empty(0, requires_grad=True)
            keys, values = keys.detach(), values.detach()
        if keys.shape[2] == 1:
            return keys.squeeze(2), values.squeeze(2)
        return keys.transpose(1, 2).flatten(0, 1), values.transpose(1, 2).flatten(0, 1)

    def _write(self, keys: Tensor, values: Tensor, requests: int) -> None:
        table, pools = self.table, self.pools
        assert table and pools
        held, given = [len(table.entries), pools.heads[0], pools.widths[0]], [requests, *keys.shape[1:]]
        if held != given:
            problem = f"holds [requests, heads, channels] of {held}, but the new keys have {given}"
            raise ArgumentError("accelerate", "cache", problem)
        # Tokens that `crop` may take back must leave the window before them whole.
        window = (size, min(self.first + size - 1, table.columns)) if (size := self.window) else None
        growth = _page_table.grown(table, len(keys) // requests, window)
        pools.write(keys, values, growth)
        self.table = growth.table

    def __reduce__(self) -> tuple[Any, ...]:
        state = tree_map_only(Tensor, lambda x: x if x.is_leaf else x.detach(), vars(self))  # graphs cannot be copied
        return _new_layer, (type(self).__bases__[-1],), state | {"_returned": None}

    def __copy__(self) -> "PagedLayer":
        """transformers never writes to its keys, so its shallow copies are independent."""
        return copy.deepcopy(self)


@cache
def _paged(own: Any) -> type:
    bases = (PagedLayer, CompressedRows) if hasattr(own, "update_compressed_states") else (PagedLayer,)
    return type(f"Paged{own.__name__}", (*bases, own), {})


def _new_layer(own: Any) -> Any:
    return object.__new__(_paged(own))


def page(layer: Any, storage: Storage) -> Any:
    """Makes a paged layer of `layer` in place, if it is one whose `update` only appends."""
    own: Any = type(layer)
    if own.__module__ == cache_utils.__name__ and getattr(own, "update", None) in _APPENDS:
        layer.dense, layer.storage = [vars(layer).pop("keys"), vars(layer).pop("values")], storage
        layer.__class__ = _paged(own)
    elif isinstance(layer, PagedLayer) and layer.storage != storage:
        layer.lend()
        layer.table, layer.pools, layer.storage = None, None, storage
    return layer


def new_paged_layer(storage: Storage) -> Any:
    return page(DynamicLayer(), storage)  # type: ignore[no-untyped-call]
