"""Times `generate` up to the end of a pretrained model's context, with `sdpa` and after `accelerate`."""

import argparse
import copy
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnkit.integrations.transformers import accelerate


class Clock:
    """A streamer, which `generate` hands the prompt and then each new token."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def timed_answer(model, prompt, new_tokens):
    """The seconds to the first token, for each later one, and in all; and the tokens."""
    clock, lengths = Clock(), {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    text = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, streamer=clock, **lengths)
    start, first, *_, last = clock.times
    return (first - start, (last - first) / (new_tokens - 1), last - start), text[0, -new_tokens:]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--context", type=int, help="the prompt and the new tokens; by default the model's longest")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    own = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype, attn_implementation="sdpa").to(args.device)
    models = {"sdpa": own, "attnkit": accelerate(copy.deepcopy(own))}
    length = (args.context or own.config.max_position_embeddings) - args.new_tokens
    if args.new_tokens < 2 or length < 1:
        parser.error("--new-tokens must be 2 or more, and less than the context")
    text = " ".join(f"The square of {number} is {number**2}." for number in range(length))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(text, return_tensors="pt", truncation=True, max_length=length).input_ids.to(args.device)

    for model in models.values():
        timed_answer(model, prompt[:, :16], 2)
    rounds = [[timed_answer(model, prompt, args.new_tokens) for model in models.values()] for _ in range(args.rounds)]
    print(f"{args.model} in {args.dtype}: {length} + {args.new_tokens} tokens")
    print(f"{'':10}{'first token':>14}{'each later':>14}{'in all':>12}")
    for name, runs in zip(models, zip(*rounds, strict=True), strict=True):
        first, later, total = map(statistics.median, zip(*(seconds for seconds, _ in runs), strict=True))
        print(f"{name:10}{first:12.2f} s{1e3 * later:11.1f} ms{total:10.2f} s")
    (_, theirs), (_, ours) = rounds[0]
    print(f"the first {(theirs == ours).cumprod(0).sum()} of {args.new_tokens} tokens are the same")


if __name__ == "__main__":
    main()
