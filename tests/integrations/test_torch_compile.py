"""torch.compile(fullgraph=True) with dynamic shapes: one graph serves steps of different sizes, with eager's bits."""

import copy
from dataclasses import replace

import pytest
import torch
from cuda_calls import CALLS, tensors_in
from helpers import BF16, FP8, bits, ints, offsets, randn, to_device
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import tree_leaves

import attnkit
from attnkit import Cache, Format, KeyStream, reference
from attnkit.compat import ascend, flash_attn, flash_mla

PAGES, PAGE_SIZE = 41, 16
STEPS = ((3, 5), (7, 4), (2, 9))  # requests, and columns of the page table


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # By default torch ties together sizes that happen to be equal in the first call.
    with torch.no_grad(), shape_config.patch(use_duck_shape=False), torch._dynamo.config.patch(error_on_recompile=True):
        yield


def contents(result, arguments):
    return [bits(tensor) for tensor in [*tree_leaves(result), *tensors_in(arguments).values()] if tensor is not None]


def check(step, make_arguments, backend, compiler="aot_eager"):
    """Results and arguments must end as they do in eager mode, and no later step may compile again."""
    compiled = torch.compile(step, backend=compiler, fullgraph=True, dynamic=True)
    for requests, columns in STEPS:
        arguments = to_device(make_arguments(requests, columns), backend.device)
        eager = copy.deepcopy(arguments)
        expected = contents(step(**eager), eager)
        torch.testing.assert_close(contents(compiled(**arguments), arguments), expected, rtol=0, atol=0)
    return compiled, arguments


def pages(requests, columns):
    """Lengths that count a new token, and that token's slot."""
    table = torch.randperm(PAGES)[: requests * columns].int().view(requests, columns).clone()
    lens = torch.randint(4, columns * PAGE_SIZE, (requests,)).int()
    slots = table[torch.arange(requests), (lens - 1) // PAGE_SIZE] * PAGE_SIZE + (lens - 1) % PAGE_SIZE
    return {"table": table, "lens": lens, "slots": slots}


def gqa(requests, columns):
    rows = {"q": randn(requests, 6, 32), "k": randn(requests, 2, 32), "v": randn(requests, 2, 32)}
    caches = {name: randn(PAGES, PAGE_SIZE, 2, 32) for name in ("k_cache", "v_cache")}
    return rows | caches | pages(requests, columns) | {"cos": randn(200, 8), "sin": randn(200, 8)}


def latent(requests, columns):
    rows = {"q": randn(requests, 4, 576), "cache": randn(PAGES, PAGE_SIZE, 1, 576)}
    return rows | pages(requests, columns) | {"indices": torch.randint(-1, 60, (requests, 1, 11)).int()}


def gqa_step(q, k, v, k_cache, v_cache, table, lens, slots, cos, sin):
    q, k = attnkit.rope(q, cos, sin, lens), attnkit.rope(k, cos, sin, lens)
    attnkit.write_kv(k, v, k_cache, v_cache, slots)
    plan = attnkit.make_plan(attnkit.paged_attention, q, k_cache, v_cache, table, lens, window=(20, 0))
    out = attnkit.paged_attention(q, k_cache, v_cache, table, lens, window=(20, 0), plan=plan)
    return attnkit.rope(out, cos, sin, lens, inverse=True, out=out)


def test_inductor_runs_a_decode_step_and_copies_no_cache(best_backend):
    compiled, arguments = check(gqa_step, gqa, best_backend, "inductor")
    arguments |= {name: arguments[name].repeat(200, 1, 1, 1) for name in ("k_cache", "v_cache")}
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(**arguments)
    largest = max(max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events())
    assert 0 < largest < arguments["k_cache"].nbytes // 2


def test_caches_in_one_pool_with_scales_and_a_plan_that_is_refilled(best_backend):
    def arguments(requests, columns):
        given = {name: value for name, value in gqa(requests, columns).items() if name not in ("cos", "sin")}
        pool = torch.stack([given.pop("k_cache"), given.pop("v_cache")], dim=1).to(FP8)
        return given | {"pool": pool, "scales": torch.rand(PAGES, PAGE_SIZE, 2), "plan": ints([0] * 999)}

    def step(q, k, v, pool, scales, table, lens, slots, plan):
        call = (q, Cache(pool[:, 0], scale=0.37), Cache(pool[:, 1], scale=scales), table, lens)
        context = attnkit.Context(threads=1, kernel_set=best_backend.kernel_set)
        attnkit.write_kv(k, v, *call[1:3], slots, context=context)
        attnkit.make_plan(attnkit.paged_attention, *call, plan=plan, context=context)
        return attnkit.paged_attention(*call, plan=plan, return_lse=True, context=context)

    check(step, arguments, best_backend, "inductor")


def test_a_written_view_of_a_slice_is_refused_and_the_view_itself_is_not(best_backend):
    x, layers = to_device((randn(3, 8), torch.zeros(4, 2, 3, 8, dtype=BF16)), best_backend.device)
    with pytest.raises(Exception, match="out is a view of an input that is itself a slice"):
        torch.compile(lambda x, pool: attnkit.hadamard(x, out=pool[1]), fullgraph=True)(x, layers[2])
    compiled = torch.compile(lambda x, out: attnkit.hadamard(x, out=out), fullgraph=True, dynamic=True)
    for layer in layers[1:]:
        compiled(x, layer[1])
    assert not layers[0].any() and not layers[:, 0].any() and (layers[1:, 1] == attnkit.hadamard(x)).all()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("halves", [lambda layer: layer.unbind(1), lambda layer: layer.flatten(0, 1).chunk(2)])
def test_two_inputs_in_one_storage_are_refused_if_one_is_written(halves, dynamic, best_backend):
    k, pool, slots = to_device(
        (randn(1, 2, 8), torch.zeros(4, 2, 2, 4, 2, 8, dtype=BF16), ints([5])), best_backend.device
    )
    writes_both = lambda k_cache, v_cache: attnkit.write_kv(k, k, k_cache, v_cache, slots)  # noqa: E731
    reads_one = lambda k_cache, v_cache: (attnkit.write_kv(k, None, k_cache, None, slots), v_cache.sum())  # noqa: E731
    for step in (writes_both, reads_one):
        with pytest.raises(Exception, match=r"_cache shares its storage with another input.*pass the whole array"):
            torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=dynamic)(*halves(pool[3]))
    assert not pool.any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_layer_of_a_whole_pool_is_written_in_place(dynamic, best_backend):
    def step(k, v, pool, layer, slots):
        attnkit.write_kv(k, v, pool[layer, :, 0], pool[layer, :, 1], slots)

    rows, pool, slots = to_device((randn(3, 2, 1, 2, 8), randn(3, 5, 2, 4, 2, 8), ints([5])), best_backend.device)
    compiled, expected = torch.compile(step, fullgraph=True, dynamic=dynamic), pool.clone()
    with torch._dynamo.config.patch(error_on_recompile=False):
        for layer in (0, 1, 2, 0):
            compiled(*rows[layer], pool, layer, slots + layer)
            step(*rows[layer], expected, layer, slots + layer)
            assert torch.equal(pool, expected)


