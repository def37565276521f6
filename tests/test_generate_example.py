"""examples/generate.py against transformers' own attention, on a pretrained model."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from helpers import BF16, FP32
from pretrained import pretrained_folder

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py")))
NEW_TOKENS = 64


@pytest.fixture(scope="module")
def served():
    """The model's folder, the example's prompts and float32 answers, and transformers' logits for each of those."""
    name = pretrained_folder()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=FP32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [example.tokenize(tokenizer, text) for text in example.PROMPTS]
    answers = example.Engine(model, example.pages_for(prompts, NEW_TOKENS)).generate(prompts, NEW_TOKENS)
    return SimpleNamespace(name=name, prompts=prompts, answers=answers, logits=own_logits(model, prompts, answers))


@torch.inference_mode()
def own_logits(model, prompts, answers):
    """[requests, NEW_TOKENS, vocabulary]: what precedes each token of the answers, with transformers' attention."""
    model.set_attn_implementation("sdpa")
    texts = [torch.tensor([prompt + answer[:-1]]) for prompt, answer in zip(prompts, answers, strict=True)]
    return torch.cat([model(text.to(model.device), logits_to_keep=NEW_TOKENS).logits for text in texts]).float().cpu()


def test_greedy_tokens_equal_those_of_transformers_in_float32(served):
    """Each token is transformers' choice after the ones before it, so its own greedy search gives the same."""
    assert len({len(prompt) for prompt in served.prompts}) == len(served.prompts)
    assert served.logits.argmax(-1).tolist() == served.answers


def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(served, best_backend):
    model = transformers.AutoModelForCausalLM.from_pretrained(served.name, dtype=BF16).to(best_backend.device)
    theirs = own_logits(model, served.prompts, served.answers)

    engine = example.Engine(model, example.pages_for(served.prompts, NEW_TOKENS), best_backend.context())
    requests = [example.Request(list(prompt)) for prompt in served.prompts]
    ours = [[] for _ in requests]
    while active := [i for i, logits in enumerate(ours) if len(logits) < NEW_TOKENS]:
        for i, logits in zip(active, engine.step([requests[i] for i in active]), strict=True):
            if requests[i].cached == len(requests[i].tokens):
                requests[i].tokens.append(served.answers[i][len(ours[i])])
                ours[i].append(logits.float().cpu())

    def error(logits):
        return (logits - served.logits).square().mean().sqrt().item()

    ours = torch.stack([torch.stack(logits) for logits in ours])
    print(f"root mean square error: attnkit {error(ours):.4f}, transformers {error(theirs):.4f}")
    # Both are samples of the same rounding noise, nearly all of it from the other layers.
    assert error(ours) <= 1.1 * error(theirs)


def test_the_command_prints_its_answer_and_its_kernel(served, best_backend, capsys):
    example.main(["Hi", "--model", served.name, "--new-tokens", "2", "--device", str(best_backend.device)])
    printed = capsys.readouterr().out
    assert printed.startswith("> Hi\n") and "2 tokens in" in printed
    assert "/" in printed.split(" on ")[-1]


def test_windows_sinks_and_chunked_prefill():
    options = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    options |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
    config = transformers.GptOssConfig(**options, sliding_window=7, initializer_range=0.15)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    prompts = [torch.randint(99, (length,)).tolist() for length in (1, 2 * example.PREFILL_CHUNK + 5, 20)]
    engine = example.Engine(model, example.pages_for(prompts, 9))
    answers = engine.generate(prompts, 9)
    assert sorted(engine.free_pages) == list(range(engine.pages))
    model.set_attn_implementation("eager")
    for prompt, answer in zip(prompts, answers, strict=True):
        assert model(torch.tensor([prompt + answer[:-1]])).logits[0, -9:].argmax(-1).tolist() == answer
