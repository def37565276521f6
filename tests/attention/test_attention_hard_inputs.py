"""Inputs on which widely used attention libraries have given wrong results."""

import ctypes
import dataclasses
import math
import mmap
from functools import partial

import pytest
import torch
from attention_cases import SINKS, Case, Recipe, for_each, gqa, mla, same_bits, sparse, uniform
from helpers import BF16, FP8, FP16, FP32, INT8, ints, offsets, poisoned, randn, to_device

import attnkit
from attnkit import Cache, Format, IndexMode, KeyStream, reference

Gqa, Mla, Sparse = (partial(Recipe, builder, emulated=True) for builder in (gqa, mla, sparse))
V4, V32 = {"dtype": Format.FP8_V4}, {"dtype": Format.FP8_V32}
INT32_MAX = 2**31 - 1


def small_inputs():
    # In every case, slot 0, the slots after the last key and the outputs hold NaN, and spare table entries are -1.
    yield "nan-after-the-last-key", Gqa([13], page_size=4)
    yield "nan-codes-and-scales", Gqa([13], page_size=4, cache={"dtype": FP8, "scale": "token"})
    yield "nan-after-the-last-key-mla", Mla([13], page_size=4)
    yield "nan-codes-and-scales-v32", Mla([13], page_size=4, cache=V32)
    yield "nan-codes-and-scales-v4", Sparse({"kv_lens": [13], "page_size": 4, "cache": V4})
    yield "empty-requests", Gqa([0, 5, 0])
    yield "empty-requests-with-sinks", Mla([0, 5, 0], sinks=SINKS)
    yield "empty-requests-sparse", Sparse({"kv_lens": [0, 5, 0]}, {"kv_lens": [0, 0, 2], "topk": 4})
    yield "empty-dense-keys", Gqa([0, 0], addressing="dense")
    yield "empty-ragged-keys", Gqa([0, 0], addressing="ragged")
    yield "no-queries", Gqa([4, 5], [0, 0])
    yield "no-queries-batched", Gqa([4, 5], [0, 0], form="batched")
    yield "only-padding", Gqa([4, 5], [0, 0], form="padded")
    yield "negative-visible-length", Gqa([10, 7, 12, 0], [2] * 4, causal=True)
    yield "negative-visible-length-mla", Mla([10, 7, 12, 0], [2] * 4, causal=True, form="batched")
    yield "more-queries-than-keys", Gqa([1], [4], causal=True)
    yield "more-queries-than-keys-prefill", Gqa([3], [150], causal=True, emulated=False)
    yield "more-queries-than-keys-sparse", Sparse({"kv_lens": [1], "ratio": 2, "causal": True}, None, [4])
    yield "early-exit", Gqa([5, 0, 7], [3, 1, 2])
    yield "early-exit-mla", Mla([5, 0, 7], [3, 1, 2])
    yield "early-exit-sparse", Sparse({"kv_lens": [5, 0, 7], "topk": 8}, None, [3, 1, 2])
    for group in (1, 3, 5, 6, 7, 16):
        yield f"group-of-{group}", Gqa([40, 21], [1, 3], heads=2 * group, causal=True, emulated=group == 7)
    for heads in (20, 40):
        yield f"{heads}-mla-heads", Mla([40, 21], [1, 3], heads=heads, causal=True, emulated=False)


@for_each(dict(small_inputs()))
def test_small_input(recipe, backend):
    recipe.build().check(backend)


@pytest.mark.emulated
def test_a_cache_of_no_pages(backend):
    q, cache, table, lengths = randn(3, 4, 576), randn(0, 64, 1, 576), ints([[], [], []]), ints([0, 0, 0])
    keys = {"page_table": table, "kv_lens": lengths}
    for operator, arguments, width in (
        (attnkit.paged_attention, {"k_cache": cache, "v_cache": cache, **keys}, 576),
        (attnkit.mla_attention, {"cache": cache, **keys}, 512),
        (attnkit.sparse_mla_attention, {"kv": KeyStream(cache, **keys)}, 512),
        (
            attnkit.sparse_mla_attention,
            {"kv": KeyStream(cache, indices=ints([[0]] * 3), index_mode=IndexMode.PHYSICAL)},
            512,
        ),
    ):
        out, lse, _ = Case(operator, {"q": q, "scale": 1, **arguments}, width, BF16).run(backend)
        assert (out == 0).all() and (lse == -math.inf).all()


