"""Multi-head latent attention: DeepSeek-V2, V3 and V3.2, and their relatives.

The cache holds latents. Weights are read where the model keeps them, so loading or moving them needs no second call.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._attention import attention, mla_attention, sparse_mla_attention
from ..._caches import write_mla
from ..._mla_weights import MlaWeights, Projection
from ..._preprocess import mla_expand, mla_preprocess, mla_project_values
from ..._sparse_inputs import index_topk, rope
from ..._types import ArgumentError, Cache, Pairing
from ._step import Step

_READ_IN_PLACE = ("kv_a_proj_with_mqa", "kv_b_proj", "q_proj", "q_a_proj", "q_b_proj")


def check_projections(module: Any) -> None:
    """Adapters, quantisers and shards wrap a layer or its weight, and reading the weight would leave them out."""
    for name in _READ_IN_PLACE:
        if (linear := getattr(module, name, None)) is None:
            continue
        if type(linear) is not torch.nn.Linear or type(linear.weight) is not torch.nn.Parameter:
            held = linear.weight if type(linear) is torch.nn.Linear else linear
            problem = f"has a {type(held).__module__}.{type(held).__name__} as {name}"
            raise ArgumentError("accelerate", "model", f"{problem}: merge adapters, and load weights dequantised")


def _times(gain: Tensor, module: Any, factor: str) -> Tensor:
    """LongCat scales its latents after their norms."""
    return gain.float() * getattr(module, factor) if hasattr(module, factor) else gain


def _weights(module: Any, pairing: Pairing) -> MlaWeights:
    def projection(linear: torch.nn.Linear) -> Projection:
        return Projection(linear.weight, bias=linear.bias)

    check_projections(module)
    has_latent = module.q_lora_rank is not None
    up = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
    return MlaWeights(
        kv_down=projection(module.kv_a_proj_with_mqa),
        q_down=projection(module.q_a_proj) if has_latent else None,
        q_up=projection(module.q_b_proj if has_latent else module.q_proj),
        k_up=up[:, : module.qk_nope_head_dim],
        v_up=up[:, module.qk_nope_head_dim :],
        q_norm=_times(module.q_a_layernorm.weight, module, "mla_scale_q_lora") if has_latent else None,
        kv_norm=_times(module.kv_a_layernorm.weight, module, "mla_scale_kv_lora"),
        latent_epsilon=module.kv_a_layernorm.variance_epsilon,
        pairing=pairing,
    )


def _expanding_is_cheaper(module: Any, step: Step) -> bool:
    """Expanding costs an up-projection for every cached token, and absorbing costs more for every query and key."""
    latent, head = module.kv_lora_rank, module.qk_nope_head_dim + module.v_head_dim
    pairs = (step.counts * (step.begins + step.ends) // 2).sum()
    return bool(step.counts.max() > 1 and step.begins.sum() * latent * head < pairs * (2 * latent - head))


@dataclass(frozen=True)
class LatentAttention:
    """Computes a layer for packed tokens. The fields are what sets a family apart."""

    pairing: Pairing | None = None
    """None leaves it to the config's `rope_interleave`."""
    index_pairing: Pairing | None = None
    """The indexer's, in a model that has one."""
    shares_indices: bool = False
    """Whether a layer hands its top-k on to the next, as GLM-5's do."""
    scales_by_position: bool = False

    def __call__(
        self,
        module: Any,
        step: Step,
        x: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | Tensor,
        position_ids: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor | None, ...]:
        pairing = self.pairing or (Pairing.ADJACENT if module.config.rope_interleave else Pairing.HALVES)
        weights = _weights(module, pairing)
        if isinstance(position_embeddings, Tensor):  # DeepSeek-V2's are complex
            position_embeddings = torch.view_as_real(position_embeddings.repeat(1, 1, 2)).unbind(-1)  # type: ignore[assignment]
        cos, sin = (step.pack(table) for table in position_embeddings)
        halves = cos[:, : cos.shape[1] // 2], sin[:, : sin.shape[1] // 2]
        latent, rotary, rows = module.kv_lora_rank, module.qk_rope_head_dim, step.rows()
        pool = rows.pool(module.layer_idx, x, 1, latent + rotary, rotary)

        indexer = getattr(module, "indexer", None)
        is_sparse = self.index_pairing is not None and step.ends.max() > module.config.index_topk
        expands = not is_sparse and _expanding_is_cheaper(module, step)
        q_latent = x.new_empty(len(x), module.q_lora_rank) if is_sparse and indexer else None
        if expands:
            q = _plain_preprocess(module, x, weights, halves, pool, rows.new_slots)
        else:
            q = mla_preprocess(x, weights, cos, sin, pool, rows.new_slots, q_latent=q_latent)
        if self.scales_by_position:
            assert position_ids is not None
            q *= _position_scale(module.config.rope_parameters, step.pack(position_ids))[:, None, None]
        indices = self._select(indexer, step, x, q_latent, halves) if indexer else prev_topk_indices

        options = {"scale": module.scaling, "value_width": latent}
        if expands:
            keys = mla_expand(pool, rows.all_slots, weights)
            lengths: dict[str, Any] = {"cu_seqlens_kv": step.offsets(step.ends), "cu_seqlens_q": step.cu_seqlens_q}
            values = attention(q, *keys, scale=module.scaling, causal=True, **lengths)
        elif is_sparse:
            latents = step.attend("sparse", sparse_mla_attention, q, rows.stream(pool, indices), **options)
            values = mla_project_values(latents, weights)
        else:
            latents = step.attend("dense", mla_attention, q, pool, rows.table, rows.lens, causal=True, **options)
            values = mla_project_values(latents, weights)
        out = step.unpack(module.o_proj(values.flatten(1)))
        return (out, None, indices) if self.shares_indices else (out, None)

    def _select(
        self, indexer: Any, step: Step, x: Tensor, q_latent: Tensor | None, angles: tuple[Tensor, Tensor]
    ) -> Tensor | None:
        """Stores the indexer's keys and, given the queries' latents, lists the keys that each attends to."""

        def turn(heads: Tensor) -> Any:
            assert self.index_pairing is not None
            return rope(heads, *angles, pairing=self.index_pairing, leading=True, out=heads)

        rows = step.rows()
        keys = rows.pool((indexer.layer_idx, "indexer"), x, 1, indexer.head_dim, exact=True)
        write_mla(turn(indexer.k_norm(indexer.wk(x))), None, keys, rows.new_slots)
        if q_latent is None:
            return None
        q = turn(indexer.wq_b(q_latent).unflatten(1, (-1, indexer.head_dim)))
        gains = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype))  # constant factors change no order
        indices: Tensor = index_topk(q, gains, rows.stream(keys), indexer.index_topk, cu_seqlens_q=step.cu_seqlens_q)
        return indices


