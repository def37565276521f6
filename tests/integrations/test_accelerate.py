"""`generate` after `accelerate`, against the unmodified model."""

import copy

import pytest
import torch
import transformers
from accelerated import KINDS, Pair, cache_of, converted, errors, logits_alone, operators, prompts, reasons
from accelerated import small_pages as small_pages
from helpers import BF16, FP8, FP16, INT8, refused
from small_models import VOCABULARY

from attnkit import Format

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the name that most programs use

FASTEST = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gpt2", "gemma2", "gpt_oss"], "paged_attention"),
    **dict.fromkeys(["axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "longcat_flash"], "mla_attention"),
    **dict.fromkeys(["minicpm3", "mistral4", "youtu"], "mla_attention"),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa", "deepseek_v4"], "sparse_mla_attention"),
}
REAL_WIDTHS = {
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    "deepseek_v4": {"head_dim": 512, "index_head_dim": 128},
}


@pytest.mark.parametrize("family", FASTEST)
def test_greedy_tokens_of_a_padded_batch(family, best_backend):
    """The longest text is over seven times the window, and four times what the top-k covers."""
    pair = Pair.make(family, best_backend)
    pair.check_greedy(prompts(45, 13, 1), 8)
    assert FASTEST[family] in operators(pair.ours) and not reasons(pair.ours)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_step_of_the_commonest_layers_skips_their_forward(family, best_backend, monkeypatch):
    pair = Pair.make(family, best_backend)
    cache = cache_of(pair.check_greedy(prompts(9), 2))
    monkeypatch.setattr(transformers.Cache, "update", None)
    with torch.no_grad():
        assert pair.ours(torch.tensor([[5]], device=pair.ours.device), past_key_values=cache).logits.isfinite().all()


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
    for layer in cache_of(result).layers:
        for pool in layer.pools.caches:
            assert pool.data.itemsize == 1
            assert (pool.format is not Format.PLAIN) == bool(changes and cache_dtype == FP8)
        if "compressor" in getattr(layer, "compressed_states", ()):
            assert layer.compressed_states["compressor"].itemsize == 1 and layer.form.format is pool.format


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "kimi_linear", "nemotron_h", "lfm2", "falcon_h1"])
def test_a_hybrids_attention_gets_quantised_pages(family, best_backend):
    pair = Pair.make(family, best_backend, cache_dtype=INT8)
    result, exact = pair.generate(prompts(12, 12), 4)
    assert 1e-5 < errors(torch.stack(result.logits, dim=1), exact).median() < 2**-5
    pools = [layer.pools for layer in cache_of(result).layers if hasattr(layer, "pools")]
    assert pools and all(held.caches[0].data.dtype == INT8 for held in pools) and not reasons(pair.ours)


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


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_compiled_model(family, best_backend):
    torch.compiler.reset()
    pair = Pair.make(family, best_backend, num_hidden_layers=1)
    pair.ours.compile(backend="eager")
    pair.check_greedy(prompts(7, 2), 2)
    assert not reasons(pair.ours)


@pytest.mark.parametrize("family", KINDS)
def test_a_static_cache_takes_the_general_path(family, best_backend):
    pair = Pair.make(family, best_backend)
    pair.check_greedy(prompts(19, 4), 4, cache_implementation="static", disable_compile=True)
    assert "read no pages" in reasons(pair.ours)


@pytest.mark.parametrize("family", ["llama", "gemma2", "phimoe", "qwen2_moe", "deepseek_v3"])
def test_continuous_batching(family, best_backend):
    """The prompts do not fit one batch, so chunks of them run beside steps of decoding.

    Phi's and Qwen's mixtures have windows that they do not pass to attention.
    """
    pair, texts = Pair.make(family, best_backend), [prompts(length)["input_ids"] for length in (40, 3, 17)]
    search = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)
    results = pair.ours.generate_batch([text[0].tolist() for text in texts], search, sizes)
    assert operators(pair.ours) == {"attention"}
    for text, result in zip(texts, results.values(), strict=True):
        assert len(result.generated_tokens) == 6
        if pair.is_exact:
            assert result.generated_tokens == pair.own.generate(text, max_new_tokens=6)[0, -6:].tolist()
    pair.check_greedy(prompts(9), 2)
    assert not reasons(pair.ours)


def test_continuous_batching_is_refused_where_it_would_lose_the_mask(best_backend):
    with refused("model", "needs masks"):
        Pair.make("doge", best_backend).ours.generate_batch([[3, 4]], max_new_tokens=2)
