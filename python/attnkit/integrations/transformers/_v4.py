"""DeepSeek-V4's attention: a window of recent tokens, beside all or the best of the compressed rows."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._attention import sparse_mla_attention
from ..._caches import write_mla
from ..._sparse_inputs import compress_kv, index_topk, rope
from ..._types import Compressor, KeyStream
from ._step import Step


def compressed_attention(
    module: Any, step: Step, x: Tensor, position_embeddings: dict[str, tuple[Tensor, Tensor]], **others: Any
) -> tuple[Tensor, None]:
    """Computes a layer for packed tokens."""
    layer, width, rotary = module.layer_idx, module.head_dim, module.config.qk_rope_head_dim
    cos, sin = (step.pack(table) for table in position_embeddings[module.rope_layer_type])
    if cos.shape[1] == rotary:  # later versions of transformers repeat each column
        cos, sin = cos[:, ::2], sin[:, ::2]

    def turn(rows: Tensor, inverse: bool = False) -> Any:
        return rope(rows, cos, sin, inverse=inverse, out=rows)

    latent = module.q_a_norm(module.q_a_proj(x)).to(x.dtype)
    q = turn(module.q_b_norm(module.q_b_proj(latent).unflatten(1, (-1, width))))

    recent = step.rows(window=module.sliding_window)
    pool = recent.pool(layer, x, 1, width, rotary)
    write_mla(turn(module.kv_norm(module.kv_proj(x))), None, pool, recent.new_slots)

    compressed = _compress(module.compressor, (layer, "compressor"), step, x) if module.compressor else None
    if compressed and (indexer := getattr(module.compressor, "indexer", None)):
        keys = _compress(indexer, (layer, "indexer"), step, x, exact=True)
        u = turn(indexer.q_b_proj(latent).unflatten(1, (-1, indexer.head_dim)))
        gains = _project(indexer.scorer.weights_proj, x)  # the model's constant factors change no order
        indices = index_topk(u, gains, keys, indexer.index_topk, cu_seqlens_q=step.cu_seqlens_q)
        compressed = replace(compressed, indices=indices)

    options = {"scale": module.scaling, "sinks": module.sinks, "value_width": width}
    out = step.attend(module.layer_type, sparse_mla_attention, q, recent.stream(pool), compressed, **options)
    groups = turn(out, inverse=True).flatten(1).unflatten(1, (module.config.o_groups, -1))
    return step.unpack(module.o_b_proj(module.o_a_proj(groups).flatten(1))), None


def _project(linear: Any, x: Tensor) -> Any:
    """A float16 model keeps these layers in float32."""
    return linear(x.float() if linear.weight.dtype == torch.float32 else x)


def _compress(module: Any, name: tuple[int, str], step: Step, x: Tensor, exact: bool = False) -> KeyStream:
    """Stores the rows that `module`, a layer's compressor or its indexer, completes with the tokens `x`."""
    (ratio, channels), width, norm = module.position_bias.shape, module.head_dim, module.kv_norm
    cos, sin = _angles(module.rotary_emb, step)
    rows = step.rows(ratio=ratio)
    stream = rows.stream(rows.pool(name, x, 1, width, 2 * cos.shape[1], exact))
    values, gates = _project(module.kv_proj, x), _project(module.gate_proj, x)
    state = step.compressor_state(name, values, ratio * channels // width)
    compressor = Compressor(module.position_bias, norm.weight, cos, sin, epsilon=norm.variance_epsilon)
    compress_kv(values, gates, compressor, state, stream, cu_seqlens_q=step.cu_seqlens_q)
    return stream


def _angles(embedding: Any, step: Step) -> tuple[Tensor, Tensor]:
    """Tables for every position so far, and as many again. All of a model's compressors have the same."""
    history, tokens = step.history, int(step.ends.max())
    if history.angles is None or len(history.angles[0]) < tokens:
        angles = torch.outer(torch.arange(2 * tokens + 1, device=step.device), embedding.compress_inv_freq.float())
        scale = embedding.compress_attention_scaling
        history.angles = angles.cos() * scale, angles.sin() * scale
    return history.angles
