"""`generate` after `accelerate`, against the unmodified model."""

import copy

import pytest
import torch
import transformers
from accelerated import KINDS, Pair, cache_of, calls, converted, errors, logits_alone, prompts, small_pages  # noqa: F401
from helpers import BF16, FP8, FP16, FP32, INT8
from small_models import VOCABULARY, small_config

from attnkit import Format
from attnkit.integrations.transformers import _families, accelerate

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older versions have no other name

FAMILIES = sorted(_families.LLAMA_STYLE | _families.WHOLE_LAYERS.keys())
PROMPT = ["attention", "mla_expand"]
SPARSE = ["index_topk", "sparse_mla_attention"]
EXPECTED = {
    **dict.fromkeys(_families.LLAMA_STYLE, ("write_kv", "paged_attention")),
    **dict.fromkeys(_families.WHOLE_LAYERS, (*PROMPT, "mla_preprocess", "mla_attention")),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], ("mla_preprocess", *SPARSE)),
    "deepseek_v4": ("compress_kv", *SPARSE),
}
REAL_WIDTHS = {
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    "deepseek_v4": {"head_dim": 512, "index_head_dim": 128},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_of_a_padded_batch(family, best_backend, calls):  # noqa: F811
    """The longest text is over seven times the window, and four times what the top-k covers."""
    pair, new_tokens = Pair.make(family, best_backend), 8
    pair.check_greedy(prompts(45, 13, 1), new_tokens)
    assert set(calls) == set(EXPECTED[family])
    layers = pair.own.config.num_hidden_layers
    assert sum(name.endswith("attention") for name in calls) == layers * new_tokens
    assert "mla_expand" not in calls[2 * layers :]


@pytest.mark.parametrize("family", KINDS)
def test_a_long_answer_equals_that_of_generate(family, best_backend):
    """It starts within the window, the top-k and the first compressed row."""
    pair, inputs = Pair.make(family, best_backend), prompts(3)
    result = pair.check_greedy(inputs, 50)
    if pair.is_exact:
        assert result.sequences.tolist() == pair.own.generate(**inputs, max_new_tokens=50).tolist()


@pytest.mark.parametrize("family", KINDS)
def test_sampling(family, best_backend):
    pair, inputs, options = Pair.make(family, best_backend), prompts(19, 19), {"num_return_sequences": 2}
    torch.manual_seed(1)
    result, exact = pair.generate(inputs, 8, do_sample=True, top_p=0.9, **options)
    pair.assert_close(torch.stack(result.logits, dim=1), exact)
    if pair.is_exact:
        torch.manual_seed(1)
        theirs = pair.own.generate(**inputs, max_new_tokens=8, do_sample=True, top_p=0.9, **options)
        assert result.sequences.tolist() == theirs.tolist()


@pytest.mark.parametrize("family", KINDS)
def test_beam_search(family, best_backend):
    pair, inputs, options = Pair.make(family, best_backend), prompts(26, 9), {"num_beams": 3, "num_return_sequences": 3}
    result, exact = pair.generate(inputs, 12, output_scores=True, **options)
    assert (result.beam_indices.diff() != 0).sum() > 6  # beams do change places
    pair.assert_close(torch.stack(result.logits)[torch.arange(12), result.beam_indices.long()], exact)
    if pair.is_exact:
        # Some versions of transformers' V4 mind padding, and do not reorder their compressors.
        theirs = pair.own.generate(inputs["input_ids"][1:, -9:], max_new_tokens=12, use_cache=False, **options)
        assert result.sequences[3:, -21:].tolist() == theirs.tolist()


@pytest.mark.parametrize("family", KINDS)
def test_assisted_decoding(family, best_backend):
    """The assistant is accelerated too. It is the same model with noise, so some drafts stand and some do not."""
    pair, removed = Pair.make(family, best_backend), []
    assistant = copy.deepcopy(pair.ours)
    assistant.lm_head.weight = torch.nn.Parameter(
        assistant.lm_head.weight + 0.03 * torch.randn_like(assistant.lm_head.weight)
    )
    assistant.generation_config.update(num_assistant_tokens=9, assistant_confidence_threshold=0.0)

    class Watched(transformers.DynamicCache):
        def crop(self, tokens):
            removed.append(-int(tokens))
            super().crop(tokens)

    pair.check_greedy(prompts(21), 24, assistant_model=assistant, past_key_values=Watched(config=pair.own.config))
    assert max(removed) > 4 and len(removed) < 24


@pytest.mark.parametrize("family", KINDS)
def test_prompt_lookup(family, best_backend):
    inputs = prompts(60)
    inputs["input_ids"] = 3 + torch.randperm(VOCABULARY - 3)[None, :60]  # most tokens have a draft, and it is wrong
    Pair.make(family, best_backend).check_greedy(inputs, 10, prompt_lookup_num_tokens=20, max_matching_ngram_size=1)


@pytest.mark.parametrize("family", KINDS)
def test_chunked_prefill(family, best_backend):
    Pair.make(family, best_backend).check_greedy(prompts(41, 6), 3, prefill_chunk_size=13)


@pytest.mark.parametrize("family", KINDS)
def test_a_conversation_goes_on_from_a_copy_of_its_cache(family, best_backend):
    """The second turn is padded too, which leaves a hole in one request."""
    pair, first, second = Pair.make(family, best_backend), prompts(17, 9), prompts(3, 30)
    with torch.inference_mode():
        result = pair.check_greedy(first, 4)
    mask = torch.cat([first["attention_mask"], torch.ones(2, 4, dtype=torch.int64), second["attention_mask"]], dim=1)
    inputs = {"input_ids": torch.cat([result.sequences.cpu(), second["input_ids"]], dim=1), "attention_mask": mask}
    for cache in (copy.deepcopy(cache_of(result)), cache_of(result)):
        pair.check_greedy(inputs, 4, past_key_values=cache)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", KINDS)
def test_a_plain_call_with_padding_on_the_right(family, use_cache, best_backend):
    pair, inputs = Pair.make(family, best_backend), {name: x.flip(1) for name, x in prompts(37, 0, 11).items()}
    logits = pair.ours.requires_grad_()(**pair.moved(inputs), use_cache=use_cache).logits.detach().cpu()
    assert logits.isfinite().all()
    exact = logits_alone(pair.own, *(x[::2] for x in inputs.values()))
    pair.assert_close(logits[inputs["attention_mask"].bool()], exact)


def stepwise_logits(model, tokens):
    """A prompt of half the tokens, then one at a time."""
    cache, steps = transformers.DynamicCache(config=model.config), [len(tokens[0]) // 2] + len(tokens[0]) // 2 * [1]
    logits = [model(step, past_key_values=cache).logits for step in tokens.to(model.device).split(steps, dim=1)]
    return torch.cat(logits, dim=1).flatten(0, 1), cache


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("family", KINDS)
def test_16_bits_are_as_close_as_the_models_own(family, dtype, best_backend):
    pair, inputs = Pair.make(family, best_backend, dtype), prompts(*8 * [24])
    exact = logits_alone(pair.own, *inputs.values())
    theirs = errors(logits_alone(converted(pair.own, best_backend.device, dtype), *inputs.values()), exact)
    ours = errors(stepwise_logits(pair.ours, inputs["input_ids"])[0], exact)
    assert ours.median() <= 1.1 * theirs.median()  # both are samples of noise, most of it from the other layers


@pytest.mark.parametrize("cache_dtype", [INT8, FP8], ids=str)
@pytest.mark.parametrize(("family", "changes"), [*((kind, {}) for kind in KINDS), *REAL_WIDTHS.items()])
def test_quantised_cache(family, changes, cache_dtype, best_backend):
    pair = Pair.make(family, best_backend, cache_dtype=cache_dtype, **changes)
    result, exact = pair.generate(prompts(22, 9), 6, num_beams=2, num_return_sequences=2, output_scores=True)
    found = errors(torch.stack(result.logits)[torch.arange(6), result.beam_indices.long()], exact)
    assert found.isfinite().all() and 1e-4 < found.median() < {INT8: 2**-5, FP8: 2**-3}[cache_dtype]
    for pages in cache_of(result).layers[0].history.pages.values():
        for name, pool in pages.pools.items():
            assert pool.data.itemsize == 1 or "indexer" in name
            assert (pool.format is not Format.PLAIN) == bool(changes and cache_dtype == FP8 and pool.data.itemsize == 1)


def test_weights_that_change_after_the_call_count(best_backend):
    pair, other = Pair.make("deepseek_v3", best_backend), Pair.make("deepseek_v3", best_backend)
    pair.ours.load_state_dict(other.own.state_dict())
    Pair(other.own, pair.ours).check_greedy(prompts(9), 3)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_autocast(family, best_backend):
    pair = Pair.make(family, best_backend)
    with torch.autocast(best_backend.device.type, dtype=FP16):
        inputs = prompts(12, 12)
        logits = stepwise_logits(pair.ours, inputs["input_ids"])[0]
    assert errors(logits, logits_alone(pair.own, *inputs.values())).median() < 20 * torch.finfo(FP16).eps


def test_a_compiled_model(best_backend):
    pair = Pair.make("llama", best_backend, num_hidden_layers=1)
    pair.ours.compile(backend="eager")
    pair.check_greedy(prompts(7, 2), 3)


def test_the_decoder_of_a_multimodal_model(best_backend):
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=small_config("llama"), image_token_index=3)
    own = transformers.LlavaForConditionalGeneration(config).eval()
    pair = Pair(own, converted(own, best_backend.device, FP16 if best_backend.is_cuda else FP32))
    accelerate(pair.ours.model.language_model)
    inputs = {"input_ids": torch.tensor([[7, 3, 3, 3, 3, 9]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    result = pair.ours.generate(
        **pair.moved(inputs), max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    )
    pair.assert_close(result.logits[0], own(**inputs).logits[:, -1].detach())
    assert cache_of(result).layers[0].history.columns == 6
