"""Blocks as the result, blocks as the place to search, and a list for each head."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import BF16, FP32, bits, ints, offsets, poisoned, randn, refused, to_device
from index_cases import check, check_exactly, paged_keys, queries, run, whole_numbers

import attnkit
from attnkit import Format, KeyStream, reference

emulated = pytest.mark.emulated


def tying(tokens, lengths, heads=3, summed=True, most=3, **stream):
    keys = paged_keys(lengths, 8, rows=whole_numbers(sum(lengths), 8, most=most), **stream)
    return whole_numbers(tokens, heads, 8), whole_numbers(tokens, heads) if summed else None, keys


def test_the_reference_on_an_example():
    keys = KeyStream(torch.tensor([1.0, 9, 2, 3, -8, 4, 0]).view(1, 7, 1, 1))
    q = torch.tensor([1.0, -1]).view(1, 2, 1)
    blocks, scores, rows = reference.index_topk(q, None, keys, 2, block_size=2, top_rows=2, return_scores=True)
    assert blocks.tolist() == [[[0, 3], [2, 3]]]
    assert scores.tolist() == [[[9, np.inf], [8, np.inf]]]
    assert rows.tolist() == [[[1, 5], [4, 6]]]
    listed = dataclasses.replace(keys, indices=ints([[3, 1, -1, 1, 9]]), block_size=2)
    assert reference.index_topk(q, torch.ones(1, 2), listed, 4).tolist() == [[2, 3, 6, -1]]


@emulated
@pytest.mark.parametrize(("size", "newest"), [(8, None), (8, 0), (3, 2), (1, 4), (128, None), (100, 0), (2**40, None)])
@pytest.mark.parametrize("selection", [{"causal": True}, {"window": (333, 0)}], ids=["causal", "window"])
def test_blocks_rank_by_their_best_row(best_backend, size, newest, selection):
    args = tying(6, [900, 2, 130], **selection)
    options = {"block_size": size, "newest_blocks": newest, "top_rows": 20, "cu_seqlens_q": offsets([2, 3, 1])}
    check_exactly(best_backend, *args, 4, **options)
    check(best_backend, *args, 9, **options)


@pytest.mark.parametrize("size", [2, 8, 13, 128, 5000])
@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize("most", [1, 60], ids=["ties", "distinct"])
def test_blocks_across_prunings_and_pieces(backend, size, threads, most):
    args = tying(3, [30_011], causal=True, page_size=53, most=most)
    options = {"block_size": size, "top_rows": 70, "cu_seqlens_q": offsets([3]), "context": {"threads": threads}}
    check_exactly(backend, *args, min(150, 15_000 // size), **options)


@emulated
def test_many_blocks_are_selected_in_segments(best_backend):
    check_exactly(best_backend, *tying(1, [33_000], page_size=256), 30, block_size=2, top_rows=9)


@emulated
def test_the_newest_block_beats_infinity_and_nan(backend):
    rows = torch.ones(40, 8)
    rows[[3, 12, 20], 0], rows[32:] = torch.inf, torch.nan
    args = torch.ones(1, 1, 8, dtype=BF16), torch.ones(1, 1), paged_keys([40], 8, rows=rows)
    indices, scores = run(backend, *args, 2, block_size=8)
    assert indices.tolist() == [[0, 4]]
    assert scores.tolist() == [[torch.inf, torch.inf]]


@pytest.mark.parametrize("summed", [True, False])
def test_the_newest_blocks_are_those_that_the_mask_shows(backend, summed):
    if backend.is_cuda:
        pytest.skip("masks are for the CPU")
    shown = torch.rand(4, 500) < 0.4
    shown[0, 290:], shown[1, 470:496], shown[2] = False, False, False
    args = tying(4, [500], summed=summed, mask=shown)
    check_exactly(backend, *args, 6, block_size=8, newest_blocks=2, top_rows=5, cu_seqlens_q=offsets([4]))
    blocks = torch.randint(-2, 70, (4, 30))
    listed = dataclasses.replace(args[2], indices=blocks, block_size=8)
    check_exactly(backend, *args[:2], listed, 25, cu_seqlens_q=offsets([4]))


@emulated
@pytest.mark.parametrize(("heads", "width", "cache"), [(4, 128, BF16), (1, 160, BF16), (19, 128, Format.FP8_INDEXER)])
@pytest.mark.parametrize("size", [1, 16])
def test_a_list_for_each_head(best_backend, heads, width, cache, size):
    q, keys = randn(2, 3, heads, width), paged_keys([140, 30], width, cache, causal=True)
    check(best_backend, q, None, keys, 5, block_size=size, q_lens=ints([3, 1]))


def test_results_are_made_in_the_order_documented():
    q, _, keys = tying(2, [50, 70])
    options = {"block_size": 4, "top_rows": 7, "return_scores": True}
    made, expected = (call(q, None, keys, 3, **options) for call in (attnkit.index_topk, reference.index_topk))
    assert [x.shape for x in made] == [(2, 3, 3), (2, 3, 3), (2, 3, 7)]
    for result, right in zip(made, expected, strict=True):
        np.testing.assert_array_equal(result, right)
    np.testing.assert_array_equal(attnkit.index_topk(q, None, keys, 0, block_size=4, top_rows=7)[1], expected[2])


@emulated
@pytest.mark.parametrize("size", [1, 8, 37])
@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("order", ["ascending", "any"])
def test_only_listed_blocks_are_searched_and_each_once(best_backend, size, summed, order):
    blocks = torch.randint(-3, 700 // size + 3, (5, 600 // size))
    blocks[0, :3] = ints([2**31 - 1, 2**40, -(2**62)], torch.int64)
    blocks[1] = -1
    if order == "ascending":
        blocks[2:] = torch.stack([torch.randperm(720 // size)[: 600 // size].sort().values for _ in range(3)])
    lens = ints([600 // size, 2, 600 // size, 300 // size, 2**31 - 1])
    args = tying(5, [700, 90], summed=summed, window=(611, 0), indices=blocks, index_lens=lens, block_size=size)
    for top_k in (20, 650):
        check_exactly(best_backend, *args, top_k, cu_seqlens_q=offsets([4, 1]))


@emulated
def test_unlisted_pages_are_never_read(backend):
    rows = whole_numbers(96, 8, dtype=FP32)
    rows[8:16] = torch.nan
    keys = paged_keys([96], 8, rows=rows, indices=ints([[9, 0, 11, 8]]), block_size=8)
    keys.page_table[0, 1:4] = -1
    check_exactly(backend, whole_numbers(1, 2, 8), whole_numbers(1, 2), keys, 30)


def test_a_long_list_of_blocks_on_many_threads(backend):
    args = tying(1, [40_000], most=20, indices=torch.randint(5000, (1, 2048)), block_size=8, page_size=64)
    check_exactly(backend, *args, 512, context={"threads": 5})


@emulated
def test_slots_stand_for_rows_and_never_for_blocks(best_backend):
    args, latents = tying(2, [70, 9]), paged_keys([70, 9], 64, page_size=5)
    check_exactly(best_backend, *args, 3, block_size=4, top_rows=12, slots_in=latents)
    with refused("slots_in.cache", "rows"):
        run(best_backend, *args, 3, block_size=4, slots_in=latents)


@emulated
@pytest.mark.parametrize(("size", "listed"), [(0, None), (-1, None), (4, ints([[0]]))])
def test_refuses_a_block_size(best_backend, size, listed):
    with refused("block_size"):
        run(best_backend, *tying(1, [9], indices=listed), 2, block_size=size)


@pytest.mark.parametrize("summed", [True, False])
def test_a_token_gets_the_same_bits_alone_and_in_a_prompt(backend, summed):
    (q, weights), keys = queries(37, heads=5), paged_keys([3000], causal=True)
    weights, options = weights if summed else None, {"block_size": 4, "top_rows": 9}
    together = run(backend, q, weights, keys, 20, {"threads": 3}, cu_seqlens_q=offsets([37]), **options)
    for token in (0, 21, 36):
        seen = dataclasses.replace(keys, kv_lens=keys.kv_lens - 36 + token)
        alone = run(backend, q[token, None], weights[token, None] if summed else None, seen, 20, **options)
        assert all(torch.equal(bits(a[0]), bits(b[token])) for a, b in zip(alone, together, strict=True))


@emulated
@pytest.mark.parametrize("listed", [False, True])
def test_keeps_to_the_stated_workspace(best_backend, listed):
    stream = {"indices": torch.randint(700, (2, 400)), "block_size": 8} if listed else {}
    args = (*tying(2, [5000, 3000], summed=False, **stream), 40)
    options = {"block_size": 1 if listed else 3, "top_rows": 100}
    context = best_backend.context(threads=16)
    info = attnkit.describe(attnkit.index_topk, *to_device(args, best_backend.device), **options, context=context)
    memory = poisoned((info.workspace_bytes + 65,), torch.uint8).to(best_backend.device)
    check_exactly(best_backend, *args, **options, context={"workspace": memory[1:-64], "threads": 16})
    assert (memory[-64:] == 255).all()
