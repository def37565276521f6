"""Turns masks into options of attention, so that kernels skip what is hidden and read no mask for the rest."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask, sdpa_mask

from attnkit import ArgumentError, MaskRows

from ._cache import Stored
from ._inference import untraced
from ._lazy import Recipe, real, untouched
from ._page_table import PageTable, on_device
from ._ranges import Booleans, Integers, key_ranges
from ._shortcuts import is_accelerated

runs_without_a_cache = ContextVar("runs_without_a_cache", default=False)
"""Of the accelerated model that is running. Its keys are then the whole text."""


@untraced
def make_mask(q_offset: Any = 0, kv_offset: Any = 0, **request: Any) -> Tensor:
    """Takes the keywords of transformers' mask functions."""
    # A static cache's offset is a tensor that the first layer advances in place.
    offsets = {"q_offset": int(q_offset), "kv_offset": int(kv_offset)}
    request.setdefault("mask_function", causal_mask_function)
    return Mask(request | offsets | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}).tensor()


class Mask(Recipe):
    """Eager attention's additive mask [B, 1, Sq, S], which models expect of an implementation that they do not know."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        self.shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
        self._has_window = False
        self._options: dict[PageTable | None, dict[str, Any]] = {}

    def tensor(self) -> Tensor:
        return self.lazy(0, self.shape, self.request["dtype"], self.request["device"])

    def make(self) -> Sequence[Tensor]:
        return [eager_mask(**self.request)]

    def indexed(self, index: Any) -> Tensor | None:
        """Gemma 4 keeps only the last queries for the layers that share a cache."""
        everything = slice(None)
        match index:
            case (slice() as b, slice() as h, slice(step=None) as q, slice() as s) if b == h == s == everything:
                if kept := range(self.request["q_length"])[q]:
                    rows = {"q_length": len(kept), "q_offset": self.request["q_offset"] + kept.start}
                    return Mask(self.request | rows).tensor()
        return None

    @cached_property
    def shown(self) -> Booleans:
        """[B, columns so far]: False for padding."""
        requests, _, _, keys = self.shape
        offset = self.request["kv_offset"]
        if (padding := prepare_padding_mask(self.request.get("attention_mask"), keys, offset)) is None:
            return np.ones((requests, offset + keys), bool)
        return padding[:requests, : offset + keys].bool().cpu().numpy()

    def options(self, stored: Stored | None) -> dict[str, Any]:
        """For the keys of `stored` or, without it, for just those that the mask covers. Layers share the work."""
        table = stored.table if stored else None
        if (options := self._options.get(table)) is None:
            options = self._options[table] = self._find_options(stored)
            if table:
                options.setdefault("kv_lens", table.lengths)
        if stored and (stored.window or self._has_window):
            stored.layer.note_padding(self.shown, stored.new)
        return options

    def _find_options(self, stored: Stored | None) -> dict[str, Any]:
        offset, (requests, _, queries, keys) = self.request["kv_offset"], self.shape
        start = stored.start if stored else 0
        is_causal = self.request["mask_function"] is causal_mask_function and self.request.get("attention_mask") is None
        if stored and is_causal and not start and self.request["q_offset"] + queries == offset + keys:
            return {"kv_lens": stored.table.lengths, "causal": True}

        columns = np.arange(queries) + self.request["q_offset"]
        oldest: Any = offset

        def window_starts(size: int) -> Integers:
            nonlocal oldest
            self._has_window = True
            if not (skips := self._skips_padding(stored, size)).any():
                return np.asarray(columns - size + 1)
            counts = self.shown.cumsum(1)
            starts = np.stack([row.searchsorted(row[columns] - size + 1) for row in counts])
            oldest = np.where(skips, np.minimum(starts.min(1), offset), offset)[:, None]
            return np.where(skips[:, None] & self.shown[:, columns], starts, columns - size + 1)

        if (ranges := key_ranges(self.request, window_starts)) is None:
            return _dense_options(sdpa_mask(**self.request), start)  # type: ignore[arg-type]
        # From here on, columns are the operator's keys.
        shift, zeros = start - offset, np.zeros((requests, queries), int)
        first, end = (np.minimum(np.maximum(bound, oldest), offset + keys) + shift + zeros for bound in ranges)
        shown = self.shown[:, -shift:] if shift <= 0 else np.pad(self.shown, ((0, 0), (shift, 0)))
        return _range_options(first, end, shown, self.request["device"])

    def _skips_padding(self, stored: Stored | None, window: int) -> Booleans:
        """The requests whose window counts only real tokens, and so gives the unpadded text's result.

        A cache gives up rows by the tokens that were real when they came. Once one of those is hidden, such a window
        would need rows that are gone, and the request gets the model's own.
        """
        never = np.zeros(len(self.shown), bool)
        if self.shown.all():
            return never
        if stored is None:
            return never | (is_accelerated(self.request.get("config")) and runs_without_a_cache.get())
        if stored.start != self.request["kv_offset"] or stored.window not in (None, window):
            return never
        past = stored.table.columns - stored.new
        return np.asarray((self.shown | stored.table.padding())[:, :past].all(1))


def _range_options(first: Integers, end: Integers, shown: Booleans, device: torch.device) -> dict[str, Any]:
    """Query i of request b sees the `shown` keys from `first[b, i]` up to `end[b, i]`."""
    keys, length = np.arange(shown.shape[1]), int(end.max())
    shown = shown & (keys >= first.min(1, keepdims=True)) & (keys < length)
    starts = np.where(shown.any(1), shown.argmax(1), length)[:, None]
    lengths = np.full_like(starts, length)
    if (end == length).all() and (first <= starts).all():  # a step of decoding, or an encoder
        lengths = np.maximum((shown * (keys + 1)).max(1, keepdims=True), starts)
        options: dict[str, Any] = {}
    else:
        positions = np.arange(length - first.shape[1], length)
        left = int((positions - first).max(initial=0)) if (first > starts).any() else length
        right = int((end - 1 - positions).max(initial=0))
        options = {"window": (left if left < length else -1, right)}
        is_band = np.maximum(positions - left, starts) == np.maximum(first, starts)
        if not (is_band & (np.minimum(positions + right + 1, length) == end)).all():
            # Image spans, chunks, packed sequences, and windows across padding.
            options = {"key_ranges": on_device(np.stack([first, end - 1], -1), device)}
    options["kv_lens"] = on_device(lengths[:, 0], device)
    if starts.any():
        options["kv_starts"] = on_device(starts[:, 0], device)
    if (shown.sum(1, keepdims=True) < lengths - starts).any():
        options |= {"mask": torch.as_tensor(shown, device=device), "mask_rows": MaskRows.REQUEST}
    return options


def _dense_options(mask: Tensor, start: int) -> dict[str, Any]:
    """`mask` is [B, H, Sq, S], and its first column is key `start`. attnkit puts heads after queries."""
    if not start:
        return {"mask": mask.transpose(1, 2)}
    starts = torch.full((len(mask),), start, device=mask.device)
    return {"mask": torch.nn.functional.pad(mask, (start, 0)).transpose(1, 2), "kv_starts": starts}


def mask_options(
    mask: Tensor | None, bias: Tensor | None, shape: tuple[int, int, int, int], stored: Stored | None
) -> dict[str, Any]:
    """What `mask` hides and `bias` adds, for scores of `shape` [B, 1, Sq, S]."""
    start, options = stored.start if stored else 0, {}
    if (recipe := untouched(Mask, mask)) and recipe.shape == shape:
        if bias is None:
            return recipe.options(stored)
        if not start and "mask" not in recipe.options(None):
            options, mask = recipe.options(None), None
    if mask is not None:
        mask = _broadcast("attention_mask", real(mask), shape)
    if bias is not None:
        bias = _broadcast("position_bias", bias, shape)
        mask = bias if mask is None else bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    if mask is not None:
        return options | _dense_options(mask, start)
    return {"kv_starts": torch.full(shape[:1], start, device=stored.table.device)} if stored and start else {}


def _broadcast(name: str, x: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    requests, _, queries, keys = shape
    x = x[(None,) * (4 - x.ndim)]
    if x.ndim != 4 or any(x.shape[axis] not in (1, shape[axis]) for axis in (0, 2, 3)):
        raise ArgumentError(
            "attention", name, f"has shape {list(x.shape)}, expected [{requests}, 1, {queries}, {keys}]"
        )
    return x.expand(requests, -1, queries, keys)