@pytest.mark.emulated
def test_no_requests(backend):
    cache = randn(2, 16, 2, 64)
    arguments = {"q": randn(0, 4, 64), "k_cache": cache, "v_cache": cache, "kv_lens": ints([])}
    arguments = to_device(arguments | {"page_table": torch.zeros(0, 3, dtype=torch.int32)}, backend.device)
    assert attnkit.paged_attention(**arguments, context=backend.context()).shape == (0, 4, 64)


@pytest.mark.emulated
@pytest.mark.parametrize("lengths", [[1], [0], [0, 2, 1]])
def test_more_splits_than_keys(lengths, backend):
    """All that the host knows, the table's width, suggests long requests."""
    case = mla(lengths, heads=8)
    wide = torch.nn.functional.pad(case.arguments["page_table"], (0, 40), value=-1)
    case.but(page_table=wide).check(backend, threads=7)


@pytest.mark.emulated
@pytest.mark.parametrize("mode", IndexMode)
def test_invalid_indices_are_skipped_wherever_they_stand(mode, backend):
    cache = poisoned((3, 8, 1, 512), BF16)
    cache[1:] = randn(2, 8, 1, 512)
    first, end = (0, 16) if mode is IndexMode.LOGICAL else (8, 24)
    valid = [first + 3, end - 1, first]
    lists = [[-1] * 128 + valid, [], [valid[0], -1, valid[1]], [end, *valid], [INT32_MAX, -INT32_MAX - 1, *valid]]
    indices = ints([entries + [-1] * (131 - len(entries)) for entries in lists])
    paging = {"page_table": ints([[2, 1, -1]]), "kv_lens": ints([16])} if mode is IndexMode.LOGICAL else {}
    # As int64, these would be valid if their high halves were dropped.
    for given in (indices, torch.where(indices == -1, 2**32 + first, indices.long())):
        stream = KeyStream(cache, indices=given[None], index_mode=mode, **paging)
        Case(attnkit.sparse_mla_attention, {"q": randn(1, 5, 8, 512), "kv": stream, "scale": 0.1}, 512, BF16).check(
            backend
        )


def lazily_mapped(elements, dtype, backend):
    if backend.kind == "cuda":
        return torch.empty(elements, dtype=dtype, device=backend.device)
    return torch.frombuffer(mmap.mmap(-1, elements * dtype.itemsize, flags=mmap.MAP_PRIVATE), dtype=dtype)


@pytest.mark.emulated
@pytest.mark.parametrize("heads", [16, 64])
def test_offsets_beyond_32_bits(heads, backend):
    page = 58255  # the first to begin beyond 2 ** 31 elements and 2 ** 32 bytes
    q, rows = randn(1, heads, 576), randn(1, 64, 1, 576)
    cache = lazily_mapped((page + 1) * rows.numel(), BF16, backend).view(-1, 64, 1, 576)
    cache[page] = rows[0]
    for operator, arguments, width in (
        (attnkit.mla_attention, lambda c, p: {"cache": c, "page_table": ints([[p]]), "kv_lens": ints([9])}, 512),
        (
            attnkit.paged_attention,
            lambda c, p: {"k_cache": c, "v_cache": c[..., 64:], "page_table": ints([[p]]), "kv_lens": ints([9])},
            512,
        ),
        (
            attnkit.sparse_mla_attention,
            lambda c, p: {"kv": KeyStream(c, indices=ints([[5, 63]]) + 64 * p, index_mode=IndexMode.PHYSICAL)},
            512,
        ),
    ):
        near = Case(operator, {"q": q, "scale": 0.05, **arguments(rows, 0)}, width, BF16)
        near.expected.check(*near.but(**arguments(cache, page)).run(backend))


@pytest.mark.emulated
def test_queries_and_outputs_beyond_32_bits(backend):
    case = gqa([20, 9], heads=4)
    pool = lazily_mapped(2**31 + 1024, BF16, backend)
    q, out = (pool.as_strided((2, 4, 64), (2**31, 64, 1), start) for start in (0, 512))
    q.copy_(case.arguments["q"])
    attnkit.paged_attention(**case.on(backend) | {"q": q}, out=out)
    case.expected.check(out)


