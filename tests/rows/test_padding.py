"""unpad, repad, last_tokens and la_preprocess. All are exact."""

import numpy as np
import pytest
import torch
from helpers import BF16, FP16, FP32, bits, ints, offsets, poisoned, randn, refused, to_device

import attnkit
from attnkit import reference
from attnkit.reference._arrays import to_numpy

emulated = pytest.mark.emulated


def assert_same(actual, expected):
    actual = to_numpy(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def random_bits(shape, dtype):
    return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0]


def round_trip(backend, padded, lens):
    context, places = backend.context(), padded.shape[1]
    padded, lens = to_device((padded, lens), backend.device)
    packed = attnkit.unpad(padded, lens, context=context)
    assert_same(packed, reference.unpad(padded, lens))
    assert_same(attnkit.repad(packed, lens, places, context=context), reference.repad(packed, lens, places))
    assert_same(attnkit.last_tokens(packed, lens, context=context), reference.last_tokens(packed, lens))


@emulated
@pytest.mark.parametrize("row", [(), (3,), (2, 20), (4100,), (0,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, BF16, FP32, torch.int64], ids=str)
def test_any_type_and_row(backend, dtype, row):
    round_trip(backend, random_bits((6, 5, *row), dtype), ints([0, 5, 0, 0, 2, 0]))


@emulated
@pytest.mark.parametrize(("sequences", "places"), [(0, 4), (3, 0), (1, 1), (256, 2), (1000, 3)])
def test_any_batch(backend, sequences, places):
    round_trip(backend, torch.randint(1, 99, (sequences, places)), torch.randint(places + 1, (sequences,)))


def test_large_batches(backend):
    round_trip(backend, torch.randint(1, 99, (70000, 3)), torch.randint(4, (70000,)))
    round_trip(backend, random_bits((5, 512, 4096), FP32), ints([512, 500, 512, 511, 40]))


@emulated
def test_strided_source_and_result(backend):
    padded, lens = randn(4, 3, 5, 6, 8).permute(1, 0, 3, 2, 4)[..., :4], ints([4, 9, 1, 9, 3, 9])[::2]
    round_trip(backend, padded, lens)
    padded, lens, pool = to_device((padded, lens, poisoned((4, 3, 6, 5, 4, 2), BF16)), backend.device)
    packed = attnkit.unpad(padded, lens, context=backend.context())
    out = attnkit.repad(packed, lens, out=pool[..., 0].transpose(0, 1), context=backend.context())
    assert_same(out, reference.repad(packed, lens, 4))
    assert pool[..., 1].isnan().all()


@emulated
def test_spare_rows_and_offsets(backend):
    given = ints([[11, 12, 9, 9], [21, 9, 9, 9], [31, 32, 33, 9]]), ints([2, 1, 3])
    out, starts, shifts = (poisoned((size,), torch.int32).to(backend.device) for size in (9, 4, 9))
    options = {"out": out, "cu_seqlens": starts, "padding_offsets": shifts, "context": backend.context()}
    attnkit.unpad(*to_device(given, backend.device), **options)
    assert out.tolist() == [11, 12, 21, 31, 32, 33, 0, 0, 0]
    assert shifts.tolist() == [0, 0, 2, 5, 5, 5, 0, 0, 0]
    assert torch.equal(starts.cpu(), offsets([2, 1, 3]))


@emulated
def test_bad_lengths_on_a_gpu_stay_in_bounds(backend):
    if not backend.is_cuda:
        pytest.skip("the CPU refuses them")
    padded, lens = to_device((torch.arange(1, 13).reshape(3, 4), ints([-5, 2**40, 4], torch.int64)), backend.device)
    pool = torch.full((8,), -1, device=backend.device)
    packed = attnkit.unpad(padded, lens, out=pool[1:7], context=backend.context())
    assert pool.tolist() == [-1, 5, 6, 7, 8, 9, 10, -1]
    assert attnkit.repad(packed, lens, 4, context=backend.context()).tolist() == [[0] * 4, [5, 6, 7, 8], [9, 10, 0, 0]]
    assert attnkit.last_tokens(packed, lens, context=backend.context()).tolist() == [0, 0, 0]


def test_bad_padding_arguments(best_backend):
    context = best_backend.context(check_values=True)
    padded, out = to_device((randn(2, 4, 3), poisoned((5, 3), BF16)), best_backend.device)
    for lens in (ints([5, 0]), ints([-1, 2]), ints([3, 3]), ints([1]), torch.ones(2)):
        with refused("lens", untouched=[out]):
            attnkit.unpad(padded, lens.to(out.device), out=out, context=context)
    lens = ints([3, 3]).to(out.device)
    with refused("out"):
        attnkit.unpad(padded, lens, out=out.half())
    with refused("lens", "adds up to 6", untouched=[padded]):
        attnkit.repad(out, lens, out=padded, context=context)
    with refused("lens", "adds up to 6"):
        attnkit.last_tokens(out, lens, context=context)
    with refused("max_len"):
        attnkit.repad(out, lens)
    with refused("max_len"):
        attnkit.repad(out, lens, 3, out=padded)


def check_la(backend, inputs, align):
    outputs = attnkit.la_preprocess(*to_device(inputs, backend.device), align=align, context=backend.context())
    for actual, expected in zip(outputs, reference.la_preprocess(*inputs, align=align), strict=True):
        numbers = ~np.isnan(expected)
        assert actual.is_contiguous() and np.array_equal(actual.isnan().cpu(), ~numbers)
        assert np.array_equal(bits(actual).numpy()[numbers], expected.view(np.int16)[numbers])
    return outputs


@emulated
@pytest.mark.parametrize("width", [128, 4])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_la_preprocess_on_every_value(backend, dtype, width):
    every = torch.arange(-32768, 32768).short().view(dtype).reshape(2, -1, 4, width)
    outputs = check_la(backend, [every, every[:1, :3], every[:, :0]], 7)
    if dtype == FP16:  # even the payloads of NaNs
        assert torch.equal(bits(outputs[0][:, :, : every.shape[1]]), bits(every.transpose(1, 2)))


@emulated
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_la_preprocess_on_views(backend, dtype):
    qkv = randn(2, 9, 3, 5, 40, dtype=dtype)
    check_la(backend, [qkv[:, :, 0], qkv[:, :8, 1, :2], qkv[:, :, 2, :, 8:]], 8)
    check_la(backend, [qkv[:, :, 0, :, ::2], qkv[:, :, 1, :, 1:], qkv[:, :, 2, :, :0]], 256)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_la_preprocess_of_a_size_that_is_streamed(backend, dtype):
    q = randn(1, 1, 40, 128, dtype=dtype) * randn(1, 1100, 1, 1, dtype=dtype)
    out = attnkit.la_preprocess(*to_device([q, q[:, :1], q[:, :1]], backend.device), context=backend.context())[0].cpu()
    assert torch.equal(out[:, :, :1100], q.transpose(1, 2).half()) and not bits(out[:, :, 1100:]).any()


def test_bad_la_preprocess_arguments(best_backend):
    x, out = to_device((randn(1, 5, 2, 8), poisoned((1, 2, 4, 8), FP16)), best_backend.device)
    for argument, inputs, options in [
        ("q", (x.float(), x, x), {}),
        ("k", (x, x.half(), x), {}),
        ("v", (x, x, x[0]), {}),
        ("align", (x, x, x), {"align": 0}),
        ("out_k", (x, x, x), {"out_k": out}),
    ]:
        with refused(argument, untouched=[out]):
            attnkit.la_preprocess(*inputs, **options)
