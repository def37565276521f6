"""The paged cache of an accelerated model: its edits, its memory, and what is refused."""

import contextlib
import copy
import pickle
import random

import pytest
import torch
import transformers
from accelerated import KINDS, Pair, cache_of, converted, logits_alone, prompts, small_pages  # noqa: F401
from helpers import FP16, FP32, refused
from small_models import VOCABULARY, WINDOW, small_model

from attnkit.integrations.transformers import _pages, accelerate

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older versions have no other name


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v32", "deepseek_v4"])
def test_random_edits(family, best_backend):
    """Steps of any length and padding, among crops, forks and dropped requests, against a pass over the whole text."""
    pair, draw = Pair.make(family, best_backend), random.Random(0)
    cache = transformers.DynamicCache(config=pair.own.config)
    cache.activate_past_recording()
    tokens, mask, accepted, ours, exact = torch.zeros(3, 0).long(), torch.zeros(3, 0).long(), 0, [], []
    for _ in range(24):
        real = torch.rand(len(mask), draw.choice([1, 1, 2, 7, 19])) < 0.8
        real[:, 0] |= mask.sum(1) == 0
        new = torch.randint(3, VOCABULARY, real.shape)
        tokens, mask = torch.cat([tokens, new], dim=1), torch.cat([mask, real], dim=1)
        positions = (mask.cumsum(1) - 1)[:, -real.shape[1] :]
        inputs = pair.moved({"input_ids": new, "attention_mask": mask, "position_ids": positions})
        ours.append(pair.ours(**inputs, past_key_values=cache).logits.cpu()[real])
        is_new = (torch.arange(mask.shape[1]) >= mask.shape[1] - real.shape[1]).expand_as(mask)
        exact.append(logits_alone(pair.own, tokens, mask)[is_new[mask.bool()]])

        if draw.random() < 0.5:
            accepted = draw.randint(max(accepted, 1), mask.shape[1])
            cache.crop(accepted - mask.shape[1])
            tokens, mask = tokens[:, :accepted], mask[:, :accepted]
        if draw.random() < 0.5:
            chosen = torch.randint(len(mask), (draw.randint(1, 2),))
            cache.batch_select_indices(chosen.to(pair.ours.device))
            cache.batch_repeat_interleave(repeats := draw.randint(1, 2))
            tokens, mask = (x[chosen].repeat_interleave(repeats, dim=0) for x in (tokens, mask))
        assert cache.get_seq_length() == mask.shape[1]
    pair.assert_close(torch.cat(ours), torch.cat(exact))


def capacities(result):
    return {kind: pages.capacity for kind, pages in cache_of(result).layers[0].history.pages.items()}


def test_a_window_keeps_only_its_pages(best_backend):
    found = capacities(Pair.make("gpt_oss", best_backend).check_greedy(prompts(200), 30))
    assert 229 <= found[1, None] * _pages.PAGE_SIZE <= 1.3 * 229
    assert found[1, WINDOW] <= 8


def test_beams_share_their_past(best_backend):
    result, _ = Pair.make("llama", best_backend).generate(prompts(200), 6, num_beams=6)
    assert capacities(result)[1, None] * _pages.PAGE_SIZE < 2 * 206


@pytest.mark.parametrize("family", KINDS)
def test_cropping_without_notice(family, best_backend):
    pair, inputs = Pair.make(family, best_backend), prompts(30)
    cache = cache_of(pair.check_greedy(inputs, 4))
    if family in ("gpt_oss", "deepseek_v4"):
        with refused("cache", "activate_past_recording"):
            cache.crop(-20)
        assert cache.get_seq_length() == 33
        cache.reset()
        inputs = prompts(5, 9)
    else:
        cache.crop(-20)
    pair.check_greedy(inputs, 4, past_key_values=cache)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "deepseek_v4"])
def test_copies_saving_and_undoing(family, best_backend, tmp_path):
    pair, inputs = Pair.make(family, best_backend), prompts(9)
    assert pair.ours.state_dict().keys() == pair.own.state_dict().keys()
    pair.ours.save_pretrained(tmp_path)
    assert "attnkit" not in (tmp_path / "config.json").read_text()

    twins = [copy.deepcopy(pair.ours), accelerate(accelerate(copy.deepcopy(pair.ours)))]
    pair.ours.set_attn_implementation("eager")
    assert not hasattr(cache_of(pair.check_greedy(inputs, 2)).layers[0], "history")
    for twin in twins:
        result = Pair(pair.own, twin).check_greedy(inputs, 2)
        assert pickle.loads(pickle.dumps(cache_of(result))).layers[0].history.columns == 10


def test_a_model_with_the_same_config_is_left_alone(best_backend):
    first = converted(small_model("llama"), best_backend.device, FP16)
    second = transformers.LlamaForCausalLM(first.config)
    accelerate(first)
    assert second(**prompts(3)).logits.isfinite().all()
    with refused("model", "call accelerate on it too"):
        transformers.LlamaForCausalLM(first.config)(**prompts(3))


def with_an_adapter():
    model = small_model("deepseek_v3")
    module = model.model.layers[1].self_attn
    module.q_b_proj = torch.nn.Sequential(module.q_b_proj)
    return model


