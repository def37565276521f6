import contextlib
import dataclasses

import numpy as np
import pytest
import torch
from helpers import (
    BF16,
    FP8,
    FP16,
    FP32,
    bits,
    ints,
    offsets,
    poisoned,
    randn,
    refused,
    to_device,
)
from index_cases import check, check_exactly, paged_keys, queries, run, whole_numbers

import attnkit
from attnkit import Cache, Format, IndexMode, KeyStream, Layout, reference
from attnkit.reference._arrays import to_floats

emulated = pytest.mark.emulated


@emulated
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (BF16, {}),
        (FP16, {"cache": FP16, "layout": Layout.NZ}),
        (FP32, {"cache": FP32, "page_size": 53}),
        (BF16, {"cache": Format.FP8_INDEXER, "page_size": 64}),
        (FP8, {"cache": Format.FP8_INDEXER, "page_size": 1}),
        (FP16, {"cache": FP8, "scale": "token", "page_size": 5}),
        (FP32, {"cache": FP8, "scale": "tensor"}),
    ],
    ids=str,
)
def test_each_type_and_format(backend, dtype, stored):
    check(backend, *queries(3, heads=64, dtype=dtype), paged_keys([333, 13, 70], **stored), 24)


@emulated
@pytest.mark.parametrize("cache", [FP16, FP32, torch.int8, Format.Q8_0, Format.Q4_0], ids=str)
@pytest.mark.parametrize("width", [32, 160])
def test_keys_that_only_the_cpu_takes(backend, cache, width):
    keys = paged_keys([333, 13, 70], width, cache, scale="token" if cache == torch.int8 else None)
    with refused("keys.cache") if backend.is_cuda else contextlib.nullcontext():
        check(backend, *queries(3, heads=20, width=width), keys, 24)


@emulated
@pytest.mark.parametrize("dtype", [torch.bool, FP16, FP32])
@pytest.mark.parametrize("top_k", [5, 400])
def test_a_mask_adds_to_scores_and_what_it_hides_is_never_listed(backend, dtype, top_k):
    shown, rows = torch.rand(4, 300) < 0.5, torch.randn(300, 32)
    shown[:, 64:200], shown[2], rows[64:200] = False, False, torch.nan
    mask = shown if dtype == torch.bool else (9 * torch.randn(4, 300)).where(shown, -torch.inf).to(dtype)
    keys = paged_keys([300], 32, rows=rows, mask=mask, causal=True)
    keys.page_table[0, 4:12] = -1
    with refused("keys.mask") if backend.is_cuda else contextlib.nullcontext():
        check(backend, *queries(4, width=32), keys, top_k, cu_seqlens_q=offsets([4]))


@emulated
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (3, 37), (32, 128), (20, 64), (70, 80), (40, 256), (5, 200)])
@pytest.mark.parametrize("cache", [BF16, FP8])
def test_any_heads_and_width(backend, heads, width, cache):
    check(backend, *queries(2, heads=heads, width=width), paged_keys([97, 48], width, cache), 9)


@emulated
@pytest.mark.parametrize(
    "selection",
    [
        {"causal": True},
        {"causal": True, "ratio": 4, "residual": ints([1, 3, 0, 2, 0])},
        {"window": (20, 1)},
        {"window": (9, 0), "q_positions": ints([0, 80, 5, 33, 33, -4, 70, 2, 1, 0, 0, 9, 30, 31, 0, 0])},
        {"key_ranges": torch.arange(32).view(16, 2) * ints([7, 11]) % 97 - 5},
    ],
    ids=["causal", "compressed", "window", "positions", "ranges"],
)
def test_ragged_queries_see_what_attention_would(backend, selection):
    keys = paged_keys([90, 1, 0, 40, 7], 32, **selection)
    check(backend, *queries(16, width=32), keys, 6, cu_seqlens_q=offsets([7, 4, 1, 2, 0]))


@emulated
def test_batched_strided_queries_with_padding_over_dense_keys(backend):
    pool, q = randn(3, 2, 50, 1, 32), randn(3, 3, 2, 5, 64)[:, :, 1, :, ::2]
    pool[:, 1], pool[0, 0, 41:], q[1, 1:] = torch.nan, torch.nan, torch.nan
    keys = KeyStream(pool[:, 0], kv_lens=ints([41, 50, 9], torch.int64), causal=True)
    check(backend, q, randn(5, 3, 3).permute(2, 1, 0), keys, 8, q_lens=ints([3, 1, 0]))


@emulated
def test_ragged_keys_with_strided_channels(backend):
    keys = KeyStream(randn(32, 75).T, cu_seqlens_kv=offsets([60, 0, 15]))
    check(backend, *queries(3, width=32), keys, 20)


