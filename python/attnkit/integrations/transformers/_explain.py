"""Tells the user how each attention layer ran."""

from dataclasses import dataclass
from typing import Any

import torch

from ._attend import last_calls
from ._latents import why_not_absorbed
from ._layers import attention_layers
from ._shortcuts import is_accelerated
from ._sparse import selectors_of, why_not_sparse


@dataclass(frozen=True)
class Path:
    """How one layer's latest call ran."""

    operator: str | None
    """The attnkit function that attended, or None if none has."""
    reasons: tuple[str, ...]
    """Why it was no faster. Empty on the fastest path."""


def explain(model: torch.nn.Module) -> dict[str, Path]:
    """The path of each attention layer in its latest call, by the layer's name in `model`."""
    return {name: _path(layer) for name, layer in attention_layers(model).items()}


def _path(layer: Any) -> Path:
    implementation = layer.config._attn_implementation
    is_paged = is_accelerated(layer.config)
    if not is_paged and implementation != "attnkit":
        return Path(None, (f"its attention is {implementation!r}",))
    call = last_calls.get(layer)
    reasons = ["it has not run yet"] if call is None else [call.remark]
    if not is_paged:
        reasons.append("the model is not accelerated")
    else:
        if hasattr(layer, "expand_kv") and (problem := why_not_absorbed(layer)):
            reasons.append(f"every latent is expanded at each step, since {problem}")
        for problem in filter(None, map(why_not_sparse, selectors_of(layer))):
            reasons.append(f"the model's own code selects its keys, since {problem}")
        if call and not call.read_pages and not reasons[-1]:
            reasons.append("it read no pages: there is no dynamic cache, or the model's own code uses the cached rows")
    if call and call.read_mask:
        reasons.append("it read a mask, which hides more than lengths and windows can say")
    return Path(call.operator if call else None, tuple(filter(None, reasons)))
