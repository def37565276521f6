"""Bad input to the attention operators is refused under the argument's name, before anything is written."""

import dataclasses
import math

import pytest
import torch
from attention_cases import gqa, mla, sparse
from helpers import BF16, FP8, FP16, FP32, INT8, ints, poisoned, randn, refused, to_device

import attnkit
from attnkit import Cache, Format, IndexMode, KeyStream, Layout, MaskRows

pytestmark = pytest.mark.emulated

SLOTS = {"indices": ints([[0]] * 3), "index_mode": IndexMode.PHYSICAL}


def zeros(*shape, dtype=FP32):
    return torch.zeros(shape, dtype=dtype)


def codes(dtype=INT8, **fields):
    return Cache(zeros(5, 4, 2, 16, dtype=dtype), **fields)


def packed(row_bytes, format, **fields):
    return Cache(zeros(5, 4, 1, row_bytes, dtype=torch.uint8), format=format, **fields)


def valid_call(operator):
    """2 requests with 3 queries of 4 heads in all, on 5 pages of 4 slots."""
    queries = {"cu_seqlens_q": ints([0, 2, 3]), "lse": poisoned((3, 4), FP32)}
    paging = {"page_table": ints([[3, 1], [4, -1]]), "kv_lens": ints([7, 2])}
    if operator is attnkit.paged_attention:
        keys = {"k_cache": randn(5, 4, 2, 16), "v_cache": randn(5, 4, 2, 16), **paging}
    elif operator is attnkit.attention:
        keys = {"k": randn(9, 2, 16), "v": randn(9, 2, 16), "cu_seqlens_kv": ints([0, 7, 9])}
    elif operator is attnkit.mla_attention:
        keys = {"cache": randn(5, 4, 1, 576), "scale": 0.1, **paging}
    else:
        keys = {name: KeyStream(randn(5, 4, 1, 576), **paging) for name in ("kv", "extra")} | {"scale": 0.1}
    width, value_width = (576, 512) if "scale" in keys else (16, 16)
    return {"q": randn(3, 4, width), "out": poisoned((3, 4, value_width), BF16), **queries, **keys}


def check_refusal(backend, operator, arguments, name, message, **context):
    arguments = to_device(arguments, backend.device)
    outputs = [arguments[output] for output in ("out", "lse") if isinstance(arguments[output], torch.Tensor)]
    with refused(name, f"^{operator.__name__}: {name} .*({message})", untouched=outputs):
        operator(**arguments, context=backend.context(**{"check_values": True} | context))


def for_each_mistake(mistakes):
    """A mistake is the argument to blame, a part of the message, and its value or a dict of several arguments."""
    rows = [
        (name, message, bad if isinstance(bad, dict) else {name.split(".")[0]: bad}) for name, message, bad in mistakes
    ]
    return pytest.mark.parametrize(("name", "message", "changes"), rows, ids=[f"{row[0]}-{row[1]}" for row in rows])


@pytest.mark.parametrize(
    "operator", [attnkit.paged_attention, attnkit.attention, attnkit.mla_attention, attnkit.sparse_mla_attention]
)
def test_the_calls_that_the_mistakes_spoil_are_valid(operator, best_backend):
    arguments = to_device(valid_call(operator), best_backend.device)
    assert operator(**arguments, context=best_backend.context(check_values=True)).isfinite().all()


