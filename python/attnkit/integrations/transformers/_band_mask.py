"""Finds the structure in a transformers mask, so that kernels skip what is hidden and read no mask for the rest."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.masking_utils import eager_mask, sdpa_mask

_ELEMENTS_AT_ONCE = 1 << 22  # of the mask, while it is examined
_NO_SKIPPING = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_METADATA = {"shape", "ndim", "dtype", "device", "size", "dim"}


def _visible_spans(request: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """Each query's first visible key, the key after its last, and how many it sees. All are [B, Sq]."""
    queries, keys = request["q_length"], request["kv_length"]
    step = max(_ELEMENTS_AT_ONCE // (request["batch_size"] * keys), 1)
    spans = []
    for first in range(0, queries, step):
        rows = {"q_length": min(step, queries - first), "q_offset": request["q_offset"] + first}
        visible = sdpa_mask(**request | rows)[:, 0].view(torch.uint8)  # type: ignore[index]
        spans.append(torch.stack([visible.argmax(-1), keys - visible.flip(-1).argmax(-1), visible.sum(-1)]))
    return torch.cat(spans, dim=-1).unbind()


def _band_options(request: dict[str, Any]) -> dict[str, Any]:
    """Keywords of `attention`: the narrowest band that holds the mask, and the mask itself if it hides more."""
    begin, end, count = _visible_spans(request)
    queries, keys, sees = request["q_length"], request["kv_length"], count > 0
    starts = begin.where(sees, keys).amin(1, keepdim=True)
    lengths = end.where(sees, 0).amax(1, keepdim=True)
    positions = lengths + torch.arange(-queries, 0, device=lengths.device)
    left = (positions - begin).where(sees, 0).max().clamp(min=0)
    right = (end - 1 - positions).where(sees, 0).max().clamp(min=0)
    in_band = (lengths.minimum(positions + right + 1) - starts.maximum(positions - left)).clamp(min=0)
    *window, exact = torch.stack([left, right, (in_band == count).all()]).tolist()
    options = {"kv_starts": starts[:, 0], "kv_lens": lengths[:, 0], "window": tuple(window)}
    return options if exact else options | {"mask": sdpa_mask(**request).transpose(1, 2)}  # type: ignore[union-attr]


class BandMask(torch.Tensor):
    """Eager attention's additive mask [B, 1, Sq, S], whose elements are made only if a model's own code uses them.

    Models edit their masks, and assume eager's form for an implementation that they do not know. Once one has, its
    edits may have changed the mask, so `options` is None and the elements count.
    """

    options: dict[str, Any] | None
    _request: dict[str, Any]
    _elements: torch.Tensor

    @classmethod
    def make(cls, **request: Any) -> "BandMask":
        """Takes the keywords of transformers' mask functions."""
        # A static cache's offset is a tensor that the first layer advances in place.
        request |= _NO_SKIPPING | {"q_offset": int(request.get("q_offset", 0))}
        shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
        mask = torch.empty((), dtype=request["dtype"], device=request["device"]).expand(shape).as_subclass(cls)
        mask._request, mask.options = request, _band_options(request)
        return mask

    def elements(self) -> torch.Tensor:
        if self.options is not None:
            self._elements, self.options = eager_mask(**self._request), None
        return self._elements

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            return value.elements() if isinstance(value, cls) else value

        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if name == "contiguous":  # generate() asks this of every mask
            return args[0]
        if name in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return func(*plain(args), **{keyword: plain(value) for keyword, value in (kwargs or {}).items()})
