"""DeepSeek-V4.1's FP8 and FP4 rows, interleaved and split, and its MXFP4 index keys."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import BF16, FP32, empty_cache, ints, poisoned, randn, refused, to_device
from test_caches import assert_same_bytes, read, some_slots, twin, write

import attnkit
from attnkit import Cache, Format, reference

# Channels, channels to a scale, and bytes of codes.
SIZES = {
    Format.FP8_V41: (512, 32, 512),
    Format.FP8_V41_SPLIT: (512, 32, 512),
    Format.FP4_V41: (512, 16, 256),
    Format.FP4_V41_SPLIT: (512, 16, 256),
    Format.MXFP4_INDEXER: (128, 32, 64),
}
FLOAT4 = [format for format in SIZES if "FP4" in format.name]
every_format = pytest.mark.parametrize("format", SIZES, ids=lambda format: format.name)
pytestmark = pytest.mark.emulated


def stored(backend, format, rows):
    """A cache of one page that holds `rows`."""
    data = poisoned((1, len(rows), 1, format.row_bytes(rows.shape[1])), torch.uint8)
    cache = twin(Cache(data, format=format), backend)
    write(backend, attnkit.write_mla, rows, None, cache, torch.arange(len(rows)))
    return cache


def first_group(format, values):
    row = torch.zeros(1, SIZES[format][0])
    row[0, : len(values)] = torch.tensor(values)
    return row


@pytest.mark.parametrize(
    ("format", "codes", "scale", "zero_scale", "codes_at", "scales_at"),
    [
        (Format.FP8_V41, "7e e8 5a 72", 0x79, 105, 528, 528 + 512),
        (Format.FP8_V41_SPLIT, "7e e8 5a 72", 0x79, 105, 512, 3 * 512 + 16),
        (Format.FP4_V41, "a7 41", 0x39, 1, 288, 288 + 256),
        (Format.FP4_V41_SPLIT, "a7 41", 0x39, 1, 256, 3 * 256 + 32),
        (Format.MXFP4_INDEXER, "96 20", 0x80, 1, 64, 3 * 64 + 4),
    ],
)
def test_golden_bytes_of_the_second_of_three_slots(backend, format, codes, scale, zero_scale, codes_at, scales_at):
    width, group, code_bytes = SIZES[format]
    golden = bytearray(b"\xff" * 3 * (code_bytes + width // group))
    golden[codes_at : codes_at + code_bytes] = bytes.fromhex(codes).ljust(code_bytes, b"\0")
    golden[scales_at : scales_at + width // group] = [scale] + [zero_scale] * (width // group - 1)
    model = Cache(poisoned((1, 3, 1, len(golden) // 3), torch.uint8), format=format)
    cache, row = twin(model, backend), first_group(format, [7, -1, 0.3, 2.5])

    write(backend, attnkit.write_mla, row, None, cache, ints([1]))
    reference.write_mla(row, None, model, ints([1]))

    assert cache.data.cpu().numpy().tobytes() == golden == model.data.numpy().tobytes()


@pytest.mark.parametrize("format", FLOAT4)
@pytest.mark.parametrize("sign", [1, -1])
def test_float4_ties_go_to_the_even_code_and_zero_keeps_its_sign(backend, format, sign):
    # Multiplying by the inverse of 15/8 in place of dividing would move some of these.
    scale = 4 if format is Format.MXFP4_INDEXER else 15 / 8
    row = first_group(format, [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]) * scale * sign
    expected = first_group(format, [6, 0, 1, 1, 2, 2, 4, 4]) * scale * sign
    decoded = read(backend, stored(backend, format, row), ints([0]))[0]
    assert torch.equal(decoded.view(torch.int32), expected.view(torch.int32))


def test_only_fp4_saturates(backend):
    for format, largest in [
        (Format.FP4_V41, 2688),
        (Format.FP8_V41, 3 * 2.0**100),
        (Format.MXFP4_INDEXER, 3 * 2.0**100),
    ]:
        cache = stored(backend, format, first_group(format, [-3 * 2.0**100]))
        assert read(backend, cache, ints([0]))[0, 0, 0] == -largest


@every_format
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_rows_of_every_magnitude_get_the_references_bytes(backend, format, dtype):
    width = SIZES[format][0]
    sizes = 2 ** torch.cat([torch.linspace(-148, 124, 24), torch.linspace(-16, 13, 24)]).double()
    ties = torch.randint(-24, 25, (8, width)) / 4 * torch.randint(8, 16, (8, 1))
    rows = torch.cat([torch.randn(48, width).double() * sizes[:, None], ties, -torch.zeros(1, width)]).to(dtype)
    model, slots = empty_cache(13, 5, 1, width, format), some_slots(len(rows), 65)
    cache = twin(copy.deepcopy(model), backend)

    write(backend, attnkit.write_mla, rows, None, cache, slots)
    reference.write_mla(rows, None, model, slots)

    assert_same_bytes(cache, model)


@every_format
def test_any_bytes_read_as_ml_dtypes_reads_them(backend, format):
    width, group, code_bytes = SIZES[format]
    codes, scales = (torch.randint(0, 256, (64, n), dtype=torch.uint8) for n in (code_bytes, width // group))
    scales.view(-1)[:256] = torch.arange(256)
    interleaved = format in (Format.FP8_V41, Format.FP4_V41)
    data = torch.cat([codes, scales], 1) if interleaved else torch.cat([codes.flatten(), scales.flatten()])
    cache, slots = Cache(data.view(1, 64, 1, -1), format=format), torch.arange(64)
    if format in FLOAT4:
        values = torch.stack([codes & 15, codes >> 4], -1).flatten(1).numpy().view(ml_dtypes.float4_e2m1fn)
    else:
        values = codes.numpy().view(ml_dtypes.float8_e4m3fn)
    factors = scales.numpy().view(ml_dtypes.float8_e4m3fn if group == 16 else ml_dtypes.float8_e8m0fnu)
    expected = values.astype(np.float64) * factors.astype(np.float64).repeat(group, 1)

    np.testing.assert_array_equal(reference.read_cache(cache, slots)[:, 0], expected)
    np.testing.assert_array_equal(read(backend, twin(cache, backend), slots)[:, 0], torch.tensor(expected).float())


@every_format
@pytest.mark.parametrize("spoiler", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_nan_or_an_infinity_spoils_its_group_and_no_other(backend, format, spoiler):
    width, group, _ = SIZES[format]
    rows, spoilt = torch.full((1, width), -3.0), torch.arange(width) // group == 1
    rows[0, group + 5] = spoiler
    model = Cache(poisoned((1, 1, 1, format.row_bytes(width)), torch.uint8), format=format)
    reference.write_mla(rows, None, model, ints([0]))

    cache = stored(backend, format, rows)

    assert_same_bytes(cache, model)
    decoded = read(backend, cache, ints([0])).flatten()
    assert decoded[spoilt].isnan().all() and (decoded[~spoilt] == -3).all()


@every_format
@pytest.mark.parametrize("heads", [1, 40])
def test_attention_to_a_cache_of_one_slot_whose_scales_have_no_strides(backend, format, heads):
    width = SIZES[format][0]
    cache = stored(backend, format, randn(1, width))
    q, table, lengths = to_device((randn(1, heads, width), ints([[0]]), ints([1])), backend.device)
    out = attnkit.mla_attention(q, cache, table, lengths, value_width=width, scale=0.1, context=backend.context())
    assert torch.equal(out.float().cpu(), read(backend, cache, ints([0])).expand(-1, heads, -1))


@every_format
def test_other_sizes_are_refused(format):
    width = SIZES[format][0]
    with refused("channels", str(width)):
        format.row_bytes(width + 32)
    cache = Cache(poisoned((2, 4, 1, 584), torch.uint8), format=format)
    with refused("cache", str(format.row_bytes(width)), untouched=[cache.data]):
        attnkit.write_mla(randn(1, width), None, cache, ints([0]))