def _plain_preprocess(
    module: Any, x: Tensor, weights: MlaWeights, angles: tuple[Tensor, Tensor], pool: Cache, slots: Tensor
) -> Tensor:
    """`mla_preprocess` without the absorption: it writes the same rows, and returns queries [T, H, Dn + Dr]."""

    def normalise(latent: Tensor, gain: Tensor) -> Tensor:
        return torch.rms_norm(latent.float(), gain.shape, gain.float(), weights.latent_epsilon).to(x.dtype)

    def turn(rows: Tensor) -> Tensor:
        rotary = rows[..., -module.qk_rope_head_dim :]
        if weights.pairing is Pairing.ADJACENT:  # the cache holds halves
            rotary.copy_(torch.cat([rotary[..., 0::2], rotary[..., 1::2]], dim=-1))
        rope(rows, *angles, pairing=Pairing.HALVES, out=rows)
        return rows

    latent, k_rope = turn(module.kv_a_proj_with_mqa(x)).tensor_split([module.kv_lora_rank], dim=1)
    write_mla(normalise(latent, weights.kv_norm), k_rope, pool, slots)
    q = module.q_proj(x) if weights.q_norm is None else module.q_b_proj(normalise(module.q_a_proj(x), weights.q_norm))
    return turn(q.unflatten(1, (module.num_heads, -1)))


def _position_scale(parameters: dict[str, Any], positions: Tensor) -> Tensor:
    """Mistral 4 sharpens attention beyond the context that it was trained on."""
    beta: float = parameters["llama_4_scaling_beta"]
    return 1 + beta * torch.log1p(positions // parameters["original_max_position_embeddings"])
