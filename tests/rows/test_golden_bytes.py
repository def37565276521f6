"""The bytes of every cache and weight format, written out. Stored data outlives a release, so none may change."""

import numpy as np
import pytest
import torch
from helpers import BF16, FP8, FP16, FP32, INT8, PACKED_BYTES, bits, ints, poisoned
from test_caches import PACKED_WIDTHS, read, twin, write

import attnkit
from attnkit import Cache, Format, Layout, Projection, WeightLayout

pytestmark = pytest.mark.emulated


def hex_of(tensor):
    return bits(tensor).numpy().tobytes().hex()


@pytest.mark.parametrize(
    ("layout", "dtype", "shape", "offset"),
    [
        (Layout.BSND, FP16, (2, 16, 2, 64), 2533),
        (Layout.BNSD, FP16, (2, 2, 16, 64), 3301),
        (Layout.NZ, FP16, (2, 2, 4, 16, 16), 3637),
        (Layout.NZ, INT8, (2, 2, 2, 16, 32), 3685),
    ],
)
def test_the_offset_of_page_1_slot_3_head_1_channel_37(backend, layout, dtype, shape, offset):
    cache = twin(Cache(torch.zeros(shape, dtype=dtype), layout=layout), backend)
    row = torch.zeros(1, 2, 64)
    row[0, 1, 37] = 5
    write(backend, attnkit.write_kv, row, None, cache, None, ints([16 + 3]))
    assert cache.data.flatten().nonzero().tolist() == [[offset]]


# In every golden row, channel 0 is 3, channel 1 is -1, channel 2 is 17/128 (a tie) and the last code's is 1000.
# Under a scale of 2^-7 the first three are the codes 384, -128 and 16; under 4, 1000 becomes 256, which is 0x78.
GOLDEN_PAGES = {
    Format.FP8_V32: {
        656: "7c f0 58",
        656 + 511: "78",
        656 + 512: "0000003c 00008034 00008034 00008040",  # 2^-7, twice the floor of 2^-22, and 4
        656 + 528: "c03f",
        656 + 654: "00c0",
    },
    Format.FP8_V4: {576: "7c f0 58", 576 + 447: "78 c03f", 576 + 574: "00c0", 2 * 576 + 8: "78 69 69 69 69 69 81"},
    Format.FP8_INDEXER: {128: "34 a8 10", 128 + 127: "78", 2 * 128 + 4: "00008040"},
}


@pytest.mark.parametrize("format", GOLDEN_PAGES)
def test_bytes_of_the_packed_formats(backend, format):
    width, row_bytes = PACKED_WIDTHS[format], PACKED_BYTES[format]
    codes = 128 if format is Format.FP8_INDEXER else width - 64
    row = torch.zeros(1, width)
    row[0, [0, 1, 2, codes - 1]] = torch.tensor([3, -1, 17 / 128, 1000])
    if codes < width:
        row[0, [codes, -1]] = torch.tensor([1.5, -2])
    golden = bytearray(2 * row_bytes)
    for offset, text in GOLDEN_PAGES[format].items():
        golden[offset : offset + len(bytes.fromhex(text))] = bytes.fromhex(text)
    cache = twin(Cache(torch.zeros(1, 2, 1, row_bytes, dtype=torch.uint8), format=format), backend)

    write(backend, attnkit.write_mla, row, None, cache, ints([1]))

    assert cache.data.cpu().numpy().tobytes() == golden
    row[0, [2, codes - 1]] = torch.tensor([1 / 8, 1024])
    assert torch.equal(read(backend, cache, ints([1]))[0], row)


@pytest.mark.parametrize(
    ("format", "golden"),
    [
        (Format.Q8_0, "0038 81 01 ff 03" + "00" * 12 + "11" + "00" * 14 + "40"),  # a scale of 0.5; halves leave zero
        (Format.Q4_0, "f047 90 88 88 88" + "88" * 11 + "c8"),  # 63.5 / 8; channel 16 shares a byte with channel 0
    ],
)
def test_bytes_of_ggmls_blocks(backend, format, golden):
    if backend.is_cuda:
        pytest.skip("for the CPU only")
    row = torch.zeros(1, 32)
    row[0, [0, 1, 2, 3, 16, 31]] = torch.tensor([-63.5, 0.25, -0.25, 1.25, 8.5, 32])
    cache = Cache(poisoned((1, 1, 1, format.row_bytes(32)), torch.uint8), format=format)
    write(backend, attnkit.write_mla, row, None, cache, ints([0]))
    assert hex_of(cache.data) == golden.replace(" ", "")