@pytest.mark.emulated
def test_slots_beyond_32_bits(backend):
    """Every page is the same memory, which is all that a cache of so many slots can be in a test."""
    page, slots = randn(1, 48, 1, 512), ints([[2**32 + 5, 2**31, 48 * 2**27 - 1]], torch.int64)
    stream = KeyStream(page, indices=slots % 48, index_mode=IndexMode.PHYSICAL)
    near = Case(attnkit.sparse_mla_attention, {"q": randn(1, 8, 512), "kv": stream, "scale": 0.05}, 512, BF16)
    far = dataclasses.replace(stream, cache=page.expand(2**27, -1, -1, -1), indices=slots)
    near.expected.check(*near.but(kv=far).run(backend))


@pytest.mark.parametrize("heads", [pytest.param(8, marks=pytest.mark.emulated), 128])
def test_fp8_tile_scales_that_are_no_powers_of_two(heads, backend):
    case = sparse({"kv_lens": [70], "cache": V32, "topk": 64}, heads=heads, width=576, scale=0.001)
    case.arguments["kv"].cache.data[..., 512:528] = torch.tensor([0.75, 0.0123, 0.37, 1e-3]).view(torch.uint8)
    case.check(backend)


@pytest.mark.emulated
@pytest.mark.parametrize("codes", [INT8, FP8])
def test_what_was_written_with_a_scale_is_read_with_it(codes, backend):
    k, v, q = 9 * randn(20, 2, 64), 9 * randn(20, 2, 64), randn(1, 4, 64) / 9
    k[3], v[4] = 0, 0  # per token, these get a scale of 0

    def filled(write, device, scales, **context):
        caches = [Cache(poisoned((2, 16, 2, 64), codes, device), scale=scale(device)) for scale in scales]
        write(*to_device([k, v], device), *caches, torch.arange(20, device=device), **context)
        return dict(zip(("k_cache", "v_cache"), caches, strict=True))

    for scale in (lambda _: 0.37, partial(poisoned, (2, 16, 2), FP32)):
        arguments = {"q": q, "page_table": ints([[0, 1]]), "kv_lens": ints([20])}
        case = Case(attnkit.paged_attention, arguments | filled(reference.write_kv, "cpu", [scale] * 2), 64, BF16)
        written = filled(attnkit.write_kv, backend.device, [scale] * 2, context=backend.context())
        case.expected.check(*case.but(**written).run(backend))


def test_parts_merge_into_the_whole(backend):
    """The LSE is in natural units, and exactly one part holds the sink."""
    whole = gqa([3072 + 64], addressing="dense", sinks=SINKS, out_dtype=FP32)
    k, v = (whole.arguments[name].data for name in "kv")
    head = whole.but(k=k[:, :3072], v=v[:, :3072]).run(backend)
    tail = whole.but(k=k[:, 3072:], v=v[:, 3072:], sinks=None).run(backend)
    none = whole.but(k=k[:, :0], v=v[:, :0], sinks=None).run(backend)
    outs, lses, _ = zip(*to_device([tuple(part) for part in (none, head, tail, none)], backend.device), strict=True)
    whole.expected.check(*attnkit.merge_attention(outs, lses, return_lse=True, context=backend.context()))


def repeated(tensor, count):
    """65536 rows that repeat with a period that divides no power of two."""
    return tensor[torch.arange(count) % len(tensor)]


def check_periodic(small, large, backend):
    result, period = large.run(backend), len(small.arguments["q"])
    for first in (0, 65536 // 2 // period * period, 65536 // period * period - period):
        small.expected.check(*(x[first : first + period] for x in result if x is not None))
    # Equal rows may be summed in another order, but not give another result.
    assert torch.allclose(result.lse, repeated(result.lse[:period], len(result.lse)), rtol=0, atol=1e-3)
    assert not result.out.isnan().any()


@pytest.mark.parametrize("packed", [False, True])
def test_65536_requests(packed, backend):
    small = gqa([3, 1, 17, 2, 5, 0, 4], heads=2, kv_heads=1, width=16)
    large = small.but(**{name: repeated(small.arguments[name], 65536) for name in ("q", "page_table", "kv_lens")})
    check_periodic(small, large.but(cu_seqlens_q=offsets([1] * 65536) if packed else None), backend)


def test_65536_sparse_tokens(backend):
    small = sparse({"kv_lens": [50], "topk": 3}, None, [7], heads=1, width=32, value_width=16)
    stream = dataclasses.replace(small.arguments["kv"], indices=repeated(small.arguments["kv"].indices, 65536))
    large = small.but(q=repeated(small.arguments["q"], 65536), kv=stream, cu_seqlens_q=ints([0, 65536]))
    check_periodic(small, large, backend)


@pytest.mark.parametrize("threads", [1, 7, 64])
def test_a_workspace_of_exactly_the_stated_size(threads, backend):
    if backend.kind != "cpu":
        pytest.skip("needs a guard page in host memory; elsewhere, every case has guards around its workspace")
    case = mla([9000], heads=20, width=96, value_width=64)
    size = attnkit.describe(case.operator, **case.on(backend, threads=threads)).workspace_bytes
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
    no_access = 0
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + end), mmap.PAGESIZE, no_access) == 0
    arguments = case.on(backend, threads=threads, workspace=memory[end - size : end])
    case.expected.check(*case.operator(**arguments, return_lse=True))


