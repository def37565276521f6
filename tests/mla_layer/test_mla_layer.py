"""mla_preprocess, mla_project_values, mla_expand and packed weights, against the reference."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import BF16, FP8, FP16, FP32, INT8, bits, empty_cache, ints, poisoned, randn, refused, to_device
from mla_layer_cases import (
    KINDS,
    LATENT_576,
    MODELS,
    ODD,
    SMALL,
    Dims,
    Layer,
    assert_rows,
    make_weights,
    map_projections,
    projection,
    stored_as,
    to_nz,
    tolerance,
    weights_on,
    with_gaps,
)

import attnkit
from attnkit import Format, Layout, Pairing, Projection, WeightLayout, reference
from attnkit.reference._arrays import to_floats
from attnkit.reference._preprocess import codes_of

emulated = pytest.mark.emulated
layer = functools.lru_cache(maxsize=1)(Layer)


def need(backend, dtype):
    if dtype == FP32 and backend.is_cuda:
        pytest.skip("float32 runs only on the CPU")


@pytest.mark.parametrize("storage", ["plain", "nz", "packed", "transposed", "gaps"])
@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=emulated), FP16, FP32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_weights_of_every_type_and_layout(backend, kind, dtype, storage):
    need(backend, dtype)
    layer(SMALL, 7, kind, dtype).check(backend, storage)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 6, 33, 64, 65, 128, 129, 401])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_token_counts(backend, kind, dtype, tokens):
    layer(SMALL, tokens, kind, dtype).check(backend, "packed")


@emulated
@pytest.mark.parametrize("tokens", [33, 70, 131])
@pytest.mark.parametrize("kind", KINDS)
def test_several_tiles_of_tokens(backend, kind, tokens):
    layer(replace(SMALL, heads=2), tokens, kind, FP16, bias=True).check(backend)


@emulated
@pytest.mark.parametrize("tokens", [3, 41, 261])
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("float", BF16, {"pairing": Pairing.HALVES}),
        ("float", FP16, {"bias": True}),
        ("per-token", BF16, {"bias": True}),
        ("per-tensor", FP16, {"pairing": Pairing.HALVES}),
    ],
    ids=str,
)
def test_heads_of_deepseeks_widths(backend, kind, dtype, options, tokens):
    """Hopper keeps such a head's queries in registers between its two products."""
    layer(Dims(272, 4, 80, 200, 128, 64, 8), tokens, kind, dtype, **options).check(backend, "packed")


@emulated
@pytest.mark.parametrize("strip", [32, 256])
@pytest.mark.parametrize("kind", ["float", "per-token", "fp8"])
def test_strips_wider_than_a_kernels_step(backend, kind, strip):
    case = Layer(Dims(512, 2, 256, 256, 16, 16, 8), 3, kind)
    case.weights = map_projections(
        case.weights, lambda p: replace(p, weight=to_nz(p.weight, strip), layout=WeightLayout.NZ)
    )
    case.check(backend)


@emulated
def test_more_tiles_of_rows_than_multiprocessors(backend):
    heads = 12 if backend.kind == "emulator" else 200
    layer(Dims(32, heads, 80, 16, 128, 64, 8), 130).check(backend, "packed")


@emulated
@pytest.mark.parametrize("storage", ["plain", "nz", "packed"])
@pytest.mark.parametrize("q_rank", [37, 0])
@pytest.mark.parametrize("kind", KINDS)
def test_odd_sizes_with_biases_and_an_input_norm(backend, kind, q_rank, storage):
    options = {"bias": True, "input_norm": True, "pairing": Pairing.HALVES}
    layer(replace(ODD, q_rank=q_rank), 9, kind, BF16, **options).check(backend, storage)


@emulated
@pytest.mark.parametrize("kind", KINDS)
def test_heads_that_start_inside_a_tile(backend, kind):
    layer(Dims(64, 8, 0, 26, 12, 6, 8), 3, kind).check(backend, "packed")


@emulated
@pytest.mark.parametrize("dims", [Dims(1, 1, 1, 1, 1, 0, 1), Dims(32, 1, 16, 272, 272, 64, 8)], ids=["least", "wide"])
def test_extreme_heads(backend, dims):
    layer(dims, 2, input_norm=True).check(backend)


