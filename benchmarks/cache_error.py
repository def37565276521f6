"""Measures what a quantised cache does to a pretrained model's predictions, on the text of a file."""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnkit.integrations.transformers import accelerate


@torch.inference_mode()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args(argv)

    own, tokenizer = (
        AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"),
        AutoTokenizer.from_pretrained(args.model),
    )
    tokens = tokenizer(args.text.read_text(), return_tensors="pt", truncation=True, max_length=args.tokens).input_ids
    exact = own(tokens).logits[0].log_softmax(-1)
    print(f"{'cache':22}{'KL divergence':>14}{'same top token':>16}")
    for cache_dtype in (None, torch.int8, torch.float8_e4m3fn):
        ours = accelerate(copy.deepcopy(own), cache_dtype=cache_dtype)(tokens).logits[0].log_softmax(-1)
        divergence = (exact.exp() * (exact - ours)).sum(-1).mean().abs()
        same = (ours.argmax(-1) == exact.argmax(-1)).float().mean()
        print(f"{cache_dtype or own.dtype!s:22}{divergence:14.5f}{same:16.1%}")


if __name__ == "__main__":
    main()