def inside_poison(tensor, axis):
    """The same values as `pool[..., 0, ...]`, with the new axis before `axis`, and NaN or -1 in `pool[..., 1, ...]`."""
    pool = poisoned((*tensor.shape[:axis], 2, *tensor.shape[axis:]), tensor.dtype)
    return pool.select(axis, 0).copy_(tensor)


def off_by_one_element(tensor):
    return poisoned([tensor.numel() + 1], tensor.dtype)[1:].view(tensor.shape).copy_(tensor)


def axes_reversed(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


STRIDES = {
    "gaps-between-pages": partial(inside_poison, axis=1),
    "gaps-between-slots": lambda tensor: inside_poison(tensor, min(2, tensor.ndim)),
    "gaps-between-elements": lambda tensor: inside_poison(tensor, tensor.ndim),
    "unaligned": off_by_one_element,
    "transposed": axes_reversed,
}


def restrided(value, change):
    if isinstance(value, Cache | KeyStream):
        return dataclasses.replace(value, **{name: restrided(field, change) for name, field in vars(value).items()})
    return change(value) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("change", STRIDES.values(), ids=STRIDES)
@for_each(
    {
        "decode": Gqa([40, 21], [1, 2], sinks=SINKS, causal=True),
        "prefill": Recipe(gqa, [140, 21], [70, 2], width=128, causal=True),
        "int8": Recipe(gqa, [40, 21], int8_q="token", cache={"dtype": INT8, "scale": "channel", "offset": True}),
        "mla": Recipe(mla, [70, 21], heads=64, rope=64, cache={"rope": 64}),
        "sparse": Recipe(sparse, {"kv_lens": [70, 21], "topk": 30}, None, [1, 2], heads=64),
    }
)
def test_every_tensor_is_strided(recipe, change, backend):
    case = recipe.build()
    arguments = {name: restrided(value, change) for name, value in case.arguments.items()}
    rows = case.arguments["q"].shape[:-1]
    outputs = {"out": change(poisoned((*rows, case.value_width), BF16)), "lse": change(poisoned(rows, FP32))}
    out, lse = case.operator(**case.but(**arguments, **outputs).on(backend), return_lse=True)
    case.expected.check(out, lse)
    for output in (out, lse):
        memory = torch.empty(0, dtype=output.dtype, device=output.device).set_(output.untyped_storage())
        assert (~memory.isnan()).sum() == output.numel(), "wrote into a gap"


@pytest.mark.emulated
def test_slices_of_a_packed_qkv(backend):
    q, k, v = randn(30, 8 + 2 + 2, 64).to(backend.device).split([8, 2, 2], dim=1)
    starts = offsets([19, 11])
    arguments = {"q": q, "k": k, "v": v, "cu_seqlens_q": starts, "cu_seqlens_kv": starts, "causal": True}
    Case(attnkit.attention, arguments, 64, BF16).check(backend)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("dtype", "heads"), [(BF16, 4), (BF16, 32), (FP16, 4), (FP32, 4)])
def test_error_does_not_grow_with_length(dtype, heads, batch_invariant, backend):
    """131072 nearly equal scores, and values with a mean of 3. The table repeats 16 pages, so the answer is theirs."""
    k, v = (Cache((mean + torch.randn(16, 64, 1, 64)).div(0.37).to(FP8), scale=0.37) for mean in (0, 3))
    arguments = {"q": randn(1, heads, 64, dtype=dtype) / 100, "k_cache": k, "v_cache": v}
    arguments |= {"page_table": torch.arange(2048)[None] % 16, "batch_invariant": batch_invariant}
    once = Case(attnkit.paged_attention, arguments | {"kv_lens": ints([1024])}, 64, FP32)
    out, lse, _ = once.but(kv_lens=ints([131072])).run(backend)
    once.expected.check(out, lse - math.log(128))


