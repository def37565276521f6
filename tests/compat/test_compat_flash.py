"""attnkit.compat.flash_attn and flash_mla."""

import math
import random

import numpy as np
import pytest
import torch
from compat_helpers import assert_close, call, paged, softmax_average, some_emulated
from helpers import BF16, FP16, bits, empty_cache, ints, offsets, poisoned, randn, refused, shuffled_table, to_device

from attnkit import Format, reference
from attnkit.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from attnkit.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata


def one_request(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """out [Sq, H, Dv] and lse [H, Sq], which is +inf for an empty row."""
    queries, heads, width = q.shape
    k, v = (x.double().repeat_interleave(heads // k.shape[1], 1).transpose(0, 1) for x in (k, v))
    scores = q.double().transpose(0, 1) @ k.mT * (softmax_scale or width**-0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(k.shape[1]) - (torch.arange(queries) + k.shape[1] - queries)[:, None]
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = (ahead > right) & (right >= 0) | (-ahead > left) & (left >= 0)
    out, lse = softmax_average(scores.masked_fill(hidden, -math.inf), v)
    return out.transpose(0, 1), lse.abs().where(lse.isinf(), lse)


def draw_options(draw, heads):
    options = {
        "softmax_scale": 0.2,
        "causal": True,
        "window_size": draw.choice([(5, 2), (-1, 1), (3, -1)]),
        "softcap": 1.5,
        "alibi_slopes": torch.rand(heads) / 4,
    }
    return {name: value for name, value in options.items() if draw.random() < 0.4}


def rotated(x, cos, sin, positions, interleaved):
    half = cos.shape[1]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    a, b, c, s = x[..., first].double(), x[..., second].double(), cos[positions, None], sin[positions, None]
    result = x.clone()
    result[..., first], result[..., second] = a * c - b * s, a * s + b * c
    return result


@pytest.mark.parametrize("seed", some_emulated(range(8), every=3))
def test_flash_attn_func(backend, seed):
    draw = random.Random(seed)
    dtype, queries, keys = draw.choice([BF16, FP16]), draw.choice([1, 9]), draw.choice([4, 37])
    q, kv = randn(2, queries, 6, 64, dtype=dtype), randn(2, keys, 2, 2, 64, dtype=dtype)
    k, v, options = kv[:, :, 0], kv[:, :, 1], draw_options(draw, 6)

    out, lse, probabilities = call(backend, flash_attn_func, q, k, v, return_attn_probs=True, **options)

    assert probabilities is None and lse.is_contiguous() and out.dtype == dtype
    assert torch.equal(call(backend, flash_attn_func, q, k, v, **options), out)
    for b in range(2):
        expected = one_request(q[b], k[b], v[b], **options)
        assert_close(out[b], expected[0])
        assert_close(lse[b], expected[1], dtype)


@pytest.mark.parametrize("seed", some_emulated(range(8), every=3))
def test_flash_attn_varlen_func(backend, seed):
    draw = random.Random(seed)
    q_lens, kv_lens, options = [3, 1, 0, 6], [21, 0, 4, 5], draw_options(draw, 3)
    q, keys, values = randn(10, 3, 32), randn(30, 1, 32).split(kv_lens), randn(30, 1, 32).split(kv_lens)
    table, pages = shuffled_table(kv_lens, 4) if seed % 2 else (None, 0)
    k, v = (paged(rows, table, pages, 4) if pages else torch.cat(rows) for rows in (keys, values))

    arguments = (q, k, v, offsets(q_lens), offsets(kv_lens), 6, 21)
    out, lse, _ = call(
        backend, flash_attn_varlen_func, *arguments, return_attn_probs=True, block_table=table, **options
    )

    expected = [one_request(*request, **options) for request in zip(q.split(q_lens), keys, values, strict=True)]
    assert_close(out, torch.cat([part[0] for part in expected]))
    assert_close(lse, torch.cat([part[1] for part in expected], 1), BF16)


@pytest.mark.parametrize("seed", some_emulated(range(24), every=5))
def test_flash_attn_with_kvcache(backend, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    addressing, new, queries = ("rows", "indexed", "paged")[seed % 3], draw.choice([0, 1, 3, 3]), draw.choice([1, 3])
    before = draw.choice([[14, 0, 7], [6, 6, 6]])
    leftpad = draw.choice([None, ints([min(length, 4) for length in before])])
    after, options = [length + new for length in before], draw_options(draw, 4)
    q, k, v = randn(3, queries, 4, 48), randn(3, new, 2, 48), randn(3, new, 2, 48)
    old_keys, old_values = ([randn(length, 2, 48) for length in before] for _ in "kv")
    table, pages, page_size = ints([[0], [1], [2]] if addressing == "rows" else [[3], [0], [2]]), 4, 17
    if addressing == "paged":
        (table, pages), page_size = shuffled_table(after, 4), 4
    caches = to_device([paged(rows, table, pages, page_size) for rows in (old_keys, old_values)], backend.device)
    given = {"indexed": {"cache_batch_idx": table[:, 0]}, "paged": {"block_table": table}}.get(addressing, {})
    rotates, interleaved = new and draw.random() < 0.6, draw.random() < 0.5
    # Multiples of 1/4 keep the rotation exact in float32, so the cache can be compared bit for bit.
    cos, sin = (torch.randint(-4, 5, (2, 24, 16)) / 4).to(BF16)
    if new:
        given |= {"k": k, "v": v}
    if rotates:
        given |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    given |= {"cache_seqlens": 6 if before[0] == 6 else ints(before), "cache_leftpad": leftpad}

    out, lse = call(backend, flash_attn_with_kvcache, q, *caches, return_softmax_lse=True, **given, **options)

    keys, values = [], []
    for b, length in enumerate(before):
        query, key = q[b], k[b]
        if rotates:
            steps = torch.arange(queries) * ("causal" in options or "window_size" in options)
            query = rotated(query, cos, sin, length + steps, interleaved)
            key = rotated(key, cos, sin, length + torch.arange(new), interleaved)
        keys.append(torch.cat([old_keys[b], key]))
        values.append(torch.cat([old_values[b], v[b]]))
        start = 0 if leftpad is None else leftpad[b]
        expected = one_request(query, keys[b][start:], values[b][start:], **options)
        assert_close(out[b], expected[0])
        assert_close(lse[b], expected[1], BF16)
    for cache, rows in zip(caches, (keys, values), strict=True):
        torch.testing.assert_close(cache.cpu(), paged(rows, table, pages, page_size), rtol=0, atol=0, equal_nan=True)


def test_without_lengths_the_whole_cache_counts(backend):
    q, k, v = randn(2, 1, 2, 32), randn(2, 9, 2, 32), randn(2, 9, 2, 32)
    out = call(backend, flash_attn_with_kvcache, q, k, v, num_splits=1)
    assert_close(out, torch.stack([one_request(q[b], k[b], v[b])[0] for b in range(2)]))


def appending_call():
    table = ints([[1, 2], [3, -1]])
    tables = {"rotary_cos": randn(8, 8), "rotary_sin": randn(8, 8), "block_table": table, "cache_seqlens": ints([5, 1])}
    rows = {"q": randn(2, 1, 4, 16), "k": randn(2, 1, 2, 16), "v": randn(2, 1, 2, 16)}
    return {"k_cache": randn(4, 4, 2, 16), "v_cache": randn(4, 4, 2, 16), **rows, **tables}


@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        ("q", {"q": randn(2, 4, 16)}),
        ("k_cache", {"q": randn(2, 1, 3, 16)}),
        ("k_cache", {"q": randn(2, 1, 4, 16, dtype=FP16)}),
        ("k", {"k": None, "v": None}),
        ("k", {"k": randn(2, 1, 1, 16)}),
        ("v", {"v": None}),
        ("v", {"v": randn(2, 1, 2, 8)}),
        ("rotary_sin", {"rotary_sin": None}),
        ("cache_seqlens", {"cache_seqlens": None}),
        ("cache_seqlens", {"cache_seqlens": ints([8, 1])}),
        ("cache_seqlens", {"cache_seqlens": ints([5, -1])}),
        ("cache_seqlens", {"cache_seqlens": ints([5])}),
        ("cache_seqlens", {"block_table": None}),
        ("block_table", {"cache_seqlens": ints([5, 4])}),
        ("block_table", {"block_table": ints([[4, 2], [3, -1]])}),
        ("cache_batch_idx", {"cache_batch_idx": ints([0, 1])}),
        ("cache_batch_idx", {"cache_batch_idx": ints([0, 4]), "block_table": None, "cache_seqlens": 1}),
        ("cache_leftpad", {"cache_leftpad": ints([0, -1])}),
        ("cache_leftpad", {"cache_leftpad": ints([0, 0, 0])}),
        ("softmax_scale", {"softmax_scale": math.nan}),
        ("window_size", {"window_size": (-2, 0)}),
        ("alibi_slopes", {"alibi_slopes": torch.ones(3)}),
    ],
)
def test_a_refused_call_appends_nothing(best_backend, argument, changes):
    given = to_device(appending_call() | changes, best_backend.device)
    with refused(argument, "^flash_attn_with_kvcache: ", untouched=[given["k_cache"], given["v_cache"]]):
        call(best_backend, flash_attn_with_kvcache, **given, check_values=True)


def test_an_unchecked_append_beyond_the_table_writes_nothing(best_backend):
    if best_backend.kind != "cuda":
        pytest.skip("lengths in host memory are always checked")
    given = to_device(appending_call() | {"cache_seqlens": ints([8, 4])}, best_backend.device)
    before = bits(given["k_cache"])
    call(best_backend, flash_attn_with_kvcache, **given)
    assert torch.equal(bits(given["k_cache"]), before)


def test_training_is_refused_and_errors_use_flash_attns_names(best_backend):
    q, cu = randn(1, 2, 2, 16), ints([0, 2])
    with refused("dropout_p"):
        call(best_backend, flash_attn_func, q, q, q, 0.1)
    with refused("k", "no backward pass"):
        flash_attn_func(q, q.clone().requires_grad_(), q)
    with refused("cu_seqlens_k", "^flash_attn_varlen_func: "):
        call(best_backend, flash_attn_varlen_func, q[0], q[0], q[0], cu, ints([0, 3]), 2, 3, check_values=True)
    with refused("v", "but k has"):
        call(best_backend, flash_attn_varlen_func, q[0], q, q[:, :1], cu, cu, 2, 2, block_table=ints([[0]]))


def test_numpy_arrays_give_the_same_bits():
    given = {name: x.half() if x.is_floating_point() else x for name, x in appending_call().items()}
    arrays = {name: x.numpy().copy() for name, x in given.items()}
    results = (flash_attn_with_kvcache(**arguments, return_softmax_lse=True) for arguments in (arrays, given))
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


@pytest.mark.parametrize("causal", [False, True])
def test_dense_flash_mla_reuses_its_plan_across_layers(backend, causal):
    lengths = [150, 0, 1, 64]
    table, pages = shuffled_table(lengths, 64)
    metadata, splits = get_mla_metadata(ints(lengths), 2 * 20, 1)
    for heads in (20, 20, 3):
        q, rows = randn(4, 2, heads, 576), [randn(length, 1, 576) for length in lengths]
        arguments = (q, paged(rows, table, pages, 64), table, ints(lengths), 512, metadata, splits)
        out, lse = call(backend, flash_mla_with_kvcache, *arguments, causal=causal)
        for b, own in enumerate(rows):
            expected = one_request(q[b], own, own[..., :512], causal=causal)
            assert_close(out[b], expected[0])
            assert_close(lse[b], expected[1], BF16)
    assert len(metadata._plans) == 2


def sparse_rows(q, rows, scale, sink):
    """FlashMLA's results for one token: the sink scales the output and stays out of the LSE."""
    scores = q.double() @ rows.double().T * scale
    lse = scores.logsumexp(-1)
    largest = scores.amax(-1) if len(rows) else lse
    return softmax_average(scores, rows[:, :512], sink)[0], largest, lse.abs().where(lse.isinf(), lse)


@pytest.mark.parametrize(
    ("kind", "width", "streams"), [(Format.FP8_V32, 576, 1), (Format.FP8_V4, 512, 2), (BF16, 512, 2)]
)
@pytest.mark.emulated
def test_sparse_flash_mla_decode(backend, kind, width, streams):
    q, sink = randn(3, 2, 5, width), torch.tensor([0.5, -math.inf, math.inf, 3, -2])
    caches, lists, lengths = [], [], [ints([20, 7, 0]), ints([3, 20, 0])]
    for page_size in (7, 2)[:streams]:
        caches.append(empty_cache(6, page_size, 1, width, kind))
        reference.write_mla(randn(6 * page_size - 1, 1, width), None, caches[-1], torch.arange(1, 6 * page_size))
        lists.append(torch.randint(1, 6 * page_size, (3, 2, 20), dtype=torch.int32))
        lists[-1][..., 2::5] = -1
    given = {"is_fp8_kvcache": kind != BF16, "indices": lists[0], "attn_sink": sink, "topk_length": lengths[0]}
    if streams == 2:
        given |= {
            "extra_k_cache": caches[1].data,
            "extra_indices_in_kvcache": lists[1],
            "extra_topk_length": lengths[1],
        }

    out, lse = call(backend, flash_mla_with_kvcache, q, caches[0].data, None, None, 512, *get_mla_metadata(), **given)

    for b, i in np.ndindex(3, 2):
        live = [slots[b, i, : length[b]] for slots, length in zip(lists, lengths, strict=False)]
        rows = np.concatenate(
            [reference.read_cache(cache, slots[slots >= 0])[:, 0] for cache, slots in zip(caches, live, strict=True)]
        )
        expected = sparse_rows(q[b, i], torch.from_numpy(rows), width**-0.5, sink)
        assert_close(out[b, i], expected[0])
        assert_close(lse[b, :, i], expected[2], BF16)


@pytest.mark.parametrize("width", [512, 576])
@pytest.mark.emulated
def test_flash_mla_sparse_fwd(backend, width):
    q, kv, sink, lengths = randn(4, 3, width), randn(50, 1, width), torch.randn(3), ints([70, 9, 0, 70])
    kv[0] = math.nan
    indices = torch.randint(1, 50, (4, 1, 70), dtype=torch.int32)
    indices[0, 0, :3], indices[3] = ints([-1, 50, 2**31 - 1]), -1

    results = call(backend, flash_mla_sparse_fwd, q, kv, indices, 0.05, attn_sink=sink, topk_length=lengths)

    for t in range(4):
        live = indices[t, 0, : lengths[t]]
        expected = sparse_rows(q[t], kv[live[(live >= 0) & (live < 50)], 0], 0.05, sink)
        for result, want in zip(results, expected, strict=True):
            assert_close(result[t], want, BF16)


SPARSE = {"indices": ints([[[0]]])}


@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        ("block_table", {"block_table": None}),
        ("block_table", {"block_table": ints([[2]])}),
        ("cache_seqlens", {"cache_seqlens": ints([-1])}),
        ("head_dim_v", {"head_dim_v": 577}),
        ("tile_scheduler_metadata", {"tile_scheduler_metadata": ints([0])}),
        ("k_cache", {"is_fp8_kvcache": True}),
        ("k_cache", {"k_cache": poisoned((2, 4, 1, 584), torch.uint8), "is_fp8_kvcache": True, **SPARSE}),
        ("is_fp8_kvcache", {"k_cache": poisoned((2, 4, 1, 656), torch.uint8)}),
        ("attn_sink", {"attn_sink": torch.zeros(2)}),
        ("attn_sink", {"attn_sink": torch.zeros(3), **SPARSE}),
        ("causal", {"causal": True, **SPARSE}),
        ("indices", {"indices": ints([[0]])}),
        ("topk_length", {"topk_length": ints([1, 1]), **SPARSE}),
        ("extra_indices_in_kvcache", {"extra_k_cache": randn(1, 1, 1, 576), **SPARSE}),
        ("extra_k_cache", {"extra_indices_in_kvcache": ints([[[0]]]), **SPARSE}),
    ],
)
def test_errors_use_flash_mlas_names(best_backend, argument, changes):
    given = {"q": randn(1, 1, 2, 576), "k_cache": randn(2, 4, 1, 576), "block_table": ints([[1]]), "head_dim_v": 512}
    given |= {"cache_seqlens": ints([3]), "tile_scheduler_metadata": get_mla_metadata()[0]}
    with refused(argument, "^flash_mla_with_kvcache: "):
        call(best_backend, flash_mla_with_kvcache, **given | changes, check_values=True)
