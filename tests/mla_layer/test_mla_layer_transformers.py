"""An MLA layer from a checkpoint's tensors, against transformers' DeepseekV3Attention.

Run this file as a script to measure the errors that docs/accuracy.md lists.
"""

import copy
from dataclasses import replace

import pytest
import torch
from helpers import BF16, FP8, FP16, FP32, INT8, ints, poisoned, refused, to_device

import attnkit
from attnkit import Cache, Format, MlaWeights, Pairing

deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")

TOKENS, PREFILL, PAGE_SIZE, FIRST_POSITION = 24, 21, 4, 5000
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
CONFIGS = {
    "yarn": {"rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 0.707}},
    "no-query-latent": {"q_lora_rank": None},
    "halves-and-biases": {"rope_interleave": False, "attention_bias": True},
}


class Model:
    def __init__(self, heads=4, **changes):
        sizes = {"hidden_size": 320, "q_lora_rank": 192, "num_attention_heads": heads, "num_key_value_heads": heads}
        self.config = deepseek.DeepseekV3Config(**sizes | changes, max_position_embeddings=163840)
        self.config._attn_implementation = "eager"
        self.layer = deepseek.DeepseekV3Attention(self.config, 0).eval()
        self.layer.o_proj = torch.nn.Identity()
        for name, parameter in self.layer.named_parameters():
            gain = "layernorm" in name
            values = (
                0.5 + torch.rand(len(parameter)) if gain else torch.randn(parameter.shape) / parameter.shape[-1] ** 0.5
            )
            parameter.data = values.to(BF16).float()
        self.hidden = torch.randn(1, TOKENS, self.config.hidden_size).to(BF16).float()
        positions = FIRST_POSITION + torch.arange(TOKENS)[None]
        self.tables = deepseek.DeepseekV3RotaryEmbedding(self.config)(self.hidden, positions)

    @torch.no_grad()
    def theirs(self, dtype=FP32):
        mask = torch.full((TOKENS, TOKENS), -torch.inf, dtype=dtype).triu(1)
        layer, tables = copy.deepcopy(self.layer).to(dtype), tuple(table.to(dtype) for table in self.tables)
        return layer(self.hidden.to(dtype), tables, mask)[0][0].double()

    def weights(self, dtype, device, tensors=None, **options):
        tensors = tensors or {name: tensor.to(dtype) for name, tensor in self.layer.state_dict().items()}
        tensors = {f"model.layers.3.self_attn.{name}": tensor.to(device) for name, tensor in tensors.items()}
        options |= {"pairing": Pairing.ADJACENT if self.config.rope_interleave else Pairing.HALVES}
        return MlaWeights.from_checkpoint(
            tensors, heads=self.layer.num_heads, prefix="model.layers.3.self_attn.", **options
        )

    def float8_checkpoint(self):
        """As DeepSeek ships it. The layer itself is left unquantised."""
        tensors = {name: tensor.to(BF16) for name, tensor in self.layer.state_dict().items()}
        for name, weight in self.layer.state_dict().items():
            if weight.ndim == 2:
                scale = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
                spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
                tensors |= {name: (weight / spread).to(FP8), f"{name}_scale_inv": scale}
        return tensors

    def ours(self, weights, dtype, device, context=None, cache=None):
        """A prefill, and then one token at a time."""
        hidden, cos, sin = (tensor[0].to(device, dtype) for tensor in (self.hidden, *self.tables))
        cache = to_device(cache or poisoned((TOKENS // PAGE_SIZE, PAGE_SIZE, 1, 576), dtype), device)
        table, slots = torch.arange(TOKENS // PAGE_SIZE, device=device)[None], torch.arange(TOKENS, device=device)
        outputs = []
        for step in [slice(PREFILL), *(slice(token, token + 1) for token in range(PREFILL, TOKENS))]:
            q = attnkit.mla_preprocess(hidden[step], weights, cos[step], sin[step], cache, slots[step], context=context)
            lengths = ints([step.stop]).to(device)
            options = {"scale": self.layer.scaling, "causal": True, "context": context}
            latents = attnkit.mla_attention(q[None], cache, table, lengths, **options)[0]
            outputs.append(attnkit.mla_project_values(latents, weights, context=context))
        return torch.cat(outputs).flatten(1).cpu().double()


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("config", CONFIGS)
def test_float32(backend, config):
    if backend.is_cuda:
        pytest.skip("float32 runs only on the CPU")
    model = Model(**CONFIGS[config])
    ours = model.ours(model.weights(FP32, "cpu"), FP32, "cpu", backend.context())
    torch.testing.assert_close(ours, model.theirs(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("config", CONFIGS)
def test_as_close_as_transformers_own_16_bits(backend, config, dtype):
    model = Model(**CONFIGS[config])
    exact, ours = (
        model.theirs(),
        model.ours(model.weights(dtype, backend.device), dtype, backend.device, backend.context()),
    )
    own = model.theirs(dtype)
    for tokens in (slice(PREFILL), slice(PREFILL, None)):
        assert error(ours[tokens], exact[tokens]) <= error(own[tokens], exact[tokens])


def test_expanded_keys_and_values(best_backend):
    model, device = Model(), best_backend.device
    weights, slots = model.weights(BF16, device), torch.arange(TOKENS, device=device)
    rows = torch.randn(1, 1, TOKENS, 576).to(BF16)
    theirs = model.layer.expand_kv(rows[..., :512].float(), rows[..., 512:].float())
    for ours, expected in zip(
        attnkit.mla_expand(rows.view(-1, 4, 1, 576).to(device), slots, weights), theirs, strict=True
    ):
        torch.testing.assert_close(ours.float().cpu(), expected[0].transpose(0, 1), atol=1e-4, rtol=2**-8)


def fixed_scales(weights, largest=5.0):
    """Per-tensor W8A8, calibrated for inputs within +-largest and +-2 * largest."""
    hidden, latent = (torch.tensor([bound / 127], device=weights.kv_norm.device) for bound in (largest, 1.5 * largest))
    inputs = {"kv_down": hidden, "q_down": hidden, "q_up": latent}
    scaled = {name: replace(p := getattr(weights, name), scale=p.scale * step) for name, step in inputs.items()}
    return replace(weights, **scaled, hidden_scale=hidden, q_latent_scale=latent)


def quantised_errors(model, device):
    def measure(weights, cache=None):
        return error(model.ours(weights, BF16, device, cache=cache), exact)

    exact, pages = model.theirs(), (TOKENS // PAGE_SIZE, PAGE_SIZE, 1)
    plain, int8 = model.weights(BF16, device), model.weights(BF16, device, int8=True)
    int8_cache = Cache(poisoned((*pages, 512), INT8), scale=5 / 127, rope=poisoned((*pages, 64), BF16))
    return {
        "bfloat16": measure(plain),
        "int8 per token": measure(int8),
        "int8 per tensor": measure(fixed_scales(int8)),
        "float8 weights": measure(model.weights(BF16, device, model.float8_checkpoint())),
        "int8 cache": measure(plain, int8_cache),
        "float8 cache": measure(plain, Cache(poisoned((*pages, 656), torch.uint8), format=Format.FP8_V32)),
    }


def test_quantised_modes(best_backend):
    """Each quantised operand adds its rounding error: about 1% for int8, and 2.6% for float8."""
    limits = {"bfloat16": 0.01, "int8 per token": 0.03, "int8 per tensor": 0.04, "float8 weights": 0.09}
    for mode, measured in quantised_errors(Model(), best_backend.device).items():
        assert measured < limits.get(mode, 0.04), mode


def test_bad_checkpoints():
    tensors = Model().layer.state_dict()
    with refused("heads"):
        MlaWeights.from_checkpoint(tensors, heads=5)
    with refused("tensors", "x.kv_a_proj_with_mqa.weight"):
        MlaWeights.from_checkpoint(tensors, heads=4, prefix="x.")
    with refused("tensors", "weight_scale_inv"):
        MlaWeights.from_checkpoint(tensors | {"q_b_proj.weight": tensors["q_b_proj.weight"].to(FP8)}, heads=4)


if __name__ == "__main__":
    torch.manual_seed(0)
    v3 = Model(
        heads=8, hidden_size=7168, q_lora_rank=1536, rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    )
    figures = {"float32": error(v3.ours(v3.weights(FP32, "cpu"), FP32, "cpu"), v3.theirs())}
    figures["float16"] = error(v3.ours(v3.weights(FP16, "cpu"), FP16, "cpu"), v3.theirs())
    figures["transformers' bfloat16"] = error(v3.theirs(BF16), v3.theirs())
    for mode, figure in (figures | quantised_errors(v3, "cpu")).items():
        print(f"{mode:24}{figure:.2g}")
