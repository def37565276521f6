"""What the MLA layer's operators refuse."""

from dataclasses import replace

import pytest
import torch
from helpers import BF16, INT8, ints, poisoned, randn, refused, to_device
from mla_layer_cases import (
    SMALL,
    make_weights,
    projection,
    tables,
    to_nz,
    weights_on,
    with_gaps,
)

import attnkit
from attnkit import Cache, Projection, WeightLayout


def _scale(count=1):
    return torch.ones(count)


BAD_WEIGHTS = [
    ("float", "kv_down", lambda w: {"kv_down": w.kv_down.weight[:, :-1]}),
    ("float", "kv_down", lambda w: {"kv_down": w.kv_down.weight[:-1]}),
    ("float", "kv_down", lambda w: {"kv_down": w.kv_down.weight.half()}),
    ("float", "kv_down", lambda w: {"kv_down": Projection(to_nz(w.kv_down.weight)[1:], layout=WeightLayout.NZ)}),
    ("float", "kv_down", lambda w: {"kv_down": Projection(with_gaps(w.kv_down.weight), layout=WeightLayout.TILED)}),
    ("float", "kv_down.scale", lambda w: {"kv_down": replace(w.kv_down, scale=_scale(112))}),
    ("float", "q_up", lambda w: {"q_up": w.q_up.weight[:-2]}),
    ("float", "q_up.bias", lambda w: {"q_up": replace(w.q_up, bias=ints([0] * 144))}),
    ("float", "q_down", lambda w: {"q_down": projection(160, 320, "per-token", BF16)}),
    ("float", "k_up", lambda w: {"k_up": w.k_up.weight[..., :-1]}),
    ("float", "k_up", lambda w: {"k_up": w.k_up.weight.to(INT8)}),
    ("float", "q_norm", lambda w: {"q_norm": None}),
    ("float", "q_norm", lambda w: {"q_norm": w.kv_norm}),
    ("float", "input_norm", lambda w: {"input_norm_bias": _scale(320)}),
    ("float", "latent_epsilon", lambda w: {"latent_epsilon": float("nan")}),
    ("float", "hidden_scale", lambda w: {"hidden_scale": _scale()}),
    ("float", "pairing", lambda w: {"pairing": "halves"}),
    ("fp8", "q_up.scale", lambda w: {"q_up": replace(w.q_up, scale=w.q_up.scale[:1])}),
    ("per-token", "q_up.scale", lambda w: {"q_up": w.q_up.weight}),
    ("per-tensor", "hidden_scale", lambda w: {"hidden_scale": None}),
    ("per-tensor", "hidden_scale", lambda w: {"hidden_scale": _scale(2)}),
    ("per-tensor", "q_latent_scale", lambda w: {"q_latent_scale": None, "q_latent_offset": None}),
]
BAD_ARGUMENTS = [
    ("hidden", {"hidden": randn(2, 1, 320)}),
    ("hidden", {"hidden": torch.zeros(2, 320, dtype=INT8)}),
    ("weights", {"weights": {}}),
    ("sin", {"sin": None}),
    ("cos", {"cos": randn(2, 8)}),
    ("cache", {"cache": poisoned((2, 4, 1, 96), BF16)}),
    ("cache", {"cache": poisoned((2, 4, 2, 112), BF16)}),
    ("slots", {"slots": ints([0, 8])}),
    ("slots", {"slots": ints([0])}),
    ("out", {"out": poisoned((2, 3, 96), BF16)}),
    ("out_scale", {"out": poisoned((2, 3, 96), INT8), "out_rope": poisoned((2, 3, 16), BF16)}),
    ("out_rope", {"out_scale": _scale(3)}),
    ("q_latent", {"q_latent": poisoned((2, 96), BF16)}),
]


def refuse(backend, argument, weights, /, **changes):
    cos, sin = tables(2, 16, BF16)
    given = {"hidden": randn(2, 320), "cos": cos, "sin": sin, "cache": poisoned((2, 4, 1, 112), BF16)}
    given = {"weights": weights_on(weights, backend.device)} | to_device(
        given | {"slots": ints([0, 7])} | changes, backend.device
    )
    with refused(argument, untouched=[given["cache"]]):
        attnkit.mla_preprocess(**given, context=backend.context(check_values=True))


@pytest.mark.parametrize(("kind", "field", "change"), BAD_WEIGHTS)
def test_bad_weights(best_backend, kind, field, change):
    weights = make_weights(SMALL, kind)
    refuse(best_backend, f"weights.{field}", replace(weights, **change(weights)))


@pytest.mark.parametrize(("argument", "changes"), BAD_ARGUMENTS)
def test_bad_arguments(best_backend, argument, changes):
    refuse(best_backend, argument, make_weights(SMALL), **changes)


def test_bad_arguments_after_attention(best_backend):
    weights, context = weights_on(make_weights(SMALL), best_backend.device), best_backend.context(check_values=True)
    latents, cache, slots = to_device((randn(2, 3, 96), randn(2, 4, 1, 112), ints([0, 8])), best_backend.device)
    with refused("latents"):
        attnkit.mla_project_values(latents[:, :2], weights)
    with refused("weights.v_up", "required"):
        attnkit.mla_project_values(latents, replace(weights, v_up=None))
    with refused("slots"):
        attnkit.mla_expand(cache, slots, weights, context=context)
    with refused("cache"):
        attnkit.mla_expand(Cache(cache[..., :64]), slots[:1], weights)
    with refused("out.scale", "required"):
        attnkit.pack_projection(latents[0], torch.empty_like(latents[0], dtype=INT8))
    with refused("out", "tiles"):
        attnkit.pack_projection(latents[0], Projection(latents[1], layout=WeightLayout.TILED))
    with refused("dtype"):
        weights.pack(dtype=torch.int8)
