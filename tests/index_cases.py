"""Inputs for the indexer, and two ways to hold its results to the reference."""

import numpy as np
import pytest
import torch
from helpers import BF16, FP32, empty_cache, ints, poisoned, randn, shuffled_table, slots_of, to_device

import attnkit
from attnkit import KeyStream, Layout, reference
from attnkit.reference._index import index_error, scored_keys


def paged_keys(lengths, width=128, cache=BF16, page_size=16, rows=None, layout=Layout.BSND, scale=None, **selection):
    table, pages = shuffled_table(lengths, page_size)
    stored = empty_cache(pages, page_size, 1, width, cache, layout=layout, scale=scale)
    rows = torch.randn(sum(lengths), width) if rows is None else rows
    reference.write_mla(rows, None, stored, slots_of(table, lengths, page_size))
    return KeyStream(stored, table, ints(lengths), **selection)


def queries(*token_axes, heads=4, width=128, dtype=BF16):
    return randn(*token_axes, heads, width, dtype=dtype), torch.randn(*token_axes, heads)


def whole_numbers(*shape, dtype=BF16, most=2):
    """Their scores are exact in any order, and often tie."""
    return torch.randint(-most, most + 1, shape).to(dtype)


def run(backend, q, weights, keys, top_k, context=None, top_rows=None, **options):
    """Indices, scores and, if they are asked for, rows."""
    if backend.is_cuda and q.dtype == FP32:
        pytest.skip("float32 queries are for the CPU")
    lists = q.shape[: -1 if weights is None else -2]
    outputs = {"out": torch.full((*lists, top_k), -7, dtype=torch.int32), "scores": poisoned((*lists, top_k), FP32)}
    if top_rows is not None:
        outputs["rows"] = torch.full((*lists, top_rows), -7)
    args, options = to_device(((q, weights, keys), outputs | options), backend.device)
    attnkit.index_topk(*args, **options, context=backend.context(**context or {}))
    return to_device(tuple(options[name] for name in outputs), torch.device("cpu"))


def check(backend, q, weights, keys, top_k, block_size=1, newest_blocks=None, top_rows=None, **options):
    asked = {"block_size": block_size, "newest_blocks": newest_blocks, "top_rows": top_rows, **options}
    results = run(backend, q, weights, keys, top_k, **asked)
    unscored = run(backend, q, weights, keys, top_k, **asked, scores=None)
    assert all(torch.equal(a, b) for a, b in zip(results[::2], unscored[::2], strict=True))
    indices, scores, *rows = ((x if weights is None else x.unsqueeze(-2)).flatten(0, -3) for x in results)
    padding = torch.ones(indices.shape[:2], dtype=torch.bool)
    for seen in scored_keys(q, weights, keys, **options):
        at = seen.token, seen.head
        assert index_error(seen.in_blocks(block_size, newest_blocks), indices[at], scores[at]) <= 1, f"list {at}"
        assert all(index_error(seen, best[at]) <= 1 for best in rows), f"rows {at}"
        padding[at] = False
    assert all((listed[padding] == -1).all() for listed in (indices, *rows))
    assert (scores[padding] == -torch.inf).all()


def check_exactly(backend, *args, context=None, **options):
    expected = reference.index_topk(*args, **options, return_scores=True)
    for result, right in zip(run(backend, *args, context=context, **options), expected, strict=True):
        np.testing.assert_array_equal(result, right)
