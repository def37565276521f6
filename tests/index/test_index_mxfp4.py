"""MXFP4 keys, beside which the queries are quantised too."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import BF16, FP8, FP16, FP32, bits, ints, offsets
from index_cases import check, check_exactly, paged_keys, queries, run

from attnkit import Cache, Format, KeyStream, reference

pytestmark = pytest.mark.emulated


def mxfp4_keys(rows, lengths=None, **stream):
    return paged_keys(lengths or [len(rows)], cache=Format.MXFP4_INDEXER, rows=rows, **stream)


def spread(x, most):
    """Scales each group of channels by a power of two of its own."""
    groups = x.float().unflatten(-1, (4, 32))
    return (groups * 2.0 ** torch.randint(-most, most + 1, (*groups.shape[:-1], 1))).flatten(-2).to(x.dtype)


def test_a_known_answer(backend):
    row = torch.zeros(1, 128)
    row[0, :4] = torch.tensor([7, -1, 0.3, 2.5])  # becomes 8, -1, 0 and 2
    _, scores = run(backend, row[None].to(BF16), None, mxfp4_keys(row), 1)
    assert scores.item() == 64 + 1 + 0 + 4


@pytest.mark.parametrize(("dtype", "heads", "page_size"), [(BF16, 32, 64), (FP16, 5, 7), (FP8, 70, 1), (FP32, 13, 16)])
def test_any_queries_heads_and_pages(backend, dtype, heads, page_size):
    keys = mxfp4_keys(torch.randn(240, 128), [201, 0, 39], page_size=page_size, causal=True)
    check(backend, *queries(6, heads=heads, dtype=dtype), keys, 24, cu_seqlens_q=offsets([3, 1, 2]))


@pytest.mark.parametrize(("of_q", "of_keys"), [(0, 0), (1, 1), (3, 0), (0, 3)])
def test_dot_products_are_exact(backend, of_q, of_keys):
    q = spread(queries(1, heads=7)[0], of_q)
    check_exactly(backend, q, None, mxfp4_keys(spread(torch.randn(150, 128), of_keys)), 150)


def ramp(x, steps):
    """Group g of each row is scaled by 2 ** -steps[g]."""
    return (x.float().unflatten(-1, (4, 32)) * 2.0 ** -torch.tensor(steps)[:, None]).flatten(-2).to(x.dtype)


@pytest.mark.parametrize("of_q", range(5))
@pytest.mark.parametrize("of_keys", range(5))
def test_every_spread_of_scales_with_the_largest_codes(backend, of_q, of_keys):
    """Rows whose scales are within a factor of 4, of 8, or further apart each take a product of their own."""
    q, rows = 6 * torch.randn(1, 8, 128).sign(), 6 * torch.randn(130, 128).sign()
    q[0, :2] = rows[:2] = torch.tensor([[6.0], [-6]])
    q, rows = ramp(q, [0, of_q, 0, of_q // 2]), ramp(rows, [0, of_keys // 2, of_keys, 0])
    weights = torch.tensor([[1.0, 2, -1, 1, -2, 1, 1, -1]])
    _, scores = run(backend, q.to(BF16), weights, mxfp4_keys(rows), 130)
    assert torch.equal(scores[0].double(), (rows.double() @ q[0].double().T).relu() @ weights[0].double())


def test_the_largest_codes_overflow_nothing(backend):
    signs = torch.tensor([1.0, -1])[:, None].expand(2, 128)
    check_exactly(backend, 6 * signs[None].to(BF16), None, mxfp4_keys(6 * signs), 2)
    check_exactly(backend, 6 * signs[None].to(BF16), None, mxfp4_keys(torch.cat([6 * signs, spread(signs, 9)])), 1)


def test_groups_of_very_different_sizes(backend):
    (q, weights), rows = queries(2, heads=9), spread(torch.randn(200, 128), 20)
    rows[::7, 32:64], rows[5], q[0, 3], q[1, :, 96:] = 0, 0, 0, 0
    check(backend, spread(q, 20), weights, mxfp4_keys(rows, [130, 70]), 130)


@pytest.mark.parametrize(("of_q", "of_keys"), [(100, -126), (-126, 100), (124, -124), (-40, -40), (50, 50)])
def test_a_tiny_scale_meets_a_huge_one(backend, of_q, of_keys):
    q, weights = queries(1, heads=6)
    keys = mxfp4_keys(torch.randn(70, 128) * 2.0**of_keys)
    check(backend, (q.double() * 2.0**of_q).to(BF16), weights, keys, 70)


@pytest.mark.parametrize("factor", [8, 1000])
def test_a_score_does_not_depend_on_the_scales_of_other_keys_or_queries(backend, factor):
    (q, weights), rows = queries(2, heads=32), torch.randn(128, 128)
    odd_q, odd_rows = q.clone(), rows.clone()
    odd_q[1, 0], odd_rows[::16] = 1, 1
    odd_q[1, 0, :32], odd_rows[::16, :32] = factor, factor
    usual, *others = (
        run(backend, u, weights, mxfp4_keys(z), 128, cu_seqlens_q=offsets([2]))[1][0].view(8, 16)[:, 1:]
        for u, z in [(q, rows), (odd_q, rows), (q, odd_rows)]
    )
    assert all(torch.equal(bits(usual.contiguous()), bits(other.contiguous())) for other in others)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_ranks_last(backend, bad):
    q, rows = queries(1, heads=3)[0], torch.randn(80, 128)
    rows[[0, 17, 70], [3, 64, 127]], q[0, 1, 40] = bad, bad
    with np.errstate(invalid="ignore"):
        for top_k in (5, 79):
            check_exactly(backend, q, None, mxfp4_keys(rows), top_k)


def test_pages_that_are_barely_aligned(backend):
    keys = mxfp4_keys(torch.randn(90, 128), page_size=4)
    memory = torch.zeros(keys.cache.data.numel() + 4, dtype=torch.uint8)
    moved = memory[4:].view(keys.cache.data.shape).copy_(keys.cache.data)
    check(backend, *queries(1), dataclasses.replace(keys, cache=Cache(moved, format=Format.MXFP4_INDEXER)), 9)


def test_two_levels(backend):
    keys = mxfp4_keys(torch.randn(500, 128), page_size=64, causal=True)
    first, second, cu = queries(2, heads=32), queries(2, heads=32), offsets([2])
    check(backend, *first, keys, 12, block_size=8, top_rows=16, cu_seqlens_q=cu)
    blocks = torch.from_numpy(reference.index_topk(*first, keys, 12, block_size=8, cu_seqlens_q=cu))
    listed = KeyStream(keys.cache, keys.page_table, ints([500]), causal=True, indices=blocks, block_size=8)
    check(backend, *second, listed, 16, cu_seqlens_q=cu)
