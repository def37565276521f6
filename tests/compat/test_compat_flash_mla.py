"""attnkit.compat.flash_mla."""

import math

import numpy as np
import pytest
import torch
from compat_helpers import assert_close, call, one_request, paged, softmax_average
from helpers import BF16, FP8, empty_cache, ints, offsets, poisoned, randn, refused, shuffled_table, to_device

from attnkit import Format, reference
from attnkit.compat import flash_mla
from attnkit.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata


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
    ("kinds", "width", "is_fp8"),
    [
        ([Format.FP8_V32], 576, True),
        ([Format.FP8_V4] * 2, 512, True),
        ([BF16] * 2, 512, False),
        ([Format.FP8_V41] * 2, 512, True),
        ([Format.FP8_V41, Format.FP4_V41], 512, None),
        ([Format.FP8_V41_SPLIT, Format.FP4_V41_SPLIT], 512, True),
    ],
)
@pytest.mark.emulated
def test_sparse_flash_mla_decode(backend, kinds, width, is_fp8):
    q, sink = randn(3, 2, 5, width), torch.tensor([0.5, -math.inf, math.inf, 3, -2])
    caches, lists, lengths = [], [], [ints([20, 7, 0]), ints([3, 20, 0])]
    for page_size, kind in zip((7, 2), kinds, strict=False):
        caches.append(empty_cache(6, page_size, 1, width, kind))
        reference.write_mla(randn(6 * page_size - 1, 1, width), None, caches[-1], torch.arange(1, 6 * page_size))
        lists.append(torch.randint(1, 6 * page_size, (3, 2, 20), dtype=torch.int32))
        lists[-1][..., 2::5] = -1
    passed = [cache if "SPLIT" in cache.format.name else cache.data for cache in caches]
    given = {"indices": lists[0], "attn_sink": sink, "topk_length": lengths[0]}
    given |= {} if is_fp8 is None else {"is_fp8_kvcache": is_fp8}
    if len(kinds) == 2:
        given |= {
            "extra_k_cache": passed[1],
            "extra_indices_in_kvcache": lists[1],
            "extra_topk_length": lengths[1],
        }

    out, lse = call(backend, flash_mla_with_kvcache, q, passed[0], None, None, 512, *get_mla_metadata(), **given)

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
        ("is_fp8_kvcache", {"k_cache": poisoned((2, 4, 1, 528), torch.uint8), "is_fp8_kvcache": False, **SPARSE}),
        ("k_cache", {"k_cache": poisoned((2, 4, 1, 528), torch.uint8), **SPARSE}),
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


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(("row", "dtype"), [(528, torch.uint8), (528, FP8), (288, torch.uint8), (288, torch.int8)])
def test_v41_caches_are_not_guessed_where_flash_mla_takes_none(best_backend, row, dtype, is_fp8):
    q, newer = randn(1, 1, 2, 512), poisoned((2, 4, 1, row), dtype)
    older = poisoned((2, 4, 1, 584), torch.uint8) if is_fp8 else randn(2, 4, 1, 512)
    extra = {"extra_k_cache": newer, "extra_indices_in_kvcache": SPARSE["indices"]}
    for argument, cache, more in [
        ("k_cache", newer, {}),
        ("extra_k_cache", older, SPARSE | extra),
        *[("k_cache", newer, SPARSE)] * (row == 288),
    ]:
        arguments = (q, cache, ints([[0]]), ints([1]), 512, None)
        with refused(argument, "DeepSeek-V4.1"):
            call(best_backend, flash_mla_with_kvcache, *arguments, is_fp8_kvcache=is_fp8, **more)


def test_plain_rows_of_288_channels_are_not_taken_for_v41(best_backend):
    q, cache = randn(1, 1, 2, 288), randn(1, 4, 1, 288)
    out, _ = call(best_backend, flash_mla_with_kvcache, q, cache, ints([[0]]), ints([4]), 256, None)
    assert_close(out[0], one_request(q[0], cache[0], cache[0, ..., :256])[0])


@pytest.mark.parametrize("in_place", [False, True])
def test_metadata_that_outlives_its_lengths_plans_again(best_backend, in_place):
    q, rows, metadata = randn(2, 1, 4, 576), randn(2, 200, 1, 576), get_mla_metadata()[0]
    *given, lengths = to_device((q, rows, ints([[0], [1]]), ints([3, 200])), best_backend.device)
    plans = []
    for change in (0, 0, 1):
        if change:
            lengths = lengths.copy_(lengths.flip(0)) if in_place else lengths.flip(0)
        out, _ = flash_mla_with_kvcache(*given, lengths[:2], 512, metadata, enable_batch_invariant=True)
        plans += [plan for plan, *_ in metadata._plans.values()]
        for b, length in enumerate(lengths.tolist()):
            assert_close(out[b], one_request(q[b], rows[b, :length], rows[b, :length, :, :512])[0])
    assert plans[0] is plans[1] is not plans[2]


@pytest.mark.parametrize("causal", [False, True])
def test_dense_prefill(best_backend, causal):
    q_lens, kv_lens, options = [3, 0, 6], [4, 2, 3], {"softmax_scale": 0.1, "causal": causal}
    qkv, cu_q, cu_kv = randn(9, 4, 2 * 48 + 32), offsets(q_lens), offsets(kv_lens)
    q, k, v = qkv.split([48, 48, 32], -1)
    for function, arguments, kv_heads, lengths in [
        (flash_mla.flash_attn_varlen_func, [q, k[:, :2], v[:, :2], cu_q, cu_kv, 6, 4], 2, kv_lens),
        (flash_mla.flash_attn_varlen_kvpacked_func, [q, qkv[:, :2, 48:], cu_q, cu_kv, 6, 4, 48], 2, kv_lens),
        (flash_mla.flash_attn_varlen_qkvpacked_func, [qkv, cu_q, 6, 48], 4, q_lens),
    ]:
        out, lse = call(best_backend, function, *arguments, **options)
        requests = zip(q.split(q_lens), k[:, :kv_heads].split(lengths), v[:, :kv_heads].split(lengths), strict=True)
        expected = [one_request(*request, **options) for request in requests]
        assert_close(out, torch.cat([part[0] for part in expected]))
        assert_close(lse, torch.cat([part[1] for part in expected], 1).T.nan_to_num(posinf=-math.inf), BF16)
        with refused("dropout_p", f"^{function.__name__}: "):
            call(best_backend, function, *arguments, 0.1)
    with refused("head_dim_qk"):
        call(best_backend, flash_mla.flash_attn_varlen_qkvpacked_func, qkv, cu_q, 6, 64)
