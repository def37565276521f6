"""Times a decode step of one DeepSeek-V3 attention layer in transformers, before and after `accelerate`.

The layer has random bfloat16 weights, in a model whose other parts are tiny. The time is that of the whole model call.
"""

import argparse
import copy
import statistics
import time

import torch
from transformers import AutoConfig, AutoModel, DynamicCache

from attnkit.integrations.transformers import accelerate


def one_layer(heads, device):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "num_hidden_layers": 1}
    config = AutoConfig.for_model("deepseek_v3", **sizes, vocab_size=8, intermediate_size=8)
    with torch.device(device):
        return AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def timed_step(model, cache, token):
    """The seconds that a step takes, and its result. The token is then taken back."""
    start = time.perf_counter()
    out = model(inputs_embeds=token, past_key_values=cache).last_hidden_state.float().cpu()
    seconds = time.perf_counter() - start
    cache.crop(-1)
    return seconds, out


@torch.inference_mode()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    own, filler = one_layer(args.heads, args.device), one_layer(1, args.device)
    # A cache holds latents, which do not depend on the heads. So a layer with one head can fill it, and far sooner.
    filler.layers[0].self_attn.kv_a_proj_with_mqa = own.layers[0].self_attn.kv_a_proj_with_mqa
    models = {"transformers": (own, filler), "attnkit": [accelerate(copy.deepcopy(model)) for model in (own, filler)]}
    # Small, so that the result is attention's and not the residual's.
    text = torch.randn(1, args.context, own.config.hidden_size, dtype=torch.bfloat16, device=args.device) / 100
    caches = {name: DynamicCache() for name in models}
    for name, (_, filler) in models.items():
        for chunk in text[:, :-1].split(1024, dim=1):
            filler(inputs_embeds=chunk, past_key_values=caches[name])

    def step(name):
        return timed_step(models[name][0], caches[name], text[:, -1:])

    theirs, ours = (step(name)[1] for name in models)
    if not (difference := (ours - theirs).norm() / theirs.norm()) < 0.03:
        raise SystemExit(f"the results differ by {difference:.2g}")
    rounds = [[step(name)[0] for name in models] for _ in range(args.rounds)]
    medians = [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
    for name, seconds in zip(models, medians, strict=True):
        print(f"{name:14}{1e3 * seconds:9.2f} ms")
    print(f"attnkit is {medians[0] / medians[1]:.1f} times as fast, and its result differs by {difference:.2%}")


if __name__ == "__main__":
    main()
