"""Models whose indexers select groups or blocks of keys: Qwen, MiniMax-M3 and GLM-5.3-Flash."""

import copy

import pytest
import torch
import transformers
from accelerated import Pair, cache_of, converted, errors, operators, prompts, reasons
from accelerated import small_pages as small_pages
from helpers import BF16, FP16, FP32, INT8, refused
from small_models import small_config, small_model

from attnkit.integrations.transformers import _attend, _indexers

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

QWEN, MINIMAX, GLM = FAMILIES = ["qwen4_exp_text", "minimax_m3_vl_text", "glm5_next"]
CHANGES = {
    MINIMAX: {"layer_types": ["indexed_attention", "full_attention", "indexed_attention"], "num_hidden_layers": 3}
    | {"index_n_heads": 2, "index_block_size": 4, "index_topk_blocks": 3, "mlp_layer_types": 3 * ["dense"]},
    GLM: {"layer_types": ["indexed_attention", "linear_attention", "indexed_attention", "indexed_attention"]}
    | {"indexer_types": ["full", "full", "full", "shared"], "mlp_layer_types": 4 * ["dense"], "num_hidden_layers": 4},
}
BUDGETS = {QWEN: "token_budget", MINIMAX: "topk_blocks", GLM: "index_topk"}
every_family = pytest.mark.parametrize("family", FAMILIES)


def model_of(family, **changes):
    changes = CHANGES.get(family, {}) | changes
    if family != GLM:
        return small_model(family, **changes)
    text = small_config(family).text_config.to_dict() | changes
    return small_model(family, transformers.AutoModelForImageTextToText, text_config=text)


def indexers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Indexer")]


def padded(side):
    inputs = prompts(37, 37) if side in ("none", "middle") else prompts(37, 22, 1)
    if side == "middle":
        inputs["attention_mask"][0, 5:19] = inputs["attention_mask"][1, 35] = 0
    return {name: x.flip(1) for name, x in inputs.items()} if side == "right" else inputs


@every_family
def test_the_selection_changes_the_logits(family):
    model, inputs = model_of(family), prompts(37)
    selected = model(**inputs).logits
    for indexer in indexers(model):
        setattr(indexer, BUDGETS[family], 64)
    assert errors(selected, model(**inputs).logits)[0, 20:].median() > 0.01


@pytest.mark.parametrize("side", ["none", "left", "right", "middle"])
@every_family
def test_prompts_and_steps(family, side, best_backend):
    pair, inputs = Pair.of(model_of(family), best_backend), padded(side)
    pair.check_call(**inputs, use_cache=False)
    pair.check_same_search(inputs, 6)
    assert ("sparse_mla_attention" if family == GLM else "paged_attention") in operators(pair.ours)
    assert not reasons(pair.ours.get_decoder()) or (family == MINIMAX and side in ("right", "middle"))


@pytest.mark.parametrize("family", [*FAMILIES, "qwen4_text", "qwen4_moe_text"])
def test_no_scores_and_no_mask_are_made_for_a_left_padded_batch(family, best_backend):
    pair, lists = Pair.of(model_of(family), best_backend), []
    inputs = pair.moved(padded("left"))
    with torch.profiler.profile() as profile, pytest.MonkeyPatch.context() as patch:
        index_topk = _indexers.index_topk
        patch.setattr(_indexers, "index_topk", lambda *args, **kwargs: lists.append(1) or index_topk(*args, **kwargs))
        pair.ours.get_decoder()(**inputs)
    assert len(lists) == len(indexers(pair.ours)) > 0 and not reasons(pair.ours.get_decoder())
    assert not {"aten::relu", "aten::amax"} & {event.key for event in profile.key_averages()}


@every_family
@torch.no_grad()
def test_steps_do_not_copy_the_index_keys(family, best_backend):
    pair = Pair.of(model_of(family), best_backend)
    inputs, places = pair.moved(prompts(400)), set()
    cache = pair.ours(**inputs).past_key_values
    for token in inputs["input_ids"][0, :12]:
        pair.ours(input_ids=token.view(1, 1), past_key_values=cache)
        rows = [held for layer in cache.layers for held in getattr(layer, "compressed_states", {}).values()]
        places.add(rows[0].data_ptr())
    assert len(places) == 1


@every_family
def test_an_answer_that_starts_within_the_budget(family, best_backend):
    Pair.of(model_of(family), best_backend).check_same_search(prompts(2, 2), 22)


