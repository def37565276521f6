"""Llama-style attention. The model makes its own queries, keys and values, so only the attention function is ours."""

from typing import Any

from torch import Tensor

from ..._attention import paged_attention
from ..._caches import write_kv
from ..._types import ArgumentError
from ._inference import refuse_dropout, untraced, without_backward
from ._step import Step


@untraced
def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    attnkit_step: Step | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes the new tokens' [B, heads, tokens, D], and returns [B, tokens, H, Dv]."""
    if (step := attnkit_step) is None:
        raise ArgumentError("accelerate", "model", "has an accelerated model's config: call accelerate on it too")
    refuse_dropout(dropout)
    layer, window = module.layer_idx, module.attnkit_window
    options = {"scale": scaling, "softcap": softcap, "sinks": sinks if s_aux is None else s_aux, "causal": True}

    def run(*padded: Tensor) -> Tensor:
        # Under autocast, rotary embeddings leave queries and keys in float32.
        q, k, v = (step.pack(x.transpose(1, 2)).to(value.dtype) for x in padded)
        rows = step.rows(window=window)
        pools = rows.pool((layer, "keys"), k, *k.shape[1:]), rows.pool((layer, "values"), v, *v.shape[1:])
        write_kv(k, v, *pools, rows.new_slots)
        kind = (window, q.shape, v.shape)
        out = step.attend(kind, paged_attention, q, *pools, rows.table, rows.lens, window=rows.window, **options)
        return step.unpack(out)

    return without_backward(run, query, key, value), None
