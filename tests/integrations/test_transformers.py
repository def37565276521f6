"""attn_implementation="attnkit" against transformers' eager attention, on small random models."""

import random

import pytest
import torch
import transformers
from helpers import FP16, FP32, refused
from transformers import masking_utils

import attnkit
from attnkit.integrations.transformers import _attend, _masks, _ranges

SMALL = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,  # large enough that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GQA = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": GQA,
    "gpt2": SMALL | {"scale_attn_by_inverse_layer_idx": True},
    "mistral": GQA | {"sliding_window": 7},
    "gemma2": GQA | MIXED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 8},
    "gpt_oss": GQA | MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},  # with sinks
}
LENGTH = 24
PADDINGS = {
    "none": lambda j, pad: j >= 0 * pad,
    "left": lambda j, pad: j >= pad,
    "right": lambda j, pad: j < LENGTH - pad,
    "holes": lambda j, pad: (j < 3) | (j >= 3 + pad),
}


def small_model(kind, options, backend, auto=transformers.AutoModelForCausalLM):
    """float32 on the CPU, and float16 where that is not to be had."""
    config = transformers.AutoConfig.for_model(kind, **options)
    model = auto.from_config(config, attn_implementation="attnkit").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.uniform_(parameter, 0, 3)
    return model.to(backend.device, FP16 if backend.is_cuda else FP32)