@emulated
@pytest.mark.parametrize("scale", [0.37, -0.75, 0.0])
def test_scales_of_any_sign(backend, scale):
    check(backend, *queries(1), KeyStream(Cache(randn(1, 60, 128, dtype=FP8), scale=scale)), 7)


@emulated
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_bfloat16_queries_keep_their_range_beside_float8_keys(backend, size):
    q, weights = queries(1)
    q[0, 1] = 0
    check(backend, q * size, weights, paged_keys([60], cache=Format.FP8_INDEXER), 7)


@emulated
@pytest.mark.parametrize("top_k", [0, 1, 100, 699, 700, 900])
def test_ties_go_to_the_lower_position(backend, top_k):
    keys = paged_keys([700, 300], 8, rows=whole_numbers(1000, 8))
    weights = whole_numbers(2, 3)
    weights[1] = torch.tensor([0.0, -0.0, 0.0])
    check_exactly(backend, whole_numbers(2, 3, 8), weights, keys, top_k)


@emulated
def test_scores_that_differ_in_their_last_bit(backend):
    steps = torch.randperm(256)
    rows = torch.stack([torch.ones(256), steps * 2.0**-23], dim=1)
    for sign in (1, -1):
        check_exactly(
            backend, torch.ones(1, 1, 2, dtype=BF16), sign * torch.ones(1, 1), paged_keys([256], 2, rows=rows), 77
        )


@emulated
def test_nan_ranks_last(backend):
    rows = whole_numbers(40, 16, dtype=FP32)
    rows[[0, 17, 30], 3] = torch.nan
    for top_k in (5, 38):
        check_exactly(backend, whole_numbers(1, 2, 16), -torch.ones(1, 2), paged_keys([40], 16, rows=rows), top_k)


@emulated
def test_a_long_row_is_selected_in_pieces(best_backend):
    keys = paged_keys([16400], 8, page_size=256, rows=whole_numbers(16400, 8, most=4))
    check_exactly(best_backend, whole_numbers(1, 2, 8), torch.tensor([[2.0, -1.0]]), keys, 30)