@pytest.mark.parametrize("kind", ["float", "per-token"])
@pytest.mark.parametrize("model", MODELS)
def test_models(best_backend, model, kind):
    dims = MODELS[model]
    if not best_backend.is_cuda:  # the heads are independent, and the reference is slow
        dims = replace(dims, heads=3)
    Layer(dims, 5, kind).check(best_backend, "packed")


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_prefill(best_backend, kind):
    Layer(replace(MODELS["glm-4.7-flash"], hidden=512, heads=3), 600, kind, pairing=Pairing.HALVES).check(best_backend)


@emulated
@pytest.mark.parametrize("storage", ["plain", "packed"])
@pytest.mark.parametrize("kind", ["per-token", "per-tensor"])
def test_the_second_integer_stage_is_exact(backend, kind, storage):
    """With equal latent channels the norm is exactly its gain, so nothing before q_up can move a code."""
    case = Layer(SMALL, 3, kind, BF16)
    down = case.weights.q_down
    same_rows = {name: getattr(down, name) for name in ("weight", "scale", "bias") if getattr(down, name) is not None}
    down = Projection(**{name: rows[:1].expand_as(rows).contiguous() for name, rows in same_rows.items()})
    case.weights = replace(case.weights, q_down=down, latent_epsilon=0)
    assert_rows("out", case.run(backend, storage)[0], case.expected().out, tolerance(BF16))


@emulated
@pytest.mark.parametrize("storage", ["plain", "packed"])
def test_integer_sums_neither_saturate_nor_skip_float16(backend, storage):
    hidden = torch.tensor([[-1e4] * 64, [1e4] * 64, [12.5625] + [0] * 63, [0.3125] + [0] * 63, [torch.nan] * 64])
    codes = torch.full((32, 64), -128, dtype=INT8)
    codes[1::2] = 127
    weights = replace(
        make_weights(Dims(64, 1, 0, 16, 16, 16, 16), "per-tensor", FP16),
        kv_down=Projection(codes, scale=torch.full((32,), 2.0**-7)),
        hidden_scale=torch.tensor([0.124975]),  # 12.5625 becomes 100.52, which float16 rounds to a tie
        hidden_offset=None,
    )
    cache, slots = to_device((poisoned((1, 5, 1, 32), FP16), torch.arange(5)), backend.device)
    weights = stored_as(weights, storage, backend.device)
    attnkit.mla_preprocess(
        hidden.to(backend.device, FP16), weights, None, None, cache, slots, context=backend.context()
    )
    sums = torch.tensor([-128 * 64, 127 * 64, 100, 2, 0])[:, None] * torch.tensor([-128] * 8 + [127] * 8)
    assert torch.equal(cache[0, :, 0, 16:].cpu(), (sums / 128).to(FP16))


@emulated
@pytest.mark.parametrize("tokens", [1, 7])
def test_long_integer_sums_of_the_largest_codes_do_not_overflow(backend, tokens):
    width = 2048
    weights = replace(
        make_weights(Dims(width, 1, 0, 16, 16, 16, 16), "per-tensor", FP16),
        kv_down=Projection(torch.full((32, width), -128, dtype=INT8), scale=torch.full((32,), 2.0**-14)),
        hidden_scale=torch.tensor([1.0]),
        hidden_offset=None,
    )
    hidden = torch.full((tokens, width), -128.0, dtype=FP16, device=backend.device)
    cache, slots = to_device((poisoned((1, tokens, 1, 32), FP16), torch.arange(tokens)), backend.device)
    weights = stored_as(weights, "packed", backend.device)
    attnkit.mla_preprocess(hidden, weights, None, None, cache, slots, context=backend.context())
    assert (cache[0, :, 0, 16:] == width).all()


@pytest.mark.parametrize("epsilon", [0, 1e-6])
@pytest.mark.parametrize("kind", KINDS)
def test_a_token_of_zeros_gives_zeros(backend, kind, epsilon):
    case = Layer(SMALL, 3, kind)
    case.hidden[1] = 0
    case.weights = replace(case.weights, latent_epsilon=epsilon)
    for result in case.run(backend):
        assert not result[1].any()
        assert result[0].isfinite().all() and result[0].any()


