"""What the user or the model changes must count: masks, settings, hooks, patches and gradients."""

import sys

import pytest
import torch
import transformers
from accelerated import KINDS, Pair, cache_of, logits_alone, operators, prompts, reasons
from accelerated import small_pages as small_pages
from helpers import BF16, refused
from pretrained import NAMES, pretrained_folder
from small_models import small_model
from torch.nn.utils import parametrize, prune

from attnkit.integrations.transformers import accelerate

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the name that most programs use


def test_a_batched_chat_whose_second_turn_hides_the_filler(best_backend):
    if NAMES[0].replace("/", "--") not in (folder := pretrained_folder()):
        pytest.skip(f"{NAMES[0]} is neither cached nor reachable")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    pair = Pair.of(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), best_backend)

    def turn(*questions):
        texts = [f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in questions]
        return tokenizer(texts, padding=True, return_tensors="pt").to(pair.ours.device)

    first = turn("Name the capital of France.", "Write a long story about a dog.")
    result = pair.ours.generate(**first, max_new_tokens=20, return_dict_in_generate=True)
    ends = result.sequences[:, first.input_ids.shape[1] :] == tokenizer.eos_token_id
    is_real = ends.cumsum(1) <= 1
    assert not is_real.all()
    second = turn("And what is the capital of Germany?", "Go on.")
    tokens = torch.cat([result.sequences, second.input_ids], dim=1)
    mask = torch.cat([first.attention_mask, is_real, second.attention_mask], dim=1)
    answers = pair.ours.generate(tokens, attention_mask=mask, past_key_values=cache_of(result), max_new_tokens=8)
    assert "Berlin" in tokenizer.decode(answers[0, tokens.shape[1] :])


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen4_text"])
@pytest.mark.parametrize("column", [(0, 10), (1, 2)], ids=["hides", "shows"])
def test_a_mask_cannot_change_for_tokens_that_are_compressed(family, column, best_backend):
    pair, inputs = Pair.make(family, best_backend), prompts(20, 12)
    result = pair.check_greedy(inputs, 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    changed = mask.clone()
    changed[column] ^= 1
    with refused("attention_mask", "already compressed"):
        pair.ours.model(result.sequences[:, -1:], changed.to(pair.ours.device), past_key_values=cache_of(result))
    pair.check_greedy({"input_ids": result.sequences, "attention_mask": mask}, 2, past_key_values=cache_of(result))


@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3", "deepseek_v32", "lfm2"])
def test_padded_positions_have_the_models_logits(family, best_backend):
    pair, left = Pair.make(family, best_backend), prompts(15, 12, 2)
    right = {name: x.flip(1) for name, x in left.items()}
    pair.check_call(**left)
    pair.check_call(**right)
    pair.check_same_search(right, 1 if family == "mistral" else 4)  # a window would go on across the padding


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", ["mistral", "gemma4_text", "deepseek_v4"])
def test_a_window_does_not_count_padding(family, use_cache, best_backend):
    pair, inputs = Pair.make(family, best_backend), prompts(24, 24)
    mask = inputs["attention_mask"]
    mask[0, 9:20] = mask[1, 3] = 0
    logits = pair.ours(**pair.moved(inputs | {"position_ids": mask.cumsum(1) - 1}), use_cache=use_cache).logits
    pair.assert_close(logits.cpu()[mask.bool()], logits_alone(pair.own, *inputs.values()))


def test_a_stray_window_in_the_config_means_what_it_means_to_the_model(best_backend):
    """Llama's mask has no window, but its cache keeps just one."""
    pair, inputs = Pair.make("llama", best_backend, sliding_window=8), prompts(9, 5)
    pair.check_call(**inputs)
    pair.check_same_search(inputs, 12)


@pytest.mark.parametrize(
    ("family", "owner", "name", "value"),
    [
        ("mistral", "config", "sliding_window", 3),
        ("mistral", "config", "sliding_window", None),
        ("llama", "config", "is_causal", False),
        ("llama", "config", "num_hidden_layers", 1),
        ("llama", "layer", "scaling", 0.7),
        ("gemma2", "layer", "attn_logit_softcapping", 0.4),
        ("llama4_text", "config", "attention_chunk_size", 4),
        ("deepseek_v3", "config", "rope_interleave", False),
        ("deepseek_v32", "indexer", "index_topk", 3),
    ],
)
def test_a_setting_that_changes_afterwards_counts(family, owner, name, value, best_backend):
    pair, inputs = Pair.make(family, best_backend), prompts(16, 9)
    before = pair.own(**inputs).logits
    for model in pair:
        layer = model.model.layers[0].self_attn
        setattr({"config": model.config, "layer": layer}.get(owner) or layer.indexer, name, value)
    assert not torch.allclose(pair.own(**inputs).logits, before)
    pair.check_same_search(inputs, 4)


@pytest.mark.parametrize("family", ["llama", "mistral", "llama4_text", "deepseek_v3"])
def test_packed_sequences(family, best_backend):
    pair, positions = Pair.make(family, best_backend), torch.cat([torch.arange(length) for length in (11, 1, 18)])
    pair.check_call(input_ids=prompts(30, 30)["input_ids"], position_ids=positions[None], use_cache=False)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3"])
def test_custom_masks_on_a_cache(family, dtype, best_backend):
    pair = Pair.make(family, best_backend)
    caches = [cache_of(result) for result in pair.check_call(**prompts(20, 20))]
    for tokens, heads in [(5, 1), (1, 4), (1, 1)]:
        mask = torch.randn(2, heads, tokens, caches[1].get_mask_sizes(tokens, 0)[0])
        inputs = {
            "input_ids": prompts(tokens, tokens)["input_ids"],
            "attention_mask": mask > -0.5 if dtype == torch.bool else mask,
        }
        with torch.no_grad():
            ours = pair.ours(**pair.moved(inputs), past_key_values=caches[0]).logits
        pair.assert_close(ours, pair.own(**inputs, past_key_values=caches[1]).logits)


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


def patch_forward(module):
    forward = module.forward
    module.forward = lambda x: forward(x) + 0.1


ATTACHMENTS = {
    "hook": lambda module: module.register_forward_hook(lambda _, inputs, out: 2 * out),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 0.1,)),
    "patch": patch_forward,
    "pruning": lambda module: prune.l1_unstructured(module, "weight", 0.5),
    "parametrisation": lambda module: parametrize.register_parametrization(module, "weight", Doubled()),
    "bias": lambda module: setattr(module, "bias", torch.nn.Parameter(module.weight[:, 0].clone())),
}
PARTS = [("deepseek_v3", "kv_b_proj"), ("deepseek_v3", "q_b_proj"), ("llama", "k_proj")]
PARTS += [("deepseek_v32", "indexer.wk"), ("deepseek_v4", "compressor.kv_proj")]