@pytest.mark.parametrize("slope", [-40, -0.7, 0.01, 0.7, 40])
@for_each(
    {
        "decode": Gqa([200], kv_heads=1, addressing="dense"),
        "split": Recipe(gqa, [3000], kv_heads=1, addressing="dense", dtype=FP16),
        "prefill": Recipe(gqa, [300], [30], kv_heads=1, width=128, addressing="dense", dtype=FP16),
        "mla": Recipe(mla, [300], heads=64, page_size=300),
    }
)
def test_scores_that_keep_rising_or_falling(recipe, slope, backend):
    """The running maximum moves in every tile, by little or by far more than an exponential can hold."""
    case = recipe.build()
    name = "k" if "k" in case.arguments else "cache"
    q, k = case.arguments["q"].clone(), case.arguments[name].data.clone()
    q[..., -1] = slope / case.arguments.get("scale", q.shape[-1] ** -0.5)
    k[..., 0, -1] = torch.arange(k.shape[1]) - 100
    case.but(q=q, **{name: k}).check(backend)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_a_mask_of_the_most_negative_number(dtype, backend):
    """As transformers makes them. In base 2, such a score overflows."""
    mask = torch.zeros(3, 100, dtype=dtype)
    mask[0, :70] = mask[1, 30:] = mask[2, ::2] = torch.finfo(dtype).min
    gqa([100], [3], mask=mask).check(backend)


@pytest.mark.emulated
def test_nan_in_one_query_stays_in_its_row(backend):
    case = gqa([70, 30], [3, 2], causal=True)
    q = case.arguments["q"].clone()
    q[1, 4, 0] = math.nan
    clean, result = case.run(backend), case.but(q=q).run(backend)
    assert result.out[1, 4].isnan().all()
    result.out[1, 4], result.lse[1, 4] = clean.out[1, 4], clean.lse[1, 4]
    case.expected.check(*result)


def first_requests(case, count, tokens):
    """The call for the first `count` requests of one in which each has as many `tokens`."""

    def cut(value):
        if not isinstance(value, KeyStream):
            return value
        lists = None if value.indices is None else value.indices[: count * tokens]
        return dataclasses.replace(
            value, page_table=value.page_table[:count], kv_lens=value.kv_lens[:count], indices=lists
        )

    rows = {"q": count * tokens, "cu_seqlens_q": count + 1, "page_table": count, "kv_lens": count}
    return case.but(
        **{name: value[: rows[name]] if name in rows else cut(value) for name, value in case.arguments.items()}
    )


BATCH = [2100] + [1 + 37 * i % 90 for i in range(63)]
INVARIANT = {"batch_invariant": True, "sample": 2}


@for_each(
    {
        "decode": Recipe(gqa, BATCH, width=128, **INVARIANT),
        "lone-heads": Recipe(gqa, BATCH, heads=21, kv_heads=21, **INVARIANT),
        "prefill": Recipe(gqa, BATCH, [24] * 64, heads=4, kv_heads=1, causal=True, **INVARIANT),
        "mla": Recipe(mla, BATCH, [2] * 64, causal=True, **INVARIANT),
        "sparse": Recipe(
            sparse, {"kv_lens": BATCH, "window": (31, 0)}, {"kv_lens": BATCH, "topk": 600}, heads=64, **INVARIANT
        ),
    }
)
def test_bits_depend_on_neither_the_batch_nor_the_threads(recipe, backend):
    case = recipe.build()
    tokens = len(case.arguments["q"]) // len(BATCH)
    alone = first_requests(case, 1, tokens).run(backend, threads=1)
    for count, threads in ((1, 2), (1, 7), (2, 1), (8, 7), (64, 2)):
        result = first_requests(case, count, tokens).run(backend, threads=threads)
        assert same_bits(alone, [x if x is None else x[:tokens] for x in result]), (count, threads)


WIDE = {"heads": 10, "kv_heads": 1, "width": 256, "causal": True}


