"""Format.Q8_0 and Format.Q4_0, beside the gguf package that llama.cpp's authors publish."""

import copy

import gguf
import numpy as np
import pytest
import torch
from helpers import BF16, FP16, FP32, empty_cache, ints, poisoned, randn, refused
from test_caches import assert_same_bytes, read, some_slots, write

import attnkit
from attnkit import Cache, Format, Layout, reference

pytestmark = pytest.mark.parametrize("format", [Format.Q8_0, Format.Q4_0], ids=["Q8_0", "Q4_0"])


@pytest.fixture(autouse=True)
def on_the_cpu(best_backend):
    if best_backend.is_cuda:
        pytest.skip("for the CPU only")


def telling_rows(width):
    """Every magnitude that a float16 scale has, then ties between codes, equal extremes of both signs, and zeros."""
    rows = torch.randn(64, width) * 10 ** torch.linspace(-9, 5, 64)[:, None]
    ties = torch.randint(-254, 255, (64, width)) / 2
    ties[:32, ::32], ties[32:, 5::32], ties[32:, 9::32] = 127, 128, -128
    return torch.cat([rows, ties, -ties, torch.zeros(1, width), -torch.zeros(1, width)])


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_bytes_and_values_are_ggufs(backend, format, dtype):
    rows, kind = telling_rows(96).to(dtype), gguf.GGMLQuantizationType[format.name]
    cache, slots = (
        Cache(poisoned((1, len(rows), 1, format.row_bytes(96)), torch.uint8), format=format),
        torch.arange(194),
    )
    blocks = gguf.quantize(rows.float().numpy(), kind)

    write(backend, attnkit.write_mla, rows, None, cache, slots)

    np.testing.assert_array_equal(cache.data[0, :, 0], blocks)
    np.testing.assert_array_equal(read(backend, cache, slots)[:, 0], gguf.dequantize(blocks, kind))


def test_any_bytes_read_as_gguf_reads_them(backend, format):
    blocks = torch.randint(0, 256, (500, format.row_bytes(64)), dtype=torch.uint8)
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[format.name])
    cache, slots = Cache(blocks[None], format=format), torch.arange(500)
    np.testing.assert_array_equal(read(backend, cache, slots)[:, 0], expected)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(reference.read_cache(cache, slots)[:, 0], expected)


@pytest.mark.parametrize("layout", [Layout.BSND, Layout.BNSD])
@pytest.mark.parametrize(("heads", "width"), [(1, 576), (3, 32), (8, 128)])
def test_keys_beside_values_of_another_kind(backend, format, layout, heads, width):
    expected = [empty_cache(4, 5, heads, width, kind, layout=layout) for kind in (format, FP16)]
    caches, rows, slots = copy.deepcopy(expected), randn(2, 13, heads, 2 * width)[..., ::2], some_slots(13, 20)
    write(backend, attnkit.write_kv, *rows, *caches, slots)
    reference.write_kv(*rows, *expected, slots)
    for cache, model in zip(caches, expected, strict=True):
        assert_same_bytes(cache, model)


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf, 1e9])
def test_a_block_that_the_format_cannot_hold_never_reads_as_numbers(backend, format, spoiler):
    cache, rows = empty_cache(1, 1, 1, 64, format), torch.ones(1, 64)
    rows[0, 40] = spoiler
    write(backend, attnkit.write_mla, rows, None, cache, ints([0]))
    decoded = read(backend, cache, ints([0])).flatten()
    assert not decoded[32:].isfinite().any() and torch.allclose(decoded[:32], torch.ones(32), atol=1e-3)


def test_offsets_pass_32_bits(backend, format):
    data = torch.empty(2**32 // format.row_bytes(576) + 2, 1, 1, format.row_bytes(576), dtype=torch.uint8)
    cache, last, row = Cache(data, format=format), ints([len(data) - 1]), randn(1, 576)
    write(backend, attnkit.write_mla, row, None, cache, last)
    out = attnkit.mla_attention(randn(1, 2, 576, dtype=FP32), cache, last[None], ints([1]), scale=1.0)
    expected = reference.read_cache(Cache(data[-1:], format=format), ints([0]))
    np.testing.assert_allclose(out[:, :1], expected[..., :512], rtol=1e-6)


def test_what_is_no_whole_blocks_is_refused(format):
    size, slots = format.row_bytes(64), ints([0])
    with refused("channels", "32"):
        format.row_bytes(48)
    for shape, layout, problem in [
        ((1, 2, 1, size + 1), Layout.BSND, "bytes"),
        ((1, 1, 1, 2, 64), Layout.NZ, "BSND or BNSD"),
    ]:
        cache = Cache(poisoned(shape, torch.uint8), format=format, layout=layout)
        with refused("cache", problem, untouched=[cache.data]):
            attnkit.write_mla(randn(1, 64), None, cache, slots)
    with refused("cache", "adjacent|contiguous"):
        attnkit.read_cache(Cache(poisoned((1, 2, 1, 2 * size), torch.uint8)[..., ::2], format=format), slots)
    cache = empty_cache(1, 2, 1, 64, format)
    with refused("latent", untouched=[cache.data]):
        attnkit.write_mla(randn(1, 48), None, cache, slots)
