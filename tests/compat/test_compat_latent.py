"""attnkit.compat.ascend.npu_multi_head_latent_attention."""

import math

import pytest
import torch
from compat_helpers import assert_close, atb_layout, call, paged, softmax_average
from helpers import BF16, FP16, FP32, INT8, ints, poisoned, randn, refused, shuffled_table, slots_of

from attnkit.compat.ascend import mla_preprocess, npu_multi_head_latent_attention

LENGTHS, PAGE_SIZE, SCALE = [37, 0, 3, 16], 16, 0.04


def latent_call(cache_mode=1, heads=8, q_lens=(1, 1, 1, 1), dtype=FP16):
    """The arguments, and each sequence's (latent, rotary) rows."""
    tokens, int8 = sum(q for q, length in zip(q_lens, LENGTHS, strict=True) if length), cache_mode == 2

    def latents(*shape):
        return torch.randint(-128, 128, shape, dtype=INT8) if int8 else randn(*shape, dtype=dtype)

    rows = [(latents(length, 1, 512), randn(length, 1, 64, dtype=dtype)) for length in LENGTHS]
    table, pages = shuffled_table(LENGTHS, PAGE_SIZE)
    layout = "BSND" if cache_mode == 1 else "NZ"
    ctkv, k_rope = (atb_layout(paged(part, table, pages, PAGE_SIZE), layout) for part in zip(*rows, strict=True))
    given = {"q_nope": latents(tokens, heads, 512), "q_rope": randn(tokens, heads, 64, dtype=dtype)}
    given |= {"ctkv": ctkv, "k_rope": k_rope, "block_tables": table, "context_lens": LENGTHS}
    given |= {"q_headnum": heads, "qk_scale": SCALE, "kv_headnum": 1, "cache_mode": cache_mode}
    if int8:
        given |= {"qk_descale": (1 + torch.rand(heads)) / 12000, "pv_descale": (1 + torch.rand(heads)) / 150}
    return given, rows


def expected_results(given, rows, q_lens, causal):
    heads, results = given["q_headnum"], []
    for b, (latent, rope) in enumerate(rows):
        masked = given.get("mask_use_status", [1] * 4)[b]
        for i in range(q_lens[b] if len(latent) else 0):
            t = len(results)
            dots = (
                given["q_nope"][t].double()
                @ latent[:, 0].double().T
                * given.get("qk_descale", torch.ones(heads))[:, None]
            )
            scores = SCALE * (dots + given["q_rope"][t].double() @ rope[:, 0].double().T)
            if masked and given.get("mask_type") in (1, "mask_type_spec"):
                scores += given["mask"][t, : len(latent)]
            if masked and causal:
                scores[:, len(latent) - q_lens[b] + i + 1 :] = -math.inf
            out, lse = softmax_average(scores, latent[:, 0])
            results.append((out * given.get("pv_descale", torch.ones(heads))[:, None], lse[:, None]))
    return (torch.stack(part) for part in zip(*results, strict=True))


@pytest.mark.parametrize("cache_mode", [1, pytest.param(2, marks=pytest.mark.emulated), 3])
@pytest.mark.parametrize(
    ("heads", "calc_type", "mask_type", "status"),
    [
        (16, 0, 0, None),
        (8, "calc_type_ring", "undefined", None),
        (8, 1, 0, None),
        (128, 1, 0, None),
        (8, "calc_type_spec", "mask_type_spec", None),
        (8, 3, "mask_type_free", None),
        (8, 3, 3, [0, 1, 1, 0]),
        (8, 3, 1, [1, 1, 0, 0]),
        (8, 2, 1, [1, 1, 0, 0]),
    ],
)
def test_matches_atbs_formulas(backend, cache_mode, heads, calc_type, mask_type, status):
    multi_token, dtype = calc_type in (1, 3, "calc_type_spec"), BF16 if cache_mode == 1 else FP16
    q_lens = [2, 2, 3, 1] if multi_token else [1] * 4
    given, rows = latent_call(cache_mode, heads, q_lens, dtype)
    given |= {"calc_type": calc_type, "mask_type": mask_type} | ({"qseqlen": q_lens} if multi_token else {})
    if mask_type in (1, "mask_type_spec"):
        given["mask"] = randn(len(given["q_nope"]), 40, dtype=dtype)
    elif mask_type == "mask_type_free":
        given["mask"] = poisoned((125 + 2 * 3, 128), dtype)
    if status:
        given["mask_use_status"] = status

    result = call(backend, npu_multi_head_latent_attention, **given)

    causal = mask_type in (3, "mask_type_free") or heads == 128 or cache_mode == 2
    out, lse = expected_results(given, rows, q_lens, causal)
    if calc_type in (2, 3, "calc_type_ring"):
        result, actual_lse = result
        assert actual_lse.dtype == (FP32 if cache_mode == 2 else dtype)
        assert_close(actual_lse, lse, dtype)
    assert result.dtype == dtype
    assert_close(result, out)


def test_nz_bytes_may_be_declared_as_bsnd_and_outputs_supplied(backend):
    given, rows = latent_call(cache_mode=2)
    given |= {"ctkv": given["ctkv"].view(-1, PAGE_SIZE, 1, 512), "k_rope": given["k_rope"].view(-1, PAGE_SIZE, 1, 64)}
    given |= {"cache_mode": "int8_nzcache", "context_lens": ints(LENGTHS)}
    output, lse = (poisoned((3, 8, width), FP16).to(backend.device) for width in (512, 1))

    result = call(backend, npu_multi_head_latent_attention, **given, return_lse=True, output=output, lse=lse)

    assert result[0] is output and result[1] is lse
    for actual, expected in zip(result, expected_results(given, rows, [1] * 4, False), strict=True):
        assert_close(actual, expected)


