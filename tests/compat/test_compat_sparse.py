"""attnkit.compat.ascend.sparse_flash_mla and its planner."""

import functools
import inspect
import math
import random
from typing import Any

import numpy as np
import pytest
import torch
from compat_helpers import call, paged, softmax_average, some_emulated
from helpers import BF16, FP16, FP32, ints, offsets, poisoned, randn, refused, shuffled_table

from attnkit.compat.ascend import sparse_flash_mla, sparse_flash_mla_metadata


def laid_out(rows, layout, spare):
    """Each request's rows, followed by `spare[b]` poisoned ones or more, and their offsets if the layout is TND."""
    extents = [len(own) + extra for own, extra in zip(rows, spare, strict=True)]
    if layout == "BSND":
        extents = [max(extents)] * len(rows)
    padded = [torch.cat([x, poisoned((n - len(x), *x.shape[1:]), x.dtype)]) for x, n in zip(rows, extents, strict=True)]
    return (torch.stack(padded), None) if layout == "BSND" else (torch.cat(padded), offsets(extents))


def visible_positions(given, side, length, residual, queries, i):
    mode = given[f"{side}_mask_mode"]
    if mode == 0:
        return range(length)
    if side == "cmp":
        ratio = given["cmp_ratio"]
        return range(min(max((length * ratio + residual - queries + i + 1) // ratio, 0), length))
    position, left, right = length - queries + i, given.get("ori_win_left", -1), given.get("ori_win_right", 0)
    return range(
        0 if left == -1 else max(position - left, 0), length if right == -1 else min(position + right + 1, length)
    )


@functools.lru_cache(maxsize=1)
def sparse_case(seed):
    """The arguments of a call, and its out, the error that out may have, and its LSE [Q..., H]."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    layout_q, dtype, width = draw.choice(["BSND", "TND"]), draw.choice([BF16, FP16]), draw.choice([512, 512, 576])
    layout_kv, heads = draw.choice([layout_q, "PA_BBND", "PA_BBND"]), draw.choice([1, 5, 16])
    physical = layout_kv == "PA_BBND" and draw.random() < 0.3
    given = {"layout_q": layout_q, "layout_kv": layout_kv, "softmax_scale": 0.05, "topk_value_mode": 1 + physical}

    def draw_lengths(choices, layout):
        uniform = layout != "PA_BBND" and draw.random() < 0.4  # then nothing is padded, and seqused is left out
        lengths = [draw.choice(choices) for _ in range(3)]
        if uniform and layout == "BSND":
            lengths = [max(lengths)] * 3
        return lengths, [0 if uniform else draw.choice([0, 2]) for _ in range(3)], None if uniform else ints(lengths)

    q_lens, q_spare, given["seqused_q"] = draw_lengths([0, 1, 1, 4], layout_q)
    queries = [randn(n, heads, width, dtype=dtype) for n in q_lens]
    given["q"], given["cu_seqlens_q"] = laid_out(queries, layout_q, q_spare)
    given["sinks"] = draw.choice([None, torch.randn(heads)])
    selected = [[[] for _ in range(n)] for n in q_lens]
    for side in ("ori", "cmp")[: draw.choice([1, 2, 2])]:
        mode = given[f"{side}_mask_mode"] = draw.choice([0, 3, 4, 4] if side == "ori" else [0, 3, 3])
        residuals = [0] * 3
        if mode == 4:
            given["ori_win_left"], given["ori_win_right"] = draw.choice([(7, 0), (-1, 2), (3, -1)])
        if side == "cmp":
            ratio = given["cmp_ratio"] = draw.choice([1, 4, 128])
            residuals = [draw.randrange(min(ratio, 5)) for _ in range(3)]
            given["cmp_residual_kv"] = ints(residuals)
        lengths, spare, given[f"seqused_{side}_kv"] = draw_lengths([0, 2, 19, 150], layout_kv)
        rows = [randn(n, 1, width, dtype=dtype) for n in lengths]
        if layout_kv == "PA_BBND":
            page_size = draw.choice([1, 2, 16, 61])
            table, pages = shuffled_table(lengths, page_size)
            given[f"{side}_kv"], given[f"{side}_block_table"] = paged(rows, table, pages, page_size), table
        else:
            given[f"{side}_kv"], given[f"cu_seqlens_{side}_kv"] = laid_out(rows, layout_kv, spare)

        topk, limited = draw.choice([0, 0, 1, 9, 70]), draw.random() < 0.5
        lists = [
            torch.randint(-2, length + 2, (n, 1, topk), dtype=torch.int32)
            for n, length in zip(q_lens, lengths, strict=True)
        ]
        live = [
            torch.randint(-1, topk + 2, (n, 1), dtype=torch.int32) if limited else ints([[topk]] * n) for n in q_lens
        ]
        for b, n in enumerate(q_lens):
            for i in range(n):
                visible = visible_positions(given, side, lengths[b], residuals[b], n, i)
                if topk and physical:
                    visible = range(lengths[b])
                positions = (
                    [j for j in lists[b][i, 0, : max(live[b][i, 0], 0)].tolist() if j in visible] if topk else visible
                )
                selected[b][i].append(rows[b][list(positions), 0])
            if topk and physical:
                j = lists[b].long().clamp(min=0, max=max(lengths[b] - 1, 0))
                slots = table[b, j // page_size] * page_size + j % page_size
                lists[b] = torch.where(
                    lists[b] < 0, -1, torch.where(lists[b] < lengths[b], slots, pages * page_size)
                ).int()
        if topk:
            given[f"{side}_sparse_indices"] = laid_out(lists, layout_q, q_spare)[0]
            given[f"{side}_topk_length"] = laid_out(live, layout_q, q_spare)[0] if limited else None
            if physical:
                del given[f"{side}_block_table"]

    results = [[torch.zeros(n, heads, d).double() for n in q_lens] for d in (512, 512, 1)]
    for b, n in enumerate(q_lens):
        for i in range(n):
            keys = torch.cat(selected[b][i]).double()
            scores = 0.05 * queries[b][i].double() @ keys.T
            out, lse = softmax_average(scores, keys[:, :512], given["sinks"])
            error = out.abs() / 64 + 2**-8 * softmax_average(scores, keys[:, :512].abs(), given["sinks"])[0]
            for result, value in zip(results, (out, error, lse[:, None]), strict=True):
                result[b][i] = value
    out, error, lse = (laid_out(result, layout_q, q_spare)[0].nan_to_num(0, math.inf, -math.inf) for result in results)
    return {name: value for name, value in given.items() if value is not None}, out, error + 1e-3, lse[..., 0]


def planner_arguments(given):
    q = given["q"]
    shared = {name: given[name] for name in inspect.signature(sparse_flash_mla_metadata).parameters if name in given}
    packed = given.get("layout_q") == "TND"
    shared["batch_size"] = len(given["cu_seqlens_q"]) - 1 if packed else len(q)
    shared["max_seqlen_q"] = int(given["cu_seqlens_q"].diff().max()) if packed else q.shape[1]
    for side in ("ori", "cmp"):
        shared[f"has_{side}_kv"] = f"{side}_kv" in given
        shared[f"{side}_topk"] = given.get(f"{side}_sparse_indices", torch.empty(0)).shape[-1]
        if shared[f"has_{side}_kv"] and given.get("layout_kv", "BSND") == "BSND":
            shared[f"max_seqlen_{side}_kv"] = given[f"{side}_kv"].shape[1]
    return {"num_heads_q": q.shape[-2], "num_heads_kv": 1, "head_dim": q.shape[-1], **shared}


@pytest.mark.parametrize("seed", some_emulated(range(100), every=10))
def test_every_variant_matches_ascends_formulas_with_and_without_a_plan(backend, seed):
    given, expected, error, expected_lse = sparse_case(seed)

    out, lse = call(backend, sparse_flash_mla, **given, return_softmax_lse=True)
    metadata = call(backend, sparse_flash_mla_metadata, **planner_arguments(given))
    planned, placeholder = call(backend, sparse_flash_mla, **given, metadata=metadata, check_values=True)

    assert metadata.dtype == torch.int32
    assert (placeholder.shape, placeholder.dtype, out.dtype) == ((), FP32, given["q"].dtype)
    assert out.shape == expected.shape and ((out.cpu() - expected).abs() <= error).all()
    torch.testing.assert_close(lse.cpu().double(), expected_lse.unsqueeze(-3), rtol=0, atol=4e-3)
    assert torch.equal(planned, out)


@pytest.mark.emulated
def test_the_worked_example_of_a_band_and_compressed_rows(backend):
    ori, cmp = torch.eye(512, dtype=BF16)[None, :9, None], torch.eye(512, dtype=BF16)[None, 9:11, None]
    given = {"ori_kv": ori, "ori_mask_mode": 4, "ori_win_left": 3, "ori_win_right": 0, "sinks": torch.zeros(1)}
    given |= {
        "cmp_kv": cmp,
        "cmp_mask_mode": 3,
        "cmp_ratio": 4,
        "cmp_residual_kv": ints([1]),
        "return_softmax_lse": True,
    }
    out, lse = call(backend, sparse_flash_mla, torch.zeros(1, 3, 1, 512, dtype=BF16), **given)
    assert [row.nonzero().flatten().tolist() for row in out[0, :, 0]] == [
        [3, 4, 5, 6, 9],
        [4, 5, 6, 7, 9, 10],
        [5, 6, 7, 8, 9, 10],
    ]
    assert out[0, 0, 0, 3] == torch.tensor(1 / 6, dtype=BF16)
    np.testing.assert_allclose(lse.flatten().cpu(), np.log([6, 7, 7]), rtol=1e-6)


def csa_call():
    """A valid call that has every kind of tensor."""
    given = {"q": randn(3, 2, 512), "cu_seqlens_q": ints([0, 1, 3]), "seqused_q": ints([1, 2]), "sinks": torch.zeros(2)}
    given |= {"layout_q": "TND", "layout_kv": "PA_BBND", "ori_mask_mode": 4, "ori_win_left": 3, "ori_win_right": 0}
    given |= {"cmp_mask_mode": 3, "cmp_ratio": 4, "cmp_residual_kv": ints([1, 3])}
    for side in ("ori", "cmp"):
        given |= {f"{side}_kv": randn(3, 4, 1, 512), f"{side}_block_table": ints([[1, 2], [0, -1]])}
        given[f"seqused_{side}_kv"] = ints([5, 3])
    return given | {"cmp_sparse_indices": ints([[[0, 1]]] * 3), "cmp_topk_length": ints([[2]] * 3)}


NO_CMP = {name: None for name in csa_call() if "cmp" in name} | {"cmp_ratio": 1, "cmp_mask_mode": 0}
RAGGED = NO_CMP | {"layout_kv": "TND", "ori_kv": randn(8, 1, 512), "ori_block_table": None}
RAGGED |= {"cu_seqlens_ori_kv": ints([0, 5, 8])}
DENSE = NO_CMP | {"layout_q": "BSND", "layout_kv": "BSND", "q": randn(2, 2, 2, 512), "cu_seqlens_q": None}
DENSE |= {"ori_kv": randn(2, 5, 1, 512), "ori_block_table": None}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        NO_CMP,
        RAGGED,
        DENSE,
        {"cmp_mask_mode": 0, "seqused_cmp_kv": None},
        {"cmp_mask_mode": 0, "cmp_residual_kv": ints([99, -1])},
        {"cmp_ratio": 1, "cmp_residual_kv": None},
        {"topk_value_mode": 2, "cmp_block_table": None},
        {"ori_block_table": ints([[-1, 2], [0, -1]]), "seqused_ori_kv": ints([8, 3])},  # freed behind the window
        {"ori_kv": randn(3, 1024, 1, 512), "q": randn(3, 128, 512), "sinks": None, "cmp_ratio": 128},
    ],
)
def test_what_the_rules_allow_runs_on_a_real_plan(best_backend, changes):
    given = {name: value for name, value in (csa_call() | changes).items() if value is not None}
    metadata = call(best_backend, sparse_flash_mla_metadata, **planner_arguments(given), check_values=True)
    assert len(metadata) > 0
    out, _ = call(best_backend, sparse_flash_mla, **given, metadata=metadata, check_values=True)
    assert torch.equal(out, call(best_backend, sparse_flash_mla, **given)[0])


@pytest.mark.parametrize("seed", range(20))
def test_none_and_empty_tensors_mean_left_out(best_backend, seed):
    given, expected, error, _ = sparse_case(seed)
    planner = planner_arguments(given)

    def placeholders(function):
        parameters = inspect.signature(function).parameters.values()
        return {each.name: ints([]) for each in parameters if each.annotation == Any | None}

    defaults = {each.name: each.default for each in inspect.signature(sparse_flash_mla_metadata).parameters.values()}
    nones = {name: None for name, default in defaults.items() if isinstance(default, int | str)}
    stated = {name: x for name, x in planner.items() if isinstance(x, torch.Tensor) or x != defaults[name]}
    metadata = call(best_backend, sparse_flash_mla_metadata, **placeholders(sparse_flash_mla_metadata) | nones | stated)
    out, _ = call(best_backend, sparse_flash_mla, **placeholders(sparse_flash_mla) | given | {"metadata": metadata})

    assert "ori_topk_length" in placeholders(sparse_flash_mla) and "cmp_ratio" in nones
    assert len(metadata) == len(call(best_backend, sparse_flash_mla_metadata, **planner))
    assert ((out.cpu() - expected).abs() <= error).all()


def test_a_batch_of_no_requests_keeps_its_empty_tensors(best_backend):
    given = {name: x[:0] if isinstance(x, torch.Tensor) else x for name, x in csa_call().items()}
    out, _ = call(best_backend, sparse_flash_mla, **given | {"cu_seqlens_q": ints([0])})
    assert out.shape == (0, 2, 512)


@pytest.mark.parametrize("known", [{}, {"layout_q": "TND", "layout_kv": "PA_BBND", "cu_seqlens_q": ints([0, 1, 3])}])
def test_a_planner_that_is_told_too_little_leaves_planning_to_the_call(best_backend, known):
    metadata = call(best_backend, sparse_flash_mla_metadata, 2, 1, 512, **known)
    assert (metadata.shape, metadata.dtype) == ((0,), torch.int32)
    given = csa_call()
    out, _ = call(best_backend, sparse_flash_mla, **given, metadata=metadata)
    assert torch.equal(out, call(best_backend, sparse_flash_mla, **given)[0])


def test_the_size_of_a_plan_does_not_follow_the_lengths(best_backend):
    given = planner_arguments(csa_call())
    longer = given | {"seqused_ori_kv": ints([2**20, 9]), "seqused_cmp_kv": ints([2**18, 2]), "seqused_q": ints([0, 1])}
    assert len({len(call(best_backend, sparse_flash_mla_metadata, **each)) for each in (given, longer)}) == 1


def test_numpy_arrays_give_the_same_bits():
    given = {name: x.half() if getattr(x, "dtype", None) == BF16 else x for name, x in csa_call().items()}
    given |= {"seqused_q": ints([1, 1]), "return_softmax_lse": True}
    arrays, planner = (
        {name: x.numpy() if isinstance(x, torch.Tensor) else x for name, x in each.items()}
        for each in (given, planner_arguments(given))
    )
    results = sparse_flash_mla(**arrays, metadata=sparse_flash_mla_metadata(**planner))
    for ours, theirs in zip(results, sparse_flash_mla(**given), strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


BROKEN_RULES = [
    # types, ranks and shapes
    ("q", {"q": randn(3, 2, 512, dtype=FP32)}),
    ("q", {"q": randn(1, 3, 2, 512)}),
    ("q", {"q": randn(3, 129, 512)}),
    ("q", {"q": randn(3, 0, 512)}),
    ("q", {"q": randn(3, 2, 256)}),
    ("ori_kv", {"ori_kv": None}),
    ("ori_kv", {"ori_kv": randn(3, 4, 2, 512)}),
    ("ori_kv", DENSE | {"ori_kv": randn(3, 5, 1, 512)}),
    ("cmp_kv", {"cmp_kv": randn(3, 4, 1, 512, dtype=FP16)}),
    ("cmp_kv", {"cmp_kv": randn(3, 4, 1, 576)}),
    ("cmp_sparse_indices", {"cmp_sparse_indices": ints([[[0]]] * 3, torch.int64)}),
    ("cmp_sparse_indices", {"cmp_sparse_indices": ints([[0]] * 3)}),
    ("cmp_sparse_indices", {"cmp_sparse_indices": ints([[[]]] * 3)}),
    ("cmp_topk_length", {"cmp_topk_length": ints([2] * 3)}),
    ("ori_block_table", {"ori_block_table": ints([[1, 2]])}),
    ("seqused_q", {"seqused_q": ints([1, 2], torch.int64)}),
    ("seqused_cmp_kv", {"seqused_cmp_kv": ints([5])}),
    ("sinks", {"sinks": randn(2)}),
    ("sinks", {"sinks": torch.zeros(3)}),
    ("metadata", {"metadata": torch.zeros(1024)}),
    ("metadata", {"metadata": ints([0])}),
    ("softmax_scale", {"softmax_scale": math.inf}),
    # layouts and offsets
    ("layout_q", {"layout_q": "PA_BBND"}),
    ("layout_kv", {"layout_kv": "BSND"}),
    ("cu_seqlens_q", {"cu_seqlens_q": None}),
    ("cu_seqlens_q", DENSE | {"cu_seqlens_q": ints([0, 2, 4])}),
    ("cu_seqlens_ori_kv", RAGGED | {"cu_seqlens_ori_kv": None}),
    ("cu_seqlens_cmp_kv", {"cu_seqlens_cmp_kv": ints([0, 5, 8])}),
    # pages
    ("ori_block_table", RAGGED | {"ori_block_table": ints([[0], [0]])}),
    ("ori_block_table", {"ori_block_table": None, "topk_value_mode": 2}),
    ("cmp_block_table", {"cmp_block_table": None}),
    ("ori_kv", {"ori_kv": randn(3, 1025, 1, 512)}),
    ("ori_kv", {"ori_kv": randn(3, 0, 1, 512)}),
    ("seqused_ori_kv", {"seqused_ori_kv": None}),
    ("seqused_cmp_kv", {"seqused_cmp_kv": None}),
    # modes, windows and the ratio
    ("ori_mask_mode", {"ori_mask_mode": 1}),
    ("cmp_mask_mode", {"cmp_mask_mode": 4}),
    ("ori_win_left", {"ori_win_left": -2}),
    ("ori_win_right", {"ori_mask_mode": 3, "ori_win_left": -1}),
    ("cmp_ratio", {"cmp_ratio": 0}),
    ("cmp_ratio", {"cmp_ratio": 129}),
    ("cmp_residual_kv", {"cmp_residual_kv": None}),
    *[(name, NO_CMP | {name: value}) for name, value in csa_call().items() if "cmp" in name and name != "cmp_kv"],
    ("ori_topk_length", {"ori_topk_length": ints([[1]] * 3)}),
    ("topk_value_mode", {"topk_value_mode": 0}),
    ("topk_value_mode", RAGGED | {"topk_value_mode": 2}),
    # values
    ("cu_seqlens_q", {"cu_seqlens_q": ints([1, 1, 3])}),
    ("cu_seqlens_q", {"cu_seqlens_q": ints([0, 4, 3])}),
    ("cu_seqlens_q", {"cu_seqlens_q": ints([0, 1, 2]), "seqused_q": None}),
    ("cu_seqlens_ori_kv", RAGGED | {"cu_seqlens_ori_kv": ints([0, 5, 7]), "seqused_ori_kv": None}),
    ("seqused_q", {"seqused_q": ints([2, 2])}),
    ("seqused_ori_kv", {"seqused_ori_kv": ints([-1, 3])}),
    ("seqused_ori_kv", DENSE | {"seqused_ori_kv": ints([6, 3])}),
    ("ori_block_table", {"seqused_ori_kv": ints([9, 3])}),
    ("cmp_residual_kv", {"cmp_residual_kv": ints([4, 0])}),
    ("cmp_residual_kv", {"cmp_residual_kv": ints([0, -1])}),
    ("ori_block_table", {"ori_block_table": ints([[1, 3], [0, -1]])}),
    ("cmp_block_table", {"cmp_block_table": ints([[-1, 2], [0, -1]])}),
]


@pytest.mark.parametrize(("argument", "changes"), BROKEN_RULES)
def test_each_broken_rule_names_its_argument(best_backend, argument, changes):
    with refused(argument, "^sparse_flash_mla: "):
        call(best_backend, sparse_flash_mla, **csa_call() | changes, check_values=True)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("num_heads_q", 129),
        ("num_heads_kv", 2),
        ("head_dim", 128),
        ("has_ori_kv", False),
        ("layout_kv", "BSND"),
        ("max_seqlen_q", -1),
        ("cmp_ratio", 0),
        ("ori_mask_mode", 2),
        ("cu_seqlens_q", ints([0, 3])),
        ("seqused_ori_kv", ints([5, -3])),
        ("cmp_residual_kv", ints([4, 0])),
        ("ori_topk_length", ints([[1]] * 3)),
    ],
)
def test_the_planner_checks_the_same_rules(best_backend, argument, value):
    with refused(argument, "^sparse_flash_mla_metadata: "):
        call(
            best_backend,
            sparse_flash_mla_metadata,
            **planner_arguments(csa_call()) | {argument: value},
            check_values=True,
        )
