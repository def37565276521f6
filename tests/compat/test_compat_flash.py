"""attnkit.compat.flash_attn's attention calls."""

import math
import random

import numpy as np
import pytest
import torch
from compat_helpers import assert_close, call, one_request, paged, rotated, some_emulated
from helpers import BF16, FP16, bits, ints, offsets, randn, refused, shuffled_table, to_device

from attnkit.compat import flash_attn
from attnkit.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache


def draw_options(draw, heads):
    options = {
        "softmax_scale": 0.2,
        "causal": True,
        "window_size": draw.choice([(5, 2), (-1, 1), (3, -1)]),
        "softcap": 1.5,
        "alibi_slopes": torch.rand(heads) / 4,
    }
    return {name: value for name, value in options.items() if draw.random() < 0.4}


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
        ("k_cache", {"q": randn(2, 1, 4, 8)}),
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
        ("window_size", {"window_size": (1.5, 0)}),
        ("window_size", {"window_size": ints([1, 2, 3])}),
        ("window_size", {"window_size": 3}),
        ("softcap", {"softcap": math.nan}),
        ("softcap", {"softcap": "30"}),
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


WINDOWS = {
    "tensor": torch.tensor([3, 1]),
    "int32": ints([3, 1]),
    "array": np.array([3, 1]),
    "list": [3, 1],
    "scalars": (torch.tensor(3), np.int8(1)),
}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *[({"window_size": window}, {"window_size": (3, 1)}) for window in WINDOWS.values()],
        ({"window_size": (-7, 1)}, {"window_size": (-1, 1)}),
        ({"window_size": torch.tensor([2, -3])}, {"window_size": (2, -1)}),
        ({"softcap": -1.0}, {}),
        ({"softmax_scale": torch.tensor(0.25), "softcap": np.float32(2)}, {"softmax_scale": 0.25, "softcap": 2}),
    ],
    ids=str,
)
def test_options_in_every_form_that_the_original_takes(best_backend, given, meant):
    q, k, v, cu = randn(1, 5, 2, 32), randn(1, 9, 2, 32), randn(1, 9, 2, 32), (ints([0, 5]), ints([0, 9]), 5, 9)
    q, k, v, cu = to_device((q, k, v, cu), best_backend.device)
    expected = one_request(q[0].cpu(), k[0].cpu(), v[0].cpu(), **meant)[0]
    assert_close(flash_attn_func(q, k, v, **given)[0], expected)
    assert_close(flash_attn_varlen_func(q[0], k[0], v[0], *cu, **given), expected)
    appended = flash_attn_with_kvcache(q, k.clone(), v.clone(), k[:, 7:], v[:, 7:], cache_seqlens=7, **given)
    assert_close(appended[0], expected)


@pytest.mark.parametrize("seed", range(4))
def test_packed_calls(best_backend, seed):
    options, lengths = draw_options(random.Random(seed), 4) | {"return_attn_probs": True}, [4, 0, 6]
    qkv, q, kv, cu = randn(2, 5, 3, 4, 32), randn(2, 5, 4, 32), randn(2, 5, 2, 2, 32), offsets(lengths)
    flat_qkv, flat_q, flat_kv = (x.flatten(0, 1) for x in (qkv, q, kv))
    for function, arguments, parts, split in [
        (flash_attn.flash_attn_qkvpacked_func, [qkv], flat_qkv.unbind(1), 5),
        (flash_attn.flash_attn_kvpacked_func, [q, kv], (flat_q, *flat_kv.unbind(1)), 5),
        (flash_attn.flash_attn_varlen_qkvpacked_func, [flat_qkv, cu, 6], flat_qkv.unbind(1), lengths),
        (
            flash_attn.flash_attn_varlen_kvpacked_func,
            [flat_q, flat_kv, cu, cu, 6, 6],
            (flat_q, *flat_kv.unbind(1)),
            lengths,
        ),
    ]:
        out, lse, _ = call(best_backend, function, *arguments, **options)
        scores = {name: value for name, value in options.items() if name != "return_attn_probs"}
        expected = [one_request(*request, **scores) for request in zip(*(x.split(split) for x in parts), strict=True)]
        assert_close(out.reshape(10, 4, 32), torch.cat([part[0] for part in expected]))
        assert_close(lse.movedim(-2, 0).reshape(4, 10), torch.cat([part[1] for part in expected], 1), BF16)


def test_packed_calls_name_their_own_arguments(best_backend):
    qkv, cu = randn(1, 2, 3, 2, 16), ints([0, 2])
    for argument, function, arguments in [
        ("qkv", flash_attn.flash_attn_qkvpacked_func, [qkv[:, :, :2]]),
        ("dropout_p", flash_attn.flash_attn_qkvpacked_func, [qkv, 0.1]),
        ("kv", flash_attn.flash_attn_kvpacked_func, [qkv[:, :, 0], qkv]),
        ("kv", flash_attn.flash_attn_kvpacked_func, [qkv[:, :, 0], qkv[:, :, 1:].double()]),
        ("cu_seqlens", flash_attn.flash_attn_varlen_qkvpacked_func, [qkv[0], cu + 1, 2]),
        ("kv", flash_attn.flash_attn_varlen_kvpacked_func, [qkv[0, :, 0], qkv[0], cu, cu, 2, 2]),
    ]:
        with refused(argument, f"^{function.__name__}: "):
            call(best_backend, function, *arguments, check_values=True)


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_length_beyond_the_table_is_a_runtime_error_as_in_the_original(best_backend, appends, as_tensor):
    """A length that is a number is known to the host, so it needs no `check_values`."""
    given = appending_call() | ({} if appends else dict.fromkeys(["k", "v", "rotary_cos", "rotary_sin"]))
    length = 8 if appends else 9
    given["cache_seqlens"] = ints([length, 1]) if as_tensor else length
    with pytest.raises(RuntimeError, match=r"cache_seqlens is [89].* block_table has room for 8 keys"):
        call(best_backend, flash_attn_with_kvcache, **given, check_values=as_tensor)
