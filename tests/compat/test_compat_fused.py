"""npu_fused_infer_attention_score and its second version, in each form that vllm-ascend calls them."""

import inspect
import itertools
import math

import numpy as np
import pytest
import torch
from compat_helpers import assert_close, atb_layout, call, paged, softmax_average
from helpers import BF16, FP8, FP32, INT8, ints, poisoned, randn, refused, shuffled_table, to_device

from attnkit.compat import ascend
from attnkit.compat.ascend import npu_fused_infer_attention_score as fused
from attnkit.compat.ascend import npu_fused_infer_attention_score_v2 as fused_v2

TRIANGLE = torch.ones(2048, 2048, dtype=INT8).triu(1)
HEADS, PAGE_SIZE, SCALE = 4, 16, 0.11
KV_LENS = [21, 0, 3, 16]


def totals(lengths):
    return list(itertools.accumulate(lengths))


def expected(queries, keys, values, band=(math.inf, math.inf), hidden=None, sinks=None):
    """out [T, H, Dv] and lse [T, H, 1] from each request's rows, with its queries at its last keys."""
    outs, lses = [], []
    for b, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        k, v = (x.double().repeat_interleave(HEADS // x.shape[1], 1).transpose(0, 1) for x in (k, v))
        scores = SCALE * q.double().transpose(0, 1) @ k.mT
        ahead = torch.arange(k.shape[1]) - (torch.arange(len(q)) + k.shape[1] - len(q))[:, None]
        scores[:, (ahead < -band[0]) | (ahead > band[1])] = -math.inf
        if hidden is not None:
            scores[:, hidden[b, : len(q), : k.shape[1]]] = -math.inf
        out, lse = softmax_average(scores, v, None if sinks is None else sinks[:, None])
        outs.append(out.transpose(0, 1))
        lses.append(lse.T.nan_to_num(neginf=math.inf)[..., None])
    return torch.cat(outs), torch.cat(lses)


def pages_of(rows, table, pages, layout):
    cache = paged(rows, table, pages, PAGE_SIZE)
    if layout == "merged":
        return cache.flatten(2)
    return atb_layout(cache, layout).unflatten(1, (cache.shape[2], -1)) if layout == "NZ" else atb_layout(cache, layout)


def paged_call(q_lens=(2, 1, 5, 3)):
    """Chunked prefill over GQA pages, with each request's rows."""
    queries = [randn(n, HEADS, 32) for n in q_lens]
    keys, values = ([randn(n, 2, 32) for n in KV_LENS] for _ in "kv")
    table, pages = shuffled_table(KV_LENS, PAGE_SIZE)
    given = {"query": torch.cat(queries), "input_layout": "TND", "num_heads": HEADS, "num_key_value_heads": 2}
    given |= {"key": pages_of(keys, table, pages, "merged"), "value": pages_of(values, table, pages, "merged")}
    given |= {"block_table": table, "block_size": PAGE_SIZE, "scale": SCALE, "softmax_lse_flag": True}
    return given | {"actual_seq_lengths": totals(q_lens), "actual_seq_lengths_kv": KV_LENS}, (queries, keys, values)


def as_v2(given):
    names = {"num_heads": "num_query_heads", "scale": "softmax_scale", "softmax_lse_flag": "return_softmax_lse"}
    names |= {"actual_seq_lengths": "actual_seq_qlen", "actual_seq_lengths_kv": "actual_seq_kvlen"}
    return {names.get(name, name): value for name, value in given.items()}


def check(results, wanted):
    assert (results[0].dtype, results[1].dtype) == (BF16, FP32)
    assert_close(results[0], wanted[0])
    assert_close(results[1], wanted[1], BF16)


MODES = [
    ({"pre_tokens": 1, "next_tokens": 0}, (math.inf, math.inf)),  # without a mask, mode 0 ignores the band
    ({"sparse_mode": 3, "atten_mask": TRIANGLE, "pre_tokens": 1}, (math.inf, 0)),
    ({"sparse_mode": 4, "atten_mask": TRIANGLE, "pre_tokens": 6, "next_tokens": 0}, (6, 0)),
    ({"sparse_mode": 4, "atten_mask": TRIANGLE[None].bool(), "next_tokens": 1}, (math.inf, 1)),
]


@pytest.mark.parametrize(("mode", "band"), MODES)
@pytest.mark.emulated
def test_packed_queries_over_pages(backend, mode, band):
    given, rows = paged_call()
    check(call(backend, fused, **given, **mode), expected(*rows, band))
    sinks = randn(HEADS)
    check(call(backend, fused_v2, **as_v2(given), **mode, learnable_sink=sinks), expected(*rows, band, sinks=sinks))


@pytest.mark.parametrize(("mode", "band"), MODES[:2])
@pytest.mark.parametrize("rope_apart", [False, True])
def test_prefill_over_ragged_keys(best_backend, rope_apart, mode, band):
    q_lens = [2, 1, 5, 3]
    q, k, v = randn(11, HEADS, 48), randn(40, HEADS, 48), randn(40, HEADS, 32)
    given = {"query": q, "key": k, "value": v, "num_heads": HEADS, "input_layout": "TND", "scale": SCALE}
    given |= {"actual_seq_lengths": totals(q_lens), "actual_seq_lengths_kv": torch.tensor(KV_LENS).cumsum(0)}
    if rope_apart:
        given |= {"query": q[..., :32], "query_rope": q[..., 32:], "key": k[..., :32], "key_rope": k[..., 32:]}
    results = call(best_backend, fused, **given, **mode, block_size=128, softmax_lse_flag=True)
    check(results, expected(q.split(q_lens), k.split(KV_LENS), v.split(KV_LENS), band))


def from_tokens(x, layout, tokens):
    """[T, H, D] in another layout."""
    if "T" in layout:
        return x.permute(*map("TND".index, layout)).contiguous()
    return x.unflatten(0, (-1, tokens)).permute(*map("BSND".index, layout)).contiguous()


def latent_call(layout, tokens, pages_as, dtype=BF16):
    """MLA decode, whose key is also its value. One-byte types hold small integers, which both can."""
    q_layout, (table, pages) = layout.split("_")[0], shuffled_table(KV_LENS, PAGE_SIZE)

    def rows(count, heads):
        latent = randn(count, heads, 64) if dtype == BF16 else torch.randint(-8, 9, (count, heads, 64)).to(dtype)
        return latent, randn(count, heads, 16)

    (q, q_rope), keys = rows(4 * tokens, HEADS), [rows(n, 1) for n in KV_LENS]
    latent = pages_of([k.view(INT8) if dtype == FP8 else k for k, _ in keys], table, pages, pages_as).view(dtype)
    given = {"query": from_tokens(q, q_layout, tokens), "query_rope": from_tokens(q_rope, q_layout, tokens)}
    given |= {"key": latent, "key_rope": pages_of([rope for _, rope in keys], table, pages, pages_as)}
    given |= {"num_heads": HEADS, "num_key_value_heads": 1, "input_layout": layout, "scale": SCALE}
    given |= {"block_table": table, "block_size": PAGE_SIZE, "actual_seq_lengths_kv": KV_LENS, "softmax_lse_flag": True}
    if q_layout == "TND":
        given["actual_seq_lengths"] = totals([tokens] * 4)
    joined = [torch.cat([x.double() for x in parts], -1) for parts in [(q, q_rope), *keys]]
    return given, (joined[0].split(tokens), joined[1:], [k[..., :64] for k in joined[1:]])


def call_latent(backend, function, given):
    given = to_device(given, backend.device)
    return call(backend, function, **given, value=given["key"])


def laid_out(results, layout, tokens):
    lse_layout = "TND" if "T" in layout else "BNSD"
    return from_tokens(results[0], layout.split("_")[-1], tokens), from_tokens(results[1], lse_layout, tokens)


@pytest.mark.parametrize("pages_as", ["BNSD", "NZ"])
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("layout", ["TND", "TND_NTD", "BSND", "BSND_NBSD", "BNSD", "BNSD_NBSD"])
def test_latent_decode_in_every_layout(best_backend, layout, tokens, pages_as):
    given, rows = latent_call(layout, tokens, pages_as)
    given |= {"sparse_mode": 3, "atten_mask": TRIANGLE} if tokens > 1 else {}
    wanted = laid_out(expected(*rows, (math.inf, 0)), layout, tokens)
    for function, arguments in ((fused, given), (fused_v2, as_v2(given))):
        results = call_latent(best_backend, function, arguments)
        check(results, wanted)
        assert results[0].is_contiguous() and results[1].is_contiguous()


@pytest.mark.parametrize("mask_axes", [np.s_[:], np.s_[:, None], np.s_[:1], np.s_[0]], ids=str)
def test_a_given_mask_with_spare_rows_and_columns(best_backend, mask_axes):
    given, (queries, keys, values) = latent_call("BSND", 3, "BNSD")
    mask, q_lens = (torch.rand(4, 5, 40) < 0.4)[mask_axes], [3, 3, 3, 2]
    given |= {"atten_mask": mask, "actual_seq_lengths": q_lens, "actual_seq_lengths_kv": np.array([*KV_LENS, 9])}
    out, lse = expected(queries, keys, values, hidden=mask.reshape(-1, 5, 40).expand(4, 5, 40))
    out[-1], lse[-1] = 0, math.inf  # the last request does not use its third row
    check(call_latent(best_backend, fused, given), laid_out((out, lse), "BSND", 3))


@pytest.mark.parametrize("dtype", [INT8, FP8], ids=str)
@pytest.mark.parametrize(("layout", "tokens"), [("TND_NTD", 2), ("BSND_NBSD", 1), ("BNSD", 1)])
def test_quantised_latent_decode(best_backend, layout, tokens, dtype):
    given, (queries, keys, values) = latent_call(layout, tokens, "NZ", dtype)
    # Powers of two, so that folding them into the queries rounds nothing.
    q_scale, k_scale, v_scale = 2.0 ** torch.randint(-3, 0, (4 * tokens, HEADS, 1)), 0.25, 0.3
    scales = {"dequant_scale_query": from_tokens(q_scale, layout.split("_")[0], tokens)[..., 0], "query_quant_mode": 3}
    scales |= {"dequant_scale_key": torch.tensor([k_scale]), "dequant_scale_value": torch.tensor([v_scale])}
    wanted = expected((torch.cat(queries) * q_scale * k_scale).split(tokens), keys, [v * v_scale for v in values])
    check(call_latent(best_backend, fused_v2, as_v2(given) | scales), laid_out(wanted, layout, tokens))
    for name, wrong in [
        ("query_quant_mode", 0),
        ("dequant_scale_key", torch.ones(64)),
        ("dequant_scale_query", q_scale.flatten()),
    ]:
        with refused(name, "^npu_fused_infer_attention_score_v2: "):
            call_latent(best_backend, fused_v2, as_v2(given) | scales | {name: wrong})


@pytest.mark.parametrize("scale_shape", [(2, 1, 64), (128,), (1,)])
def test_decode_from_int8_pages(best_backend, scale_shape):
    q, (table, pages) = randn(4, HEADS, 64), shuffled_table(KV_LENS, PAGE_SIZE)
    codes = [[torch.randint(-127, 128, (n, 2, 64), dtype=INT8) for n in KV_LENS] for _ in "kv"]
    scales = [((1 + torch.rand(scale_shape)) / 100).to(BF16) for _ in "kv"]
    given = {"key_antiquant_scale": scales[0], "value_antiquant_scale": scales[1], "inner_precise": 1, "scale": SCALE}
    given |= {"block_table": table, "block_size": PAGE_SIZE, "actual_seq_lengths_kv": KV_LENS, "input_layout": "BNSD"}
    # vllm-ascend's graphs pass TND's running totals here, which Ascend does not read for one query.
    given |= {"actual_seq_lengths": [1, 2, 3, 4], "num_heads": HEADS, "num_key_value_heads": 2}
    out, lse = call(best_backend, fused, q[:, :, None], *(pages_of(c, table, pages, "NZ") for c in codes), **given)
    rows = [[x * s.double().flatten().expand(128).view(2, 64) for x in c] for c, s in zip(codes, scales, strict=True)]
    assert_close(out[:, :, 0], expected(q.split(1), *rows)[0])
    assert lse.shape == (0,)


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
def test_dense_keys_with_one_length_for_all(best_backend, layout):
    q, k, v = randn(6, HEADS, 32), randn(18, 2, 32), randn(18, 2, 32)
    inputs = from_tokens(q, layout, 3), from_tokens(k, layout, 9), from_tokens(v, layout, 9)
    given = {"num_heads": HEADS, "num_key_value_heads": 2, "scale": SCALE, "softmax_lse_flag": True}
    results = call(best_backend, fused, *inputs, input_layout=layout, actual_seq_lengths_kv=[7], **given)
    check(results, laid_out(expected(q.split(3), *(x.unflatten(0, (2, 9))[:, :7] for x in (k, v))), layout, 3))


@pytest.mark.parametrize("with_lse", [False, True])
def test_the_overload_that_fills_its_results(best_backend, with_lse):
    given, rows = paged_call()
    given = to_device(given | {"softmax_lse_flag": with_lse}, best_backend.device)
    workspace = ascend._npu_fused_infer_attention_score_get_max_workspace(**given)
    out = to_device(
        [poisoned((11, HEADS, 32), BF16), torch.zeros((11, HEADS, 1) if with_lse else 1)], best_backend.device
    )
    results = fused.out(**given, workspace=workspace, out=out)
    assert results[0] is out[0] and results[1] is out[1] and workspace.numel() == 0
    wanted = expected(*rows)
    check(out, wanted if with_lse else (wanted[0], torch.zeros(1).double()))


def optional_tensors(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is None and p.name not in ("out", "context", "workspace")]


@pytest.mark.parametrize(("function", "spelt"), [(fused, dict), (fused_v2, as_v2)], ids=["v1", "v2"])
def test_each_optional_input_may_be_empty_and_none_is_ignored(best_backend, function, spelt):
    given, rows = paged_call()
    unused = [name for name in optional_tensors(function) if name not in spelt(given)]
    check(call(best_backend, function, **spelt(given), **dict.fromkeys(unused, torch.empty(0))), expected(*rows))
    blamed = {"key_rope": "query_rope", "dequant_scale_query": "query_quant_mode"}
    for name in unused:
        with refused(blamed.get(name, name), f"^{function.__name__}: "):
            call(best_backend, function, **spelt(given), **{name: torch.ones(1)})


def test_numpy_arrays_give_the_same_bits():
    given = {name: x.half() if getattr(x, "dtype", None) == BF16 else x for name, x in paged_call()[0].items()}
    arrays = {name: x.numpy() if isinstance(x, torch.Tensor) else x for name, x in given.items()}
    for ours, theirs in zip(fused(**arrays), fused(**given), strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


BATCHED = {"input_layout": "BSND", "query": randn(4, 2, HEADS, 32), "actual_seq_lengths": None}
DECODE = BATCHED | {"query": randn(4, 1, HEADS, 32)}
RAGGED = {"block_table": None, "key": randn(40, 2, 32), "value": randn(40, 2, 32)}


@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        ("input_layout", {"input_layout": "BSH"}),
        ("input_layout", {"input_layout": "NTD_TND"}),
        ("query", {"input_layout": "BNSD"}),
        ("query", {"query": torch.zeros(11, HEADS, 32, dtype=INT8)}),
        ("num_heads", {"num_heads": 8}),
        ("key", {"num_key_value_heads": 3}),
        ("key", {"block_size": 8}),
        ("key", {"key": randn(6, PAGE_SIZE, 2, 32)}),  # four axes are [N, G, P, D]
        ("key_antiquant_scale", {"key": torch.zeros(6, PAGE_SIZE, 64, dtype=INT8)}),
        ("key_antiquant_mode", {"key_antiquant_mode": 1}),
        ("key_rope", {"query_rope": randn(11, HEADS, 16)}),
        ("value", {"value": randn(6, PAGE_SIZE, 64).half()}),
        ("block_size", {"block_size": 0}),
        ("block_table", {"block_table": ints([[1, 2, 3]])}),
        ("actual_seq_lengths", {"actual_seq_lengths": None}),
        ("actual_seq_lengths", {"actual_seq_lengths": [2, 1, 5, 3]}),  # not running totals
        ("actual_seq_lengths", {"actual_seq_lengths": [2, 3, 8, 12]}),
        ("actual_seq_lengths", BATCHED | {"actual_seq_lengths": [2, 4, 6, 8]}),
        ("actual_seq_lengths_kv", {"actual_seq_lengths_kv": None}),
        ("actual_seq_lengths_kv", {"actual_seq_lengths_kv": [21, 0]}),
        ("actual_seq_lengths_kv", {"actual_seq_lengths_kv": [49, 0, 3, 16]}),
        ("actual_seq_lengths_kv", RAGGED),
        ("sparse_mode", {"sparse_mode": 2, "atten_mask": TRIANGLE}),
        ("sparse_mode", DECODE | {"sparse_mode": 4, "atten_mask": TRIANGLE}),
        ("atten_mask", {"sparse_mode": 3}),
        ("atten_mask", {"sparse_mode": 3, "atten_mask": TRIANGLE[:11, :48]}),
        ("atten_mask", {"atten_mask": TRIANGLE}),
        ("atten_mask", BATCHED | {"atten_mask": torch.zeros(4, 2, 48)}),
        ("atten_mask", BATCHED | {"atten_mask": TRIANGLE[:1]}),
        ("atten_mask", DECODE | {"atten_mask": TRIANGLE}),
        ("next_tokens", BATCHED | {"atten_mask": TRIANGLE, "next_tokens": 0}),
        ("pre_tokens", {"sparse_mode": 4, "atten_mask": TRIANGLE, "pre_tokens": -1}),
        ("scale", {"scale": math.nan}),
        ("scale", {"scale": None}),
        ("out", {"out": randn(11, HEADS, 32)}),
        ("softmax_lse", {"out": [randn(11, HEADS, 32), torch.zeros(1)]}),
        ("softmax_lse", {"out": [randn(11, HEADS, 32), randn(11, HEADS, 1)]}),
    ],
)
def test_the_rest_is_refused_by_name(best_backend, argument, changes):
    given = to_device(paged_call()[0] | changes, best_backend.device)
    with refused(argument, "^npu_fused_infer_attention_score: ", untouched=given.get("out", [])):
        call(best_backend, fused, **given, check_values=True)