@for_each(
    {
        "window": Recipe(gqa, [700], [11], window=(300, 0), alibi_slopes=uniform(0, 0.1, "heads"), sinks=SINKS, **WIDE),
        "mask": Recipe(gqa, [700], [7], mask=uniform(-1, 2, "tokens", "keys", dtype=torch.bool), **WIDE),
        "joined-lists": Recipe(
            gqa, [700], [6], indices=uniform(0, 22, "tokens", 40, dtype=torch.int32), block_size=32, **WIDE
        ),
        "int8": Recipe(gqa, [700], [5], int8_q="token", cache={"dtype": INT8, "scale": "token"}, **WIDE),
        "two-streams": Recipe(sparse, {"kv_lens": [200], "window": (99, 0)}, {"kv_lens": [900], "topk": 600}, heads=64),
    }
)
def test_threads_that_outnumber_the_blocks_share_their_rows(recipe, backend):
    case = recipe.build()
    alone = case.run(backend, threads=1)
    case.expected.check(*alone)
    assert all(same_bits(case.run(backend, threads=threads), alone) for threads in (3, 4, 40))


def test_bits_do_not_depend_on_a_prefill_in_the_batch(backend):
    case = gqa([900, 300], [1, 300], width=128, causal=True, batch_invariant=True)
    assert same_bits(first_requests(case, 1, 1).run(backend)[:2], [x[:1] for x in case.run(backend)[:2]])


@pytest.mark.emulated
@pytest.mark.parametrize("softcap", [1e-46, 1e-38, 1e30, 1e37, torch.finfo(FP32).max])
@pytest.mark.parametrize("heads", [2, 40])
def test_a_softcap_at_either_end_of_float32(backend, heads, softcap):
    gqa([70], heads=heads, kv_heads=1, softcap=softcap).check(backend)


@pytest.mark.parametrize("width", [12, 20, 40, 44, 64, 72, 80, 100, 112])
@pytest.mark.parametrize("group", [1, 4, 32])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_key_that_scores_minus_infinity_gets_no_weight(width, group, dtype, backend):
    """Key c is infinite in channel c. Whatever stands in for the channels past a row's end must not make that NaN."""
    q, k, v = randn(1, 1, 2 * group, width, dtype=dtype).abs() + 1, *randn(2, 1, width + 9, 2, width, dtype=dtype)
    k[0, range(width), :, range(width)] = -math.inf
    case = Case(attnkit.attention, {"q": q, "k": k, "v": v}, width, dtype)
    case.but(k=k[:, width:], v=v[:, width:]).expected.check(*case.run(backend))


@pytest.mark.parametrize("value_width", [8, 16, 24, 48, 80])
@pytest.mark.parametrize("heads", [2, 4, 32])
@pytest.mark.parametrize("stored", [Format.Q8_0, Format.Q4_0], ids=["q8", "q4"])
def test_values_may_end_within_a_block_of_their_key(value_width, heads, stored, backend):
    mla([70, 1], heads=heads, width=96, value_width=value_width, cache={"dtype": stored}).check(backend)


@pytest.mark.parametrize("nan", [0x7FFF, 0xFFFF, 0x7C01], ids=hex)
@pytest.mark.parametrize("heads", [4, 32])
@pytest.mark.parametrize("stored", [Format.Q8_0, Format.Q4_0], ids=["q8", "q4"])
def test_any_nan_as_a_blocks_scale_shows(nan, heads, stored, backend):
    """Rounding a NaN whose bits are all set would carry into its sign, and leave a zero."""
    case = gqa([10, 10], heads=heads, kv_heads=1, width=64, dtype=BF16, addressing="dense", cache={"dtype": stored})
    for name, key in (("k", 2), ("v", 2), ("v", 3)):
        spoilt = dataclasses.replace(case.arguments[name], data=case.arguments[name].data.clone())
        spoilt.data.view(torch.uint8)[0, key, 0, :2] = torch.tensor([nan & 0xFF, nan >> 8])
        out = case.but(**{name: spoilt}).run(backend).out.view(2, heads, 64)
        expected = torch.zeros(out.shape, dtype=torch.bool)
        expected[0, :, : 32 if name == "v" else 64] = True
        assert torch.equal(out.isnan(), expected), (name, key)


@pytest.mark.parametrize("width", [96, 128])
def test_long_slots_of_heads_of_one_row(width, backend):
    """A thread takes a few keys of all its heads at a time, and the fewer the more heads it has."""
    case = gqa([67, 1, 130], heads=48, kv_heads=48, width=width, dtype=FP16)
    alone = case.check(backend, threads=1)
    assert all(same_bits(case.run(backend, threads=threads), alone) for threads in (5, 64))