@emulated
@pytest.mark.parametrize("kind", ["float", "fp8"])
def test_nan_stays_in_its_token(backend, kind):
    case = Layer(ODD, 4, kind)
    case.hidden[2, -1] = torch.nan
    for result in case.run(backend):
        assert result[2].isnan().all()
        assert result[[0, 1, 3]].isfinite().all()


CACHES = {
    "together": {},
    "apart": {"rope": 64},
    "nz": {"layout": Layout.NZ, "rope": 64},
    "int8-nz": {"dtype": INT8, "layout": Layout.NZ, "scale": "tensor", "rope": 64},
    "int8-offset": {"dtype": INT8, "scale": "channel", "offset": True},
    "int8-token": {"dtype": INT8, "scale": "token", "rope": 64},
    "fp8": {"dtype": FP8, "scale": "tensor"},
    "fp8-v32": {"dtype": Format.FP8_V32},
}


@emulated
@pytest.mark.parametrize("name", CACHES)
def test_cache_formats_and_skipped_slots(backend, name):
    case, slots = Layer(LATENT_576, 5), ints([5, -1, 0, -(2**31), 11])
    host = empty_cache(3, 4, 1, 576, **CACHES[name])
    cache = to_device(
        replace(host, **{k: v.clone() for k, v in vars(host).items() if torch.is_tensor(v)}), backend.device
    )
    untouched = [bits(part) for part in (host.data, host.rope) if part is not None]
    arguments = to_device((case.cos, case.sin, cache, slots), backend.device)
    weights = weights_on(case.weights, backend.device)
    out = attnkit.mla_preprocess(case.hidden.to(backend.device), weights, *arguments, context=backend.context())

    expected = reference.mla_preprocess(case.hidden, case.weights, case.cos, case.sin, host, slots)
    assert_rows("out", out, expected.out, tolerance(BF16))
    assert_rows("rows", reference.read_cache(cache, slots), reference.read_cache(host, slots), 2 * tolerance(BF16))
    for ours, theirs, before in zip((cache.data, cache.rope), (host.data, host.rope), untouched, strict=False):
        by_slot = (0, 3) if host.layout is Layout.NZ else (0, 1)
        changed, written = (
            (bits(part) != before).movedim(by_slot, (0, 1)).flatten(2).any(2) for part in (ours, theirs)
        )
        assert torch.equal(changed, written)


@emulated
@pytest.mark.parametrize("dims", [SMALL, ODD], ids=["aligned", "odd"])
def test_int8_queries_and_strided_arguments(backend, dims):
    case = Layer(dims, 6)
    scale = (20 + 40 * torch.rand(dims.heads)).to(BF16)
    cache = poisoned((2, 2, 3, 1, dims.kv_rank + dims.rotary), BF16)
    rope = with_gaps(poisoned((6, dims.heads, dims.rotary), BF16))
    given = (
        with_gaps(case.hidden),
        with_gaps(case.cos),
        case.sin.float(),
        cache,
        with_gaps(torch.arange(6)),
        scale,
        rope,
    )
    hidden, cos, sin, cache, slots, out_scale, rope = to_device(given, backend.device)
    options = {"out_rope": rope, "out_scale": out_scale, "context": backend.context()}
    out = attnkit.mla_preprocess(
        hidden, weights_on(case.weights, backend.device), cos, sin, cache[:, 0], slots, **options
    )

    expected = reference.mla_preprocess(case.hidden, case.weights, case.cos, case.sin, None, None, out_scale=scale)
    steps = np.abs(to_floats(out) - expected.out[..., : dims.kv_rank])
    assert out.dtype == INT8 and steps.max() <= 1 and steps.mean() < 0.1
    assert_rows("out_rope", rope, expected.out[..., dims.kv_rank :], tolerance(BF16))
    assert_rows("keys", cache[:, 0].flatten(0, 2), expected.keys, tolerance(BF16))
    assert cache[:, 1].isnan().all()


@emulated
def test_no_tokens(backend):
    out, keys, _ = Layer(SMALL, 0).run(backend)
    assert out.shape == (0, 3, 112) and keys.numel() == 0


