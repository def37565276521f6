"""Whole attention layers against transformers' own: a prompt in two chunks, then 300 steps of decoding."""

import copy
import functools
import runpy
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import BF16, FP32

import attnkit
from attnkit import Format, Pairing

example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples" / "v4_layer.py"))

STEPS = [150, 83] + 300 * [1]
TOKENS = sum(STEPS)  # over four times the window, and what the top-k covers
LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention", "v32"]


class V32Layer:
    """With the up-projections absorbed, so that attention runs on the latent rows."""

    def __init__(self, module, requests, cos, sin):
        self.module, self.angles, self.tokens = module, (cos, sin), 0
        self.latents, self.keys = (
            example.PagedRows(module.o_proj.weight, requests, len(cos), width, Format.PLAIN, 1) for width in (576, 128)
        )

    def __call__(self, x):
        m, indexer, token_axes = self.module, self.module.indexer, x.shape[:2]
        positions = torch.arange(self.tokens, self.tokens + x.shape[1], device=x.device)
        self.tokens += x.shape[1]

        def turn(rows, **options):
            return attnkit.rope(rows, *self.angles, positions[None], **options)

        def extend(rows, *parts):
            slots = rows.table[:, positions // example.PAGE_SIZE] * example.PAGE_SIZE + positions % example.PAGE_SIZE
            attnkit.write_mla(torch.cat(parts, dim=-1).flatten(0, 1), None, rows.cache, slots.flatten())
            return rows.after(self.tokens)

        latent, in_halves = m.q_a_layernorm(m.q_a_proj(x)), {"pairing": Pairing.HALVES, "leading": True}
        u = turn(indexer.wq_b(latent).view(*token_axes, -1, 128), **in_halves)
        keys = extend(self.keys, turn(indexer.k_norm(indexer.wk(x)), **in_halves))
        self.indices = attnkit.index_topk(u, indexer.weights_proj(x), keys, indexer.index_topk)

        kv, k_rope = turn(m.kv_a_proj_with_mqa(x)).split([512, 64], dim=-1)
        stream = replace(extend(self.latents, m.kv_a_layernorm(kv), k_rope), indices=self.indices)
        q, q_rope = turn(m.q_b_proj(latent).view(*token_axes, -1, 192)).split([128, 64], dim=-1)
        to_keys, to_values = m.kv_b_proj.weight.view(-1, 256, 512).chunk(2, dim=1)
        q = torch.einsum("bshd,hdc->bshc", q, to_keys)
        out = attnkit.sparse_mla_attention(q, stream, q_rope=q_rope, scale=m.scaling)
        return m.o_proj(torch.einsum("bshc,hdc->bshd", out, to_values).flatten(2))


def v32_model():
    from transformers import DeepseekV32Config, DeepseekV32Model

    yarn = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "rope_theta": 1e4}
    config = DeepseekV32Config(
        **{"num_hidden_layers": 1, "vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "q_lora_rank": 32},
        **{"num_attention_heads": 4, "num_key_value_heads": 4, "index_n_heads": 32, "index_topk": 96},
        rope_parameters=yarn | {"mscale": 1.0, "mscale_all_dim": 1.0},
        attn_implementation="eager",
    )
    return DeepseekV32Model(config).eval().requires_grad_(False)


def in_bfloat16(module):
    """As transformers loads it: V4 keeps its gains, sinks and position biases in float32.

    In transformers 5.17 its norms then return float32, which the next linear layer refuses. Later versions round that.
    """
    module = copy.deepcopy(module)
    for part in module.modules():
        if isinstance(part, torch.nn.Linear | torch.nn.LayerNorm) or type(part).__name__ == "DeepseekV32RMSNorm":
            part.to(BF16)
        elif type(part).__name__ == "DeepseekV4RMSNorm":
            part.register_forward_hook(lambda _, __, out: out.to(BF16))
    return module


def narrowed(value):
    if isinstance(value, dict):
        return {name: narrowed(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(narrowed(item) for item in value)
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.to(BF16)
    return value


@dataclass
class Recording:
    """A layer with random weights, and what transformers makes of a random input in float32."""

    layer_class: type
    module: torch.nn.Module
    angles: tuple
    arguments: dict
    out: torch.Tensor
    indices: torch.Tensor | None

    def ours(self, device, dtype, **options):
        module = (in_bfloat16(self.module) if dtype == BF16 else copy.deepcopy(self.module)).to(device)
        layer = self.layer_class(module, 1, *(table.to(device) for table in self.angles), **options)
        outs, lists = [], []
        for step in self.arguments["hidden_states"].to(device, dtype).split(STEPS, dim=1):
            outs.append(layer(step))
            lists.append(layer.indices)
        return torch.cat(outs, dim=1).cpu(), None if self.indices is None else torch.cat(lists, dim=1).cpu()

    def errors(self, out, tokens=True):
        """Relative, over the chosen tokens of the prompt and of decoding."""
        decoded = torch.arange(TOKENS) >= TOKENS - 300
        parts = [~decoded & tokens, decoded & tokens]
        return torch.stack([(out - self.out)[:, part].norm() / self.out[:, part].norm() for part in parts])

    def swaps(self, indices):
        """For each token, how many keys it lists that transformers does not in float32."""
        if indices is None:
            return torch.zeros(TOKENS, dtype=torch.int64)
        return (indices[0, :, :, None] != self.indices[0, :, None]).all(dim=-1).sum(dim=-1)


def run_module(module, arguments):
    """Its output, and its indexer's if it has one."""
    lists, indexers = [None], [part for name, part in module.named_modules() if name.endswith("indexer")]
    hooks = [part.register_forward_hook(lambda _, __, out: lists.append(out)) for part in indexers]
    out = module(**arguments)[0]
    for hook in hooks:
        hook.remove()
    if (indices := lists[-1]) is not None:  # transformers 5.17 fills V3.2's short lists with keys that its mask hides
        indices = indices.masked_fill(indices > torch.arange(TOKENS)[:, None], -1)
    return out, indices


@functools.cache
def record(layer_type):
    torch.manual_seed(0)
    model = v32_model() if layer_type == "v32" else example.small_model(layer_type)
    module = model.layers[0].self_attn
    for name, parameter in module.named_parameters():
        values = torch.randn(parameter.shape)
        if "norm.weight" in name:
            values = 1 + values / 3
        elif parameter.ndim == 2 and name.endswith("weight"):
            values /= parameter.shape[1] ** 0.5
        parameter.copy_((values + 4 if name == "sinks" else values).to(BF16))  # so that both types share the weights

    arguments = {}
    with module.register_forward_pre_hook(lambda _, __, kwargs: arguments.update(kwargs), with_kwargs=True):
        model(inputs_embeds=torch.randn(1, TOKENS, 64), use_cache=False)
    arguments["hidden_states"] = torch.randn(1, TOKENS, 64).to(BF16).float()
    if layer_type == "v32":
        angles = torch.outer(torch.arange(TOKENS), model.rotary_emb.inv_freq)
        layer_class, tables = V32Layer, (angles.cos(), angles.sin())
    else:
        layer_class, tables = example.V4Layer, example.rotary_tables(model, module, TOKENS)
    return Recording(layer_class, module, tables, arguments, *run_module(module, arguments))


@pytest.mark.parametrize("layer_type", LAYERS)
def test_float32_is_within_1e_4(best_backend, layer_type):
    if best_backend.is_cuda:
        pytest.skip("float32 attention is for the CPU")
    exact = record(layer_type)
    out, indices = exact.ours(best_backend.device, FP32)
    swaps = exact.swaps(indices)
    assert swaps.sum() <= 1  # another order of summation can swap two keys that all but tie for last place
    assert exact.out.std() > 0.05
    print(f"largest difference {(out - exact.out).abs().max():.1e}, with {swaps.sum()} swapped keys")
    assert (out - exact.out)[0, swaps == 0].abs().max() <= 1e-4


@pytest.mark.parametrize("layer_type", LAYERS)
def test_bfloat16_is_as_close_as_transformers_own(best_backend, layer_type):
    """One swapped key outweighs all other rounding, and which ones swap is luck. So swaps are counted apart."""
    exact = record(layer_type)
    theirs, their_indices = run_module(in_bfloat16(exact.module), narrowed(exact.arguments))
    ours, our_indices = exact.ours(best_backend.device, BF16)
    their_swaps, our_swaps = exact.swaps(their_indices), exact.swaps(our_indices)
    unswapped = their_swaps + our_swaps == 0
    for name, out, swaps in [("attnkit", ours, our_swaps), ("transformers", theirs, their_swaps)]:
        print(f"{name}: {exact.errors(out)}, {exact.errors(out, unswapped)} without {swaps.sum()} swapped keys")
    assert our_swaps.sum() <= their_swaps.sum() + 2 * their_swaps.sum().sqrt()  # two deviations of such a count
    assert unswapped[-300:].sum() >= 150
    assert (exact.errors(ours, unswapped) <= exact.errors(theirs, unswapped)).all()


def test_fp8_caches_choose_nearly_the_same_rows(best_backend):
    exact = record("compressed_sparse_attention")
    out, indices = exact.ours(best_backend.device, BF16, fp8=True)
    assert exact.swaps(indices)[-300:].sum() < 0.05 * 300 * indices.shape[-1]  # by chance, two thirds would differ
    assert (exact.errors(out) < 0.125).all()  # a step of float8