def on_two_devices():
    model = small_model("llama")
    model.model.layers[1].to("meta")
    return model


def with_its_own_code():
    model = small_model("llama")
    model.model.__class__ = type("RemoteModel", (transformers.LlamaModel,), {"__module__": __name__})
    return model


UNSERVED = {
    "BloomForCausalLM, whose model_type 'bloom'": lambda: small_model("bloom"),
    "Gemma3ForCausalLM, .* use_bidirectional_attention": lambda: small_model(
        "gemma3_text", use_bidirectional_attention=True
    ),
    "GPT2LMHeadModel, .* add_cross_attention": lambda: small_model("gpt2", add_cross_attention=True),
    "1032 channels": lambda: small_model("deepseek_v3", kv_lora_rank=1024),
    "float64": lambda: small_model("llama").double(),
    "cpu and meta": on_two_devices,
    "Sequential as q_b_proj": with_an_adapter,
    "trust_remote_code": with_its_own_code,
    "Linear, expected one of transformers' models": lambda: torch.nn.Linear(2, 2),
}


@pytest.mark.parametrize("message", UNSERVED)
def test_a_model_that_cannot_be_served_is_refused_and_left_as_it_was(message):
    def attributes():
        found = [dict(vars(module)) for module in model.modules()]
        return found, dict(vars(model.config)) if hasattr(model, "config") else None

    model = UNSERVED[message]()
    before = attributes()
    with refused("model", message):
        accelerate(model)
    assert attributes() == before


def test_a_bad_cache_type_is_refused():
    with refused("cache_dtype", "torch.int8"):
        accelerate(small_model("llama"), cache_dtype=FP32)


def test_bad_calls_are_refused_and_leave_the_cache_usable(best_backend):
    pair, inputs = Pair.make("llama", best_backend), prompts(6, 4)
    result = pair.check_greedy(inputs, 1)
    model, cache, device = pair.ours, cache_of(result), best_backend.device
    token, mask = result.sequences[:, -1:], torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    for argument, message, changes in [
        ("attention_mask", r"expected \[2, 7\]", {"attention_mask": mask[:, -1:]}),
        ("attention_mask", r"expected \[2, 7\]", {"attention_mask": mask[:, None, None]}),
        ("cache", "holds 2 requests", {"input_ids": token[:1]}),
        ("cache", "StaticCache", {"past_key_values": transformers.StaticCache(model.config, 9)}),
        ("cache", "not accelerated", {"past_key_values": cache_of(pair.own(**inputs))}),
        ("output_attentions", "weights", {"output_attentions": True}),
        ("is_causal", "causal", {"is_causal": False}),
    ]:
        with refused(argument, message):
            model(**{"input_ids": token, "attention_mask": mask.to(device), "past_key_values": cache} | changes)
    with refused("cache", "only an accelerated model"):
        pair.own(token.cpu(), attention_mask=mask, past_key_values=cache)
    with refused("cache", "cache_implementation"):
        model.generate(token, max_new_tokens=2, cache_implementation="static", disable_compile=True)
    with refused("position_ids", "packs"):
        model(token.T, position_ids=torch.zeros_like(token.T), use_cache=False)
    pair.check_greedy({"input_ids": result.sequences, "attention_mask": mask}, 3, past_key_values=cache)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4"])
def test_an_interrupted_call(family, best_backend):
    """Rows beyond a request's length do no harm, but a compressor's state has been overwritten."""

    def interrupt(*_):
        raise KeyboardInterrupt

    pair = Pair.make(family, best_backend)
    result = pair.check_greedy(prompts(18), 1)
    with pair.ours.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        pair.ours(result.sequences, past_key_values=cache_of(result))
    inputs = {"input_ids": result.sequences, "attention_mask": torch.ones(1, 19, dtype=torch.int64)}
    with refused("cache", "did not finish") if family == "deepseek_v4" else contextlib.nullcontext():
        pair.check_greedy(inputs, 3, past_key_values=cache_of(result))


def test_a_mask_that_changes_the_past_gets_a_warning(best_backend):
    pair, inputs = Pair.make("llama", best_backend), prompts(6)
    result = pair.check_greedy(inputs, 1)
    mask = torch.tensor([[1, 0, 1, 1, 1, 1, 1]], device=best_backend.device)
    with pytest.warns(UserWarning, match="attention_mask changes for cached tokens"):
        logits = pair.ours(result.sequences[:, -1:], mask, past_key_values=cache_of(result)).logits
    pair.assert_close(logits[0], logits_alone(pair.own, result.sequences, torch.ones(1, 7))[-1:])


def test_an_adapter_that_comes_later_is_refused(best_backend):
    pair = Pair.make("deepseek_v3", best_backend)
    module = pair.ours.model.layers[0].self_attn
    module.kv_b_proj = torch.nn.Sequential(module.kv_b_proj)
    with refused("model", "Sequential as kv_b_proj"):
        pair.ours(**pair.moved(prompts(3)))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_training_is_refused(family, best_backend):
    pair = Pair.make(family, best_backend, attention_dropout=0.1)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        pair.ours.requires_grad_()(**pair.moved(prompts(3))).logits.sum().backward()
    with refused("dropout", r"model\.eval"):
        pair.ours.train()(**pair.moved(prompts(3)))