@for_each_mistake(
    [
        ("q", "is required", None),
        ("q", "cannot be read as an array", [1.0]),
        ("q", "float64", zeros(3, 4, 16, dtype=torch.float64)),
        ("q", "has shape", randn(3, 64)),
        ("q", "577 channels", randn(3, 4, 577)),
        ("q", "0 heads", randn(3, 0, 16)),
        ("q_rope", "has shape", randn(3, 2, 8)),
        ("q_rope", "float16", randn(3, 4, 8, dtype=FP16)),
        ("q_scale", "is for an int8 q", zeros(4)),
        ("k_cache", "is required", None),
        ("k_cache", "has shape", randn(20, 32)),
        ("k_cache", "float8_e5m2", zeros(5, 4, 2, 16, dtype=torch.float8_e5m2)),
        ("k_cache", "name its packed format", zeros(5, 4, 2, 16, dtype=torch.uint8)),
        ("k_cache", "24 channels", randn(5, 4, 2, 24)),
        ("k_cache", "do not divide", randn(5, 4, 3, 16)),
        ("k_cache", "int8 channels", {"q": zeros(3, 4, 16, dtype=INT8)}),
        ("k_cache", "power of two", Cache(randn(5, 2, 2, 4, 6), layout=Layout.NZ)),
        ("k_cache", "within its strips", Cache(randn(5, 2, 2, 8, 4).mT, layout=Layout.NZ)),
        ("k_cache.layout", "expected an attnkit.Layout", Cache(randn(5, 4, 2, 16), layout="BSND")),
        ("k_cache.scale", "is for int8 and float8", codes(BF16, scale=0.5)),
        ("k_cache.scale", "has shape", codes(scale=zeros(3))),
        ("k_cache.scale", "kv_heads, channels", codes(scale=zeros(2, 8))),
        ("k_cache.scale", "pages, page_size", codes(FP8, scale=zeros(5, 4, 1))),
        ("k_cache.scale", "has type", codes(scale=zeros(2, dtype=FP16))),
        ("k_cache.scale", "expected a number", codes(scale="0.5")),
        ("k_cache.offset", "has shape", codes(offset=zeros(32))),
        ("k_cache.offset", "per-token", codes(scale=zeros(5, 4, 2), offset=zeros(2, 16))),
        ("k_cache.rope", "but k_cache has", Cache(randn(5, 4, 2, 8), rope=randn(4, 4, 2, 8))),
        ("k_cache.rope", "has type", Cache(randn(5, 4, 2, 8), rope=zeros(5, 4, 2, 8, dtype=INT8))),
        ("v_cache", "is required", None),
        ("v_cache", "but k_cache has", randn(6, 4, 2, 16)),
        ("v_cache", "has type", zeros(5, 4, 2, 16, dtype=torch.int32)),
        ("v_cache", "limit is 576", randn(5, 4, 2, 580)),
        ("v_cache", "in one part", Cache(randn(5, 4, 2, 8), rope=randn(5, 4, 2, 8))),
        ("page_table", "is required", None),
        ("page_table", "has type", zeros(2, 2)),
        ("page_table", "has shape", ints([[3, 1]])),
        ("page_table", "too narrow", ints([[3], [4]])),
        ("page_table", "names page 5", ints([[3, 5], [4, -1]])),
        ("page_table", "names page -1", ints([[3, 1], [-1, 4]])),
        ("page_table", "names page 4294967297", ints([[3, 2**32 + 1], [4, -1]], torch.int64)),
        ("kv_lens", "is required", None),
        ("kv_lens", "has type", ints([7, 2], torch.int16)),
        ("kv_lens", "has shape", ints([7, 2, 1])),
        ("kv_lens", "is -1", ints([7, -1])),
        ("kv_lens", "is 4294967298", ints([7, 2**32 + 2], torch.int64)),
        ("kv_starts", "is -2", ints([0, -2])),
        ("kv_starts", "has shape", ints([0])),
        ("cu_seqlens_q", "starts at 1", ints([1, 2, 3])),
        ("cu_seqlens_q", "falls", ints([0, 3, 2])),
        ("cu_seqlens_q", "reaches 4", ints([0, 2, 4])),
        ("cu_seqlens_q", "entries", ints([0])),
        ("cu_seqlens_q", "batch axis", {"q": randn(2, 2, 4, 16)}),
        ("q_lens", "at most 1", ints([2, 2])),
        ("q_lens", "is -1", ints([-1, 1])),
        ("q_positions", "has shape", ints([0, 1])),
        ("scale", "finite", math.nan),
        ("scale", "inf", math.inf),
        ("scale", "expected a number", "1"),
        ("softcap", "positive", -1.0),
        ("window", "-2", (-2, 0)),
        ("window", "pair", 128),
        ("request_scale", "has shape", zeros(3)),
        ("out_scale", "has shape", zeros(2)),
        ("alibi_slopes", "has shape", zeros(3, 4)),
        ("slot_bias", "has shape", zeros(20)),
        ("sinks", "has shape", zeros(2)),
        ("sinks", "has type", ints([1] * 4)),
        ("mask", "has type", zeros(3, 8, dtype=INT8)),
        ("mask", "has shape", zeros(2, 8)),
        ("mask", "6 columns", zeros(3, 6)),
        ("mask", "6 rows", {"mask": zeros(6, 8), "mask_rows": MaskRows.POSITION}),
        ("mask", "3 heads, which do not divide", zeros(3, 3, 8)),
        ("mask_scale", "needs mask", zeros(4)),
        ("mask_scale", "has shape", {"mask": zeros(3, 8), "mask_scale": zeros(2)}),
        ("key_ranges", "has shape", ints([[0, 1]] * 2)),
        ("key_ranges", "3 numbers", ints([[0, 1, 2]] * 3)),
        ("key_ranges", "has type", zeros(3, 2)),
        ("quantise_q", "multiple of 32", True),
        ("mask_rows", "expected an attnkit.MaskRows", 1),
        ("out", "has shape", poisoned((3, 4, 8), BF16)),
        ("out", "has type", poisoned((3, 4, 16), FP16)),
        ("out", "elements overlap", poisoned((1, 4, 16), BF16).expand(3, 4, 16)),
        ("lse", "has shape", poisoned((4, 3), FP32)),
        ("lse", "has type", poisoned((3, 4), BF16)),
        ("plan", "has type", zeros(64)),
        ("plan", "needs", ints([0])),
    ]
)
def test_paged_attention(name, message, changes, best_backend):
    operator = attnkit.paged_attention
    check_refusal(best_backend, operator, valid_call(operator) | changes, name, message)


