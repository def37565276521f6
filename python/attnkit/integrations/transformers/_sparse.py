"""Attention over selected keys, and which code of the models has a stand-in.

Each function here stands in for a `forward` that is known to the letter, as those of `_indexers.py` do. The models' own
code turns the selection into a mask of every query and key.
"""

from collections import ChainMap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from attnkit import KeyStream, merge_attention, sparse_mla_attention

from . import _indexers
from ._attend import Keys, attend, last_calls, refuse_dropout
from ._compressed import Quantised
from ._inference import untraced, without_backward
from ._lazy import real, untouched
from ._masks import mask_options
from ._shortcuts import attachment, fingerprint, is_accelerated, is_ours, override, source_of

_WIDEST_INDEX_KEY = 256


def _attend_to_lists(module: Any, operands: tuple[Tensor, ...], indices: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """[B, Sq, H * Dv]. The lists alone say what each query sees."""
    dropout = module.attention_dropout if module.training else 0.0
    q, k, v = operands
    kwargs = kwargs | {"is_causal": False}
    out, _ = attend(module, q, k, v, None, dropout, module.scaling, indices=indices, **kwargs)
    return out.flatten(2)


def _gated_attention(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Qwen's grouped heads."""
    x, width = hidden_states, module.head_dim
    q, gate = module.q_proj(x).unflatten(2, (-1, 2, width)).unbind(3)
    q, k = module.q_norm(q), module.k_norm(module.k_proj(x).unflatten(2, (-1, width)))
    q, k, v = (part.transpose(1, 2) for part in (q, k, module.v_proj(x).unflatten(2, (-1, width))))
    q, k = source_of(module).apply_rotary_pos_emb(q, k, *position_embeddings)
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx, kwargs=kwargs)
    indices = module.indexer(
        hidden_states=x, position_embeddings=position_embeddings, attention_mask=attention_mask, cache=cache, **kwargs
    )
    return module.o_proj(_attend_to_lists(module, (q, k, v), indices, kwargs) * gate.flatten(2).sigmoid()), None


def _unturned_latent_attention(
    module: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None,
    cache: Any = None,
    prev_topk_indices: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """GLM-5.3-Flash's MLA. A layer without an indexer takes the lists of the one before."""
    x, indices = hidden_states, prev_topk_indices
    if module.indexer is None and indices is None:  # which the model refuses
        return type(module).forward(module, x, attention_mask, cache, **kwargs)
    q_latent = module.q_a_layernorm(module.q_a_proj(x))
    q = module.q_b_proj(q_latent).unflatten(2, (-1, module.qk_head_dim)).transpose(1, 2)
    latents, rest = module.kv_a_proj_with_mqa(x).split([module.kv_lora_rank, module.qk_rope_head_dim], dim=2)
    rows = module.kv_a_layernorm(latents)[:, None], rest[:, None]
    if cache is not None:
        rows = cache.update(*rows, module.layer_idx, kwargs=kwargs)
    operands = q, *module.expand_kv(*rows)
    if module.indexer is not None:
        indices = module.indexer(
            hidden_states=x, q_resid=q_latent, attention_mask=attention_mask, cache=cache, **kwargs
        )
    assert indices is not None
    out = module.o_proj(_attend_to_lists(module, operands, indices, kwargs))
    return out, None, indices if module.next_skip_topk else None


def _compress(module: Any, name: str, x: Tensor, counts: Tensor, cache: Any, overlap: int) -> Tensor:
    """All the rows [B, T, D] of a compressor or its indexer, those that the tokens `x` complete included."""
    source, layer = source_of(module), module.layer_idx
    tail = None if cache is None else cache.get_compression_tail(layer, name=name)
    rows, positions, tail, groups = source.compress_kv(
        module.kv_proj(x), module.gate_proj(x), module.position_bias, counts, tail=tail, overlap_groups=overlap
    )
    rows = module.kv_norm(rows)
    angles = module.rotary_emb(rows, position_ids=positions, layer_type="compress")
    rows = source.apply_rotary_pos_emb(rows[:, None], *angles)[:, 0]
    if cache is not None:
        rows = cache.update_compressed_states(rows, layer, counts, x.shape[1], module.compress_rate, name, tail, groups)
    return rows  # type: ignore[no-any-return]


def _compressed_stream(
    compressor: Any, x: Tensor, q_latent: Tensor, positions: Tensor, counts: Tensor, cache: Any
) -> tuple[Tensor, dict[str, Any]]:
    """V4's compressed rows, and the fields of a `KeyStream` that selects from them."""
    rows = _compress(compressor, "compressor", x, counts, cache, compressor.overlap_groups)
    if (indexer := compressor.indexer) is None:
        return rows, _indexers.seen(counts, x.shape[1], compressor.compress_rate)[0]
    keys = _compress(indexer, "indexer", x, counts, cache, 1)
    angles = indexer.rotary_emb(x, position_ids=positions, layer_type="compress")
    q = indexer.q_b_proj(q_latent).unflatten(2, (indexer.num_heads, indexer.head_dim))
    q = source_of(indexer).apply_rotary_pos_emb(q, *angles, unsqueeze_dim=2)
    gains = indexer.scorer.weights_proj(x)
    return rows, {"indices": _indexers.select(q, gains, keys, counts, indexer.compress_rate, indexer.index_topk)}


def _attend_to_both(
    module: Any, q: Tensor, keys: Keys, options: dict[str, Any], rows: Tensor, selection: dict[str, Any]
) -> Tensor:
    """One softmax over the window, which may have any mask, and the compressed rows."""
    quantised = untouched(Quantised, rows)
    rows = quantised.like if quantised else real(rows)

    def run() -> Any:
        queries = q.to(keys.dtype)
        outs, lses = q.new_empty(2, *q.shape, dtype=torch.float32), q.new_empty(2, *q.shape[:3], dtype=torch.float32)
        keys.attend(module, queries, None, options | {"out": outs[0], "lse": lses[0]})
        held = (quantised.pool, quantised.pages) if quantised else (rows.to(keys.dtype)[:, :, None],)
        sparse_mla_attention(queries, KeyStream(*held, **selection), scale=options["scale"], out=outs[1], lse=lses[1])
        last_calls[module] = last_calls[module]._replace(operator="sparse_mla_attention")
        return merge_attention(outs, lses, out=torch.empty_like(queries))

    out: Tensor = without_backward(run, (q, *keys.inputs, rows, options.get("mask"), options["sinks"]))
    return out


def _compressed_attention(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    attention_mask: dict[str, Tensor],
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """DeepSeek-V4's attention: a window of recent tokens, beside all or the best of the compressed rows."""
    refuse_dropout(module.attention_dropout if module.training else 0)
    x, turn, (cos, sin) = (
        hidden_states,
        source_of(module).apply_rotary_pos_emb,
        position_embeddings[module.rope_layer_type],
    )
    q_latent = module.q_a_norm(module.q_a_proj(x))
    q = module.q_b_norm(module.q_b_proj(q_latent).unflatten(2, (-1, module.head_dim)).transpose(1, 2))
    q = turn(q, cos, sin).transpose(1, 2)
    key = value = turn(module.kv_norm(module.kv_proj(x))[:, None], cos, sin)
    if cache is not None:
        key, value = cache.update(key, value, module.layer_idx, kwargs=kwargs)

    keys = Keys(key, value, x.shape[1], prefers_latents=False)
    options = mask_options(attention_mask["sliding_attention"], None, (len(x), 1, x.shape[1], keys.length), keys.stored)
    options = options | {"scale": module.scaling, "sinks": module.sinks}
    if module.compressor is None:
        inputs = (q, *keys.inputs, options.get("mask"), module.sinks)
        out = without_backward(lambda: keys.attend(module, q, None, options), inputs)
    else:
        stream = _compressed_stream(module.compressor, x, q_latent, position_ids, attention_mask["compression"], cache)
        out = _attend_to_both(module, q, keys, options, *stream)
    groups = turn(out, cos, -sin, unsqueeze_dim=2).reshape(*x.shape[:2], module.config.o_groups, -1)
    return module.o_b_proj(module.o_a_proj(groups).flatten(2)), None


class _Shortcut(NamedTuple):
    forward: Callable[..., Any]
    skips: tuple[str, ...]
    """The classes and functions of the model's file, or of `masking_utils`, whose code does not run."""
    fingerprint: str


_SELECTION = ("select_indexer_tokens", "select_topk_indices")
_GROUPS = ("select_compression_indices", "select_topk_indices")
_MASK = ("build_attention_mask_from_topk", "build_selection_mask")
_QWENS = ("Qwen4", "Qwen4Moe", "Qwen4Exp")
_V4_PARTS = {
    "compressor": "DeepseekV4Compressor",
    "compressor.indexer": "DeepseekV4Indexer",
    "compressor.indexer.scorer": "DeepseekV4IndexerScorer",
}
_SHORTCUTS = {
    "DeepseekV32Indexer": _Shortcut(_indexers.tokens("apply_rotary_pos_emb"), _SELECTION, "a61253e46843"),
    "GlmMoeDsaIndexer": _Shortcut(_indexers.tokens("apply_rotary_pos_emb_interleave"), _SELECTION, "13c191114d9e"),
    "DeepseekV4Attention": _Shortcut(
        _compressed_attention,
        (*_V4_PARTS.values(), "select_compression_indices", "select_topk_indices", "build_selection_mask"),
        "629a0690cf6a",
    ),
    **{f"{name}TextQSAIndexer": _Shortcut(_indexers.averaged_groups, _GROUPS, "b4e7289a91de") for name in _QWENS},
    **{f"{name}TextAttention": _Shortcut(_gated_attention, _MASK, "2444cff500f5") for name in _QWENS},
    "Glm5NextTextIndexer": _Shortcut(_indexers.gated_groups, _GROUPS, "e8f4e38f1566"),
    "Glm5NextTextAttention": _Shortcut(_unturned_latent_attention, _MASK, "475c9e201c2d"),
    "MiniMaxM3VLIndexer": _Shortcut(_indexers.blocks, ("select_topk_indices",), "1ffe317d8032"),
}


def selectors_of(layer: Any) -> list[Any]:
    """The modules that select a layer's keys, or that make a mask of them and have a stand-in."""
    is_one = hasattr(layer, "compressor") or type(layer).__name__ in _SHORTCUTS
    return [module for module in (layer if is_one else None, getattr(layer, "indexer", None)) if module is not None]


def install(layer: Any) -> None:
    for selector in selectors_of(layer):
        if type(selector).__name__ in _SHORTCUTS:
            override(selector, "forward", _forward, layer.config)


def why_not_sparse(module: Any) -> str | None:
    """Why `module`, which selects keys, runs its own code."""
    shortcut = _SHORTCUTS.get(type(module).__name__)
    names = ChainMap(vars(source_of(module)), vars(masking_utils))
    skipped = [names.get(name) for name in shortcut.skips] if shortcut else []
    sources: Any = (type(module), *skipped)
    code = fingerprint(*(getattr(part, "forward", part) for part in sources))
    if shortcut is None or code != shortcut.fingerprint or not is_ours(module.forward):
        return f"{type(module).__name__} is not code that attnkit knows"
    parts = dict(module.named_modules())
    for name in parts.keys() & _V4_PARTS.keys():
        if problem := attachment(parts[name]) if type(parts[name]) in skipped else "is not the model's own":
            return f"{name} {problem}"
    indexer = parts.get("compressor.indexer", module if type(module).__name__.endswith("Indexer") else None)
    if indexer is not None and (getattr(indexer, "index_head_dim", 0) or indexer.head_dim) > _WIDEST_INDEX_KEY:
        return f"its index keys have more than {_WIDEST_INDEX_KEY} channels"
    return None


def _forward(module: Any, config: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = _shortcut_or_own if is_accelerated(config) else type(module).forward
    return run(module, *args, **kwargs)


@untraced
def _shortcut_or_own(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_packed = kwargs.get("cu_seq_lens_q") is not None
    is_unusual = is_packed or "past_key_values" in kwargs or why_not_sparse(module)
    run = type(module).forward if is_unusual else _SHORTCUTS[type(module).__name__].forward
    return run(module, *args, **kwargs)