def test_slots_past_32_bits(backend):
    case, pages = Layer(LATENT_576, 2), 58300
    cache = torch.empty(pages, 64, 1, 576, dtype=BF16, device=backend.device)  # on the host, mapped lazily
    hidden, cos, sin, slots = to_device(
        (case.hidden, case.cos, case.sin, ints([pages * 64 - 1, 58255 * 64])), cache.device
    )
    weights = weights_on(case.weights, backend.device)
    attnkit.mla_preprocess(hidden, weights, cos, sin, cache, slots, context=backend.context())
    rows = cache.flatten(0, 2)[slots.long()]
    assert_rows("keys", rows, case.expected().keys, tolerance(BF16))
    k, _ = attnkit.mla_expand(cache, slots, weights, context=backend.context())
    assert torch.equal(k[:, 1, 16:], rows[:, 512:])


def test_65536_tokens(best_backend):
    Layer(Dims(16, 1, 16, 16, 16, 8, 16), 65537).check(best_backend)


@pytest.mark.parametrize("kind", KINDS)
def test_bits_depend_on_neither_batch_nor_threads_nor_packing(backend, kind):
    if backend.is_cuda:
        pytest.skip("on CUDA, the batch size picks the tiles and the splits")
    case = layer(SMALL, 100, kind)
    alone = case.run(backend, tokens=slice(1), threads=1)
    many_threads = [(1, 16, "packed"), (3, 16, "plain"), (40, 16, "packed")]  # these cut the work finer
    for tokens, threads, storage in [
        (1, 1, "packed"),
        (8, 7, "nz"),
        *many_threads,
        *((n, 2, "packed") for n in (2, 6, 20, 100)),
    ]:
        for one, many in zip(alone, case.run(backend, storage, slice(tokens), threads=threads), strict=True):
            assert torch.equal(bits(one), bits(many[:1]))