@every_family
def test_beams(family, best_backend):
    pair = Pair.of(model_of(family), best_backend)
    ours, theirs = pair.check_same_search(prompts(26, 9), 8, num_beams=3, num_return_sequences=3)
    assert (ours.beam_indices.diff() != 0).any()
    assert not pair.is_exact or ours.sequences.tolist() == theirs.sequences.tolist()


@pytest.mark.parametrize("options", [{"prefill_chunk_size": 13}, {"cache_implementation": "static"}], ids=str)
@pytest.mark.parametrize("side", ["none", "left"])
@every_family
def test_chunks_and_a_static_cache(family, side, options, best_backend):
    Pair.of(model_of(family), best_backend).check_same_search(padded(side), 3, disable_compile=True, **options)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (QWEN, {"indexer_compress_ratio": 1}),
        (GLM, {"index_kpool_always_select_tail": False}),
        (MINIMAX, {"index_local_blocks": 0}),
        (MINIMAX, {"index_local_blocks": 2, "index_block_size": 5}),
        (MINIMAX, {"index_block_size": 1, "index_topk_blocks": 6}),
        (MINIMAX, {"index_topk_blocks": 40}),
    ],
    ids=str,
)
@pytest.mark.parametrize("side", ["none", "left"])
def test_other_settings(family, changes, side, best_backend):
    Pair.of(model_of(family, **changes), best_backend).check_same_search(padded(side), 3)


@every_family
def test_the_unmodified_model_goes_on_from_the_cache(family, best_backend):
    if best_backend.is_cuda:
        pytest.skip("the unmodified model is on the CPU")
    pair, tokens = Pair.of(model_of(family), best_backend), prompts(30, 30)["input_ids"]
    cache = cache_of(pair.ours(tokens[:, :22], use_cache=True))
    pair.assert_close(pair.own(tokens[:, 22:], past_key_values=cache).logits, pair.own(tokens).logits[:, 22:])


@pytest.mark.parametrize("side", ["none", "left"])
@pytest.mark.parametrize("family", [QWEN, GLM])
def test_a_hook_sees_and_changes_the_indexers_columns(family, side, best_backend):
    """It lists some keys twice, which count once."""
    pair, seen = Pair.of(model_of(family), best_backend), []

    def hook(module, args, columns):
        seen.append(columns.sort().values.cpu())
        return columns.where(columns % 3 != 1, columns - 1)

    for model in pair:
        indexers(model)[0].register_forward_hook(hook)
    pair.check_call(**padded(side))
    assert seen[0].dtype == seen[1].dtype and seen[0].shape == seen[1].shape
    assert not pair.is_exact or torch.equal(*seen)


@pytest.mark.parametrize(("dtype", "cache_dtype"), [(BF16, None), (FP16, INT8)])
@every_family
def test_narrow_types(family, dtype, cache_dtype, best_backend):
    pair = Pair.of(model_of(family), best_backend, dtype, cache_dtype)
    inputs = prompts(30)
    assert errors(pair.ours(**pair.moved(inputs)).logits, pair.own(**inputs).logits).median() < 0.15


@pytest.mark.parametrize("side", ["none", "left", "right", "middle"])
@every_family
def test_attnkit_as_the_implementation(family, side, best_backend):
    own = model_of(family)
    pair = Pair(own, converted(own, best_backend.device, FP16 if best_backend.is_cuda else FP32))
    pair.ours.set_attn_implementation("attnkit")
    pair.check_call(**padded(side))
    pair.check_same_search(padded(side), 3)
    assert "attention" in operators(pair.ours)


def test_a_compiled_model_finds_the_padding_within_its_blocks(best_backend):
    pair = Pair.of(
        model_of(MINIMAX, num_hidden_layers=1, layer_types=["indexed_attention"], mlp_layer_types=["dense"]),
        best_backend,
    )
    pair.ours.compile(backend="eager")
    with torch.no_grad():
        pair.check_call(**padded("left"))


def test_blocks_are_refused_where_nothing_tells_their_padding():
    layer, x = copy.deepcopy(model_of(MINIMAX).model.layers[0].self_attn), torch.zeros(1, 2, 3, 8)
    blocks = torch.zeros(1, 2, 3, 1, dtype=torch.int64)
    with refused("block_indices", "padding"):
        _attend.attend(layer, x, x, x, None, block_indices=blocks)
    shown = torch.tensor([[False, True, True]]).expand(1, 1, 3, 3)
    out, _ = _attend.attend(layer, x, x, torch.eye(3, 8).expand(1, 2, 3, 8), shown, block_indices=blocks)
    assert (out[..., :3] == torch.tensor([0, 0.5, 0.5])).all()
