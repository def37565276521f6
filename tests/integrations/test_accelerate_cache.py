"""The paged cache of an accelerated model: its edits, its copies, its memory, and what is refused."""

import copy
import pickle
import random

import pytest
import torch
import transformers
from accelerated import KINDS, Pair, cache_of, logits_alone, prompts, reasons
from accelerated import small_pages as small_pages
from helpers import INT8, refused
from small_models import VOCABULARY

from attnkit.integrations.transformers import _page_table

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the name that most programs use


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


def test_a_crop_after_a_fork_restores_each_requests_own_compressor(best_backend):
    pair, inputs = Pair.make("deepseek_v4", best_backend), prompts(14, 14)
    cache = transformers.DynamicCache(config=pair.own.config)
    cache.activate_past_recording()
    pair.check_greedy(inputs, 1, past_key_values=cache)
    cache.reorder_cache(torch.tensor([1, 0], device=pair.ours.device))
    cache.crop(-3)
    pair.check_greedy({name: x.flip(0) for name, x in inputs.items()}, 3, past_key_values=cache)


def rows_held(result):
    return [layer.table.capacity * _page_table.PAGE_SIZE for layer in cache_of(result).layers]


def test_a_window_keeps_only_its_pages(best_backend):
    windowed, full = rows_held(Pair.make("gpt_oss", best_backend).check_greedy(prompts(200), 30))
    assert windowed <= 32 and 229 <= full <= 1.3 * 229


def test_beams_share_their_past(best_backend):
    result, _ = Pair.make("llama", best_backend).generate(prompts(200), 6, num_beams=6)
    assert max(rows_held(result)) < 2 * 206


@pytest.mark.parametrize("family", KINDS)
def test_cropping_without_notice(family, best_backend):
    pair, inputs = Pair.make(family, best_backend), prompts(30)
    cache = cache_of(pair.check_greedy(inputs, 4))
    if family in ("gpt_oss", "deepseek_v4"):
        with pytest.raises(RuntimeError, match=r"activate_past_recording|recorded history"):
            cache.crop(-20)
        assert cache.get_seq_length() == 33
        cache.reset()
        inputs = prompts(5, 9)
    else:
        cache.crop(-20)
    pair.check_greedy(inputs, 4, past_key_values=cache)


@pytest.mark.parametrize("family", KINDS)
def test_a_cache_without_a_config_can_record_its_past(family, best_backend):
    pair, inputs, cache = Pair.make(family, best_backend), prompts(30), transformers.DynamicCache()
    cache.activate_past_recording()
    pair.check_greedy(inputs, 4, past_key_values=cache)
    cache.crop(-20)
    pair.check_greedy(inputs, 4, past_key_values=cache)
    assert not reasons(pair.ours)


def test_a_cache_that_is_cropped_to_nothing_starts_again(best_backend):
    pair = Pair.make("llama", best_backend)
    cache = cache_of(pair.check_greedy(prompts(6), 2))
    cache.crop(-7)
    pair.check_greedy(prompts(5, 9), 2, past_key_values=cache)


def with_copied_layers(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


COPIES = {
    "constructor": transformers.DynamicCache,
    "pairs": lambda cache: transformers.DynamicCache([(layer.keys, layer.values) for layer in cache.layers]),
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "layers": with_copied_layers,
}


def going_on(result):
    tokens = torch.cat([result.sequences.cpu(), prompts(*len(result.sequences) * [3])["input_ids"]], dim=1)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_copy_is_whole_and_its_own(family, way, best_backend):
    pair = Pair.make(family, best_backend)
    result = pair.check_greedy(prompts(9, 9), 2)
    twin = COPIES[way](cache_of(result))
    assert twin.get_seq_length() == 10
    later = pair.check_greedy(going_on(result), 2, past_key_values=twin)
    pair.check_greedy(going_on(result), 2, past_key_values=cache_of(result))
    pair.check_greedy(going_on(later), 2, past_key_values=twin)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["llama", "deepseek_v4"])
