"""A DeepSeek-V4 attention layer on attnkit's operators, with the weights of transformers' DeepseekV4Attention.

Run it to compare the two on a small random layer. All requests here have one length, and pages of their own.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit import Cache, Compressor, Format, KeyStream

PAGE_SIZE = 64
ROW_BYTES = {Format.FP8_V4: 584, Format.FP8_INDEXER: 132}


class PagedRows:
    """A cache with a row for every `ratio` tokens."""

    def __init__(self, like: Tensor, requests: int, max_tokens: int, width: int, format: Format, ratio: int) -> None:
        pages = requests * (max_tokens // ratio // PAGE_SIZE + 1)
        dtype = like.dtype if format is Format.PLAIN else torch.uint8
        data = like.new_empty(pages, PAGE_SIZE, 1, ROW_BYTES.get(format, width), dtype=dtype)
        self.cache, self.ratio = Cache(data, format=format), ratio
        self.table = torch.randperm(pages, device=like.device).view(requests, -1)

    def after(self, tokens: int) -> KeyStream:
        rows, rest = (self.table.new_full(self.table.shape[:1], count) for count in divmod(tokens, self.ratio))
        return KeyStream(self.cache, self.table, rows, causal=True, ratio=self.ratio, residual=rest)


class CompressedRows(PagedRows):
    """The rows that `module`, the layer's compressor or its indexer, makes."""

    def __init__(self, module: Any, requests: int, cos: Tensor, sin: Tensor, format: Format) -> None:
        bias, norm = module.position_bias, module.kv_norm
        (ratio, channels), width = bias.shape, len(norm.weight)
        super().__init__(module.kv_proj.weight, requests, len(cos), width, format, ratio)
        self.module = module
        self.compressor = Compressor(
            bias, norm.weight, cos, sin, epsilon=norm.variance_epsilon, hadamard=format is Format.FP8_INDEXER
        )
        self.state = module.kv_proj.weight.new_empty(requests, ratio * channels // width, 2 * channels)

    def extend(self, x: Tensor, tokens: int) -> KeyStream:
        stream = self.after(tokens)
        attnkit.compress_kv(self.module.kv_proj(x), self.module.gate_proj(x), self.compressor, self.state, stream)
        return stream


class V4Layer:
    """`cos` and `sin` are the layer's rotary tables, [max tokens, 32]."""

    def __init__(self, module: Any, requests: int, cos: Tensor, sin: Tensor, fp8: bool = False) -> None:
        self.module, self.cos, self.sin, self.fp8, self.tokens = module, cos, sin, fp8, 0
        format, index_format = (Format.FP8_V4, Format.FP8_INDEXER) if fp8 else (Format.PLAIN, Format.PLAIN)
        self.recent = PagedRows(module.kv_proj.weight, requests, len(cos), module.head_dim, format, 1)
        self.compressed = module.compressor and CompressedRows(module.compressor, requests, cos, sin, format)
        indexer = getattr(module.compressor, "indexer", None)
        self.keys = indexer and CompressedRows(indexer, requests, cos, sin, index_format)
        self.indices: Tensor | None = None

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Any:
        """x is [requests, new tokens, hidden size]: a prompt, a chunk of one, or a step of decoding."""
        m, (requests, count, _) = self.module, x.shape
        positions = torch.arange(self.tokens, self.tokens + count, device=x.device)
        self.tokens += count

        def turn(rows: Tensor, inverse: bool = False) -> Any:
            return attnkit.rope(rows, self.cos, self.sin, positions[None], inverse=inverse, out=rows)

        latent = m.q_a_norm(m.q_a_proj(x))
        q = turn(m.q_b_norm(m.q_b_proj(latent).view(requests, count, -1, m.head_dim)))

        slots = self.recent.table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        attnkit.write_mla(turn(m.kv_norm(m.kv_proj(x))).flatten(0, 1), None, self.recent.cache, slots.flatten())
        window = replace(self.recent.after(self.tokens), window=(m.sliding_window - 1, 0))

        compressed = self.compressed.extend(x, self.tokens) if self.compressed else None
        if compressed and self.keys:
            indexer = m.compressor.indexer
            u = turn(indexer.q_b_proj(latent).view(requests, count, -1, indexer.head_dim))
            if self.fp8:
                attnkit.hadamard(u, out=u)
            weights = indexer.scorer.weights_proj(x)  # the model's constant factor changes no order
            self.indices = attnkit.index_topk(u, weights, self.keys.extend(x, self.tokens), indexer.index_topk)
            compressed = replace(compressed, indices=self.indices)

        out = attnkit.sparse_mla_attention(q, window, compressed, scale=m.scaling, sinks=m.sinks)
        groups = turn(out, inverse=True).view(requests, count, m.config.o_groups, -1)
        return m.o_b_proj(m.o_a_proj(groups).flatten(2))


def small_model(layer_type: str) -> Any:
    """One layer at the real head widths, window and ratios."""
    from transformers import DeepseekV4Config, DeepseekV4Model

    options: dict[str, Any] = {
        **{"vocab_size": 8, "hidden_size": 64, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2},
        **{"num_attention_heads": 4, "index_n_heads": 32, "index_topk": 32},
        **{"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "mlp_layer_types": ["moe"]},
        "rope_parameters": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536},
    }
    model: Any = DeepseekV4Model(DeepseekV4Config(num_hidden_layers=1, layer_types=[layer_type], **options))
    return model.eval().requires_grad_(False)


def rotary_tables(model: Any, module: Any, tokens: int) -> tuple[Tensor, Tensor]:
    angles = torch.outer(torch.arange(tokens), getattr(model.rotary_emb, f"{module.rope_layer_type}_inv_freq"))
    return angles.cos(), angles.sin()


def main() -> None:
    torch.manual_seed(0)
    model = small_model("compressed_sparse_attention")
    seen: dict[str, Any] = {}
    module = model.layers[0].self_attn
    module.register_forward_hook(lambda _, __, kwargs, out: seen.update(kwargs, out=out[0]), with_kwargs=True)
    model(inputs_embeds=torch.randn(2, 300, model.config.hidden_size))
    layer = V4Layer(module, 2, *rotary_tables(model, module, 300))
    ours = torch.cat([layer(step) for step in seen["hidden_states"].split([280] + 20 * [1], dim=1)], dim=1)
    print(f"relative difference from transformers: {(ours - seen['out']).norm() / seen['out'].norm():.1e}")


if __name__ == "__main__":
    main()