def test_a_sparse_mla_step(best_backend):
    def arguments(requests, columns):
        index_keys = Cache(torch.zeros(PAGES, PAGE_SIZE, 1, 132, dtype=torch.uint8), format=Format.FP8_INDEXER)
        reference.write_mla(randn(PAGES * PAGE_SIZE, 128), None, index_keys, torch.arange(PAGES * PAGE_SIZE))
        where = pages(requests, columns)
        return {
            "hidden": randn(requests, 128),
            "weights": CALLS["mla_preprocess"](0)[1]["weights"],
            "angles": randn(requests, 16),
            "u": randn(requests, 8, 128),
            "rows": KeyStream(randn(PAGES, PAGE_SIZE, 1, 80), where["table"], where["lens"], causal=True),
            "index_keys": index_keys,
            "slots": where["slots"],
        }

    def step(hidden, weights, angles, u, rows, index_keys, slots):
        q = attnkit.mla_preprocess(hidden, weights, angles, angles, rows.cache, slots)
        attnkit.write_mla(hidden, None, index_keys, slots)
        indices = attnkit.index_topk(attnkit.hadamard(u), u[..., 0], replace(rows, cache=index_keys), 12)
        options = {"scale": 0.01, "value_width": 64, "return_lse": True}
        sparse = attnkit.sparse_mla_attention(q, replace(rows, indices=indices), **options)
        dense = attnkit.mla_attention(q, rows.cache, rows.page_table, rows.kv_lens, **options)
        return attnkit.mla_project_values(attnkit.merge_attention(*zip(sparse, dense, strict=True)), weights)

    check(step, arguments, best_backend)


def test_unpadding_to_a_size_that_values_decide(best_backend):
    def step(padded, lens):
        packed = attnkit.unpad(padded, lens)
        return attnkit.repad(packed, lens, padded.shape[1]), attnkit.last_tokens(packed, lens)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(step, lambda b, m: {"padded": randn(b, m, 8), "lens": torch.randint(m, (b,))}, best_backend)


def test_flash_attn(best_backend):
    def step(q, k, v, k_cache, v_cache, table, lens, slots, cos, sin, starts):
        q, k, v = q[:, None], k[:, None], v[:, None]
        decoded = flash_attn.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cos, sin, lens, block_table=table, causal=True, return_softmax_lse=True
        )
        unpaged = flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=table.shape[1])
        ragged = flash_attn.flash_attn_varlen_func(q[:, 0], k[:, 0], v[:, 0], starts, starts, 1, 1)
        return decoded, unpaged, ragged, flash_attn.flash_attn_func(q, k, v, causal=True)

    check(step, lambda b, columns: gqa(b, columns) | {"starts": offsets([1] * b)}, best_backend)