@for_each_mistake(
    [
        ("cu_seqlens_kv", "has shape", ints([0, 9])),
        ("cu_seqlens_kv", "starts at 2", ints([2, 7, 9])),
        ("cu_seqlens_kv", "falls", ints([0, 7, 6])),
        ("cu_seqlens_kv", "reaches 10", ints([0, 7, 10])),
        ("kv_lens", "at most 2", ints([7, 3])),
        ("k", "must be BSND", Cache(randn(2, 9, 16), layout=Layout.BNSD)),
        ("k", "keys of 3 requests", {"k": randn(3, 9, 2, 16), "cu_seqlens_kv": None}),
        ("v", "but k has", randn(8, 2, 16)),
    ]
)
def test_attention(name, message, changes, best_backend):
    check_refusal(best_backend, attnkit.attention, valid_call(attnkit.attention) | changes, name, message)


@for_each_mistake(
    [
        ("scale", "is required", None),
        ("value_width", "out has 512", 256),
        ("value_width", "from 1 to", {"value_width": 0, "out": None}),
        ("value_width", "is required", {"q": randn(3, 4, 96), "cache": randn(5, 4, 1, 96), "out": None}),
        ("out", "600 value channels", poisoned((3, 4, 600), BF16)),
        ("cache", "512 channels", packed(584, Format.FP8_V4)),
        ("cache", "656", packed(584, Format.FP8_V32)),
        ("cache", "must be BSND", packed(656, Format.FP8_V32, layout=Layout.BNSD)),
        ("cache", "takes no scale", packed(656, Format.FP8_V32, scale=1.0)),
        ("cache", "has type", Cache(randn(5, 4, 1, 656), format=Format.FP8_V32)),
        ("cache", "each page", Cache(zeros(5, 4, 1, 600, dtype=INT8)[..., :584], format=Format.FP8_V4)),
        ("cache", "multiples of 4", Cache(zeros(5, 4, 1, 657, dtype=INT8)[..., :656], format=Format.FP8_V32)),
    ]
)
def test_mla_attention(name, message, changes, best_backend):
    check_refusal(best_backend, attnkit.mla_attention, valid_call(attnkit.mla_attention) | changes, name, message)


@for_each_mistake(
    [
        ("scale", "is required", None),
        ("kv", "expected an attnkit.KeyStream", randn(5, 4, 1, 576)),
        ("kv", "is required", {"kv": None}),
        ("extra.cache", "is required", KeyStream(None, indices=ints([[0]] * 3))),
        ("extra.cache", "2 KV heads", KeyStream(randn(2, 4, 2, 576))),
        ("max_scores", "has shape", zeros(3)),
    ]
)
def test_sparse_mla_attention(name, message, changes, best_backend):
    operator = attnkit.sparse_mla_attention
    check_refusal(best_backend, operator, valid_call(operator) | changes, name, message)


@pytest.mark.parametrize("stream", ["kv", "extra"])
@for_each_mistake(
    [
        ("cache", "512 channels", randn(5, 4, 1, 512)),
        ("cache", "has type", zeros(5, 4, 1, 576, dtype=torch.int32)),
        ("key_ranges", "has shape", ints([0, 1])),
        ("key_ranges", "physical", {"key_ranges": ints([[0, 1]]), **SLOTS}),
        ("mask", "has shape|only on the CPU", zeros(3, 4, 8)),
        ("mask", "6 columns|only on the CPU", zeros(3, 6)),
        ("mask", "physical|only on the CPU", {"mask": zeros(3, 8), **SLOTS}),
        ("page_table", "names page 9", ints([[3, 9], [4, -1]])),
        ("page_table", "names page -1", {"page_table": ints([[3, -1], [4, -1]]), "indices": ints([[5]] * 3)}),
        ("kv_lens", "is -3", ints([7, -3])),
        ("cu_seqlens_kv", "page_table too", ints([0, 7, 9])),
        ("indices", "has shape", ints([[0]] * 2)),
        ("indices", "has type", zeros(3, 1)),
        ("index_lens", r"needs \w+.indices", ints([1] * 3)),
        ("index_lens", "has shape", {"indices": ints([[0]] * 3), "index_lens": ints([1] * 2)}),
        ("index_mode", r"needs \w+.indices", IndexMode.PHYSICAL),
        ("index_mode", "expected an attnkit.IndexMode", 2),
        ("ratio", "is 0", 0),
        ("ratio", "expected an integer", 1.5),
        ("window", "ratio of 1", {"window": (3, 0), "ratio": 4}),
        ("residual", "0 to 3", {"residual": ints([0, 4]), "ratio": 4}),
        ("residual", "has shape", ints([0])),
        ("q_positions", "has shape", ints([0])),
    ]
)
def test_key_stream(stream, name, message, changes, best_backend):
    arguments = valid_call(attnkit.sparse_mla_attention)
    arguments[stream] = dataclasses.replace(arguments[stream], **changes)
    check_refusal(best_backend, attnkit.sparse_mla_attention, arguments, f"{stream}.{name}", message)


