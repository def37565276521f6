"""The reference and its error bound, against torch and against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
from helpers import BF16, FP8, FP16, FP32, INT8, empty_cache, ints, randn, shuffled_table, slots_of
from torch.nn.functional import scaled_dot_product_attention

import attnkit
from attnkit import Cache, Format, KeyStream, Layout, reference
from attnkit.reference._tolerance import expect


def torch_attention(q, k, v, **options):
    q, k, v = (x.double().transpose(-2, -3) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, enable_gqa=True, **options).transpose(-2, -3)


def test_dense_attention_matches_torch():
    q, k, v, mask = randn(2, 70, 6, 24), randn(2, 70, 2, 24), randn(2, 70, 2, 10), randn(2, 70, 6, 70, dtype=FP32)
    np.testing.assert_allclose(reference.attention(q, k, v, causal=True), torch_attention(q, k, v, is_causal=True))
    masked = torch_attention(q, k, v, attn_mask=mask.transpose(1, 2).double(), scale=0.3)
    np.testing.assert_allclose(reference.attention(q, k, v, mask=mask, scale=0.3), masked)


def test_paged_attention_with_every_modifier_matches_the_formula():
    q, k, v = randn(3, 2, 8), randn(13, 1, 8), randn(13, 1, 8)
    table, pages = shuffled_table([13], 4)
    caches = empty_cache(pages, 4, 1, 8), empty_cache(pages, 4, 1, 8, layout=Layout.NZ)
    reference.write_kv(k, v, *caches, slots_of(table, [13], 4))
    slopes, sinks = torch.tensor([0.5, 0.25]), torch.tensor([1.0, -1.0])
    options = {"cu_seqlens_q": ints([0, 3]), "window": (5, 1), "softcap": 2, "alibi_slopes": slopes, "sinks": sinks}
    out, lse = reference.paged_attention(q, *caches, table, ints([13]), scale=0.7, return_lse=True, **options)
    for i, p in enumerate((10, 11, 12)):
        j = torch.arange(p - 5, min(p + 2, 13))
        scores = 2 * torch.tanh(0.7 * q[i].double() @ k[j, 0].double().T / 2) - slopes[:, None] * (p - j).abs()
        logits = torch.hstack([scores, sinks[:, None]])
        np.testing.assert_allclose(out[i], logits.softmax(1)[:, :-1] @ v[j, 0].double())
        np.testing.assert_allclose(lse[i], logits.logsumexp(1))


def test_a_compressed_row_shows_from_the_last_token_of_its_group():
    recent, compressed = randn(1, 9, 1, 512), randn(1, 2, 1, 512)
    streams = KeyStream(recent, window=(3, 0)), KeyStream(compressed, causal=True, ratio=4, residual=ints([1]))
    q = torch.zeros(1, 3, 1, 512)
    out, lse = reference.sparse_mla_attention(q, *streams, scale=1, sinks=torch.zeros(1), return_lse=True)
    np.testing.assert_allclose(lse.ravel(), np.log([6, 7, 7]))
    np.testing.assert_allclose(out[0, 0], (recent[0, 3:7].double().sum(0) + compressed[0, 0]) / 6)


def test_index_lists_skip_what_is_invalid_and_count_repeats():
    rows = randn(1, 6, 1, 512)
    stream = KeyStream(
        rows, indices=ints([[4, -1, 2, 6, 2, 5, 0]]), index_lens=ints([6]), causal=True, q_positions=ints([4])
    )
    out = reference.sparse_mla_attention(torch.zeros(1, 1, 512), stream, scale=1)
    np.testing.assert_allclose(out[0], rows[0, [4, 2, 2]].double().mean(0))


def test_merged_parts_equal_the_whole():
    q, k, v = randn(2, 4, 8), randn(2, 30, 2, 8), randn(2, 30, 2, 8)
    parts = [reference.attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(7), slice(0), slice(7, 30))]
    merged = reference.merge_attention(*zip(*parts, strict=True), return_lse=True)
    for got, whole in zip(merged, reference.attention(q, k, v, return_lse=True), strict=True):
        np.testing.assert_allclose(got, whole)


@pytest.mark.parametrize(
    ("layout", "dtype", "shape", "offset"),
    [
        (Layout.BSND, BF16, (2, 16, 2, 64), 2533),
        (Layout.BNSD, BF16, (2, 2, 16, 64), 3301),
        (Layout.NZ, BF16, (2, 2, 4, 16, 16), 3637),
        (Layout.NZ, INT8, (2, 2, 2, 16, 32), 3685),
    ],
)
def test_an_element_lies_where_its_layout_says(layout, dtype, shape, offset):
    data = torch.zeros(shape, dtype=dtype)
    data.view(-1)[offset] = 1
    assert np.argwhere(reference.read_cache(Cache(data, layout=layout), ints([16 + 3]))).tolist() == [[0, 1, 37]]


@pytest.mark.parametrize(
    ("format", "width", "row_bytes", "codes_at", "scale_at", "scale_bytes", "rope_at"),
    [
        (Format.FP8_V32, 576, 656, 656, 656 + 512, [0, 0, 0x80, 0x3C], 656 + 528),
        (Format.FP8_V4, 512, 584, 576, 3 * 576 + 8, [127 - 6], 576 + 448),
        (Format.FP8_INDEXER, 128, 132, 128, 3 * 128 + 4, [0, 0, 0x80, 0x3C], None),
    ],
)
def test_packed_bytes_lie_where_their_format_says(format, width, row_bytes, codes_at, scale_at, scale_bytes, rope_at):
    page, row = torch.zeros(3 * row_bytes, dtype=torch.uint8), torch.zeros(1, width)
    row[0, 0], row[0, -64] = 4, 1  # 4 is the code 256 times 2 ** -6
    cache = Cache(page.view(1, 3, 1, row_bytes), format=format)
    reference.write_mla(row, None, cache, ints([1]))
    assert page[codes_at].view(FP8).float() == 256
    assert page[scale_at:][: len(scale_bytes)].tolist() == scale_bytes
    assert rope_at is None or page[rope_at:][:2].view(BF16) == 1
    np.testing.assert_array_equal(reference.read_cache(cache, ints([1]))[:, 0], row)


@pytest.mark.parametrize("scale", ["tensor", "head", "channel", "token"])
@pytest.mark.parametrize("dtype", [INT8, FP8])
def test_quantised_rows_come_back(dtype, scale):
    rows, slots = randn(5, 2, 40).clamp(-4, 4), ints([7, 0, 3, 11, 4])
    cache = empty_cache(3, 4, 2, 40, dtype, scale=scale, offset=dtype == INT8 and scale == "channel", rope=8)
    reference.write_kv(rows, None, cache, None, slots)
    limits = {"atol": 0.038} if dtype == INT8 else {"rtol": 2**-4, "atol": 1e-4}
    np.testing.assert_allclose(reference.read_cache(cache, slots), rows.double(), **limits)


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_the_bound_passes_the_allowed_roundings_and_no_dropped_key(dtype, quantised):
    q, rows = randn(1, 64, 128, dtype=dtype), randn(1000, 1, 128, dtype=dtype)
    cache = empty_cache(1, 1000, 1, 128, *([FP8] if quantised else [dtype]), scale="token" if quantised else None)
    reference.write_kv(rows, None, cache, None, torch.arange(1000))
    rounded = torch.from_numpy(reference.read_cache(cache, torch.arange(1000)))[:, 0].to(dtype).float()

    def kernel(keys):
        scores = q.float() @ keys.T / math.sqrt(128)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return (weights.to(dtype).float() @ keys / weights.sum(-1, keepdim=True)).to(dtype), scores.logsumexp(-1)

    expected = expect(attnkit.attention, q, cache, cache)
    expected.check(*kernel(rounded))
    with pytest.raises(AssertionError, match="are wrong"):
        expected.check(kernel(rounded[:-1])[0])