@pytest.mark.parametrize("attachment", ATTACHMENTS)
@pytest.mark.parametrize(("family", "part"), PARTS)
def test_what_is_attached_to_a_projection_counts(family, part, attachment, best_backend):
    pair = Pair.make(family, best_backend)
    for model in pair:
        ATTACHMENTS[attachment](model.model.layers[0].self_attn.get_submodule(part))
    pair.check_same_search(prompts(18), 3)
    assert ("kv_b_proj" in reasons(pair.ours)) == (part == "kv_b_proj")


@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v32", "deepseek_v4"])
def test_hooks_on_every_module_see_the_models_own_calls(family, dtype, best_backend):
    def shapes_seen(model):
        def note(name, inputs, out):
            seen.append((name, [x.shape for x in (*inputs, out) if torch.is_tensor(x)]))

        seen = []
        for name, module in model.named_modules():
            if "self_attn" in name:
                module.register_forward_hook(lambda _, inputs, out, name=name: note(name, inputs, out))
        model.generate(**{name: x.to(model.device) for name, x in inputs.items()}, max_new_tokens=3)
        return sorted(seen)

    pair, inputs = Pair.make(family, best_backend, dtype), prompts(9, 4)
    assert shapes_seen(pair.ours) == shapes_seen(pair.own)


@pytest.mark.parametrize("cache_dtype", [None, torch.int8], ids=str)
def test_a_hook_that_comes_and_goes_within_a_conversation(cache_dtype, best_backend):
    pair, inputs = Pair.make("deepseek_v4", best_backend, cache_dtype=cache_dtype), prompts(20)
    if cache_dtype:
        pair.own = pair.ours
    result = pair.ours.generate(**pair.moved(inputs), max_new_tokens=1, return_dict_in_generate=True)
    token, cache = result.sequences[:, -1:], cache_of(result)
    with torch.no_grad():
        cache.activate_past_recording()
        plain = pair.ours(token, past_key_values=cache).logits.cpu()
        cache.crop(-1)
        with pair.ours.model.layers[0].self_attn.compressor.register_forward_hook(lambda *_: None):
            Pair(None, pair.ours).assert_close(pair.ours(token, past_key_values=cache).logits, plain.float())
            assert "compressor has a hook" in reasons(pair.ours)


