"""`attn_implementation="attnkit"`: attention on the keys and values of transformers' own cache."""

from functools import partial
from typing import Any

import torch

from ..._attention import attention
from ..._types import ArgumentError
from ._band_mask import BandMask
from ._inference import refuse_dropout, untraced, without_backward


def _mask_options(mask: torch.Tensor | None, bias: torch.Tensor | None, shape: tuple[int, ...]) -> dict[str, Any]:
    """`shape` is [B, 1, Sq, S]. transformers puts heads before queries, and attnkit after them."""
    options = {}
    if isinstance(mask, BandMask) and mask.options is not None and mask.shape == shape:
        options = dict(mask.options)
    elif mask is not None:
        options["mask"] = mask[(None,) * (4 - mask.ndim)].transpose(1, 2)
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)].transpose(1, 2)
        if (hides := options.get("mask")) is not None:
            bias = bias.where(hides, -torch.inf) if hides.dtype == torch.bool else bias + hides
        options["mask"] = bias
    return options


@untraced  # generate() compiles a model that has a static cache, and a BandMask cannot be traced
def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [B, heads, tokens, D] and returns [B, Sq, H, Dv]. The mask holds any sliding window or top-k choice."""
    refuse_dropout(dropout)
    if attention_mask is None and others.get("cu_seq_lens_q") is not None:
        raise ArgumentError("attention", "cu_seq_lens_q", "comes without a mask, as in continuous batching")
    if others.get("block_indices") is not None:
        raise ArgumentError("attention", "block_indices", "asks for block-sparse attention, which attnkit lacks")
    requests, queries = max(len(query), len(key)), query.shape[2]
    # Under autocast, rotary embeddings leave queries and keys in float32.
    q, k, v = (x.to(value.dtype).expand(requests, -1, -1, -1).transpose(1, 2) for x in (query, key, value))
    options = _mask_options(attention_mask, position_bias, (requests, 1, queries, k.shape[1]))
    if attention_mask is None:
        options["causal"] = getattr(module, "is_causal", False) if is_causal is None else is_causal
    options |= {"scale": scaling, "softcap": softcap, "sinks": sinks if s_aux is None else s_aux}
    return without_backward(partial(attention, **options), q, k, v), None
