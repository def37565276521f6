"""What holds for every call of attnkit.compat: its numbers, its stream, and torch.compile."""

import copy
import inspect

import numpy as np
import pytest
import torch
from helpers import FP16, INT8, bits, ints, offsets, randn, refused, to_device
from test_ascend_preprocess import arguments_of, make_layer
from test_compat_flash import appending_call
from test_compat_fused import TRIANGLE, as_v2, latent_call, paged_call
from test_compat_sparse import csa_call, planner_arguments
from torch.utils._pytree import tree_leaves

from attnkit import Context
from attnkit.compat import _translate, ascend, flash_attn, flash_mla
from attnkit.compat.flash_attn import bert_padding
from attnkit.compat.flash_attn.layers import rotary


def valid_calls():
    """A call of each function, by keywords."""
    torch.manual_seed(0)
    q, qkv, cu, table, lens = randn(2, 4, 32), randn(2, 3, 3, 4, 32), offsets([2, 4]), ints([[1], [0]]), ints([3, 2])
    flat, cache, wide, angles = qkv.flatten(0, 1), randn(2, 4, 2, 32), randn(2, 4, 1, 576), randn(2, 9, 8)
    one_head, codes, heads_first = cache[:, :, :1], torch.randint(-9, 9, (2, 4, 2, 32), dtype=INT8), cache.half()
    band = {"sparse_mode": 4, "atten_mask": TRIANGLE, "pre_tokens": 2, "next_tokens": 0}
    ids, lengths = ints([[1, 2, 3], [4, 5, 6]]), lens[:, None]
    decoded = (table, lens)
    calls = [
        (flash_attn.flash_attn_func, qkv.unbind(2), {}),
        (flash_attn.flash_attn_qkvpacked_func, [qkv], {}),
        (flash_attn.flash_attn_kvpacked_func, [qkv[:, :, 0], qkv[:, :, 1:]], {}),
        (flash_attn.flash_attn_varlen_func, [*flat.unbind(1), cu, cu, 4, 4], {}),
        (flash_attn.flash_attn_varlen_qkvpacked_func, [flat, cu, 4], {}),
        (flash_attn.flash_attn_varlen_kvpacked_func, [flat[:, 0], flat[:, 1:], cu, cu, 4, 4], {}),
        (flash_attn.flash_attn_with_kvcache, [], appending_call() | {"cache_seqlens": 2, "num_splits": 1}),
        (rotary.apply_rotary_emb, [flat[:, 0], *angles], {"seqlen_offsets": 2, "cu_seqlens": cu, "max_seqlen": 4}),
        (rotary.apply_rotary_emb_torch, [qkv[:, :, 0], *angles[:, :3]], {}),
        (rotary.apply_rotary_emb_qkv_, [qkv.flatten(2, 3).clone(), *angles], {"seqlen_offsets": 2, "num_heads_q": 8}),
        (rotary.apply_rotary_emb_kv_, [qkv[:, :, 1:].clone(), *angles], {"seqlen_offsets": 2}),
        (flash_mla.flash_mla_with_kvcache, [randn(2, 1, 4, 576), wide, *decoded, 512, None], {}),
        (flash_mla.flash_mla_sparse_fwd, [randn(2, 4, 576), wide[0], table[:, None], 0.1, 512], {}),
        (flash_mla.flash_attn_varlen_func, [*flat.unbind(1), cu, cu, 4, 4], {}),
        (flash_mla.flash_attn_varlen_qkvpacked_func, [flat[:, 0], cu, 4, 8], {}),
        (flash_mla.flash_attn_varlen_kvpacked_func, [flat[:, 0, :, :8], flat[:, 1], cu, cu, 4, 4, 8], {}),
        (ascend.paged_attention, [q, cache, cache, *decoded], {"head_num": 4, "kv_head_num": 2, "input_layout": 0}),
        (ascend._npu_paged_attention, [q, cache, cache, 2, 4, 0.1, *decoded, torch.zeros_like(q)], {}),
        (ascend._npu_paged_attention_mla, [q, one_head, 1, 4, 0.1, *decoded, 16, randn(2, 4, 16)], {}),
        (
            ascend._npu_paged_attention_quant,
            [codes[0, :2], codes, codes, 2, 2, 0.1, *decoded, 3, 1, *torch.rand(2, 2), randn(2, 2, 32, dtype=FP16)],
            {},
        ),
        (
            ascend._npu_paged_attention_splitfuse,
            [q, cache, cache, *decoded, randn(2, 4), ints([1, 1]), 2, 4, 0.1, torch.zeros_like(q)],
            {},
        ),
        (ascend.reshape_and_cache, [q[:, :2], None, cache.clone(), None, lens], {"kv_cache_cfg": 1}),
        (ascend._npu_reshape_and_cache, [q[:, :2], q[:, 2:], cache.clone(), cache.clone(), lens], {}),
        (ascend._npu_reshape_and_cache_siso, [q[:, :2], cache.clone(), lens], {}),
        (ascend.npu_multi_head_latent_attention, [q, q, one_head, one_head, *decoded, 4, 0.1, 1], {"calc_type": 2}),
        (ascend.npu_fused_infer_attention_score, [], paged_call()[0] | band),
        (ascend.npu_fused_infer_attention_score_v2, [], as_v2(paged_call()[0]) | band),
        (ascend.sparse_flash_mla, [], csa_call()),
        (ascend.sparse_flash_mla_metadata, [], planner_arguments(csa_call())),
        (ascend.mla_preprocess, [], arguments_of(make_layer("float"), "float", "kvcache") | {"cache_mode": 0}),
        (ascend.unpad, [ids, None, None, lengths], {}),
        (ascend.pad, [flat[:5, 0, 0], ids[:1], lengths, ids], {}),
        (ascend.la_preprocess, [cache, cache, cache, 8], {}),
        (ascend.la, [heads_first] * 3, {"pre_tokens": 1}),
    ]
    named = {}
    for function, args, kwargs in calls:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        named[f"{function.__module__.split('.')[2]}.{function.__name__}"] = function, bound.arguments
    return named