def batch(padding, backend):
    mask = PADDINGS[padding](torch.arange(LENGTH), torch.tensor([[0], [5], [17]]))
    inputs = {"input_ids": torch.randint(3, 99, (3, LENGTH)), "attention_mask": mask.long()}
    return {name: tensor.to(backend.device) for name, tensor in inputs.items()}


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call that reaches attnkit."""
    seen = []

    def recorded(*args, **options):
        seen.append(options)
        return attnkit.attention(*args, **options)

    monkeypatch.setattr(_attend, "attention", recorded)
    return seen


def check_against_eager(model, run):
    with torch.inference_mode():
        ours = run()
        for part in model.modules():
            if isinstance(part, transformers.PreTrainedModel):
                part.set_attn_implementation("eager")
        theirs = run()
    assert ours.isfinite().all()
    assert (ours - theirs).abs().max() <= (2e-5 if ours.dtype == FP32 else 2e-2) * theirs.abs().max()


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", DECODERS)
def test_padded_batch(kind, padding, best_backend, calls, monkeypatch):
    monkeypatch.setattr(_ranges, "_ELEMENTS_AT_ONCE", 5 * 3 * LENGTH)
    model, inputs = small_model(kind, DECODERS[kind], best_backend), batch(padding, best_backend)
    check_against_eager(model, lambda: model(**inputs).logits[inputs["attention_mask"].bool()])
    assert len(calls) == 2
    if padding in ("none", "left"):
        assert all("mask" not in options and options["window"][1] == 0 for options in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generate(kind, cache, best_backend, calls):
    model, inputs = small_model(kind, DECODERS[kind], best_backend), batch("left", best_backend)
    options = {"cache_implementation": cache, "disable_compile": True, "max_new_tokens": 10, "min_new_tokens": 10}
    # Both runs are steered to the same tokens, so that a near tie cannot part them.
    options |= {"prefix_allowed_tokens_fn": lambda request, tokens: [3 + 7 * (request + len(tokens)) % 90]}

    def logits():
        result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        return torch.stack(result.logits).to(model.dtype)

    check_against_eager(model, logits)
    assert len(calls) == 20 and not any("mask" in options for options in calls)


@pytest.mark.parametrize("cache", [None, "static"])
def test_a_compiled_model(cache, best_backend):
    """With a static cache, `generate` makes the masks outside the compiled function."""
    torch.compiler.reset()
    model, inputs = small_model("llama", GQA | {"num_hidden_layers": 1}, best_backend), batch("left", best_backend)
    options = {"cache_implementation": cache, "max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True}
    options |= {"prefix_allowed_tokens_fn": lambda request, tokens: [3 + len(tokens)], "disable_compile": True}
    model.compile(backend="aot_eager")

    def logits():
        result = model.generate(**inputs, **options, return_dict_in_generate=True)
        torch.compiler.set_stance("force_eager")
        return torch.stack(result.logits).to(model.dtype)

    with torch.compiler.set_stance("default"):
        check_against_eager(model, logits)


def test_sequences_packed_by_their_positions(best_backend):
    model, tokens = small_model("llama", GQA, best_backend), batch("none", best_backend)["input_ids"]
    positions = torch.arange(LENGTH, device=tokens.device)[None] % 10
    check_against_eager(model, lambda: model(tokens, position_ids=positions, use_cache=False).logits)


def test_a_callers_own_mask(best_backend):
    model, tokens = small_model("llama", GQA, best_backend), batch("none", best_backend)["input_ids"]
    mask = torch.randn(3, 1, LENGTH, LENGTH).to(tokens.device, model.dtype)
    check_against_eager(model, lambda: model(tokens, attention_mask=mask).logits)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_encoder(kind, best_backend, calls):
    options = SMALL | ({"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2} if kind == "modernbert" else {})
    model, inputs = small_model(kind, options, best_backend, transformers.AutoModel), batch("right", best_backend)
    check_against_eager(model, lambda: model(**inputs).last_hidden_state[inputs["attention_mask"].bool()])
    assert len(calls) == 2 and "mask" not in calls[0]


def test_cross_attention_and_position_bias(best_backend, calls):
    options = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    model = small_model("t5", options, best_backend, transformers.AutoModelForSeq2SeqLM)
    inputs = batch("right", best_backend)
    check_against_eager(model, lambda: model(**inputs, decoder_input_ids=inputs["input_ids"][:, :9]).logits)
    if not calls:
        pytest.skip("in this version of transformers, T5 has an attention of its own")


def test_a_model_that_uses_the_mask_itself_gets_eagers(best_backend, calls):
    """Bloom never calls the registered function, and adds the mask to its own scores."""
    model, inputs = small_model("bloom", SMALL, best_backend), batch("left", best_backend)
    with torch.inference_mode():
        ours = model(**inputs).logits
        model.config._attn_implementation = "eager"
        assert torch.equal(ours, model(**inputs).logits) and not calls


def random_mask_function(draw, keys, depth=2):
    if depth and draw.random() < 0.7:
        join = draw.choice([masking_utils.and_masks, masking_utils.or_masks])
        return join(*(random_mask_function(draw, keys, depth - 1) for _ in range(draw.randint(1, 3))))
    groups, size = torch.randint(2, (2, keys)).cumsum(1), draw.randint(1, 5)
    functions = [masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function]
    functions += [masking_utils.sliding_window_overlay(size), masking_utils.sliding_window_bidirectional_overlay(size)]
    functions += [masking_utils.chunked_overlay(size, torch.tensor([0, 2])), lambda b, h, q, k: (q + k) % size == 0]
    functions += [masking_utils.blockwise_overlay(groups.where(groups % 2 == 0, -1))]
    return draw.choice([*functions, masking_utils.packed_sequence_mask_function(groups)])


def test_random_masks_show_what_transformers_shows():
    """With equal scores and a channel for each key, the result is the mask."""
    draw = random.Random(0)
    for _ in range(400):
        keys, offset = draw.randint(1, 12), draw.choice([0, 0, 3])
        queries = draw.randint(1, keys)
        request = {"batch_size": 2, "q_length": queries, "kv_length": keys, "kv_offset": offset, "device": "cpu"}
        request["q_offset"] = offset + draw.choice([keys - queries, 0])
        request["mask_function"] = random_mask_function(draw, offset + keys)
        padding = torch.rand(2, offset + keys) < 0.7
        request["attention_mask"] = draw.choice([None, padding, padding.cummax(1).values, padding.cummin(1).values])
        v = torch.eye(keys).expand(2, 1, -1, -1)
        mask = _masks.make_mask(**request, dtype=FP32)
        out, _ = _attend.attend(torch.nn.Identity(), torch.zeros(2, 1, queries, keys), v, v, mask)
        assert torch.equal(out.transpose(1, 2) > 0, masking_utils.sdpa_mask(**request, allow_is_causal_skip=False))


def test_a_mask_that_a_model_edits_in_place_counts_as_edited():
    mask = _masks.make_mask(batch_size=1, q_length=3, kv_length=3, dtype=FP32, device="cpu")
    assert mask.contiguous().shape == (1, 1, 3, 3) and mask.to("cpu").recipe.made is None
    mask[..., 1] = -torch.inf
    v = torch.eye(3)[None, None]
    out, _ = _attend.attend(torch.nn.Identity(), torch.zeros_like(v), v, v, mask)
    assert out[0, :, 0].tolist() == [[1, 0, 0], [1, 0, 0], [0.5, 0, 0.5]]


def test_without_a_mask_causal_queries_come_first_as_in_sdpa():
    q, v = torch.zeros(1, 1, 2, 4), torch.eye(4)[None, None]
    out, _ = _attend.attend(torch.nn.Identity(), q, v, v, None, is_causal=True)
    assert out[0, :, 0].tolist() == [[1, 0, 0, 0], [0.5, 0.5, 0, 0]]


@pytest.mark.parametrize("name", ["block_indices", "position_bias"])
def test_what_cannot_be_honoured_is_refused(name):
    x = torch.zeros(1, 2, 3, 8)
    with refused(name):
        _attend.attend(torch.nn.Identity(), x, x, x, None, **{name: torch.zeros(1, 2, 3, 2)})


def test_training_is_refused(best_backend):
    model = small_model("llama", GQA | {"attention_dropout": 0.1}, best_backend)
    inputs = batch("none", best_backend)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        model(**inputs).logits.sum().backward()
    with pytest.raises(attnkit.ArgumentError, match=r"dropout is 0\.1"):
        model.train()(**inputs)