def test_a_global_hook_counts(best_backend):
    pair = Pair.make("deepseek_v3", best_backend)
    doubled = [model.model.layers[0].self_attn.kv_b_proj for model in pair]
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: 2 * out if module in doubled else out
    ):
        pair.check_same_search(prompts(9), 3)


@pytest.mark.parametrize(
    ("family", "name", "change"),
    [
        ("llama", "rotate_half", lambda out: -out),
        ("llama", "apply_rotary_pos_emb", lambda out: (2 * out[0], out[1])),
        ("deepseek_v3", "DeepseekV3Attention.expand_kv", lambda out: (out[0], 2 * out[1])),
        ("deepseek_v32", "select_indexer_tokens", lambda out: out[..., :2]),
        ("deepseek_v4", "DeepseekV4IndexerScorer.forward", lambda out: -out),
    ],
)
def test_a_patch_to_the_models_code_counts(family, name, change, best_backend, monkeypatch):
    pair = Pair.make(family, best_backend)
    owner, *names = sys.modules[type(pair.own).__module__], *name.split(".")
    owner = getattr(owner, names[0]) if len(names) > 1 else owner
    original = getattr(owner, names[-1])

    def patched(*args, **kwargs):
        return change(original(*args, **kwargs))

    patched.__wrapped__ = original
    monkeypatch.setattr(owner, names[-1], patched)
    pair.check_same_search(prompts(25), 3)


@pytest.mark.parametrize("family", KINDS)
def test_no_weight_silently_loses_its_gradient(family, best_backend):
    """Whichever weight of the last attention layer is trained, it gets the model's own gradient or an error."""
    changes = {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]} if "v4" in family else {}
    changes |= {"layer_types": ["sliding_attention"]} if family == "gpt_oss" else {}
    pair, inputs, trained = Pair.make(family, best_backend, num_hidden_layers=1, **changes), prompts(18), []
    for name, _ in pair.own.model.layers[0].self_attn.named_parameters(prefix="model.layers.0.self_attn"):
        for model in pair:
            model.requires_grad_(False).zero_grad()
            model.get_parameter(name).requires_grad_()
            model.lm_head.requires_grad_()
        ours, theirs = pair.check_call(**inputs)
        theirs.logits.sum().backward()
        try:
            ours.logits.sum().backward()
        except NotImplementedError:
            continue
        found, exact = (model.get_parameter(name).grad for model in (pair.ours, pair.own))
        assert (found is None) == (exact is None), name
        if exact is not None:
            pair.assert_close(found.flatten(), exact.flatten())
            trained.append(name)
    assert any(".o_" in name for name in trained)


def test_a_cached_row_that_requires_a_gradient_raises(best_backend):
    pair = Pair.make("llama", best_backend, num_hidden_layers=1)
    weight = pair.ours.model.layers[0].self_attn.v_proj.weight.requires_grad_()
    cache = cache_of(pair.ours(**pair.moved(prompts(5))))
    weight.requires_grad_(False)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        pair.ours(pair.moved(prompts(1))["input_ids"], past_key_values=cache).logits.sum().backward()


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "deepseek_v4"])
def test_dropout_is_refused(family, best_backend):
    pair = Pair.make(family, best_backend, attention_dropout=0.1)
    with refused("dropout", r"model\.eval"):
        pair.ours.train()(**pair.moved(prompts(3)))


def test_code_that_is_not_transformers_own_takes_the_general_path(best_backend):
    model = small_model("deepseek_v3").to(best_backend.device)

    class Remote(type(model.model.layers[0].self_attn)):
        def expand_kv(self, latents, rotary):
            return super().expand_kv(latents.tanh(), rotary)

    for layer in model.model.layers:
        layer.self_attn.__class__ = Remote
    pair = Pair.of(model.cpu(), best_backend)
    pair.check_greedy(prompts(9), 3)
    assert operators(pair.ours) == {"attention"} and "expand_kv is not" in reasons(accelerate(pair.ours))