def test_flash_mla(best_backend):
    def step(q, cache, table, lens, slots, indices):
        metadata, _ = flash_mla.get_mla_metadata()
        dense = flash_mla.flash_mla_with_kvcache(q[:, None], cache, table, lens, 512, metadata, causal=True)
        sparse = flash_mla.flash_mla_with_kvcache(q[:, None], cache, None, None, 512, metadata, indices=indices)
        return dense, sparse, flash_mla.flash_mla_sparse_fwd(q, cache.flatten(0, 1), indices, 0.1)

    check(step, latent, best_backend)


def test_ascend_paged_attention(best_backend):
    def step(q, k, v, k_cache, v_cache, table, lens, slots, cos, sin):
        out = torch.empty_like(q)
        ascend._npu_reshape_and_cache(k, v, k_cache, v_cache, slots)
        ascend._npu_paged_attention(q, k_cache, v_cache, 2, 6, 0.2, table, lens, out)
        return out

    check(step, gqa, best_backend)


def test_numbers_that_must_match_symbolic_sizes(best_backend):
    def step(q, cache, table, lens, slots, indices):
        out, chosen = torch.empty_like(q[..., :64]), torch.empty_like(indices[:, 0])
        attnkit.mla_attention(q, cache, table, lens, scale=0.1, value_width=64, out=out)
        keys = KeyStream(cache[..., :32], table, lens)
        return out, attnkit.index_topk(q[..., :32], q[..., 0], keys, 11, out=chosen)

    check(step, latent, best_backend)


@pytest.mark.parametrize("mask_type", [1, 2])
def test_ascend_masks_and_nz_caches(mask_type, best_backend):
    def arguments(requests, columns):
        mask = randn(requests, *[6, 1][2 - mask_type :], columns * PAGE_SIZE)
        return {"q": randn(requests, 6, 32), "cache": randn(PAGES, 4, PAGE_SIZE, 16), "mask": mask} | pages(
            requests, columns
        )

    def step(q, cache, mask, table, lens, slots):
        options = {"head_num": 6, "kv_head_num": 2, "input_layout": "NZ", "mask_type": mask_type}
        return ascend.paged_attention(q, cache, cache, table, lens, mask=mask, **options)

    check(step, arguments, best_backend)


def test_ascend_latent_attention(best_backend):
    def step(q, cache, table, lens, slots, indices):
        parts = (q[..., :512], q[..., 512:], cache[..., :512], cache[..., 512:])
        dense = ascend.npu_multi_head_latent_attention(*parts, table, lens, 4, 0.1, 1, True)
        options = {"seqused_ori_kv": lens, "ori_mask_mode": 3, "layout_kv": "PA_BBND"}
        metadata = ascend.sparse_flash_mla_metadata(4, 1, 576, max_seqlen_q=1, has_cmp_kv=False, **options)
        lists = {"ori_kv": cache, "ori_block_table": table, "ori_sparse_indices": indices[:, None]}
        return dense, ascend.sparse_flash_mla(q[:, None], **lists, **options, return_softmax_lse=True), metadata[:0]

    check(step, latent, best_backend)


def test_ascend_preprocess(best_backend):
    def arguments(requests, columns):
        matrices = {"wdqkv": randn(64 + 16 + 48, 128), "wuq": randn(2 * 48, 48), "wuk": randn(2, 32, 64)}
        rows = {"hidden": randn(requests, 128), "angles": randn(requests, 16), "cache": randn(PAGES, PAGE_SIZE, 1, 80)}
        return matrices | rows | {"gain": randn(64), "slots": pages(requests, columns)["slots"]}

    def step(hidden, wdqkv, wuq, wuk, gain, angles, cache, slots):
        out = hidden.new_empty((len(hidden), 2, 80), dtype=BF16)
        inputs = (hidden, wdqkv, None, gain[:48], None, wuq, None, gain, angles, angles, wuk, cache, None, slots)
        return ascend.mla_preprocess(*inputs, cache_mode="kvcache", quant_mode="no_quant", q_out0=out)[0]

    check(step, arguments, best_backend)


def test_an_exported_program_holds_the_ops(best_backend):
    class Step(torch.nn.Module):
        def forward(self, arguments):
            return gqa_step(**arguments)

    arguments = to_device(gqa(3, 5), best_backend.device)
    program = torch.export.export(Step(), (arguments,))
    assert torch.ops.attnkit.paged_attention.default in [node.target for node in program.graph.nodes]
    arguments = to_device(gqa(3, 5), best_backend.device)
    assert torch.equal(program.module()(copy.deepcopy(arguments)), gqa_step(**arguments))
