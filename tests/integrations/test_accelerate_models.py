"""Which models `accelerate` serves: every causal type, multimodal and PEFT models, and what it refuses.

ATTNKIT_ALL_MODELS=1 sweeps every type, and not a seeded sample. With -s the count is printed.
"""

import copy
import inspect
import os
import random

import peft
import pytest
import torch
import transformers
from accelerated import Pair, cache_of, converted, errors, operators, prompts, reasons
from accelerated import small_pages as small_pages
from helpers import FP16, FP32, refused
from small_models import small_config, small_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import attnkit
from attnkit.integrations.transformers import accelerate, explain

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the name that most programs use

NAMED = ["qwen3_5", "qwen3_next", "kimi_linear", "nemotron_h", "lfm2", "gemma3", "gemma4", "llama4", "qwen4_text"]
NAMED += ["dots3_note_text", "inkling2_text", "doge", "bart", "git", "bloom"]  # each does something of its own
NOT_ALONE = {
    "gemma4_assistant": "drafts from another model's cache",
    "gemma4_unified_assistant": "drafts from another model's cache",
    "musicgen": "generates audio codes",
    "musicgen_melody": "generates audio codes",
    "gemma3n": "needs timm; gemma3n_text is its decoder",
}


def state_of(model):
    found = [
        {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(module).items()}
        for module in model.modules()
    ]
    return found, dict(vars(model.config)) if hasattr(model, "config") else None


def logits_of(model, left, right):
    """[tokens, vocabulary]: of a plain call, of batches padded on both sides, and of generation."""
    left, right = ({name: x.to(model.device) for name, x in inputs.items()} for inputs in (left, right))
    # Both models are steered to the same tokens, so that a near tie cannot part them.
    steer = {"prefix_allowed_tokens_fn": lambda request, tokens: [3 + 7 * (request + len(tokens)) % 90]}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, **steer}
    found = [model(left["input_ids"][:1]).logits[0]]
    found += [model(**inputs).logits[inputs["attention_mask"].bool()] for inputs in (left, right)]
    found += model.generate(**left, **options).logits
    return torch.cat(found).cpu().double().nan_to_num(neginf=0)


def outcome(family, backend):
    """None if the family runs and gives its own logits, or else why it was refused."""
    torch.manual_seed(0)
    own = small_model(family)
    model = converted(own, backend.device, FP16 if backend.is_cuda else FP32)
    before = state_of(model)
    try:
        accelerate(model)
    except attnkit.ArgumentError as error:
        assert state_of(model) == before
        return error.problem.split(", ", 1)[1]
    left = prompts(21, 13, 2)
    batches = left, {name: x.flip(1) for name, x in left.items()}
    ours, theirs = logits_of(model, *batches), logits_of(own, *batches)
    assert operators(model) - {None}
    if backend.is_cuda:
        Pair(own, model).assert_close(ours, theirs)
    elif not (error := errors(ours, theirs).max()) < 2e-5:
        # With very sharp scores, the model's own logits move as far when its weights change in their last bit.
        for parameter in own.parameters():
            parameter *= 1 + torch.finfo(FP32).eps * torch.randn_like(parameter)
        assert error < 2 * errors(logits_of(own, *batches), theirs).max() < 1e-3
    return None


@pytest.mark.filterwarnings("ignore")  # of old models
def test_every_causal_model_gives_its_own_logits_or_is_refused(best_backend, subtests):
    families = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - NOT_ALONE.keys())
    if not os.environ.get("ATTNKIT_ALL_MODELS"):
        families = sorted({*random.Random(0).sample(families, 30), *NAMED} & {*families})
    outcomes = {}
    for family in families:
        with subtests.test(family):
            outcomes[family] = outcome(family, best_backend)
    served = [family for family, refusal in outcomes.items() if refusal is None]
    print(f"\n{len(served)} of {len(families)} run")
    for refusal in set(outcomes.values()) - {None}:
        print(f"refused, {refusal}:", *(family for family in outcomes if outcomes[family] == refusal))

    def uses_the_interface(family):
        model = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])
        return family in served or "ALL_ATTENTION_FUNCTIONS" in inspect.getsource(inspect.getmodule(model))

    assert len(served) >= 0.9 * sum(map(uses_the_interface, families))


