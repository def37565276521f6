"""What holds for every operator, whatever state its caller is in and whatever it asks for."""

import ctypes
import ctypes.util
import platform
import threading

import numpy as np
import pytest
import torch
from cuda_calls import CALLS, tensors_in
from helpers import FP32, bits, ints, randn, refused, to_device

import attnkit
from attnkit import Compressor, Context, KeyStream

ROUND_UPWARD = 0x800 if platform.machine() == "x86_64" else 0x400000


def with_tiny_values(name):
    torch.manual_seed(0)
    operator, arguments = CALLS[name](0)
    for tensor in tensors_in(arguments).values():
        if tensor.dtype in (torch.bfloat16, FP32):
            tensor[..., ::2] *= 1e-39
    return operator, arguments


@pytest.mark.parametrize("name", CALLS)
def test_the_callers_floating_point_mode_changes_nothing_and_is_kept(name):
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    (operator, plain), (_, under_modes) = with_tiny_values(name), with_tiny_values(name)
    operator(**plain)
    torch.set_flush_denormal(True)
    libm.fesetround(ROUND_UPWARD)
    try:
        operator(**under_modes)
        kept = libm.fegetround() == ROUND_UPWARD and np.float32(1e-30) * np.float32(1e-10) == 0
    finally:
        libm.fesetround(0)
        torch.set_flush_denormal(False)
    assert kept
    for path, tensor in tensors_in(plain).items():
        assert torch.equal(bits(tensor), bits(tensors_in(under_modes)[path])), path


def test_subnormal_keys_are_ranked_alike_on_every_thread():
    call = (torch.randn(4, 4, 32), torch.rand(4, 4), KeyStream(1e-39 * torch.randn(4, 9000, 1, 32)), 50)
    expected = attnkit.index_topk(*call, context=Context(threads=1))
    flushes = platform.machine() == "x86_64"  # then all scores tie
    assert (expected.max() == 49) == flushes
    torch.set_flush_denormal(True)
    try:
        assert all(torch.equal(attnkit.index_topk(*call, context=Context(threads=n)), expected) for n in (1, 2, 3))
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.emulated
def test_an_empty_result_takes_no_work(best_backend):
    most = 2**31 - 1
    rows, lens, one = to_device((randn(3, 0), ints([3] * 64) // 64, randn(1, 1, 1, 8)), best_backend.device)
    assert attnkit.repad(rows, lens, most).shape == (64, most, 0)
    starts = lens.new_empty(65)
    attnkit.unpad(rows.new_empty(64, 1, 0), lens + 1, out=rows.new_empty(most, 0), cu_seqlens=starts)
    assert starts.tolist() == list(range(65))
    keys = one.expand(2**29, 1, 1, 8)
    assert attnkit.attention(keys[:, :0], keys, keys).shape == (2**29, 0, 1, 8)


@pytest.mark.parametrize(
    ("argument", "words", "options"),
    [
        ("window", "has a side of None, expected an integer", {"window": (None, 0)}),
        ("window", "has a side of 1.5", {"window": (0, 1.5)}),
        ("window", r"is \(1, 2, 3\), expected a pair", {"window": (1, 2, 3)}),
        ("window", "side of 36893488147419103232, expected an integer of 64 bits", {"window": (2**65, 0)}),
        ("causal", "is 'False', expected True or False", {"causal": "False"}),
        ("scale", r"is 1e\+39, which float32 cannot hold", {"scale": 1e39}),
        ("context.threads", "is 4294967296, expected an integer of 32 bits", {"context": Context(threads=2**32)}),
        ("mask_rows", "is 1, expected an attnkit.MaskRows", {"mask_rows": 1}),
    ],
)
def test_a_message_names_what_is_really_wrong(argument, words, options):
    q = randn(1, 1, 1, 8)
    with refused(argument, words):
        attnkit.attention(q, q, q, **options)


def test_a_number_that_is_too_large_is_told_its_limit():
    q = randn(1, 1, 1, 8)
    with refused("kv.ratio", "expected 1 to 1073741823"):
        attnkit.sparse_mla_attention(q, KeyStream(q, ratio=2**30), scale=1.0, value_width=8)
    with refused("top_k", "from 0 to 1073741823"):
        attnkit.index_topk(q, q[..., 0], KeyStream(q), 2**30)
    with refused("value_width", "is 2.5, expected an integer"):
        attnkit.sparse_mla_attention(q, KeyStream(q), scale=1.0, value_width=2.5)
    with refused("values", "the limit is"):
        values = q[0].expand(2**20, 2**11, 8)
        attnkit.compress_kv(
            values, values, Compressor(q[0, 0], q[0, 0, 0]), randn(1, 1, 16), KeyStream(randn(1, 1, 1, 8))
        )


def test_an_error_keeps_the_arguments_that_it_names_apart():
    with pytest.raises(attnkit.ArgumentError) as caught:
        attnkit.attention(randn(1, 1, 1, 8), k := randn(1, 1, 1, 16), k)
    assert caught.value.phrases == ("has 16 channels, but ", "q", " has 8")
    names = {"q": "query", "k": "key", "has": "unrelated"}
    assert str(caught.value.renamed("sdpa", names)) == "sdpa: key has 16 channels, but query has 8"


def test_a_workspace_that_a_running_call_holds_is_refused():
    q = randn(1, 600, 4, 64)
    context = Context(threads=1, workspace=torch.empty(1 << 23, dtype=torch.uint8))
    expected, refusals, wrong = attnkit.attention(q, q, q), [], []

    def keep_calling():
        for _ in range(2000):
            try:
                wrong.append(not torch.equal(attnkit.attention(q, q, q, context=context), expected))
            except attnkit.ArgumentError as error:
                refusals.append(str(error))
            if refusals:
                return

    threads = [threading.Thread(target=keep_calling) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert refusals == ["attention: workspace is in use by a call that is still running"] and not any(wrong)
