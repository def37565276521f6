"""Times a decode step of one Qwen layer of indexed attention in transformers, before and after `accelerate`.

The layer has Qwen3.8-Flash-Next's heads and random bfloat16 weights, in a model whose other parts are tiny. Its cache
holds random rows. It times the attention layer, with its projections, and the whole model call.
"""

import argparse
import copy
import statistics
import time

import torch
from transformers import AutoConfig, AutoModel, DynamicCache

from attnkit.integrations.transformers import accelerate, explain

ATTENTION = {"hidden_size": 2560, "num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256}
INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 128, "budget": 2048, "compress_ratio": 4}
ROTATION = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
TINY = ("vocab_size", "moe_intermediate_size", "shared_expert_intermediate_size", "hc_lowrank", "num_experts")


def one_layer(device):
    sizes = ATTENTION | {f"indexer_{name}": size for name, size in INDEXER.items()} | dict.fromkeys(TINY, 8)
    layers = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "num_experts_per_tok": 1}
    config = AutoConfig.for_model("qwen4_exp_text", **sizes, **layers, rope_parameters=ROTATION)
    with torch.device(device):
        return AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def random_cache(model, groups):
    def rows(*shape):
        return torch.randn(1, *shape, dtype=model.dtype, device=model.device)

    cache, config = DynamicCache(config=model.config), model.config
    shape = (config.num_key_value_heads, groups * config.indexer_compress_ratio, config.head_dim)
    cache.update(rows(*shape), rows(*shape), 0)
    cache.layers[0].compressed_states["indexer"] = rows(groups, config.indexer_head_dim)
    return cache


def timed_step(model, cache, token):
    """The seconds that the attention layer and the whole step take, and what the layer gave."""
    layer, results, times = model.layers[0].self_attn, [], []

    def note_time(*_):
        if token.is_cuda:
            torch.cuda.synchronize(token.device)
        times.append(time.perf_counter())

    with (
        layer.register_forward_pre_hook(note_time, prepend=True),
        layer.register_forward_hook(note_time),
        layer.o_proj.register_forward_hook(lambda module, args, out: results.append(out)),
    ):
        note_time()
        model(inputs_embeds=token, past_key_values=cache)
        note_time()
    start, entered, left, end = times
    return (left - entered, end - start), results[0].float()


@torch.inference_mode()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--context", type=int, default=1 << 17)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    own = one_layer(args.device)
    cache = random_cache(own, args.context // own.config.indexer_compress_ratio)
    sides = {"transformers": (own, cache), "attnkit": (accelerate(copy.deepcopy(own)), copy.deepcopy(cache))}
    seconds, difference = {name: [] for name in sides}, 0
    for token in torch.randn(1 + args.rounds, 1, 1, own.config.hidden_size, dtype=own.dtype, device=own.device):
        steps = {name: timed_step(*side, token) for name, side in sides.items()}
        theirs, ours = (result for _, result in steps.values())
        difference = max(difference, (ours - theirs).norm() / theirs.norm())
        for name, (taken, _) in steps.items():
            seconds[name].append(taken)
    if not difference < 0.03:
        raise SystemExit(f"the results differ by {difference:.2g}")
    for path in explain(sides["attnkit"][0]).values():
        print(path)
    for index, part in enumerate(("the layer", "the model call")):
        # The first step moves the cache to pages.
        theirs, ours = (statistics.median(step[index] for step in taken[1:]) for taken in seconds.values())
        print(f"{part:16}{1e3 * ours:.2f} ms, against {1e3 * theirs:.2f} ms: {theirs / ours:.1f} times as fast")
    print(f"attnkit's result differs by {difference:.2%}")


if __name__ == "__main__":
    main()