def test_a_cache_goes_on_in_another_mode(family, mode, best_backend):
    pair, inputs = Pair.make(family, best_backend), prompts(10)
    with mode():
        cache = cache_of(pair.ours.requires_grad_()(pair.moved(inputs)["input_ids"][:, :9]))
        assert cache.layers[0].keys.shape[0] == 1
    for taken in (copy.deepcopy(cache), cache):
        pair.check_greedy(inputs, 2, past_key_values=taken)


@pytest.mark.parametrize("family", [*KINDS, "qwen3_5_text"])
def test_a_cache_passes_between_the_two_models(family, best_backend):
    if best_backend.is_cuda:
        pytest.skip("the unmodified model is on the CPU")
    pair = Pair.make(family, best_backend)
    unmodified = Pair(pair.own, pair.own)
    result = unmodified.check_greedy(prompts(21, 21), 2)
    for taker in (pair, unmodified, pair):
        result = taker.check_greedy(going_on(result), 3, past_key_values=cache_of(result))
    assert not reasons(pair.ours)


@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3"])
def test_keys_and_values_can_be_read_and_edited(family, best_backend):
    pair, inputs = Pair.make(family, best_backend), prompts(14, 14)
    with torch.inference_mode():
        ours, theirs = map(cache_of, pair.check_call(**inputs))
        for found, exact in zip(ours, theirs, strict=True):
            pair.assert_close(torch.cat(found[:2], dim=3), torch.cat(exact[:2], dim=3))
        for cache in (ours, theirs):
            cache.layers[0].values[:, :, -2] = 1
            cache.layers[1].keys = 2 * cache.layers[1].keys
        token = inputs["input_ids"][:, :1]
        found = pair.ours(token.to(pair.ours.device), past_key_values=ours).logits
        pair.assert_close(found, pair.own(token, past_key_values=theirs).logits)


def test_keys_that_someone_keeps_outlive_their_pages(best_backend):
    """Gemma 4 returns them, for its assistant."""
    pair, inputs = Pair.make("gemma4_text", best_backend), prompts(12)
    with torch.no_grad():
        ours, theirs = pair.check_call(**inputs, return_shared_kv_states=True)
        for _ in range(12):
            pair.ours(pair.moved(inputs)["input_ids"][:, :1], past_key_values=cache_of(ours))
    for kind, (keys, _) in theirs.shared_kv_states.items():
        pair.assert_close(ours.shared_kv_states[kind][0], keys)


def test_a_cache_takes_the_type_of_the_model_that_uses_it(best_backend):
    pair = Pair.make("llama", best_backend)
    result = pair.check_greedy(prompts(9), 2)
    Pair.of(pair.own, best_backend, cache_dtype=INT8).generate(going_on(result), 2, past_key_values=cache_of(result))
    assert cache_of(result).layers[0].pools.caches[0].data.dtype == INT8 and cache_of(result).get_seq_length() == 15


def test_bad_calls_are_refused_and_leave_the_cache_usable(best_backend):
    pair, inputs = Pair.make("llama", best_backend), prompts(6, 4)
    result = pair.check_greedy(inputs, 1)
    model, cache, device = pair.ours, cache_of(result), best_backend.device
    token, mask = result.sequences[:, -1:], torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    for argument, message, changes in [
        ("cache", r"of \[2, 2, 16\], but the new keys have \[1, 2, 16\]", {"input_ids": token[:1]}),
        ("output_attentions", "weights", {"output_attentions": True}),
    ]:
        with refused(argument, message), torch.no_grad():
            model(**{"input_ids": token, "attention_mask": mask.to(device), "past_key_values": cache} | changes)
    pair.check_greedy({"input_ids": result.sequences, "attention_mask": mask}, 3, past_key_values=cache)
    with refused("attention_mask", r"expected \[2, 1, 1, 1\]"):
        model(token, attention_mask=mask[:, None, None].bool().to(device))


@torch.no_grad()
def test_a_call_that_stopped_between_layers_cannot_go_unnoticed(best_backend):
    def interrupt(*_):
        raise KeyboardInterrupt

    pair = Pair.make("llama", best_backend)
    result = pair.check_greedy(prompts(18), 1)
    token = result.sequences[:, -1:]
    with pair.ours.model.layers[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        pair.ours(token, past_key_values=cache_of(result))
    with refused("attention_mask", "has shape"):
        pair.ours(token, past_key_values=cache_of(result))