@pytest.mark.parametrize(
    ("dtype", "scale", "offset", "golden", "stored_scale"),
    [
        (INT8, 0.5, None, "00 02 fe 7f 80 00", None),
        (INT8, 0.5, 3, "fe fe fa 7f 80 00", None),
        (FP8, 0.5, None, "30 3c c2 7e fe 7f", None),
        (INT8, "token", None, "00 00 00 7f c0 00", 896 / 127),
        (FP8, "token", None, "20 2c b2 7e f6 7f", 2),
    ],
)
def test_codes_round_to_even_and_saturate(backend, dtype, scale, offset, golden, stored_scale):
    row = torch.tensor([[[0.25, 0.75, -1.25, 896, -450, torch.nan]]])
    scales = torch.zeros(1, 1, 1) if scale == "token" else scale
    offsets = None if offset is None else ints([[offset] * 6])
    cache = twin(Cache(poisoned((1, 1, 1, 6), dtype), scale=scales, offset=offsets), backend)
    write(backend, attnkit.write_kv, row, None, cache, None, ints([0]))
    assert bits(cache.data).numpy().tobytes() == bytes.fromhex(golden)
    if stored_scale:
        assert cache.scale.item() == np.float32(stored_scale)


@pytest.mark.parametrize(
    ("dtype", "golden"),
    [(FP32, "0080803f 0080c1bf 0010803f"), (BF16, "803f c2bf 803f"), (FP16, "043c 0cbe 003c")],
)
def test_floats_round_to_even(backend, dtype, golden):
    row = torch.tensor([[[1 + 2**-8, -1.5 - 3 * 2**-8, 1 + 2**-11]]])
    cache = twin(Cache(poisoned((1, 1, 1, 3), dtype)), backend)
    write(backend, attnkit.write_kv, row, None, cache, None, ints([0]))
    assert hex_of(cache.data) == golden.replace(" ", "")


@pytest.mark.parametrize(
    ("scale", "golden"),
    [
        (torch.tensor([1.0, 0.5]), "0c e8 18 d0"),
        (torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "0c f4 04 fa"),
        (ints([0x3F800000, 0x7_3F000000], torch.int64), "0c e8 18 d0"),  # 1 and 0.5, in the low halves
    ],
)
def test_scales_by_head_and_channel_beside_a_rotary_part(backend, scale, golden):
    rows = torch.tensor([[[12, -24, 1.5], [12, -24, -2]]])
    cache = twin(Cache(poisoned((1, 1, 2, 2), INT8), scale=scale, rope=poisoned((1, 1, 2, 1), BF16)), backend)
    write(backend, attnkit.write_kv, rows, None, cache, None, ints([0]))
    assert (hex_of(cache.data), hex_of(cache.rope)) == (golden.replace(" ", ""), "c03f00c0")
    assert torch.equal(read(backend, cache, ints([0])), rows)


@pytest.mark.parametrize(("dtype", "offset"), [(INT8, 205), (BF16, 199), (FP16, 211), (FP32, 211), (FP8, 211)])
def test_the_offset_of_row_19_column_5_of_a_tiled_weight(backend, dtype, offset):
    weight = torch.zeros(32, 8)
    weight[19, 5] = 1
    scale = {INT8: torch.ones(32), FP8: torch.ones(1, 1)}.get(dtype)
    source = Projection(weight.to(backend.device, dtype), scale=scale if scale is None else scale.to(backend.device))
    tiled = poisoned((32, 8), dtype, backend.device)
    attnkit.pack_projection(source, Projection(tiled, layout=WeightLayout.TILED), context=backend.context())
    assert bits(tiled).flatten().nonzero().tolist() == [[offset]]
