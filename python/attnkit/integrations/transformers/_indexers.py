"""The models' indexers, on `index_topk`. Their own code scores every key with every head, all at once.

Each function here stands in for a `forward` that is known to the letter. It calls the same projections and norms on the
same shapes, and leaves the same cache. An `attention_mask` [B, columns + 1] counts the real tokens up to each column.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit import KeyStream, index_topk

from ._inference import working_type
from ._lists import Groups, columns_of, shown_columns
from ._shortcuts import source_of


def seen(counts: Tensor, queries: int, ratio: int) -> tuple[dict[str, Any], Tensor]:
    """The fields of a `KeyStream` that shows each query the groups before it, and which queries are real."""
    counts = counts[:, -queries - 1 :]
    is_real = counts.diff() > 0
    fields = {"kv_lens": counts[:, -1] // ratio, "q_positions": (counts[:, 1:] - 1) * is_real, "causal": True}
    return fields | ({"ratio": ratio, "residual": counts[:, -1] % ratio} if ratio > 1 else {}), is_real


def _operands(q: Tensor, keys: Tensor, fields: dict[str, Any]) -> tuple[Tensor, KeyStream]:
    q = q.detach().to(working_type(q))
    return q, KeyStream(keys.detach().to(q.dtype)[:, :, None], **fields)


def select(q: Tensor, gains: Tensor, keys: Tensor, counts: Tensor, ratio: int, top_k: int) -> Tensor:
    """Each query's best `keys` [B, T, D], which stand for `ratio` real tokens each. Padding selects none."""
    fields, is_real = seen(counts, q.shape[1], ratio)
    q, stream = _operands(q, keys, fields)
    indices: Tensor = index_topk(q, gains.detach(), stream, top_k)  # the model's constant factors change no order
    return indices.where(is_real[..., None], -1)


def tokens(rotation: str) -> Callable[..., Tensor]:
    """DeepSeek-V3.2 and GLM-5, which differ in their rotation."""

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
        source, counts, rotary = source_of(indexer), attention_mask, indexer.qk_rope_head_dim
        q = indexer.wq_b(q_resid).unflatten(2, (indexer.n_heads, indexer.head_dim))
        k = indexer.k_norm(indexer.wk(hidden_states))[:, :, None]
        turned = getattr(source, rotation)(q[..., :rotary], k[..., :rotary], *position_embeddings, unsqueeze_dim=2)
        q, k = (torch.cat([start, x[..., rotary:]], dim=3) for start, x in zip(turned, (q, k), strict=True))
        keys = source.prepare_indexer_keys(k[:, :, 0], counts, **kwargs)
        if cache is not None:
            keys = cache.update_compressed_states(keys, indexer.layer_idx, counts, q.shape[1])
        gains = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype))
        return columns_of(select(q, gains, keys, counts, 1, indexer.index_topk), counts)

    return forward


def _pooled_keys(
    indexer: Any, states: Tensor, pool: Callable[[Tensor], Tensor], size: int, counts: Tensor, cache: Any
) -> Tensor:
    """A key [B, T, D] for each group so far. `pool` makes them from groups [B, n, size, C] of the tokens' `states`."""
    layer = indexer.layer_idx
    tail = None if cache is None else cache.get_compression_tail(layer)
    groups, tail = source_of(indexer).prepare_compression_groups(states, counts, group_size=size, tail=tail)
    keys = pool(groups)
    if cache is not None:
        keys = cache.update_compressed_states(keys, layer, counts, states.shape[1], size, tail=tail, groups=groups)
    return keys


def averaged_groups(
    indexer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **_: Any,
) -> Tensor:
    """Qwen. A group's key is the mean of its tokens', at the angles of the first."""
    turn, counts = source_of(indexer).apply_rotary_pos_emb, attention_mask
    width, heads, size = indexer.index_head_dim, indexer.index_n_heads, indexer.compress_ratio
    cos, sin = position_embeddings
    q, k = indexer.index_qk_proj(hidden_states).split([heads * width, width], dim=2)
    q = turn(indexer.q_layernorm(q.unflatten(2, (heads, width))), None, cos, sin, unsqueeze_dim=2)

    def pool(groups: Tensor) -> Tensor:
        mean = indexer.k_layernorm(groups[..., :width].float().mean(2).to(k.dtype))
        turned: Tensor = turn(mean[:, :, None], None, *groups[:, :, 0, width:].chunk(2, dim=2), unsqueeze_dim=2)
        return turned[:, :, 0]

    states = torch.cat([k, cos.expand(len(k), -1, -1), sin.expand(len(k), -1, -1)], dim=2)
    keys = _pooled_keys(indexer, states, pool, size, counts, cache)
    best = select(q, q.new_ones(()).expand(q.shape[:3]), keys, counts, size, indexer.token_budget // size)
    return Groups(best, counts, size, indexer.token_budget, tail=True).tensor()


@torch.no_grad()
def gated_groups(
    indexer: Any, hidden_states: Tensor, q_resid: Tensor, attention_mask: Tensor, cache: Any = None, **_: Any
) -> Tensor:
    """GLM-5.3-Flash. A group's key is a softmax's mean of its tokens', channel by channel."""
    x, counts, size = hidden_states, attention_mask, indexer.index_kpool
    q = indexer.wq_b(q_resid).unflatten(2, (indexer.n_heads, indexer.head_dim))
    states = [indexer.k_norm(indexer.wk(x)), torch.nn.functional.linear(x, indexer.index_kpool_compress_gate)]

    def pool(groups: Tensor) -> Tensor:
        values, gates = groups.chunk(2, dim=3)
        shares: Tensor = (gates.float() + indexer.index_kpool_compress_ape.float()).softmax(2)
        return (shares.to(values.dtype) * values).sum(2)

    keys = _pooled_keys(indexer, torch.cat(states, dim=2), pool, size, counts, cache)
    gains = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype))
    best = select(q, gains, keys, counts, size, indexer.index_topk // size)
    return Groups(best, counts, size, indexer.index_topk, indexer.index_kpool_always_select_tail).tensor()


def blocks(
    indexer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Any:
    """MiniMax-M3. Each head lists blocks of columns, padding included, by their best key."""
    x, counts, width, size = hidden_states, attention_mask, indexer.head_dim, indexer.block_size
    shown, queries = shown_columns(counts), x.shape[1]
    columns = shown.shape[1]
    first = columns - counts[:, -1:]
    if not torch.equal(shown, torch.arange(columns, device=x.device) >= first):  # padding after a real token
        return type(indexer).forward(indexer, x, position_embeddings, counts, cache, **kwargs)

    q = indexer.q_norm(indexer.q_proj(x).unflatten(2, (-1, width)))
    k = indexer.k_norm(indexer.k_proj(x)[:, :, None])
    q, k = source_of(indexer).apply_rotary_pos_emb(q, k, *(part[..., :width] for part in position_embeddings), 2)
    keys = k[:, :, 0]
    if cache is not None:
        every_column = counts[:, :1] + torch.arange(counts.shape[1], device=x.device)
        keys = cache.update_compressed_states(keys, indexer.layer_idx, every_column, queries)
    ranges = torch.stack(torch.broadcast_tensors(first, torch.arange(columns - queries, columns, device=x.device)), 2)
    q, stream = _operands(q, keys, {"key_ranges": ranges})
    count = min(indexer.topk_blocks, -(-keys.shape[1] // size))
    best = index_topk(q, None, stream, count, block_size=size, newest_blocks=min(max(indexer.local_blocks, 0), count))
    return best.transpose(1, 2).long(), None
