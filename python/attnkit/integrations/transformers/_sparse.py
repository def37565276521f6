"""DeepSeek's indexers and compressed attention. Their own code scores every key with every head, all at once.

Each function here stands in for a `forward` that is known to the letter. It calls the same projections and norms on the
same shapes, and leaves the same cache. An `attention_mask` [B, columns + 1] counts the real tokens up to each column.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit import KeyStream, index_topk, merge_attention, sparse_mla_attention

from ._attend import Keys, last_calls, refuse_dropout
from ._compressed import Quantised
from ._inference import untraced, without_backward, working_type
from ._lazy import real, untouched
from ._masks import mask_options
from ._shortcuts import attachment, fingerprint, is_accelerated, is_ours, override

_WIDEST_INDEX_KEY = 256


def _source(module: Any) -> Any:
    """The file of the model's code."""
    return inspect.getmodule(type(module))


def _select(q: Tensor, gains: Tensor, keys: Tensor, counts: Tensor, ratio: int, top_k: int) -> Tensor:
    """Each query's best `keys` [B, T, D], which stand for `ratio` real tokens each. Padding selects none."""
    q = q.detach().to(working_type(q))
    seen, is_real = _seen(counts, q.shape[1], ratio)
    stream = KeyStream(keys.detach().to(q.dtype)[:, :, None], **seen)
    indices: Tensor = index_topk(q, gains.detach(), stream, top_k)  # the model's constant factors change no order
    return indices.where(is_real[..., None], -1)


def _seen(counts: Tensor, queries: int, ratio: int) -> tuple[dict[str, Any], Tensor]:
    """The fields of a `KeyStream` that shows each query the groups before it, and which queries are real."""
    counts = counts[:, -queries - 1 :]
    is_real = counts.diff() > 0
    fields = {"kv_lens": counts[:, -1] // ratio, "q_positions": (counts[:, 1:] - 1) * is_real, "causal": True}
    return fields | ({"ratio": ratio, "residual": counts[:, -1] % ratio} if ratio > 1 else {}), is_real


def _index_tokens(rotation: str) -> Callable[..., Tensor]:
    """The indexer of DeepSeek-V3.2 or GLM-5, which differ in their rotation."""

    @torch.no_grad()
    def forward(
        indexer: Any,
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        source, counts, rotary = _source(indexer), attention_mask, indexer.qk_rope_head_dim
        q = indexer.wq_b(q_resid).unflatten(2, (indexer.n_heads, indexer.head_dim))
        k = indexer.k_norm(indexer.wk(hidden_states))[:, :, None]
        turned = getattr(source, rotation)(q[..., :rotary], k[..., :rotary], *position_embeddings, unsqueeze_dim=2)
        q, k = (torch.cat([start, x[..., rotary:]], dim=3) for start, x in zip(turned, (q, k), strict=True))
        keys = source.prepare_indexer_keys(k[:, :, 0], counts, **kwargs)
        if cache is not None:
            keys = cache.update_compressed_states(keys, indexer.layer_idx, counts, q.shape[1])
        gains = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype))
        ranks = _select(q, gains, keys, counts, 1, indexer.index_topk)
        # A static cache's counts begin with a negative one for each of its spare columns.
        columns = torch.searchsorted(counts, ranks.flatten(1).long(), right=True) - 1 + counts[0, 0]
        return columns.view_as(ranks).int()

    return forward


def _compress(module: Any, name: str, x: Tensor, counts: Tensor, cache: Any, overlap: int) -> Tensor:
    """All the rows [B, T, D] of a compressor or its indexer, those that the tokens `x` complete included."""
    source, layer = _source(module), module.layer_idx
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
        return rows, _seen(counts, x.shape[1], compressor.compress_rate)[0]
    keys = _compress(indexer, "indexer", x, counts, cache, 1)
    angles = indexer.rotary_emb(x, position_ids=positions, layer_type="compress")
    q = indexer.q_b_proj(q_latent).unflatten(2, (indexer.num_heads, indexer.head_dim))
    q = _source(indexer).apply_rotary_pos_emb(q, *angles, unsqueeze_dim=2)
    gains = indexer.scorer.weights_proj(x)
    return rows, {"indices": _select(q, gains, keys, counts, indexer.compress_rate, indexer.index_topk)}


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
        _source(module).apply_rotary_pos_emb,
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
    """The classes and functions of the model's file whose code does not run."""
    fingerprint: str


_SELECTION = ("select_indexer_tokens", "select_topk_indices")
_V4_PARTS = {
    "compressor": "DeepseekV4Compressor",
    "compressor.indexer": "DeepseekV4Indexer",
    "compressor.indexer.scorer": "DeepseekV4IndexerScorer",
}
_SHORTCUTS = {
    "DeepseekV32Indexer": _Shortcut(_index_tokens("apply_rotary_pos_emb"), _SELECTION, "a61253e46843"),
    "GlmMoeDsaIndexer": _Shortcut(_index_tokens("apply_rotary_pos_emb_interleave"), _SELECTION, "13c191114d9e"),
    "DeepseekV4Attention": _Shortcut(
        _compressed_attention,
        (*_V4_PARTS.values(), "select_compression_indices", "select_topk_indices", "build_selection_mask"),
        "629a0690cf6a",
    ),
}


def selector_of(layer: Any) -> Any:
    """The module that selects a layer's keys, if any does."""
    return layer if hasattr(layer, "compressor") else getattr(layer, "indexer", None)


def install(layer: Any) -> None:
    if type(selector := selector_of(layer)).__name__ in _SHORTCUTS:
        override(selector, "forward", _forward)


def why_not_sparse(module: Any) -> str | None:
    """Why `module`, which selects keys, runs its own code."""
    shortcut = _SHORTCUTS.get(type(module).__name__)
    skipped = [getattr(_source(module), name, None) for name in shortcut.skips] if shortcut else []
    sources: Any = (type(module), *skipped)
    code = fingerprint(*(getattr(part, "forward", part) for part in sources))
    if shortcut is None or code != shortcut.fingerprint or not is_ours(module.forward):
        return f"{type(module).__name__} is not code that attnkit knows"
    parts = dict(module.named_modules())
    for name in parts.keys() & _V4_PARTS.keys():
        if problem := attachment(parts[name]) if type(parts[name]) in skipped else "is not the model's own":
            return f"{name} {problem}"
    indexer = parts.get("compressor.indexer", None if shortcut.forward is _compressed_attention else module)
    if indexer is not None and indexer.head_dim > _WIDEST_INDEX_KEY:
        return f"its index keys have more than {_WIDEST_INDEX_KEY} channels"
    return None


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = _shortcut_or_own if is_accelerated(module.config) else type(module).forward
    return run(module, *args, **kwargs)


@untraced
def _shortcut_or_own(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_packed = kwargs.get("cu_seq_lens_q") is not None
    is_unusual = is_packed or "past_key_values" in kwargs or why_not_sparse(module)
    run = type(module).forward if is_unusual else _SHORTCUTS[type(module).__name__].forward
    return run(module, *args, **kwargs)