def test_caches_without_a_head_axis_and_empty_optional_inputs(best_backend):
    given, rows = latent_call()
    changes = {name: given[name][:, :, 0] for name in ("ctkv", "k_rope")} | {"qseqlen": [], "mask_use_status": []}
    changes |= dict.fromkeys(["mask", "qk_descale", "pv_descale", "lse", "workspace"], torch.empty(0))
    changes |= dict.fromkeys(["mask_type", "calc_type", "cache_mode"])
    out = call(best_backend, npu_multi_head_latent_attention, **given | changes)
    expected, _ = expected_results(given, rows, [1] * 4, False)
    assert_close(out, expected)


@pytest.mark.emulated
def test_the_int8_nz_output_of_mla_preprocess_feeds_it(backend):
    lengths, heads, hidden, q_rank = [21, 9], 8, 128, 64
    table, pages = shuffled_table(lengths, PAGE_SIZE)
    slots, tokens = slots_of(table, lengths, PAGE_SIZE).int(), sum(lengths)
    angles = torch.rand(tokens, 32).repeat(1, 2) * 6
    layer = {"hiddenState": randn(tokens, hidden), "cos": angles.cos().to(BF16), "sin": angles.sin().to(BF16)}
    layer |= {"wdqkv": randn(576 + q_rank, hidden) / hidden**0.5, "wuq": randn(heads * 192, q_rank) / q_rank**0.5}
    layer |= {"wuk": randn(heads, 128, 512) / 512**0.5, "gamma1": 1 + randn(q_rank) / 8, "gamma2": 1 + randn(512) / 8}
    layer |= {"descale0": None, "descale1": None, "beta1": None, "slotmapping": slots, "quant_mode": "no_quant"}

    def attend(cache_mode, dtype, scales, descales):
        layout = "NZ" if dtype == INT8 else "BSND"
        ctkv, k_rope = (
            atb_layout(poisoned((pages, PAGE_SIZE, 1, width), kind), layout).to(backend.device)
            for width, kind in ((512, dtype), (64, BF16))
        )
        outputs = {"q_out0": poisoned((tokens, heads, 512), dtype), "q_out1": poisoned((tokens, heads, 64), BF16)}
        caches = {"kv_cache": ctkv, "kv_cache_rope": k_rope, "cache_mode": cache_mode}
        q_nope, _, q_rope, _, _ = call(backend, mla_preprocess, **layer, **caches, **outputs, **scales)
        arguments = (q_nope, q_rope, ctkv, k_rope, table, lengths, heads, 192**-0.5, 1)
        modes = {"qseqlen": lengths, "calc_type": 1, "mask_type": 3, "cache_mode": cache_mode}
        return call(backend, npu_multi_head_latent_attention, *arguments, **modes, **descales).cpu(), q_nope, ctkv

    exact, q_nope, ctkv = attend("krope_ctkv", BF16, {}, {})
    ctkv_scale, q_nope_scale = ctkv.nan_to_num().abs().max()[None] / 127, 127 / q_nope.abs().amax((0, 2))
    descales = {"qk_descale": ctkv_scale.float() / q_nope_scale.float(), "pv_descale": ctkv_scale.float().repeat(heads)}
    quantised, _, _ = attend("int8_nzcache", INT8, {"ctkv_scale": ctkv_scale, "q_nope_scale": q_nope_scale}, descales)

    errors = (quantised.double() - exact.double()).norm(dim=-1) / exact.double().norm(dim=-1)
    assert errors.max() < 0.03  # the figure in docs/ascend.md


@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        ("cache_mode", {"cache_mode": "kvcache"}),
        ("calc_type", {"calc_type": 4}),
        ("qseqlen", {"calc_type": 1}),
        ("qseqlen", {"calc_type": 1, "qseqlen": [1, 1]}),
        ("context_lens", {"calc_type": 1, "qseqlen": [0, 0, 4, 0]}),
        ("mask", {"mask_type": 1}),
        ("mask", {"mask_type": 2, "mask": randn(4, 127, 128)}),
        ("qk_descale", {"cache_mode": 2}),
        ("qk_descale", {"qk_descale": torch.ones(8)}),
        ("q_headnum", {"q_headnum": 16}),
        ("q_nope", {"context_lens": [1, 1, 1, 1]}),
        ("q_rope", {"q_rope": randn(3, 4, 64, dtype=FP16)}),
        ("ctkv", {"ctkv": randn(7, 16, 1, 512)}),
        ("k_rope", {"k_rope": randn(2, 16, 1, 64, dtype=FP16)}),
        ("ctkv", {"cache_mode": 3, "ctkv": randn(7, 16, 1, 1024, dtype=FP16)[..., :512]}),
        ("block_tables", {"context_lens": [49, 0, 3, 16]}),
        ("qk_scale", {"qk_scale": math.nan}),
        ("output", {"output": randn(3, 8, 512)}),
        ("lse", {"calc_type": 2, "lse": torch.zeros(3, 8)}),
    ],
)
def test_errors_use_torch_npus_names(best_backend, argument, changes):
    with refused(argument, "^npu_multi_head_latent_attention: "):
        call(best_backend, npu_multi_head_latent_attention, **latent_call()[0] | changes, check_values=True)