CALLS = valid_calls()


def outcome(function, given):
    """The bits of the results, and of the arguments afterwards."""
    given = copy.deepcopy(given)
    leaves = tree_leaves([function(**given), given])
    return [bits(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim > 0]


def test_every_function_with_a_context_is_called_here():
    exported = [getattr(module, name) for module in (ascend, flash_attn, flash_mla, rotary) for name in module.__all__]
    with_context = {function for function in exported if "context" in inspect.signature(function).parameters}
    assert with_context == {function for function, _ in CALLS.values()}


@pytest.mark.parametrize(
    "kind", [lambda x: np.array(x)[()], lambda x: torch.as_tensor(np.array(x))], ids=["numpy", "tensor"]
)
@pytest.mark.parametrize("name", CALLS)
def test_numbers_of_other_types_mean_the_same(best_backend, name, kind):
    function, given = to_device(CALLS[name], best_backend.device)
    if function is ascend.sparse_flash_mla_metadata and best_backend.is_cuda:
        pytest.skip("a CUDA plan has entries that it does not write")

    def convert(value):
        return (
            [convert(each) for each in value]
            if type(value) in (list, tuple)
            else kind(value)
            if type(value) in (int, float)
            else value
        )

    converted = {argument: convert(value) for argument, value in given.items()}
    torch.testing.assert_close(outcome(function, converted), outcome(function, given), rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_a_stream_that_is_not_torchs_is_refused(name, monkeypatch):
    monkeypatch.setattr(_translate, "current_stream", lambda _: 7)
    function, given = CALLS[name]
    with refused("context.stream", "torch.cuda.stream"):
        function(**given | {"context": Context(stream=8)})
    outcome(function, given | {"context": Context(stream=7)})


def test_host_lengths_are_not_captured_in_a_cuda_graph(monkeypatch):
    """A replay would upload whatever their memory holds by then. Here the queries only pass for being on a GPU."""
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    for name, argument in [
        ("paged_attention", "context_lens"),
        ("npu_fused_infer_attention_score", "actual_seq_lengths"),
    ]:
        function, given = CALLS[f"ascend.{name}"]
        monkeypatch.setattr(
            _translate, "on_host", lambda array: not array.dtype.is_floating_point if torch.is_tensor(array) else True
        )
        with refused(argument, "CUDA graph"):
            function(**given)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


@pytest.mark.parametrize(
    "name",
    [
        "flash_attn.flash_attn_varlen_kvpacked_func",
        "flash_attn.apply_rotary_emb",
        "flash_attn.apply_rotary_emb_qkv_",
        "flash_mla.flash_attn_varlen_qkvpacked_func",
        "ascend.npu_fused_infer_attention_score",
    ],
)
def test_compiled_calls_give_the_same_bits(best_backend, name):
    function, given = to_device(CALLS[name], best_backend.device)
    torch.testing.assert_close(
        outcome(compiled(function, dynamic=True), given), outcome(function, given), rtol=0, atol=0
    )


def test_one_graph_serves_fused_calls_with_other_lengths(best_backend):
    def step(out, **given):
        ascend.npu_fused_infer_attention_score_v2.out(**given, value=given["key"], out=out)

    graph = compiled(step, dynamic=True)
    for tokens in (5, 7):
        given = as_v2(latent_call("TND_NTD", tokens, "NZ")[0])
        given |= {name: ints(given[name]) for name in ("actual_seq_qlen", "actual_seq_kvlen")}
        given = to_device(
            given | {"out": [randn(4, 4 * tokens, 64), torch.zeros(4 * tokens, 4, 1)]}, best_backend.device
        )
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(outcome(graph, given), outcome(step, given), rtol=0, atol=0)


def test_compiled_padding():
    def step(states, mask):
        rows, indices, starts, _, used = bert_padding.unpad_input(states, mask)
        return bert_padding.pad_input(rows, indices, *mask.shape), starts, used

    given = {"states": randn(3, 5, 2), "mask": torch.rand(3, 5) < 0.5}
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(outcome(compiled(step), given), outcome(step, given), rtol=0, atol=0)
