"""Serves several prompts of different lengths from one paged cache, with a pretrained transformers model.

    python examples/generate.py "Why is the sky blue?" "Count from one to twenty."

transformers supplies the weights and every layer but attention. Each step packs the new tokens of all unfinished
requests into one batch without padding: a chunk of the prompt for some, and one generated token for the others.
"""

import argparse
import itertools
import time
from dataclasses import dataclass, field

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import attnkit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "I have two eggs, a cup of flour, some milk, an onion and half an hour. I do not own an oven, and my guest "
    "dislikes anything sweet. What can I cook, and what are the steps?",
]
PAGE_SIZE = 16
PREFILL_CHUNK = 48


@dataclass
class Request:
    tokens: list[int]  # the prompt, then what has been generated
    cached: int = 0  # how many of them are in the cache
    pages: list[int] = field(default_factory=list)


@dataclass
class Step:
    """What every layer needs to know about one batch."""

    slots: torch.Tensor
    page_table: torch.Tensor
    kv_lens: torch.Tensor
    cu_seqlens_q: torch.Tensor
    plans: dict[int | None, torch.Tensor] = field(default_factory=dict)  # one for each sliding window


class Engine:
    def __init__(self, model, pages, context=None):
        AttentionInterface.register("paged_attnkit", paged_attention_layer)
        model.set_attn_implementation("paged_attnkit")
        self.model, self.context = model, context
        self.pages, self.free_pages = pages, list(range(pages))
        self.caches = {}  # keys and values of each attention module
        self.kernels = set()

    def attend(self, module, step, q, k, v, sliding_window, **options):
        """q, k and v are packed: [tokens, heads, channels]."""
        if module not in self.caches:
            self.caches[module] = [x.new_empty(self.pages, PAGE_SIZE, *x.shape[1:]) for x in (k, v)]
        attnkit.write_kv(k, v, *self.caches[module], step.slots, context=self.context)

        arguments = (q, *self.caches[module], step.page_table, step.kv_lens)
        window = (sliding_window - 1 if sliding_window else -1, 0)
        options |= {"cu_seqlens_q": step.cu_seqlens_q, "window": window, "context": self.context}
        if sliding_window not in step.plans:
            step.plans[sliding_window] = attnkit.make_plan(attnkit.paged_attention, *arguments, **options)
            self.kernels.add(attnkit.describe(attnkit.paged_attention, *arguments, **options).kernel)
        return attnkit.paged_attention(*arguments, plan=step.plans[sliding_window], **options)

    @torch.inference_mode()
    def step(self, requests):
        """Puts each request's next tokens into the cache, and returns the logits that follow its last one."""
        tokens, positions, slots, ends = [], [], [], []
        for request in requests:
            new = range(request.cached, min(request.cached + PREFILL_CHUNK, len(request.tokens)))
            request.cached = new.stop
            while len(request.pages) * PAGE_SIZE < request.cached:
                request.pages.append(self.free_pages.pop())
            tokens += request.tokens[new.start : new.stop]
            positions += new
            slots += [request.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in new]
            ends.append(len(tokens))

        def tensor(values):
            return torch.tensor(values, device=self.model.device)

        columns = itertools.zip_longest(*(request.pages for request in requests), fillvalue=-1)
        step = Step(tensor(slots), tensor(list(columns)).T, tensor([r.cached for r in requests]), tensor([0, *ends]))
        inputs = {
            "input_ids": tensor([tokens]),
            "position_ids": tensor([positions]),
            "logits_to_keep": tensor(ends) - 1,
        }
        return self.model(**inputs, use_cache=False, engine=self, step=step).logits[0]

    def generate(self, prompts, new_tokens, stop_token=None):
        """The greedy continuation of each prompt. A finished request gives its pages back."""
        active = [(Request(list(prompt)), []) for prompt in prompts]
        answers = [answer for _, answer in active]
        while active:
            chosen = self.step([request for request, _ in active]).argmax(-1).tolist()
            for (request, answer), token in zip(active, chosen, strict=True):
                if request.cached == len(request.tokens):  # its whole prompt is in
                    request.tokens.append(token)
                    answer.append(token)
                    if token == stop_token or len(answer) >= new_tokens:
                        self.free_pages += request.pages
                        request.pages = []
            active = [(request, answer) for request, answer in active if request.pages]
        return answers


def paged_attention_layer(module, query, key, value, _mask, *, engine, step, scaling=None, **given):
    """transformers calls this with [1, heads, tokens, channels], and passes on the model's extra keywords."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    options = {"scale": scaling, "softcap": given.get("softcap"), "sinks": given.get("s_aux")}
    return engine.attend(module, step, q, k, v, given.get("sliding_window"), **options)[None], None


def tokenize(tokenizer, text):
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer(text, add_special_tokens=not tokenizer.chat_template).input_ids


def pages_for(prompts, new_tokens):
    return sum(-(-(len(prompt) + new_tokens) // PAGE_SIZE) for prompt in prompts)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="float32 on the CPU, else bfloat16")
    parser.add_argument("--new-tokens", type=int, default=64)
    args = parser.parse_args(argv)
    if args.new_tokens < 1:
        parser.error("--new-tokens must be 1 or more")

    dtype = args.dtype or ("float32" if args.device == "cpu" else "bfloat16")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    prompts = [tokenize(tokenizer, text) for text in args.prompts]
    if not all(prompts):
        parser.error("a prompt is empty")
    engine = Engine(model, pages_for(prompts, args.new_tokens))

    start = time.perf_counter()
    answers = engine.generate(prompts, args.new_tokens, tokenizer.eos_token_id)
    seconds = time.perf_counter() - start
    for text, answer in zip(args.prompts, answers, strict=True):
        print(f"> {text}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    print(f"{sum(map(len, answers))} tokens in {seconds:.1f} s, in {dtype}, on {', '.join(sorted(engine.kernels))}")


if __name__ == "__main__":
    main()