def with_images(family):
    """A model, and two texts with an image whose span is longer than the window."""
    auto, tokens = transformers.AutoModelForImageTextToText, prompts(24, 17)
    text = small_config(family).text_config.to_dict()
    if family == "gemma4":
        changes = {"image_token_id": 98, "text_config": text | {"use_bidirectional_attention": "vision"}}
        changes["vision_config"] = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
        changes["vision_config"] |= {"num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 2}
        changes["vision_config"] |= {"pooling_kernel_size": 2, "position_embedding_size": 8}
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
        tokens |= {"pixel_values": torch.rand(2, 36, 12), "image_position_ids": places}
    else:
        vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        changes = {"image_token_index": 98, "vision_config": vision | {"image_size": 12, "patch_size": 4}}
        changes |= {"mm_tokens_per_image": 9} if family == "gemma3" else {}
        tokens["pixel_values"] = torch.randn(2, 3, 12, 12)
    tokens["input_ids"].clamp_(max=97)[:, 10:19] = 98
    if family != "llava":
        tokens["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (tokens["input_ids"] == 98).long()
    return small_model(family, auto, **changes), tokens


@pytest.mark.parametrize("part", ["whole", "decoder"])
@pytest.mark.parametrize("family", ["llava", "gemma3", "gemma4"])
def test_a_multimodal_model(family, part, best_backend):
    own, inputs = with_images(family)
    pair = Pair(own, converted(own, best_backend.device, FP16 if best_backend.is_cuda else FP32))
    accelerate(pair.ours if part == "whole" else pair.ours.model.language_model)
    pair.check_call(**inputs)
    pair.check_same_search(inputs, 5)
    decoder = pair.ours.model.language_model
    assert operators(decoder) == {"paged_attention"} and not reasons(decoder)

    pair.ours.resize_token_embeddings(120, mean_resizing=False)
    assert pair.ours.config.text_config.vocab_size == decoder.config.vocab_size == 120
    pair.ours.set_attn_implementation("eager")
    assert operators(decoder) == {None}


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
}


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(("family", "adapter"), [*(("llama", name) for name in ADAPTERS), ("deepseek_v3", "lora")])
def test_a_peft_model(family, adapter, best_backend):
    pair = Pair.of(peft.get_peft_model(small_model(family), ADAPTERS[adapter]()).eval(), best_backend)
    inputs = prompts(14, 6)
    pair.check_same_search(inputs, 4)
    assert ("kv_b_proj is a peft" in reasons(pair.ours)) == (family == "deepseek_v3")
    assert operators(pair.ours) == {"attention" if family == "deepseek_v3" else "paged_attention"}
    ours, _ = pair.check_call(**inputs)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        ours.logits.sum().backward()


def test_an_encoder_decoder(best_backend):
    pair = Pair.of(small_model("bart", transformers.AutoModelForSeq2SeqLM), best_backend)
    ours, _ = pair.check_same_search({name: x.flip(1) for name, x in prompts(9, 4).items()}, 6, num_beams=2)
    assert cache_of(ours).self_attention_cache.layers[0].table.columns == 6


def test_latents_too_wide_to_absorb_are_expanded(best_backend):
    pair = Pair.make("deepseek_v3", best_backend, kv_lora_rank=1024)
    pair.check_greedy(prompts(9), 3)
    assert "more than 576 channels" in reasons(pair.ours)


def on_two_devices():
    model = small_model("llama")
    model.model.layers[1].to("meta")
    return model


UNSERVED = {
    "BloomForCausalLM, which does not use": lambda: small_model("bloom"),
    "640 channels": lambda: small_model("llama", head_dim=640),
    "float64": lambda: small_model("llama").double(),
    "cpu and meta": on_two_devices,
    "Linear, expected one of transformers' models": lambda: torch.nn.Linear(2, 2),
}


@pytest.mark.parametrize("message", UNSERVED)
def test_a_model_that_cannot_be_served_is_refused_and_left_as_it_was(message):
    model = UNSERVED[message]()
    before = state_of(model)
    with refused("model", message):
        accelerate(model)
    assert state_of(model) == before


def test_a_bad_cache_type_is_refused():
    with refused("cache_dtype", "torch.int8"):
        accelerate(small_model("llama"), cache_dtype=FP32)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "deepseek_v4"])
def test_copies_saving_and_undoing(family, best_backend, tmp_path):
    def signatures(model):
        return [inspect.signature(module.forward) for module in model.modules()]

    pair, inputs = Pair.make(family, best_backend), prompts(9)
    assert pair.ours.state_dict().keys() == pair.own.state_dict().keys()
    assert signatures(pair.ours) == signatures(pair.own)
    pair.ours.save_pretrained(tmp_path)
    assert "attnkit" not in (tmp_path / "config.json").read_text()

    torch.save(pair.ours, tmp_path / "model.pt")
    twins = [torch.load(tmp_path / "model.pt", weights_only=False), accelerate(accelerate(copy.deepcopy(pair.ours)))]
    pair.ours.set_attn_implementation("eager")
    assert not hasattr(cache_of(pair.check_greedy(inputs, 2)).layers[0], "pools")
    assert signatures(pair.ours) == signatures(pair.own) and operators(pair.ours) == {None}
    for twin in twins:
        Pair(pair.own, twin).check_greedy(inputs, 2)
        assert not reasons(twin)


def test_a_model_with_the_same_config_gives_its_own_answers(best_backend):
    pair = Pair.make("mistral", best_backend)
    second = transformers.MistralForCausalLM(pair.ours.config).to(pair.ours.device, pair.ours.dtype).eval()
    second.load_state_dict(pair.own.state_dict())
    Pair(pair.own, second).check_same_search(prompts(12, 3), 3, eos_token_id=None)


def test_explain_names_each_layer(best_backend):
    pair = Pair.make("deepseek_v3", best_backend)
    assert list(explain(pair.ours)) == ["model.layers.0.self_attn", "model.layers.1.self_attn"]
    assert "has not run" in reasons(pair.ours) and "its attention is 'sdpa'" in reasons(pair.own)
    pair.check_call(**prompts(30))
    assert operators(pair.ours) == {"attention"} and "fewer products" in reasons(pair.ours)
