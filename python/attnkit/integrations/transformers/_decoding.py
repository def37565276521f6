"""A step of decoding in Llama's attention, which dozens of families share to the letter, and in its nearest relatives.

At a short context a step's time goes to the number of calls, and the model's rotation alone makes sixteen.
"""

import sys
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from attnkit import Pairing, paged_attention, rope

from ._attend import Call, last_calls
from ._cache import PagedLayer
from ._inference import untraced
from ._lazy import untouched
from ._masks import Mask
from ._shortcuts import fingerprint, is_accelerated, override

# The forwards of Llama, Mistral, Qwen2 and Qwen3 with their rotation, and whether each normalises its heads.
_HAS_NORMS = {"6cc4bb06558a": False, "3848bb788f41": False, "8224f5b4a93e": False, "90eeec5484c4": True}
_CHANGE_THE_RESULT = frozenset(["softcap", "s_aux", "sinks", "position_bias", "indices", "block_indices"])
_CALLS = {read_mask: Call("paged_attention", True, read_mask, None) for read_mask in (False, True)}


def install(layer: Any) -> None:
    if _has_norms(layer) is not None:
        override(layer, "forward", _forward)


def _has_norms(layer: Any) -> bool | None:
    """None for code that is not known."""
    source = vars(sys.modules[type(layer).__module__])
    return _HAS_NORMS.get(
        fingerprint(type(layer).forward, source.get("apply_rotary_pos_emb"), source.get("rotate_half"))
    )


def _forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = is_accelerated(layer.config) and not (args or layer.training or torch.is_grad_enabled())
    if is_plain and not torch.compiler.is_compiling() and (out := _step(layer, **kwargs)) is not None:
        return out, None
    return type(layer).forward(layer, *args, **kwargs)


@untraced
def _step(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    cache: Any = None,
    **others: Any,
) -> Tensor | None:
    """None, before anything has changed, for a call that is not one token on pages under a mask of the model's."""
    requests, tokens, _ = hidden_states.shape
    if tokens != 1 or type(cache) is not DynamicCache or len(cache.layers) <= layer.layer_idx:
        return None
    held, mask, width = cache.layers[layer.layer_idx], untouched(Mask, attention_mask), layer.head_dim
    if not (mask and isinstance(held, PagedLayer) and held.takes(hidden_states, mask.shape)):
        return None
    has_norms, angles = _has_norms(layer), _half_tables(mask, *position_embeddings, width)
    if has_norms is None or angles is None or not _CHANGE_THE_RESULT.isdisjoint(others):
        return None

    q, k, v = layer.q_proj(hidden_states), layer.k_proj(hidden_states), layer.v_proj(hidden_states)
    if has_norms:
        q, k = layer.q_norm(q.view(requests, 1, -1, width)), layer.k_norm(k.view(requests, 1, -1, width))
    both, v = torch.cat((q, k), 2).view(requests, -1, width), v.view(requests, -1, width)
    rope(both, *angles, pairing=Pairing.HALVES, out=both)
    q, k = both.tensor_split((both.shape[1] - v.shape[1],), 1)
    stored = held.append(k, v, requests)
    options, table = mask.options(stored), stored.table
    k_cache, v_cache = stored.pools.caches
    out = paged_attention(q.unsqueeze(1), k_cache, v_cache, table.tensor, scale=layer.scaling, **options)
    last_calls[layer] = _CALLS["mask" in options]
    result: Tensor = layer.o_proj(out.view(requests, 1, -1))
    return result


@lru_cache(maxsize=1)  # the layers of a step get the same tables, and each step has a new mask
def _half_tables(mask: Mask, cos: Tensor, sin: Tensor, width: int) -> tuple[Tensor, Tensor] | None:
    """The angle of each pair of channels, if the tables [B or 1, 1, D] give both of a pair the same."""
    if cos.shape[1:] != (1, width):
        return None
    first, second = torch.stack((cos[:, 0], sin[:, 0])).expand(2, mask.shape[0], width).chunk(2, dim=2)
    return (first[0], first[1]) if torch.equal(first, second) else None
