"""Ascend's mla_preprocess, unpad, pad, la_preprocess and la."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import BF16, FP16, INT8, bits, ints, poisoned, randn, refused, to_device
from mla_layer_cases import Dims, Layer, assert_rows, to_nz, tolerance, weights_on

from attnkit import Pairing, reference
from attnkit.compat import ascend
from attnkit.reference._arrays import to_floats

emulated = pytest.mark.emulated
DIMS = Dims(200, 3, 40, 64, 16, 16, 16)  # both NZ matrices need padding
QUANT_MODES = {"per-tensor": "per_tensor_quant_asymm", "per-token": "per_token_quant_symm", "float": "no_quant"}
PAGES, PAGE_SIZE, SLOTS = 3, 4, [9, -1, 0, 6]
CKV_SCALE = 0.0390625


def arguments_of(case, kind, cache_mode, nz=False):
    """In vllm-ascend's order."""
    weights, dims, dtype = case.weights, case.dims, case.dtype
    first = [weights.kv_down, weights.q_down or weights.q_up]
    second = [weights.q_up] if weights.q_down else []

    def stacked(projections, field):
        if not projections or getattr(projections[0], field) is None:
            return None
        tensor = torch.cat([getattr(projection, field) for projection in projections])
        if field == "scale" and dtype == FP16:
            return tensor.view(torch.int32).long() & 0xFFFFFFFF | 1 << 46
        return to_nz(tensor, rows_multiple=16)[None] if nz and field == "weight" else tensor

    def cache(width, element):
        strip = 32 // element.itemsize
        strips = cache_mode.endswith("nzcache")
        return poisoned((PAGES, width // strip, PAGE_SIZE, strip) if strips else (PAGES, PAGE_SIZE, 1, width), element)

    element, apart = INT8 if cache_mode == "int8_nzcache" else dtype, cache_mode != "kvcache"
    width = dims.kv_rank + (0 if apart else dims.rotary)
    return {
        "hiddenState": case.hidden,
        "wdqkv": stacked(first, "weight"),
        "descale0": stacked(first, "scale"),
        "gamma1": weights.q_norm,
        "beta1": weights.q_norm_bias,
        "wuq": stacked(second, "weight"),
        "descale1": stacked(second, "scale"),
        "gamma2": weights.kv_norm,
        "cos": case.cos,
        "sin": case.sin,
        "wuk": to_nz(weights.k_up.weight) if nz else weights.k_up.weight,
        "kv_cache": cache(width, element),
        "kv_cache_rope": cache(dims.rotary, dtype) if apart else torch.empty(0),
        "slotmapping": ints(SLOTS),
        "quant_scale0": weights.hidden_scale,
        "quant_offset0": weights.hidden_offset,
        "bias0": stacked(first, "bias"),
        "quant_scale1": weights.q_latent_scale,
        "quant_offset1": weights.q_latent_offset,
        "bias1": stacked(second, "bias"),
        "ctkv_scale": torch.tensor([CKV_SCALE], dtype=dtype),
        "q_nope_scale": torch.tensor([30, 41, 57], dtype=dtype),
        "cache_mode": cache_mode,
        "quant_mode": QUANT_MODES[kind],
        "enable_inner_out": bool(second),
        "q_out0": poisoned((4, dims.heads, width), element),
        "kv_cache_out0": None,
        "q_out1": poisoned((4, dims.heads, dims.rotary), dtype) if apart else torch.empty(0),
        "kv_cache_out1": None,
        "inner_out": poisoned((4, dims.q_rank), dtype),
    }


def make_layer(kind, dtype=BF16, dims=DIMS, **options):
    case = Layer(dims, 4, kind, dtype, pairing=Pairing.HALVES, **options)
    case.weights = replace(case.weights, latent_epsilon=1e-6)
    return case


def by_slot(cache, cache_mode):
    return (cache.transpose(1, 2) if cache_mode.endswith("nzcache") else cache).reshape(PAGES * PAGE_SIZE, -1).cpu()


def check(case, cache_mode, results):
    q, cache, q_rope, rope_cache, inner = results
    expected, rank, written = case.expected(), case.dims.kv_rank, [0, 2, 3]
    first, second = tolerance(case.dtype, case.requantised), tolerance(case.dtype, case.integer)
    parts = [by_slot(part, cache_mode) for part in ((cache,) if cache_mode == "kvcache" else (cache, rope_cache))]
    for part in parts:
        assert (bits(part)[[slot for slot in range(len(part)) if slot not in SLOTS]] == -1).all()
    keys = np.hstack([to_floats(part[ints(SLOTS)[written]]) for part in parts])
    queries = to_floats(q) if cache_mode == "kvcache" else np.concatenate([to_floats(q), to_floats(q_rope)], axis=-1)
    if cache_mode == "int8_nzcache":  # the two scales point in opposite directions
        assert np.abs(keys[:, :rank] - (expected.keys[written, :rank] / CKV_SCALE).clip(-128, 127)).max() < 1.5
        assert_rows("q_out0", queries[..., :rank], expected.out[..., :rank] * [[30], [41], [57]], 0.04)
    else:
        assert_rows("kv_cache", keys[:, :rank], expected.keys[written, :rank], first)
        assert_rows("q_out0", queries[..., :rank], expected.out[..., :rank], second)
    assert_rows("kv_cache_rope", keys[:, rank:], expected.keys[written, rank:], first)
    assert_rows("q_out1", queries[..., rank:], expected.out[..., rank:], second)
    if expected.q_latent is not None:
        assert_rows("inner_out", inner, expected.q_latent, first)


@pytest.mark.parametrize("cache_mode", ["kvcache", "krope_ctkv", "int8_nzcache", "nzcache"])
@pytest.mark.parametrize(("dtype", "nz"), [(BF16, False), pytest.param(FP16, True, marks=emulated)], ids=str)
@pytest.mark.parametrize("kind", QUANT_MODES)
def test_every_mode(best_backend, kind, dtype, nz, cache_mode):
    case = make_layer(kind, dtype)
    given = to_device(arguments_of(case, kind, cache_mode, nz), best_backend.device)
    given |= {"kv_cache_out0": given["kv_cache"][:], "kv_cache_out1": given["kv_cache_rope"]}
    results = ascend.mla_preprocess(*given.values())
    assert results[0] is given["q_out0"] and results[1] is given["kv_cache"]
    check(case, cache_mode, results)


@pytest.mark.parametrize("kind", QUANT_MODES)
def test_no_query_latent_and_an_input_norm(best_backend, kind):
    case = make_layer(kind, dims=replace(DIMS, q_rank=0), input_norm=True)
    given = arguments_of(case, kind, "krope_ctkv", nz=True) | {"cache_mode": None, "input_epsilon": 0.1}
    given |= {"gamma0": case.weights.input_norm, "beta0": case.weights.input_norm_bias}
    check(case, "krope_ctkv", ascend.mla_preprocess(**to_device(given, best_backend.device)))


@pytest.mark.parametrize("cache_mode", ["kvcache", "krope_ctkv", "int8_nzcache", "nzcache"])
def test_caches_without_a_head_axis_and_angles_with_two(best_backend, cache_mode):
    case = make_layer("per-token")
    given = to_device(arguments_of(case, "per-token", cache_mode), best_backend.device)
    caches = {
        name: given[name].view(PAGES, PAGE_SIZE, -1) for name in ("kv_cache", "kv_cache_rope") if len(given[name])
    }
    changes = caches | {"kv_cache_out0": caches["kv_cache"], "kv_cache_out1": caches.get("kv_cache_rope")}
    changes |= {name: given[name][:, None, None] for name in ("cos", "sin")}
    changes |= {name: torch.empty(0) for name, value in given.items() if value is None and name not in changes}
    q, cache, q_rope, _, inner = ascend.mla_preprocess(**given | changes)
    assert cache is caches["kv_cache"]
    check(case, cache_mode, (q, given["kv_cache"], q_rope, given["kv_cache_rope"], inner))


def test_packed_weights_and_nz_bytes_under_a_plain_shape(best_backend):
    case = make_layer("per-token")
    given = to_device(arguments_of(case, "per-token", "nzcache"), best_backend.device)
    given["wdqkv"] = weights_on(case.weights, best_backend.device).pack()
    with refused("descale0"):
        ascend.mla_preprocess(**given)
    given |= dict.fromkeys(["descale0", "gamma1", "wuq", "descale1", "gamma2", "wuk"])
    with refused("latent_epsilon", "the MlaWeights has", untouched=[given["kv_cache"]]):
        ascend.mla_preprocess(**given, latent_epsilon=1e-5)
    q, _, *rest = ascend.mla_preprocess(**given | {"kv_cache": given["kv_cache"].view(PAGES, PAGE_SIZE, 1, -1)})
    check(case, "nzcache", (q, given["kv_cache"], *rest))


@pytest.mark.parametrize(
    ("argument", "change"),
    [
        ("quant_mode", "per_token_quant_asymm"),
        ("cache_mode", "paged"),
        ("descale0", None),
        ("descale1", torch.ones(3)),
        ("quant_scale0", None),
        ("quant_scale1", torch.empty(0)),
        ("ctkv_scale", None),
        ("q_nope_scale", None),
        ("wdqkv", torch.zeros(119, 200, dtype=INT8)),
        ("wdqkv", torch.zeros(120, 199, dtype=INT8)),
        ("wuq", torch.zeros(96, 40, dtype=BF16)),
        ("wuk", torch.zeros(3, 16, 63, dtype=BF16)),
        ("slotmapping", ints([0, 1, 2, 12])),
        ("kv_cache_out0", poisoned((3, 2, 4, 32), INT8)),
        ("kv_cache_out0", 0),
        ("q_out0", poisoned((4, 3, 64), BF16)),
        ("inner_out", None),
    ],
)
def test_bad_arguments(best_backend, argument, change):
    given = arguments_of(make_layer("per-tensor"), "per-tensor", "int8_nzcache") | {argument: change}
    given = to_device(given, best_backend.device)
    with refused(argument, untouched=[given["kv_cache"], given["kv_cache_rope"]]):
        ascend.mla_preprocess(**given, context=best_backend.context(check_values=True))


def test_a_joint_cache_needs_a_joint_query(best_backend):
    given = arguments_of(make_layer("float"), "float", "kvcache") | {"q_out0": poisoned((4, 3, DIMS.kv_rank), BF16)}
    with refused("q_out0", "whole rows"):
        ascend.mla_preprocess(**to_device(given, best_backend.device))


@emulated
def test_unpad_and_pad(best_backend):
    ids = ints([[11, 12, 9, 9], [21, 9, 9, 9], [31, 32, 33, 9]], torch.int64)
    given = ids, ints([[2], [5], [6]]), ints([[6]], torch.int64), ints([[2], [1], [3]]), randn(6, 5, dtype=FP16)
    ids, running, total, lens, states = to_device(given, best_backend.device)
    for optional in [(running, total), (None, None), (ints([]), ints([]))]:
        packed, before, offsets = ascend.unpad(ids, *optional, lens)
        assert packed.tolist() == [[11, 12, 21, 31, 32, 33] + [0] * 6]
        assert before.tolist() == [[0], [2], [5]] and before.dtype == offsets.dtype == torch.int32
        assert offsets.tolist() == [[0, 0, 2, 5, 5, 5] + [0] * 6]
    assert torch.equal(ascend.pad(states, offsets[:, :6], lens, ids), states[[1, 2, 5]])

    context = best_backend.context(check_values=True)
    with refused("cum_offsets_now"):
        ascend.unpad(ids, before, total, lens, context=context)
    with refused("token_num"):
        ascend.unpad(ids, running, total + 1, lens, context=context)
    with refused("seq_len"):
        ascend.unpad(ids, None, None, lens + 2, context=context)
    with refused("seq_len"):
        ascend.pad(states[:5], offsets, lens, ids, context=context)


def test_laser_attention_hides_the_padded_keys(best_backend):
    q, k, v = to_device((randn(2, 19, 4, 128), randn(2, 37, 2, 128), randn(2, 37, 2, 128)), best_backend.device)
    padded = ascend.la_preprocess(q, k, v, torch.tensor(32))
    assert [each.shape[2] for each in padded] == [32, 64, 64]
    lse, out = ascend.la(*padded, scale_value=0.1, head_num=4, pre_tokens=torch.tensor(64 - 37), atten_mask=q[:0])
    expected, expected_lse = reference.attention(q, k, v, scale=0.1, return_lse=True)
    assert out.shape == (2, 4, 32, 128) and out.dtype == lse.dtype == torch.float32
    assert_rows("out", out[:, :, :19].transpose(1, 2), expected, tolerance(FP16))
    np.testing.assert_allclose(to_floats(lse[:, :, :19].transpose(1, 2)), expected_lse, atol=1e-3)
    for argument, value in [("pre_tokens", 65), ("keep_prob", 0.5), ("input_layout", "BSND"), ("atten_mask", q)]:
        with refused(argument):
            ascend.la(*padded, **{argument: value})
    with refused("align_len"):
        ascend.la_preprocess(q, k, v, 0)
