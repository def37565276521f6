"""Turns one of transformers' mask functions into the first and last key of each query."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import masking_utils

Integers: TypeAlias = NDArray[np.integer[Any]]
Booleans: TypeAlias = NDArray[np.bool]
Ranges: TypeAlias = tuple[Integers, Integers]
"""Each query's first column and the one after its last. Both broadcast to [B, Sq]."""

_ELEMENTS_AT_ONCE = 1 << 22  # of a mask, while it is examined
_AND, _OR = masking_utils.and_masks().__code__, masking_utils.or_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_FAR = np.array(1 << 40)


def key_ranges(request: dict[str, Any], window_starts: Callable[[int], Integers]) -> Ranges | None:
    """What `request["mask_function"]` shows, padding aside, or None if some query's keys are not adjacent.

    transformers builds most masks from a few functions, which need not be run. `window_starts(size)` says where each
    query's sliding window begins.
    """
    function = request["mask_function"]
    code = getattr(function, "__code__", None)
    if function is masking_utils.causal_mask_function:
        return -_FAR, np.arange(request["q_length"]) + request["q_offset"] + 1
    if function is masking_utils.bidirectional_mask_function:
        return -_FAR, _FAR
    if code is _WINDOW:
        return window_starts(_enclosed(function)), _FAR
    if code is not _AND and code is not _OR:
        return _examine(request)
    result, *others = (key_ranges(request | {"mask_function": part}, window_starts) for part in _enclosed(function))
    for other in others:
        result = result and other and (_both if code is _AND else _either)(result, other)
    return result


def _enclosed(function: Any) -> Any:
    (cell,) = function.__closure__
    return cell.cell_contents


def _both(a: Ranges, b: Ranges) -> Ranges:
    return np.maximum(a[0], b[0]), np.minimum(a[1], b[1])


def _either(a: Ranges, b: Ranges) -> Ranges | None:
    a, b = ((np.where(first < end, first, _FAR), np.where(first < end, end, -_FAR)) for first, end in (a, b))
    first, end = _both(a, b)
    if ((first > end) & (first < _FAR)).any():
        return None
    return np.minimum(a[0], b[0]), np.maximum(a[1], b[1])


def _examine(request: dict[str, Any]) -> Ranges | None:
    """Runs the function, a few queries at a time."""
    queries, keys = request["q_length"], request["kv_length"]
    step = max(_ELEMENTS_AT_ONCE // (request["batch_size"] * keys), 1)
    spans = []
    for begin in range(0, queries, step):
        rows = {"q_length": min(step, queries - begin), "q_offset": request["q_offset"] + begin, "attention_mask": None}
        visible = masking_utils.sdpa_mask(**request | rows)[:, 0].view(torch.uint8)  # type: ignore[index]
        spans.append(torch.stack([visible.argmax(-1), keys - visible.flip(-1).argmax(-1), visible.sum(-1)]))
    first, end, count = torch.cat(spans, dim=-1).cpu().numpy()
    if ((count > 0) & (count < end - first)).any():
        return None
    return first + request["kv_offset"], first + request["kv_offset"] + count
