"""attnkit.compat.ascend: PagedAttention, ReshapeAndCache and their torch_npu wrappers."""

import functools
import math
import random

import numpy as np
import pytest
import torch
from compat_helpers import assert_close, atb_layout, call, paged, softmax_average, some_emulated
from helpers import BF16, FP16, FP32, INT8, bits, ints, poisoned, randn, refused, shuffled_table, to_device

from attnkit.compat import ascend


def tiled(masks):
    """Masks [k, rows, S] in NZ form, with NaN in the padding."""
    count, rows, columns = masks.shape
    result = poisoned((count, -(-columns // 16), -(-rows // 16) * 16, 16), masks.dtype)
    for x in range(columns):
        result[:, x // 16, :rows, x % 16] = masks[:, :, x]
    return result


def draw_mask(draw, mask_type, batch, heads, tokens, columns, dtype, multi_token):
    """A mask, and a function from (b, t, position) to the [H or 1, columns] terms that it adds."""

    def values(*shape):
        mask = torch.randn(*shape, columns)
        mask[..., 1:][torch.rand(*shape, columns - 1) < 0.3] = draw.choice([-10000, -math.inf])
        return mask.to(dtype)

    nz = draw.random() < 0.35
    if mask_type == 3:
        mask = values(tokens)
        return tiled(mask[None]) if nz else mask, lambda b, t, position: mask[t]
    if mask_type == 1 and (multi_token or draw.random() < 0.3):
        mask = values(columns)
        return tiled(mask[None]) if nz and multi_token else mask, lambda b, t, position: mask[position]
    count = draw.choice([1, batch])
    if mask_type == 1:
        mask = values(count, 1)
        return tiled(mask) if nz else mask[0] if count == 1 else mask, lambda b, t, position: mask[b % count]
    mask = values(count, heads if nz or count == 1 else draw.choice([1, heads]), 1)
    given = tiled(mask.flatten(0, 1)) if nz else mask[0] if count == 1 else mask
    return given, lambda b, t, position: mask[b % count, :, 0]


def packed_descale(scale):
    """The float32's bits in an int64, under a high half that is to be ignored."""
    return scale.view(torch.int32).long() & 0xFFFFFFFF | 1 << 46


@functools.lru_cache(maxsize=1)
def atb_case(seed):
    """The arguments of a paged_attention call, and its out and lse by ATB's formulas."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    layout, dtype = draw.choice(["BSND", "BNSD", "NZ"]), draw.choice([BF16, FP16])
    quant_type, compress_type = draw.choice([0, 0, 0, 1, 1, 2, 3]), draw.choice([0, 0, 0, 1, 2])
    mask_type, multi_token, combined = (
        draw.choice([0, 1, 1, 2, 2, 3, 3, 4, 5]),
        draw.random() < 0.4,
        draw.random() < 0.3,
    )
    kv_heads, page_size = 1 if combined else draw.choice([1, 2, 3]), draw.choice([1, 16, 16, 48, 128])
    group, batch = draw.choice([1, 3, 5, 16]), draw.choice([1, 3, 4])
    heads = kv_heads * group
    width, value_width = draw.choice(
        [(576, 512), (96, 64)] if combined else [(64, 64), (128, 128), (192, 128), (288, 288)]
    )
    given = {"input_layout": layout, "head_num": heads, "kv_head_num": kv_heads, "qk_scale": width**-0.5}
    given |= {"quant_type": quant_type, "compress_type": compress_type, "mask_type": mask_type}
    if layout == "NZ" and draw.random() < 0.5:
        del given["input_layout"]
    if group == 1 and draw.random() < 0.5:
        del given["kv_head_num"]

    q_lens = [draw.choice([1, 2, 5]) if multi_token else 1 for _ in range(batch)]
    lengths = torch.tensor([[q + draw.choice([0, 3, 16, 70]) for _ in range(kv_heads)] for q in q_lens])
    if not compress_type:
        lengths[:] = lengths[:, :1].clone()
    idle = [b > 0 and draw.random() < 0.25 for b in draw.sample(range(batch), batch)]
    given_lengths = lengths.clone()
    lengths[idle] = 0
    if draw.random() < 0.3:
        given |= {"batch_run_status_enable": True, "batch_run_status": ints([not each for each in idle])}
    else:
        given_lengths = lengths
    given["context_lens"] = (given_lengths.flatten() if compress_type else given_lengths[:, 0]).int()
    if multi_token:
        given |= {"calc_type": 1, "q_lens": ints(q_lens)}
    if draw.random() < 0.5:
        given |= {name: given[name].tolist() for name in ("context_lens", "q_lens") if name in given}
    tokens = sum(q for q, skipped in zip(q_lens, idle, strict=True) if not skipped)
    rows = tokens + draw.choice([0, 0, 2])

    def elements(*shape, int8):
        return torch.randint(-128, 128, shape, dtype=INT8) if int8 else randn(*shape, dtype=dtype)

    stored = (lengths.flatten() if compress_type else lengths[:, 0]).tolist()
    table, pages = shuffled_table(stored, page_size)
    k_cache, v_cache = (
        paged(
            [elements(n, 1 if compress_type else kv_heads, d, int8=quant_type) for n in stored], table, pages, page_size
        )
        for d in (width, value_width)
    )
    q = elements(rows, heads, width, int8=quant_type >= 2)
    given |= {"q": q, "k_cache": atb_layout(k_cache, layout), "block_table": table}
    if combined:
        v_cache, given["mla_v_head_size"] = k_cache[..., :value_width], value_width
    else:
        given["v_cache"] = atb_layout(v_cache, layout)

    offset, descale = ({"k": torch.full((kv_heads, 1), x), "v": torch.full((kv_heads, 1), x)} for x in (0, 1.0))
    dot_scale, out_scale = torch.ones(heads), torch.ones(heads)
    if quant_type == 1:
        as_int64, given["has_quant_offset"] = draw.random() < 0.5, draw.random() < 0.5
        for name, d in (("k", width), ("v", value_width)):
            descale[name] = torch.randint(-8, 9, (kv_heads, d)) / 700
            given[f"{name}_descale"] = (packed_descale(descale[name]) if as_int64 else descale[name]).flatten()
            if given["has_quant_offset"]:
                offset[name] = torch.randint(-20, 20, (kv_heads, d), dtype=torch.int32)
                given[f"{name}_offset"] = offset[name].flatten()
    elif quant_type:
        dot_scale, weight = (1 + torch.rand(heads)) / 12000, 100 + 27 * torch.rand(heads)
        v_descale = (1 + torch.rand(heads)) / 150 / (weight if quant_type == 2 else 1)
        given |= {"k_descale": dot_scale, "v_descale": v_descale, "out_data_type": 1 if dtype == FP16 else 27}
        given |= {"p_scale": weight} if quant_type == 2 else {}
        out_scale = v_descale * (weight if quant_type == 2 else 1)  # with the weights left unrounded
    logn, razor_offset, q_scale = torch.ones(batch), torch.zeros(pages, page_size), 1
    if draw.random() < 0.3:
        logn = (0.5 + torch.rand(batch)).to(draw.choice([FP32, FP16]))
        given |= {"scale_type": 1, "logn": logn}
    if compress_type == 2:
        razor_offset = given["razor_offset"] = torch.rand(pages, page_size) * width**0.5
    if draw.random() < 0.3:
        q_scale = given["q_scale"] = 0.6

    columns = int(lengths.max()) + draw.choice([1, 4])
    if mask_type in (1, 2, 3):
        given["mask"], mask_terms = draw_mask(draw, mask_type, batch, heads, tokens, columns, dtype, multi_token)
    elif mask_type:
        given["mask"] = poisoned((128, 128), dtype)
    hides_nonzero = mask_type == 3 and combined and multi_token and q.dtype == BF16
    if hides_nonzero:
        hidden = torch.rand(tokens, columns) < 0.4
        given["mask"], mask_terms = hidden.to(BF16), lambda b, t, _: torch.where(hidden[t], -math.inf, 0)

    out, lse, t = torch.zeros(rows, heads, value_width).double(), torch.full((rows, heads), -math.inf).double(), 0
    for b in range(batch):
        for i in range(0 if idle[b] else q_lens[b]):
            for g in range(kv_heads):
                j, position, own = (
                    torch.arange(lengths[b, g]),
                    lengths[b, g] - q_lens[b] + i,
                    slice(g * group, (g + 1) * group),
                )
                n, p = table[b * kv_heads + g if compress_type else b, j // page_size].long(), j % page_size
                k, v = (
                    (cache[n, p, 0 if compress_type else g].double() + offset[name][g]) * descale[name][g]
                    for name, cache in (("k", k_cache), ("v", v_cache))
                )
                dots = q_scale * dot_scale[own, None] * (q[t, own].double() @ k.T)
                scores = given["qk_scale"] * logn[b].double() * (dots + razor_offset[n, p])
                if mask_type in (1, 2, 3):
                    scores += mask_terms(b, t, position).expand(heads, columns)[own, j]
                elif mask_type:
                    scores[:, j > position] = -math.inf
                out[t, own], lse[t, own] = softmax_average(scores, v)
            t += 1
    return given, dtype, out * out_scale[:, None], lse


@pytest.mark.parametrize("seed", some_emulated(range(200), every=8))
def test_every_variant_matches_atbs_formulas(backend, seed):
    given, dtype, expected_out, expected_lse = atb_case(seed)
    out, lse = call(backend, ascend.paged_attention, **given, return_lse=True)
    assert out.dtype == dtype
    assert_close(out, expected_out)
    assert_close(lse, expected_lse, dtype)


def test_numpy_arrays_give_the_same_bits():
    for seed in range(30):
        given, _, _, _ = atb_case(seed)
        arrays = {
            name: bits(x).numpy().view(str(x.dtype).removeprefix("torch.")) if isinstance(x, torch.Tensor) else x
            for name, x in given.items()
        }
        assert ascend.paged_attention(**arrays).tobytes() == bits(ascend.paged_attention(**given)).numpy().tobytes()


def small_call(**changes):
    """Three sequences, of which the second is empty, so that row 1 of q belongs to the third."""
    lengths = [12, 0, 13]
    table, pages = shuffled_table(lengths, 16)
    k, v = (paged([randn(n, 2, 32, dtype=FP16) for n in lengths], table, pages, 16) for _ in "kv")
    given = {"q": randn(2, 4, 32, dtype=FP16) / 4, "k_cache": k, "v_cache": v, "block_table": table}
    return given | {"context_lens": lengths, "head_num": 4, "kv_head_num": 2} | changes


def test_the_scale_defaults_to_1_and_an_empty_sequence_owns_no_row(backend):
    given = small_call(mask=torch.empty(0), k_descale=torch.empty(0))
    out = call(backend, ascend.paged_attention, **given)
    k, v = (given[name][given["block_table"][2, 0], :13, 1] for name in ("k_cache", "v_cache"))
    assert_close(out[1, 2:], softmax_average(given["q"][1, 2:].double() @ k.double().T, v)[0])


@pytest.mark.parametrize("lengths", [[], [0, 0]])
@pytest.mark.emulated
def test_a_batch_with_nothing_in_it(backend, lengths):
    cache, table = randn(0, 16, 1, 32), torch.zeros(len(lengths), 0, dtype=torch.int32)
    out = call(backend, ascend.paged_attention, randn(len(lengths), 1, 32), cache, cache, table, lengths)
    assert torch.equal(out.cpu(), torch.zeros(len(lengths), 1, 32, dtype=BF16))


def test_torch_npu_wrappers_write_what_paged_attention_returns(backend):
    q, k, v, table, lengths = (
        small_call()[name] for name in ("q", "k_cache", "v_cache", "block_table", "context_lens")
    )
    k, v = k.nan_to_num(), v.nan_to_num()
    k8, v8, descale, mask = (k * 30).to(INT8), (v * 30).to(INT8), torch.rand(64) / 30, randn(2, 13, dtype=FP16)
    heads, common = (2, 4, 0.3), {"kv_head_num": 2, "qk_scale": 0.3, "block_table": table, "context_lens": lengths}
    for wrapper, arguments, options in [
        (ascend._npu_paged_attention, (k, v, *heads, table, lengths), {"k_cache": k, "v_cache": v}),
        (
            ascend._npu_paged_attention,
            (atb_layout(k, "NZ"), atb_layout(v, "NZ"), *heads, table, ints(lengths)),
            {
                "k_cache": atb_layout(k, "NZ"),
                "v_cache": atb_layout(v, "NZ"),
                "input_layout": "NZ",
                "context_lens": ints(lengths),
            },
        ),
        (
            ascend._npu_paged_attention_quant,
            (k8, v8, *heads, table, lengths, 1, 1, descale, 2 * descale),
            {"k_cache": k8, "v_cache": v8, "quant_type": 1, "k_descale": descale, "v_descale": 2 * descale},
        ),
        (ascend._npu_paged_attention_mla, (k, *heads, table, lengths, 16), {"k_cache": k, "mla_v_head_size": 16}),
        (
            ascend._npu_paged_attention_splitfuse,
            (k, v, table, lengths, mask, [2, 1, 0], *heads),
            {"k_cache": k, "v_cache": v, "mask": mask, "mask_type": 3, "q_lens": [2, 1, 0], "calc_type": 1},
        ),
    ]:
        expected = call(backend, ascend.paged_attention, q, **common | options)
        out = poisoned(expected.shape, FP16).to(backend.device)
        call(backend, wrapper, q, *arguments, out)
        assert torch.equal(out, expected)


INT8_CACHES = {"k_cache": poisoned((4, 16, 2, 32), INT8), "v_cache": poisoned((4, 16, 2, 32), INT8)}
INT8_CACHE = INT8_CACHES | {"quant_type": 1, "k_descale": torch.ones(64), "v_descale": torch.ones(64)}
FULL_INT8 = INT8_CACHES | {"quant_type": 3, "k_descale": torch.ones(4), "v_descale": torch.ones(4)}
FULL_INT8 |= {"q": poisoned((2, 4, 32), INT8)}
PER_HEAD = {"compress_type": 1, "k_cache": randn(4, 16, 1, 32, dtype=FP16), "v_cache": randn(4, 16, 1, 32, dtype=FP16)}


@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        ("context_lens", {"context_lens": [12, -1, 13]}),
        ("context_lens", {"context_lens": [1, 0, 0], "q_lens": [2, 0, 0], "calc_type": 1}),
        ("context_lens", {"context_lens": [12.0, 0, 13]}),
        ("context_lens", {"context_lens": None}),
        ("context_lens", PER_HEAD | {"context_lens": [3, 0]}),
        ("context_lens", PER_HEAD),
        ("q", {"context_lens": [12, 1, 13]}),
        ("q", {"q": poisoned((2, 4, 32), INT8)}),
        ("q_lens", {"q_lens": [1, 1, 1]}),
        ("q_lens", {"calc_type": 1}),
        ("q_lens", {"q_lens": [1, 0, -1], "calc_type": 1}),
        ("block_table", {"context_lens": [33, 0, 13]}),
        ("block_table", {"context_lens": [17, 0, 13]}),
        ("block_table", {"block_table": ints([[4], [0], [1]])}),
        ("block_table", PER_HEAD | {"context_lens": [3, 3]}),
        ("mask", {"mask_type": 1}),
        ("mask", {"mask": randn(1, 13)}),
        ("mask", {"mask_type": 1, "mask": randn(1, 12)}),
        ("mask", {"mask_type": 1, "mask": randn(3, 13)}),
        ("mask", {"mask_type": 2, "mask": randn(3, 1, 13)}),
        ("mask", {"mask_type": 3, "mask": randn(1, 13)}),
        ("mask_type", {"mask_type": 6}),
        ("head_num", {"head_num": 8}),
        ("kv_head_num", {"kv_head_num": 3}),
        ("k_cache", {"kv_head_num": 0}),
        ("k_cache", {"input_layout": "BNSD"}),
        ("k_cache", {"input_layout": "NZ", "kv_head_num": 1}),
        ("k_cache", INT8_CACHES),
        ("v_cache", {"v_cache": None}),
        ("v_cache", {"mla_v_head_size": 16}),
        ("mla_v_head_size", {"mla_v_head_size": 33}),
        ("input_layout", {"input_layout": "TND"}),
        ("qk_scale", {"qk_scale": math.inf}),
        ("logn", {"scale_type": 1, "logn": torch.ones(2)}),
        ("batch_run_status", {"batch_run_status_enable": True}),
        ("razor_offset", {"compress_type": 2}),
        ("has_quant_offset", {"has_quant_offset": True}),
        ("k_descale", INT8_CACHE | {"k_descale": torch.ones(2)}),
        ("v_descale", INT8_CACHE | {"v_descale": torch.ones(64).half()}),
        ("k_offset", INT8_CACHE | {"has_quant_offset": True}),
        ("p_scale", FULL_INT8 | {"quant_type": 2}),
        ("v_descale", FULL_INT8 | {"v_descale": torch.ones(2)}),
        ("out_data_type", FULL_INT8 | {"out_data_type": 2}),
        ("out", FULL_INT8 | {"out_data_type": 27}),
        ("out", {"out": randn(2, 4, 16, dtype=FP16)}),
    ],
)
def test_errors_use_atbs_names(best_backend, argument, changes):
    given = to_device(small_call(out=poisoned((2, 4, 32), FP16)) | changes, best_backend.device)
    with refused(argument, "^paged_attention: ", untouched=[given["out"]]):
        call(best_backend, ascend.paged_attention, **given, check_values=True)


def test_errors_use_torch_npus_names(best_backend):
    q, k, v, table, lengths = (
        small_call()[name] for name in ("q", "k_cache", "v_cache", "block_table", "context_lens")
    )
    with refused("num_heads", "^_npu_paged_attention: num_heads is 8, but query has 4 heads"):
        call(best_backend, ascend._npu_paged_attention, q, k, v, 2, 8, 1.0, table, lengths, q.clone())
    with refused("value_cache", "but key_cache has"):
        call(best_backend, ascend._npu_paged_attention, q, k, v[:3], 2, 4, 1.0, table, lengths, q.clone())
    with refused("seq_len"):
        call(
            best_backend,
            ascend._npu_paged_attention_splitfuse,
            q,
            k,
            v,
            table,
            lengths,
            q[:, 0],
            [1],
            2,
            4,
            1.0,
            q.clone(),
        )
    with refused("slot_indices", "^_npu_reshape_and_cache: "):
        call(best_backend, ascend._npu_reshape_and_cache, q[:, :2], q[:, 2:], k, v, ints([0, 64]), check_values=True)


@pytest.mark.parametrize(
    ("layout", "key_type", "function", "options"),
    [
        ("BSND", BF16, ascend._npu_reshape_and_cache, {}),
        ("BSND", INT8, ascend._npu_reshape_and_cache_siso, {}),
        ("NZ", FP16, ascend._npu_reshape_and_cache, {}),
        ("BNSD", FP16, ascend.reshape_and_cache, {"input_layout": "BNSD"}),
        ("NZ", INT8, ascend.reshape_and_cache, {"kv_cache_cfg": 2}),
    ],
)
@pytest.mark.emulated
def test_reshape_and_cache_copies_to_atbs_offsets(backend, layout, key_type, function, options):
    rows = [(randn(5, 2, 64) * 40).to(key_type), randn(5, 2, 32, dtype=FP16)]
    rows, slots = rows[:1] if function is ascend._npu_reshape_and_cache_siso else rows, ints([19, -1, 0, 47, -7])
    models = [poisoned((3, 16, *x.shape[1:]), x.dtype) for x in rows]
    caches = [atb_layout(model, layout).to(backend.device) for model in models]

    call(backend, function, *rows, *caches, slots, **options)

    for cache, model, x in zip(caches, models, rows, strict=True):
        model.flatten(0, 1)[slots[slots >= 0]] = x[slots >= 0]
        assert torch.equal(bits(cache), bits(atb_layout(model, layout)))


def compressing_call(compress_type, **changes):
    given = {name: torch.randint(-64, 64, (16, 3, 32)).to(FP16) for name in ("key", "value")}
    given |= {name: poisoned((4, 16, 1, 32), FP16) for name in ("key_cache", "value_cache")}
    given |= {
        "seq_len": ints([9, 0, 6]),
        "slots": ints([2, 12, -1, 63, 63, 63, 30, 40, 58]),
        "compress_type": compress_type,
    }
    given["wins"] = ints([4, 9, 99, 0, 0, 0, 0, 2, 4])
    if compress_type == 2:
        given["offset_index"] = ints([3, 0, 0, -1, -1, -1, 2, -1, 2])
    return given | changes


@pytest.mark.parametrize("compress_type", [1, 2])
@pytest.mark.emulated
def test_compressing_writes(backend, compress_type):
    given = compressing_call(compress_type)
    on_device = to_device(given, backend.device)
    ascend.reshape_and_cache(**on_device, context=backend.context())

    for name in ("key", "value"):
        expected = poisoned((64, 32), FP16)
        for r, (start, wins) in enumerate(zip(given["slots"].tolist(), given["wins"].tolist(), strict=True)):
            if start < 0:
                continue
            entries = given[name][:15].split([9, 0, 6])[r // 3][:, r % 3]
            if compress_type == 1:
                entries = entries[len(entries) - wins :]
            elif (o := given["offset_index"][r]) != -1 and wins != 0:
                mean = entries[o : o + wins].double().mean(0, keepdim=True).to(FP16)
                entries = torch.cat([entries[:o], mean, entries[o + wins :]])
            expected[start : start + len(entries)] = entries
        assert torch.equal(bits(on_device[f"{name}_cache"]).reshape(64, 32), bits(expected))


@pytest.mark.parametrize(
    ("argument", "compress_type", "changes"),
    [
        ("wins", 1, {"wins": ints([10] + [0] * 8)}),
        ("wins", 2, {"offset_index": ints([6] + [-1] * 8)}),
        ("wins", 1, {"wins": None}),
        ("wins", 0, {}),
        ("offset_index", 2, {"offset_index": ints([-2] * 9)}),
        ("seq_len", 1, {"seq_len": ints([9, 2, 6])}),
        ("slots", 1, {"slots": ints([0, 0, 0])}),
        ("slots", 2, {"slots": ints([0, 64] + [-1] * 7)}),  # only the mean falls outside
        ("key_cache", 1, {"key": randn(16, 3, 32)}),
        ("value", 1, {"value": randn(15, 3, 32, dtype=FP16)}),
        ("value", 1, {"kv_cache_cfg": 1}),
    ],
)
def test_bad_compressing_writes_change_nothing(best_backend, argument, compress_type, changes):
    given = to_device(compressing_call(compress_type, **changes), best_backend.device)
    with refused(argument, "^reshape_and_cache: ", untouched=[given["key_cache"], given["value_cache"]]):
        call(best_backend, ascend.reshape_and_cache, **given, check_values=True)


def test_compressing_writes_take_numpy_arrays():
    given = compressing_call(2)
    arrays = {name: x.numpy().copy() if isinstance(x, torch.Tensor) else x for name, x in given.items()}
    ascend.reshape_and_cache(**given)
    ascend.reshape_and_cache(**arrays)
    np.testing.assert_array_equal(arrays["key_cache"], given["key_cache"].numpy())