@pytest.mark.parametrize(
    ("dtype", "magnitude"), [(BF16, 1), (FP16, 1), (FP32, 1), (FP32, 2.0**-130)], ids=["bf16", "fp16", "fp32", "tiny"]
)
@pytest.mark.parametrize("storage", ["plain", "packed"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_small_batch_has_the_bits_of_a_large_one(backend, kind, storage, dtype, magnitude):
    """Every count up to six has a kernel of its own. Tiny sums show a scale that one of them applies elsewhere."""
    if backend.is_cuda:
        pytest.skip("on CUDA, the batch size picks the tiles and the splits")
    case = Layer(SMALL, 30, kind, dtype)
    case.hidden *= magnitude
    large = case.run(backend, "gaps")
    for tokens in range(1, 8):
        for many, few in zip(large, case.run(backend, storage, slice(tokens)), strict=True):
            assert torch.equal(bits(few), bits(many[:tokens]))


@emulated
@pytest.mark.parametrize("kind", ["float", "per-token"])
def test_a_workspace_of_exactly_the_stated_size(backend, kind):
    case = Layer(ODD, 5, kind)
    cache = poisoned((2, 4, 1, 33), BF16)
    hidden, *rest = to_device((case.hidden, case.cos, case.sin, cache, torch.arange(5)), backend.device)
    arguments = hidden, weights_on(case.weights, backend.device), *rest
    size = attnkit.describe(attnkit.mla_preprocess, *arguments, context=backend.context()).workspace_bytes
    memory = poisoned((size + 4097,), torch.uint8).to(backend.device)
    out = attnkit.mla_preprocess(*arguments, context=backend.context(workspace=memory[1 : size + 1]))
    assert torch.equal(out, attnkit.mla_preprocess(*arguments, context=backend.context()))
    assert memory[0] == 255 and (memory[size + 1 :] == 255).all()
    with refused("workspace"):
        attnkit.mla_preprocess(*arguments, context=backend.context(workspace=memory[: size - 1]))


@emulated
@pytest.mark.parametrize("storage", ["plain", "nz", "packed"])
@pytest.mark.parametrize(
    ("dims", "tokens", "dtype"), [(SMALL, 1, BF16), (SMALL, 131, FP16), (ODD, 35, BF16), (ODD, 4, FP32)]
)
def test_project_values(backend, dims, tokens, dtype, storage):
    need(backend, dtype)
    weights = make_weights(dims, dtype=dtype)
    latents = randn(tokens, dims.heads, dims.kv_rank + 8, dtype=dtype)[..., : dims.kv_rank]
    stored = stored_as(weights, storage, backend.device)
    out = attnkit.mla_project_values(to_device(latents, backend.device), stored, context=backend.context())
    assert_rows("out", out, reference.mla_project_values(latents, weights), tolerance(dtype))


@emulated
@pytest.mark.parametrize("storage", ["plain", "nz", "packed"])
@pytest.mark.parametrize(
    ("dims", "tokens", "cache"),
    [(SMALL, 140, {}), (ODD, 7, {}), (LATENT_576, 9, CACHES["fp8-v32"]), (LATENT_576, 9, CACHES["int8-nz"])],
)
def test_expand(backend, dims, tokens, cache, storage):
    weights, width = make_weights(dims), dims.kv_rank + dims.rotary
    cache, slots = empty_cache(tokens // 4 + 2, 4, 1, width, **cache), torch.randperm(tokens) + 1
    reference.write_mla(randn(tokens, width), None, cache, slots)
    slots[3] = -1
    stored = stored_as(weights, storage, backend.device)
    k, v = attnkit.mla_expand(*to_device((cache, slots), backend.device), stored, context=backend.context())
    for name, actual, expected in zip("kv", (k, v), reference.mla_expand(cache, slots, weights), strict=True):
        assert_rows(name, actual, expected, tolerance(BF16))
    assert not k[3].any() and not v[3].any()


@emulated
def test_bad_slots_on_a_gpu_are_skipped(backend):
    if not backend.is_cuda:
        pytest.skip("the CPU refuses them")
    case, pool = Layer(SMALL, 3), poisoned((3, 4, 1, 112), BF16)
    given = case.hidden, case.cos, case.sin, pool, ints([4, 2**40, 2**31 - 1], torch.int64)
    hidden, cos, sin, pool, slots = to_device(given, backend.device)
    weights = weights_on(case.weights, backend.device)
    out = attnkit.mla_preprocess(hidden, weights, cos, sin, pool[1:2], slots, context=backend.context())
    assert pool.isnan().all() and out.isfinite().all()
    assert not attnkit.mla_expand(pool[1:2], slots, weights, context=backend.context())[0].any()


@emulated
@pytest.mark.parametrize("source", ["float", "fp8"])
def test_packing_quantises_row_by_row(backend, source):
    given = projection(48, 200, source, BF16)
    given.weight.view(INT8)[5] = 0
    real = to_floats(given.weight) * (1 if given.scale is None else to_floats(given.scale).repeat(128, 1)[:, :200])
    codes, scale = to_device((poisoned((48, 200), INT8), poisoned((48,), FP32)), backend.device)
    packed = Projection(codes, layout=WeightLayout.TILED, scale=scale)
    attnkit.pack_projection(replace(given, **to_device(vars(given), backend.device)), packed, context=backend.context())
    steps = to_floats(scale)[:, None]
    np.testing.assert_allclose(steps[:, 0], np.abs(real).max(1) / 127, rtol=1e-6)
    assert (np.abs(codes_of(packed, 200) * steps - real) <= 0.5001 * steps).all()


def test_packing_padded_nz_weights(best_backend):
    case = Layer(ODD, 3)
    nz = stored_as(case.weights, "nz", best_backend.device)
    packed = nz.pack(hidden_width=ODD.hidden)
    assert torch.equal(packed.kv_down.weight.cpu(), case.weights.kv_down.weight)
    assert torch.equal(packed.q_up.weight.cpu(), case.weights.q_up.weight)
    assert torch.equal(packed.k_up.weight.cpu(), case.weights.k_up.weight)


def test_the_kernels_name_tells_of_a_slow_layout(best_backend):
    case = Layer(SMALL, 1)
    rest = to_device((case.cos, case.sin, poisoned((1, 1, 1, 112), BF16), ints([0])), best_backend.device)
    for storage, kernel in [
        ("plain", "mla_preprocess"),
        ("nz", "mla_preprocess"),
        ("gaps", "mla_preprocess_unaligned"),
    ]:
        weights = stored_as(case.weights, storage, best_backend.device)
        info = attnkit.describe(attnkit.mla_preprocess, case.hidden.to(best_backend.device), weights, *rest)
        assert info.kernel == f"{best_backend.kernel_set}/{kernel}"
