"""write_kv, write_mla and read_cache. Caches start poisoned and are compared whole, so a stray write shows."""

import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from helpers import BF16, FP8, FP16, FP32, INT8, bits, empty_cache, ints, poisoned, randn, refused, to_device

import attnkit
from attnkit import Cache, Format, Layout, reference

pytestmark = pytest.mark.emulated

PACKED_WIDTHS = {Format.FP8_V32: 576, Format.FP8_V4: 512, Format.FP8_INDEXER: 128}


def storage_bytes(tensor):
    """All the memory behind a view, gaps included."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).cpu()


def assert_same_bytes(actual, expected):
    for field in ("data", "rope", "scale"):
        if isinstance(tensor := getattr(expected, field), torch.Tensor):
            differing = (storage_bytes(getattr(actual, field)) != storage_bytes(tensor)).nonzero().flatten()
            assert len(differing) == 0, f"{field} differs in {len(differing)} bytes, first at {differing[:4].tolist()}"


def twin(cache, backend):
    return to_device(copy.deepcopy(cache), backend.device)


def write(backend, operator, *arguments, **context):
    operator(*to_device(arguments, backend.device), context=backend.context(**context))


def read(backend, cache, slots, **options):
    return attnkit.read_cache(cache, slots.to(backend.device), context=backend.context(), **options).cpu()


def some_slots(count, capacity, dtype=torch.int32):
    slots = torch.randperm(capacity)[:count]
    slots[1::4] = -1 - torch.arange(len(slots[1::4]))
    return slots.to(dtype)


def strided(rows, draw):
    """The same values as a slice of a wider tensor, or with a stride between channels, or as they are."""
    kind = draw.choice(["dense", "slice", "every other"])
    if kind == "dense":
        return rows
    wide = poisoned((*rows.shape[:-1], 2 * rows.shape[-1] + 1), rows.dtype)
    view = wide[..., 1 : 1 + rows.shape[-1]] if kind == "slice" else wide[..., 1::2]
    return view.copy_(rows)


def random_cache(draw, pages, page_size, heads, width, rope=0):
    dtype = draw.choice([BF16, FP16, FP32, INT8, INT8, FP8, FP8])
    scale = draw.choice([None, "tensor", "head", "channel", "token"]) if dtype.itemsize == 1 else None
    offset = scale in ("tensor", "head", "channel") and draw.random() < 0.4
    layout, rope_dtype = draw.choice(list(Layout)), draw.choice([BF16, FP16, FP32])
    return empty_cache(
        pages,
        page_size,
        heads,
        width,
        dtype,
        layout=layout,
        scale=scale,
        offset=offset,
        rope=rope,
        rope_dtype=rope_dtype,
    )


@pytest.mark.parametrize("seed", range(40))
def test_write_kv_and_read_cache_match_the_reference(backend, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    page_size, heads, tokens = draw.choice([1, 3, 16, 53]), draw.choice([1, 2, 5]), draw.choice([1, 7, 19])
    pages = tokens // page_size + 2
    widths = [draw.choice([1, 7, 40, 64, 128, 200, 576]) for _ in "kv"]
    expected = [random_cache(draw, pages, page_size, heads, width) for width in widths]
    caches = [twin(cache, backend) for cache in expected]
    rows = [strided(randn(tokens, heads, width, dtype=draw.choice([BF16, FP16, FP32])), draw) for width in widths]
    slots = some_slots(tokens, pages * page_size, draw.choice([torch.int32, torch.int64]))

    write(backend, attnkit.write_kv, *rows, *caches, slots)

    for cache, model, values in zip(caches, expected, rows, strict=True):
        reference.write_kv(values, None, model, None, slots)
        assert_same_bytes(cache, model)
        out = to_device(strided(poisoned(values.shape, FP32), draw), backend.device)
        np.testing.assert_allclose(
            read(backend, cache, slots, out=out), reference.read_cache(model, slots), rtol=2**-22, atol=0
        )


@pytest.mark.parametrize("seed", range(24))
def test_write_mla_divides_a_row_wherever_either_side_does(backend, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    width = draw.choice([96, 576])
    expected = random_cache(draw, 3, 5, 1, width, rope=draw.choice([0, 64, 32]))
    cache = twin(expected, backend)
    seam = width - draw.choice([0, 64, 64, 7])
    latent = strided(randn(9, seam, dtype=draw.choice([BF16, FP32])), draw)
    rope = strided(randn(9, 1, width - seam, dtype=draw.choice([BF16, FP16])), draw) if seam < width else None
    slots = some_slots(9, 15)

    write(backend, attnkit.write_mla, latent, rope, cache, slots)

    reference.write_mla(latent[:, None], rope, expected, slots)
    assert_same_bytes(cache, expected)
    decoded = read(backend, cache, slots, out=poisoned((9, 1, width), FP32).to(backend.device))
    np.testing.assert_allclose(decoded, reference.read_cache(expected, slots), rtol=2**-22, atol=0)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("page_size", [1, 2, 61])
@pytest.mark.parametrize("format", PACKED_WIDTHS)
def test_packed_formats_match_the_reference(backend, format, page_size, apart):
    width, pages = PACKED_WIDTHS[format], 12 // page_size + 2
    expected = empty_cache(pages, page_size, 1, width, format)
    cache = twin(expected, backend)
    rows = (torch.randn(12, 1, width) * 10 ** torch.linspace(-7, 4, 12)[:, None, None]).to(BF16)
    slots = some_slots(12, pages * page_size)

    write(backend, attnkit.write_mla, *((rows[..., :-64], rows[..., -64:]) if apart else (rows, None)), cache, slots)

    reference.write_mla(rows, None, expected, slots)
    assert_same_bytes(cache, expected)
    np.testing.assert_array_equal(read(backend, cache, slots), reference.read_cache(expected, slots))


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, INT8, FP8])
def test_rows_of_the_caches_own_type_are_copied_bit_for_bit(backend, dtype, layout):
    rows = torch.randint(0, 256, (16, 2, 64 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    signalling = {BF16: 0x7F81, FP16: 0x7C01, FP32: 0x7F800001, INT8: -128, FP8: -1}[dtype]
    rows.view(bits(rows).dtype)[0, 0, :2] = signalling
    scale = "channel" if dtype.itemsize == 1 else None
    cache = twin(empty_cache(1, 16, 2, 64, dtype, layout=layout, scale=scale), backend)

    write(backend, attnkit.write_kv, rows, None, cache, None, torch.arange(16))

    page = bits(cache.data)[0]
    by_slot = page if layout is Layout.BSND else page.movedim(-2, 0).reshape(16, 2, 64)
    assert torch.equal(by_slot, bits(rows))


def test_ready_made_codes_can_stand_beside_a_float_rotary_part(backend):
    cache = twin(empty_cache(1, 4, 1, 96, INT8, scale="tensor", rope=32), backend)
    codes, rope = torch.randint(-128, 128, (4, 1, 64), dtype=INT8), randn(4, 1, 32)
    write(backend, attnkit.write_mla, codes, rope, cache, torch.arange(4))
    assert torch.equal(cache.data[0].cpu(), codes)
    assert torch.equal(cache.rope[0].cpu(), rope)


@pytest.mark.parametrize("cache_heads", [1, 3])
def test_each_head_can_have_its_own_slots(backend, cache_heads):
    scale = torch.tensor([0.5, 0.25, 2.0])
    cache = twin(Cache(poisoned((5, 4, cache_heads, 8), INT8), scale=scale), backend)
    codes = torch.randint(0, 100, (4, 3, 8))
    slots = some_slots(12, 20).reshape(4, 3)

    write(backend, attnkit.write_kv, codes * scale[:, None], None, cache, None, slots)

    expected = poisoned((20, cache_heads, 8), INT8)
    for token, head in (slots >= 0).nonzero().tolist():
        expected[slots[token, head], head % cache_heads] = codes[token, head]
    assert torch.equal(cache.data.cpu().flatten(0, 1), expected)
    assert torch.equal(read(backend, cache, slots), codes * scale[:, None] * (slots >= 0)[..., None])


@pytest.mark.parametrize(("dtype", "half_step"), [(INT8, 0.37 / 2), (FP8, 0.37 * 2)])
def test_a_scale_of_0_37_survives_the_round_trip(backend, dtype, half_step):
    cache = twin(Cache(poisoned((1, 8, 2, 64), dtype), scale=0.37), backend)
    rows = (torch.rand(8, 2, 64) * 2 - 1) * 0.37 * 64
    write(backend, attnkit.write_kv, rows, None, cache, None, torch.arange(8))
    assert (read(backend, cache, torch.arange(8)) - rows).abs().max() <= half_step * 1.0001


def test_packed_scales_need_not_be_powers_of_two(backend):
    codes, scales, rope = randn(512, dtype=FP8), torch.tensor([0.75, 0.0123, 1, 3.3]), randn(64)
    data = torch.cat([part.view(torch.uint8) for part in (codes, scales, rope)]).reshape(1, 1, 1, 656)
    decoded = read(backend, twin(Cache(data, format=Format.FP8_V32), backend), ints([0]))
    assert torch.equal(decoded.flatten(), torch.cat([codes.float() * scales.repeat_interleave(128), rope.float()]))


@pytest.mark.parametrize("kind", [INT8, FP8, *PACKED_WIDTHS])
def test_zero_tokens_and_groups_do_not_divide_by_zero(backend, kind):
    width = PACKED_WIDTHS.get(kind, 256)
    cache = twin(empty_cache(1, 2, 1, width, kind, scale="token"), backend)
    rows = torch.zeros(2, 1, width)
    rows[1, 0, 128:] = 1
    write(backend, attnkit.write_kv, rows, None, cache, None, ints([0, 1]))
    torch.testing.assert_close(read(backend, cache, ints([0, 1])), rows, rtol=2**-22, atol=0)


def test_a_fixed_scale_of_zero_gives_zero_codes(backend):
    cache = twin(Cache(poisoned((1, 1, 2, 8), INT8), scale=torch.tensor([0.0, -0.5])), backend)
    write(backend, attnkit.write_kv, torch.ones(1, 2, 8), None, cache, None, ints([0]))
    assert cache.data.flatten().tolist() == [0] * 8 + [-2] * 8


def test_padding_slots_touch_nothing_and_read_as_zeros(backend):
    pool = poisoned((3, 2, 4, 2, 16), BF16).to(backend.device)
    qkv, slots = randn(3, 3, 2, 16), ints([5, -1, -1])
    write(backend, attnkit.write_kv, qkv[:, 1], qkv[:, 2], pool[:, 0], pool[:, 1], slots)
    expected = poisoned(pool.shape, BF16)
    expected[1, :, 1] = qkv[0, 1:]
    assert torch.equal(bits(pool), bits(expected))
    decoded = read(backend, pool[:, 0], slots)
    assert decoded.dtype == BF16
    assert torch.equal(decoded, torch.stack([qkv[0, 1], *torch.zeros(2, 2, 16, dtype=BF16)]))


@pytest.mark.parametrize("page", [29128, 58255])
def test_offsets_pass_32_bits(backend, page):
    cache = torch.empty(page + 1, 64, 576, dtype=BF16, device=backend.device)  # untouched pages are never mapped
    rows, slots = randn(2, 576), ints([page * 64, page * 64 + 63])
    write(backend, attnkit.write_mla, rows[:, :512], rows[:, 512:], cache, slots)
    assert torch.equal(cache[page, ::63].cpu(), rows)
    assert torch.equal(read(backend, cache, slots)[:, 0], rows)


def test_no_tokens_and_no_pages(backend):
    cache = torch.empty(0, 16, 2, 8, device=backend.device)
    for slots in (ints([]), ints([-1, -1])):
        write(backend, attnkit.write_kv, torch.ones(len(slots), 2, 8), None, cache, None, slots)
        assert torch.equal(read(backend, cache, slots), torch.zeros(len(slots), 2, 8))


@pytest.mark.parametrize("threads", [1, 7])
def test_more_tokens_than_a_grid_axis_holds(backend, threads):
    if backend.kind == "emulator":
        pytest.skip("65600 tokens take the emulator too long")
    tokens = 65600
    cache, rows, slots = poisoned((tokens // 16, 16, 1, 8), BF16), randn(tokens, 1, 8), torch.randperm(tokens)
    cache = cache.to(backend.device)
    write(backend, attnkit.write_kv, rows, None, cache, None, slots, threads=threads)
    assert torch.equal(cache.flatten(0, 1).cpu()[slots], rows)
    assert torch.equal(read(backend, cache, slots), rows)


@pytest.mark.parametrize("bad", [8, 2**31 - 1, 2**32 + 1])
def test_a_slot_beyond_the_cache_is_refused_or_skipped(backend, bad):
    pool = poisoned((4, 4, 1, 8), BF16).to(backend.device)
    arguments = (torch.ones(2, 1, 8), None, pool[1:3], None, torch.tensor([0, bad]))
    with refused("slots", f"is {bad} for token 1, but the cache has 8 slots", untouched=[pool]):
        write(backend, attnkit.write_kv, *arguments, check_values=True)
    with refused("slots"):
        attnkit.read_cache(pool[1:3], arguments[-1].to(backend.device), context=backend.context(check_values=True))
    if backend.is_cuda:
        write(backend, attnkit.write_kv, *arguments)
        assert (~pool.isnan()).any(-1).flatten().nonzero().tolist() == [[4]]
        assert read(backend, pool[1:3], arguments[-1]).sum((1, 2)).tolist() == [8, 0]


BAD_WRITES = [
    ("k", {"k": None}),
    ("k", {"k": randn(3, 2, 9)}),
    ("k", {"k": randn(4, 2, 8)}),
    ("k", {"k": randn(3, 8)}),
    ("k", {"k": torch.zeros(3, 2, 8, dtype=INT8)}),
    ("k", {"k": torch.zeros(3, 2, 8, dtype=INT8), "k_cache": empty_cache(2, 4, 2, 8, INT8, scale="token")}),
    ("v", {"v": None}),
    ("v", {"v": randn(3, 2, 8, dtype=torch.float64)}),
    ("v_cache", {"v_cache": None}),
    ("v_cache", {"v_cache": poisoned((3, 4, 2, 8), BF16)}),
    ("k_cache", {"k_cache": poisoned((1, 4, 2, 8), BF16).expand(2, 4, 2, 8)}),
    ("k_cache", {"k_cache": poisoned((2, 4, 2, 4097), BF16)}),
    ("k_cache", {"slots": ints([[0, 1, 2]] * 3)}),
    ("slots", {"slots": torch.zeros(3)}),
    ("slots", {"slots": ints([[[0]]] * 3)}),
    ("slots", {"slots": [0, 1, 2]}),
]


@pytest.mark.parametrize(("argument", "changes"), BAD_WRITES)
def test_bad_writes_are_refused_by_name(best_backend, argument, changes):
    caches = {name: poisoned((2, 4, 2, 8), BF16).to(best_backend.device) for name in ("k_cache", "v_cache")}
    given = {"k": randn(3, 2, 8), "v": randn(3, 2, 8), "slots": ints([0, 1, 2]), **caches, **changes}
    with refused(argument, untouched=caches.values()):
        attnkit.write_kv(**to_device(given, best_backend.device))


def test_bad_latent_rows_and_outputs_are_refused_by_name(best_backend):
    cache, slots = twin(empty_cache(1, 4, 1, 96, INT8, scale="tensor", rope=32), best_backend), ints([0])
    codes = torch.zeros(1, 96, dtype=INT8)
    for argument, latent, rope in [
        ("rope", randn(1, 64), randn(1, 31)),
        ("latent", randn(1, 64), None),
        ("latent", randn(1, 96), randn(1, 32)),
        ("latent", codes, None),
        ("rope", codes[:, :64], codes[:, 64:]),
    ]:
        with refused(argument, untouched=[cache.data, cache.rope]):
            write(best_backend, attnkit.write_mla, latent, rope, cache, slots)
    for out in (randn(1, 1, 95), codes):
        with refused("out"):
            read(best_backend, cache, slots, out=out.to(best_backend.device))
    with refused("cache.rope"):
        read(best_backend, dataclasses.replace(cache, rope=cache.rope[:, :2]), slots)


def test_numpy_arrays_work_and_read_only_ones_are_not_written():
    cache, rows = np.zeros((2, 4, 2, 8), "bfloat16"), np.arange(16, dtype=np.float32).reshape(1, 2, 8)
    attnkit.write_kv(rows, None, cache, None, np.array([5]))
    cache.flags.writeable = False
    with refused("k_cache", "read-only"):
        attnkit.write_kv(rows, None, cache, None, np.array([5]))
    np.testing.assert_array_equal(attnkit.read_cache(cache, np.array([5])), rows.astype("bfloat16"), strict=True)


def test_describing_a_write_names_its_kernel_and_writes_nothing(backend):
    cache = poisoned((1, 4, 1, 8), BF16).to(backend.device)
    arguments = to_device((randn(1, 1, 8), None, cache, None, ints([0])), backend.device)
    info = attnkit.describe(attnkit.write_kv, *arguments, context=backend.context())
    assert info.kernel.startswith(f"{backend.kernel_set}/")
    assert info.workspace_bytes == 0
    assert cache.isnan().all()