@pytest.mark.parametrize("order", ["random", "rising", "equal"])
@pytest.mark.parametrize(("top_k", "threads"), [(512, 1), (512, 7), (5000, 2)])
def test_long_rows_among_short_ones(backend, order, top_k, threads):
    lengths = [100_003, 17, 40_000]
    rows = whole_numbers(sum(lengths), 4, dtype=FP32, most=50) * (order != "equal")
    if order == "rising":
        counter = torch.arange(len(rows))
        rows = torch.stack([counter // 65536 * 65536, counter // 256 % 256 * 256, counter % 256, 0 * counter], dim=1)
    keys = paged_keys(lengths, 4, page_size=64, rows=rows.float(), causal=True)
    q, weights, cu = torch.ones(5, 1, 4, dtype=BF16), torch.ones(5, 1), offsets([3, 1, 1])
    check_exactly(backend, q, weights, keys, top_k, cu_seqlens_q=cu, context={"threads": threads})


def test_many_threads_keep_to_the_stated_workspace(backend):
    args = (whole_numbers(1, 2, 8), whole_numbers(1, 2), paged_keys([50_000], 8, rows=whole_numbers(50_000, 8)), 300)
    info = attnkit.describe(attnkit.index_topk, *to_device(args, backend.device), context=backend.context(threads=16))
    memory = poisoned((info.workspace_bytes + 65,), torch.uint8).to(backend.device)
    check_exactly(backend, *args, context={"workspace": memory[1:-64], "threads": 16})
    assert (memory[-64:] == 255).all()
    with refused("workspace"):
        run(backend, *args, {"workspace": memory[1:-65], "threads": 16})


def test_bits_depend_on_neither_the_batch_nor_the_threads(backend):
    (q, weights), keys = queries(64, heads=32), paged_keys([7000] + [40] * 63, page_size=64)
    results = []
    for batch, threads in [(1, 1), (2, 2), (8, 7), (64, 2)]:
        some = KeyStream(keys.cache, keys.page_table[:batch], keys.kv_lens[:batch])
        indices, scores = run(backend, q[:batch], weights[:batch], some, 100, {"threads": threads})
        results.append(torch.cat([indices[0], bits(scores[0])]))
    assert all(torch.equal(result, results[0]) for result in results)


@emulated
def test_memory_is_bounded_for_a_long_prefill(backend):
    tokens, rows = 19, 1 << 22
    keys = paged_keys([400], 8, page_size=4096, rows=whole_numbers(400, 8), causal=True)
    keys = dataclasses.replace(keys, page_table=torch.nn.functional.pad(keys.page_table, (0, rows // 4096), value=-1))
    args, cu = (whole_numbers(tokens, 2, 8), whole_numbers(tokens, 2), keys, 16), offsets([tokens])
    on_device, cu_on_device = to_device((args, cu), backend.device)
    info = attnkit.describe(attnkit.index_topk, *on_device, cu_seqlens_q=cu_on_device, context=backend.context())
    assert info.workspace_bytes < tokens * rows * 4 / 2
    memory = poisoned((info.workspace_bytes + 65,), torch.uint8).to(backend.device)
    check_exactly(backend, *args, cu_seqlens_q=cu, context={"workspace": memory[1:-64]})
    assert (memory[-64:] == 255).all()


@pytest.mark.parametrize("requests", [1, 65536])
def test_65536_tokens(backend, requests):
    tokens, rows = 65536, whole_numbers(1, 6, 4)
    q, keys = whole_numbers(tokens, 1, 4), KeyStream(rows.expand(requests, -1, -1))
    indices, _ = run(backend, q, torch.ones(tokens, 1), keys, 1, cu_seqlens_q=offsets([tokens // requests] * requests))
    np.testing.assert_array_equal(indices[:, 0], np.maximum(to_floats(q[:, 0]) @ to_floats(rows[0]).T, 0).argmax(1))


@emulated
def test_nothing_to_choose_from(backend):
    keys = KeyStream(randn(0, 16, 128), torch.zeros(2, 0, dtype=torch.int32), ints([0, 0]))
    check(backend, *queries(2), keys, 3)
    check(backend, *queries(0), KeyStream(randn(0, 16, 128)), 3)


@emulated
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_in_another_cache_give_the_same_attention(backend, dtype):
    keys = paged_keys([70, 9], 8, rows=whole_numbers(79, 8))
    latents = paged_keys([70, 9], 64, page_size=5)
    args = (whole_numbers(2, 3, 8), whole_numbers(2, 3), keys, 12)
    out = torch.zeros(2, 12, dtype=dtype)
    check_exactly(backend, *args, slots_in=dataclasses.replace(latents, kv_lens=ints([50, 9])), out=out)
    check_exactly(backend, *args, slots_in=keys)
    logical = dataclasses.replace(latents, indices=run(backend, *args)[0])
    physical = KeyStream(latents.cache, indices=run(backend, *args, slots_in=latents)[0], index_mode=IndexMode.PHYSICAL)
    q, options = randn(2, 2, 64), {"scale": 0.1, "value_width": 64}
    np.testing.assert_array_equal(*(reference.sparse_mla_attention(q, kv, **options) for kv in (logical, physical)))


def test_a_page_beyond_32_bit_offsets(backend):
    pages = (1 << 32) // (64 * 128 * 2) + 2
    cache = torch.empty(pages, 64, 128, dtype=BF16, device=backend.device)  # only the last page is ever touched
    q, weights, rows = whole_numbers(1, 2, 128), whole_numbers(1, 2), whole_numbers(1, 64, 128)
    cache[-1] = rows[0]
    keys = KeyStream(cache, ints([[pages - 1]]))
    slots, _ = run(backend, q, weights, keys, 5, slots_in=keys)
    np.testing.assert_array_equal(slots, reference.index_topk(q, weights, KeyStream(rows), 5) + (pages - 1) * 64)


def test_a_cuda_graph_follows_lengths_and_tables(best_backend):
    if best_backend.kind != "cuda":
        pytest.skip("needs a GPU")
    keys = paged_keys([30000, 30000], 8, page_size=64, rows=whole_numbers(60000, 8))
    args = to_device((whole_numbers(2, 3, 8), whole_numbers(2, 3), keys, 50), best_backend.device)
    keys, graph = args[2], torch.cuda.CUDAGraph()
    keys.kv_lens.fill_(1)
    with torch.cuda.graph(graph):
        indices = attnkit.index_topk(*args)
    for lengths in ([30000, 7], [0, 900], [17000, 29999]):
        keys.kv_lens.copy_(ints(lengths))
        keys.page_table.copy_(keys.page_table.flip(0))
        graph.replay()
        np.testing.assert_array_equal(indices.cpu(), reference.index_topk(*args))


BAD_VALUES = [
    ("keys.page_table", {"page_table": ints([[1, 2], [-1, 0]])}),
    ("keys.page_table", {"page_table": ints([[1, 2], [2**31 - 1, 0]])}),
    ("keys.page_table", {"kv_lens": ints([20, 2**30 - 1])}),
    ("keys.kv_lens", {"kv_lens": ints([20, -1])}),
    ("keys.residual", {"residual": ints([0, 2**31 - 1])}),
    ("cu_seqlens_q", {"cu_seqlens_q": ints([0, 1, 2**31 - 1])}),
    ("q_lens", {"q_lens": ints([1, 2**31 - 1])}),
]


def two_requests(change):
    torch.manual_seed(0)
    stream = {"cache": randn(4, 16, 32), "page_table": ints([[1, 2], [3, 0]]), "kv_lens": ints([20, 9])}
    fields = {field.name for field in dataclasses.fields(KeyStream)}
    keys = KeyStream(**stream | {name: value for name, value in change.items() if name in fields})
    good = {"q": randn(2, 3, 32), "weights": randn(2, 3), "keys": keys, "out": torch.zeros(2, 4, dtype=torch.int32)}
    return good | {name: value for name, value in change.items() if name not in fields}


@emulated
@pytest.mark.parametrize(
    ("argument", "change"),
    [
        *BAD_VALUES,
        ("q", {"q": randn(2, 3, 257)}),
        ("q", {"q": randn(2, 32)}),
        ("q", {"q": torch.zeros(2, 3, 32, dtype=torch.int8)}),
        ("weights", {"weights": randn(2, 4)}),
        ("keys", {"keys": randn(4, 16, 32)}),
        ("keys.cache", {"cache": randn(4, 16, 64)}),
        ("keys.cache", {"cache": randn(4, 16, 2, 32)}),
        ("keys.mask", {"mask": torch.zeros(2, 19)}),
        ("keys.mask", {"mask": torch.zeros(3, 20)}),
        ("keys.key_ranges", {"key_ranges": ints([0, 9])}),
        ("keys.cache", {"cache": Cache(randn(4, 16, 32, dtype=FP8), scale=torch.ones(1, 32))}),
        ("keys.cache", {"cache": Cache(randn(4, 16, 16), rope=randn(4, 16, 16))}),
        ("keys.index_mode", {"indices": ints([[0], [0]]), "index_mode": IndexMode.PHYSICAL}),
        ("keys.indices", {"indices": ints([[[0], [1]], [[0], [1]]])}),
        ("keys.page_table", {"indices": ints([[0], [0]]), "page_table": ints([[1, 2], [-1, 0]])}),
        ("newest_blocks", {"indices": ints([[0], [0]]), "newest_blocks": 1}),
        ("newest_blocks", {"newest_blocks": 5}),
        ("newest_blocks", {"newest_blocks": -2}),
        ("out", {"weights": None}),
        ("rows", {"rows": torch.zeros(3, 4, dtype=torch.int32)}),
        ("top_rows", {"top_rows": -1}),
        ("top_rows", {"top_rows": 3, "rows": torch.zeros(2, 4, dtype=torch.int32)}),
        ("keys.page_table", {"page_table": ints([[[1, 2]], [[3, 0]]])}),
        ("top_k", {"top_k": 5}),
        ("top_k", {"top_k": -1}),
        ("top_k", {"top_k": 4.0}),
        ("out", {"out": torch.zeros(2, 4)}),
        ("scores", {"scores": torch.zeros(2, 5)}),
        ("slots_in.page_table", {"slots_in": KeyStream(randn(2, 32, 8), ints([[0], [2]]), ints([20, 9]))}),
        ("out", {"slots_in": KeyStream(randn(1, 1, 8).expand(2**16, 2**16, 8), ints([[0], [1]]))}),
    ],
)
def test_refuses(best_backend, argument, change):
    arguments = to_device(two_requests(change), best_backend.device)
    with refused(argument, untouched=[arguments["out"]]):
        attnkit.index_topk(**arguments, context=best_backend.context(check_values=True))


@emulated
@pytest.mark.parametrize("change", [change for _, change in BAD_VALUES])
def test_on_cuda_a_bad_value_harms_only_its_own_request(best_backend, change):
    if not best_backend.is_cuda:
        pytest.skip("the CPU refuses them")
    good, bad = (attnkit.index_topk(**to_device(two_requests(c), best_backend.device)) for c in ({}, change))
    assert torch.equal(good[0], bad[0])
    assert ((bad >= -1) & (bad < 32)).all()


@emulated
def test_cuda_refuses_float32(best_backend):
    if not best_backend.is_cuda:
        pytest.skip("the CPU takes it")
    with refused("q", "only the CPU"):
        attnkit.index_topk(
            **to_device(two_requests({"q": torch.ones(2, 3, 32), "cache": torch.ones(4, 16, 32)}), best_backend.device)
        )


@emulated
@pytest.mark.parametrize("heads", [1, 4, 32, 33])
@pytest.mark.parametrize("infinity", [torch.inf, -torch.inf])
def test_an_infinite_channel_counts_alike_for_any_number_of_heads(backend, heads, infinity):
    rows = whole_numbers(40, 128, dtype=FP32)
    rows[17, 5] = infinity
    q = whole_numbers(1, heads, 128).abs() + 1
    with np.errstate(invalid="ignore"):
        check_exactly(backend, q, torch.ones(1, heads), paged_keys([40], rows=rows), 39)