def test_outputs_that_overlap_other_arguments(best_backend):
    arguments = to_device(valid_call(attnkit.paged_attention), best_backend.device)
    for other, out in {"q": arguments["q"], "v_cache": arguments["v_cache"].view(-1, 4, 16)[2:5]}.items():
        check_refusal(best_backend, attnkit.paged_attention, arguments | {"out": out}, "out", f"overlaps {other}")


def test_bad_contexts(best_backend):
    arguments = to_device(valid_call(attnkit.paged_attention), best_backend.device)
    check_refusal(best_backend, attnkit.paged_attention, arguments, "threads", "is -1", threads=-1)
    gappy = torch.empty(2**20, dtype=torch.uint8, device=best_backend.device)[::2]
    check_refusal(best_backend, attnkit.paged_attention, arguments, "workspace", "contiguous", workspace=gappy)
    with refused("kernel_set", best_backend.kernel_set, untouched=[arguments["out"]]):
        attnkit.paged_attention(**arguments, context=attnkit.Context(kernel_set="vax"))
    with refused("context", "expected an attnkit.Context"):
        attnkit.paged_attention(**arguments, context={"threads": 1})


def test_a_workspace_one_byte_too_small(best_backend):
    arguments = to_device(valid_call(attnkit.paged_attention), best_backend.device)
    size = attnkit.describe(attnkit.paged_attention, **arguments, context=best_backend.context()).workspace_bytes
    workspace = torch.empty(size - 1, dtype=torch.uint8, device=best_backend.device)
    check_refusal(best_backend, attnkit.paged_attention, arguments, "workspace", f"needs {size}", workspace=workspace)


def test_an_unknown_keyword(best_backend):
    with pytest.raises(TypeError, match="unexpected keyword argument 'causal'"):
        attnkit.sparse_mla_attention(
            **to_device(valid_call(attnkit.sparse_mla_attention), best_backend.device), causal=True
        )


@for_each_mistake(
    [
        ("q", "only on the CPU", {"q": zeros(3, 4, 16), "k": zeros(9, 2, 16), "v": zeros(9, 2, 16), "out": None}),
        ("k", "on CUDA it must be bfloat16", randn(9, 2, 16, dtype=FP16)),
        ("v", "on CUDA it must be bfloat16", zeros(9, 2, 16)),
        ("v", "only the CPU", {"v": Cache(zeros(9, 2, 34, dtype=INT8), format=Format.Q8_0), "out": None}),
        ("quantise_q", "needs the CPU", {"q": randn(3, 4, 32), "k": randn(9, 2, 32), "quantise_q": True}),
    ]
)
def test_what_only_the_cpu_takes(name, message, changes, best_backend):
    arguments = valid_call(attnkit.attention) | changes
    if best_backend.is_cuda:
        check_refusal(best_backend, attnkit.attention, arguments, name, message)
    else:
        assert attnkit.attention(**arguments).isfinite().all()


def test_tensors_on_two_devices(best_backend):
    if best_backend.kind != "cuda":
        pytest.skip("needs a GPU")
    arguments = to_device(valid_call(attnkit.paged_attention), best_backend.device)
    with refused("kv_lens", "is on cpu, but q is on cuda:0", untouched=[arguments["out"]]):
        attnkit.paged_attention(**arguments | {"kv_lens": ints([7, 2])})


@pytest.mark.parametrize("bad", [-1, 10**6, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("name", ["page_table", "kv_lens"])
def test_unchecked_bad_values_spoil_only_their_request(name, bad, backend):
    if not backend.is_cuda:
        pytest.skip("the CPU always checks values")
    for case in (gqa([40, 70]), mla([40, 70], heads=64), sparse({"kv_lens": [40, 70], "topk": 32})):
        expected = dataclasses.replace(case, only_tokens=[0]).expected
        holder = vars(case.arguments["kv"]) if "kv" in case.arguments else case.arguments
        holder[name][1] = bad
        expected.check(*case.run(backend))
