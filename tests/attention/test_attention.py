"""paged_attention, attention and mla_attention against the reference: model shapes, options and cache formats."""

import itertools
import math
from functools import partial

import pytest
import torch
from attention_cases import SINKS, Recipe, for_each, gqa, mla, uniform
from helpers import BF16, FP8, FP16, FP32, INT8, ints

from attnkit import Format, Layout, MaskRows

Gqa, Mla = partial(Recipe, gqa), partial(Recipe, mla)
WIDTHS = {
    "64": {"width": 64},
    "128": {"width": 128},
    "192_128": {"width": 192, "value_width": 128},
    "256": {"width": 256},
}
ODD_WIDTHS = (1, 1), (7, 3), (17, 65), (40, 72), (80, 80), (96, 96), (100, 127), (136, 200), (320, 264), (576, 576)
TYPES = {"bf16": BF16, "fp16": FP16, "fp32": FP32}
LATENTS = {
    "512": {"width": 512},
    "576": {},
    "v4": {"width": 512, "cache": {"dtype": Format.FP8_V4}},
    "v32": {"cache": {"dtype": Format.FP8_V32}},
    "v41-fp8": {"width": 512, "cache": {"dtype": Format.FP8_V41_SPLIT}},
    "v41-fp4": {"width": 512, "cache": {"dtype": Format.FP4_V41}},
}


def gqa_shapes():
    for name, widths in WIDTHS.items():
        shape = partial(Gqa, heads=8, kv_heads=2, page_size=64, **widths)
        yield f"decode-{name}-small", shape([70, 1], emulated=True)
        yield f"prefill-{name}-small", shape([75], [37], kv_heads=1, heads=4, causal=True, emulated=True)
        for type_name, dtype in TYPES.items():
            yield f"decode-{name}-{type_name}", shape([517, 1, 64, 130], dtype=dtype)
            yield f"prefill-{name}-{type_name}", shape([301], [173], dtype=dtype, causal=True, sample=40)
        yield f"split-{name}", shape([5003], kv_heads=1)
        yield f"mixed-{name}", shape([200, 1500, 77, 9, 140], [1, 3, 77, 0, 130], causal=True, sample=60)
        yield f"dense-prefill-{name}", shape([257, 257], [257, 257], addressing="dense", form="batched", sample=30)
        yield f"fp8-prefill-{name}", shape([200], [90], causal=True, cache={"dtype": FP8, "scale": "head"}, sample=20)
    yield "split-small", Gqa([700], heads=4, kv_heads=1, emulated=True)
    yield "split-ragged-small", Gqa([3, 600, 0, 65], [2, 3, 1, 1], heads=3, kv_heads=1, causal=True, emulated=True)
    yield "split-ragged", Gqa([4641, 20011, 1730, 3], [4] * 4, heads=4, kv_heads=1, page_size=64, causal=True)
    yield "split-prefill", Gqa([6000], [70], heads=4, kv_heads=1, width=128, causal=True, sample=20)
    yield "many-requests", Gqa([1 + 37 * i % 150 for i in range(300)], heads=16, kv_heads=4, sample=100)
    yield "many-row-blocks", Gqa([1100] * 2, [1100, 1001], heads=32, kv_heads=8, causal=True, sample=50)
    yield "long-window", Gqa([2000], [1500], heads=4, kv_heads=1, width=128, window=(255, 0), sample=70)
    for rows in (2, 3, 5, 8, 9, 12, 13, 16, 17, 33, 64, 65, 129):
        yield f"{rows}-rows", Gqa([140, 131], [rows] * 2, heads=2, width=128, form="batched", causal=True)
    for layout in Layout.BSND, Layout.BNSD, Layout.NZ:
        for group in (4, 7, 12):
            slots = {"heads": 5 * group, "kv_heads": 5, "width": 128, "page_size": 1, "cache": {"layout": layout}}
            yield f"pages-of-1-{layout.name}-groups-of-{group}", Gqa([301, 1], **slots)
    # Heads of three slices have products of their own. The wider they are, the more turns they take in a tile.
    for layout in Layout.BSND, Layout.NZ:
        for group, width in (9, 48), (10, 160), (11, 144), (12, 256):
            heads = {"heads": 3 * group, "kv_heads": 3, "width": width, "cache": {"layout": layout}}
            yield f"groups-of-{group}-width-{width}-{layout.name}", Gqa([331, 1, 49], dtype=BF16, **heads)
    # Heads of one row go four to a slice, and up to 64 to a block.
    for heads, width, dtype in ((3, 128, FP16), (5, 80, BF16), (18, 16, FP16), (33, 96, BF16), (70, 48, BF16)):
        yield f"{heads}-lone-heads", Gqa([1100, 1, 53], heads=heads, kv_heads=heads, width=width, dtype=dtype)
    # Many rows to a KV head, of which neighbours see different keys.
    tall = partial(Gqa, [700, 257], [300, 257], heads=2, kv_heads=2, width=128, causal=True, sample=80)
    yield "tall-window", tall(window=(40, 0))
    yield "tall-small-pages", tall(page_size=5)
    yield "tall-int8", tall(cache={"dtype": INT8, "scale": "token"}, window=(200, 0))
    yield "tall-scattered-positions", tall(q_positions=uniform(-3, 700, "tokens", dtype=torch.int32), window=(9, 0))
    for width, value_width in ODD_WIDTHS:
        widths = {"width": width, "value_width": value_width, "causal": True, "emulated": width in (7, 576)}
        yield f"widths-{width}_{value_width}", Gqa([45, 70, 101], [1, 7, 2], kv_heads=1, **widths)


def mla_shapes():
    for name, latent in LATENTS.items():
        for heads in (8, 12, 16, 32, 64, 128):
            yield f"{name}-{heads}-heads", Mla([333, 64, 1], heads=heads, **latent)
        for heads in (16, 32, 64):
            yield (
                f"{name}-{heads}-heads-small",
                Mla([70], heads=heads, emulated=heads == 16 or name[0] == "5", **latent),
            )
        yield f"{name}-two-tokens", Mla([193, 2], [2, 2], heads=128, form="batched", causal=True, **latent)
        yield f"{name}-fp16", Mla([150, 65], [3, 1], heads=24, dtype=FP16, causal=True, **latent)
        yield f"{name}-split", Mla([3001], heads=64 if name in ("576", "v4") else 16, **latent)
    yield "fp32", Mla([150, 65], [3, 1], dtype=FP32, causal=True)
    yield "fp32-v4", Mla([150, 65], dtype=FP32, **LATENTS["v4"])
    yield "split-ragged", Mla([700, 4500, 170, 4], [4] * 4, form="batched", causal=True)
    yield "many-requests", Mla([1 + 29 * i % 70 for i in range(150)], heads=128, page_size=16, sample=20)
    yield "prefill", Mla([180], [150], heads=20, causal=True, sample=25)
    for page_size in (1, 53, 256):
        yield f"pages-of-{page_size}", Mla([300, 107], heads=64, page_size=page_size)
    yield "rope-apart", Mla([100, 33], [2, 1], rope=64, cache={"rope": 64}, causal=True, emulated=True)
    yield "rope-apart-64-heads", Mla([200, 33], heads=64, rope=64, cache={"rope": 64})
    yield "rope-apart-in-q", Mla([100, 33], heads=64, rope=64)
    yield "rope-apart-in-cache", Mla([100, 33], cache={"rope": 64})
    yield "nz", Mla([200, 33], rope=64, cache={"rope": 64, "layout": Layout.NZ}, page_size=128)
    yield "fp8-plain", Mla([200, 33], heads=64, cache={"dtype": FP8, "scale": "tensor"})
    int8 = {"dtype": INT8, "scale": "tensor", "rope": 64, "layout": Layout.NZ}
    scaled = {"int8_q": "head", "rope": 64, "cache": int8, "out_scale": uniform(0.5, 2, "heads")}
    yield "int8-nz", Mla([100, 33], [2, 1], causal=True, emulated=True, **scaled)
    yield "int8-nz-128-heads", Mla([200, 33], heads=128, dtype=FP16, **scaled)
    yield "rope-apart-12-heads", Mla([100, 33], heads=12, rope=64, cache={"dtype": INT8, "scale": "tensor", "rope": 64})
    yield "other-widths", Mla([100, 33], width=288, value_width=256, heads=40)
    yield "narrow", Mla([100, 33], width=50, value_width=21, heads=6, kv_heads=2, scale=0.2, emulated=True)
    yield "values-within-a-vector", Mla([100, 33], width=72, value_width=3, heads=6, scale=0.2)
    yield "whole-row-is-the-value", Mla([100, 33], value_width=576)
    draft = {"mask": uniform(-1, 3, "tokens", "keys", dtype=torch.bool), "sinks": SINKS, "softcap": 5.0}
    yield "modifiers", Mla([100, 33], [4, 3], heads=32, **draft)


def hidden_at_random(sizes):
    mask = torch.randn(*sizes.tokens, sizes.keys)
    mask[mask < -0.5] = -math.inf
    mask[0] = -math.inf
    mask[..., :64] = -math.inf
    return mask


OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "scale": {"scale": 0.31},
    "negative-scale": {"scale": -0.2, "causal": True},
    "zero-scale": {"scale": 0.0, "causal": True},
    "window": {"window": (20, 0)},
    "window-both-sides": {"window": (33, 2)},
    "window-of-one": {"window": (0, 0)},
    "window-right": {"window": (-1, 3)},
    "window-left": {"window": (17, -1)},
    "window-causal": {"window": (40, 5), "causal": True},
    "window-huge": {"window": (2**40, 2**31 - 1)},
    "softcap": {"softcap": 1.5, "causal": True},
    "softcap-large": {"softcap": 50.0},
    "sinks": {"sinks": SINKS, "causal": True},
    "sinks-bf16": {"sinks": uniform(-2, 7, "heads", dtype=BF16)},
    "sinks-extreme": {"sinks": torch.tensor([-math.inf, math.inf, 1e4, -1e4, 90, 0])},
    "alibi": {"alibi_slopes": uniform(0, 0.5, "heads")},
    "alibi-per-request": {"alibi_slopes": uniform(0, 0.5, "requests", "heads"), "causal": True},
    "request-scale": {"request_scale": uniform(-1, 2, "requests"), "causal": True},
    "request-scale-per-head": {"request_scale": uniform(0.5, 2, "requests", "heads", dtype=FP16)},
    "out-scale": {"out_scale": uniform(-2, 2, "heads")},
    "slot-bias": {"slot_bias": uniform(-20, 20, "slots")},
    "kv-starts": {"kv_starts": ints([67, 1000, 3]), "causal": True},
    "q-positions": {"q_positions": uniform(-3, 160, "tokens", dtype=torch.int64), "causal": True},
    "q-positions-window": {"q_positions": uniform(-3, 160, "tokens", dtype=torch.int32), "window": (5, 1)},
    "mask": {"mask": uniform(-3, 3, "tokens", "keys", dtype=BF16)},
    "mask-per-head": {"mask": uniform(-3, 3, "tokens", "heads", 200), "causal": True},
    "mask-bool": {"mask": uniform(-1, 1, "tokens", "keys", dtype=torch.bool)},
    "mask-infinite": {"mask": hidden_at_random},
    "mask-broadcast": {"mask": uniform(-3, 3, 1, 1, "keys", dtype=FP16)},
    "mask-by-request": {"mask": uniform(-3, 3, "requests", "keys"), "mask_rows": MaskRows.REQUEST},
    "mask-by-request-per-head": {"mask": uniform(-3, 3, 1, "heads", "keys"), "mask_rows": MaskRows.REQUEST},
    "mask-by-position": {"mask": uniform(-3, 3, "keys", "keys"), "mask_rows": MaskRows.POSITION},
    "mask-by-position-per-head": {"mask": uniform(-3, 3, "keys", "heads", "keys"), "mask_rows": MaskRows.POSITION},
    "mask-per-group": {"mask": uniform(-1, 1, "tokens", 2, "keys", dtype=torch.bool)},
    "mask-across-groups": {"mask": uniform(-3, 3, "tokens", 3, "keys")},
    "mask-cycled": {"mask": uniform(-1, 1, "tokens", 2, "keys", dtype=torch.bool), "cycle_mask_heads": True},
    "mask-scaled": {"mask": hidden_at_random, "mask_scale": torch.tensor([0.5, 0, -1, 2, 1, 0.01])},
    "ranges": {"key_ranges": uniform(-20, 170, "tokens", 2, dtype=torch.int32)},
    "ranges-causal": {"key_ranges": uniform(-20, 170, "tokens", 2, dtype=torch.int64), "causal": True},
    "ranges-for-all": {"key_ranges": ints([[5, 2**40]], torch.int64)},
    "fp32-out": {"out_dtype": FP32, "causal": True},
    "rope-apart": {"rope": 16, "cache": {"rope": 24}},
    "batched": {"form": "batched", "causal": True},
    "padded": {"form": "padded", "causal": True, "sinks": SINKS},
    "dense": {"addressing": "dense", "causal": True},
    "ragged": {"addressing": "ragged", "causal": True},
    "ragged-padded": {"addressing": "ragged_padded", "window": (50, 0)},
    "batch-invariant": {"batch_invariant": True, "causal": True},
    "pages-of-1": {"page_size": 1, "causal": True},
    "pages-of-61": {"page_size": 61, "causal": True},
    "everything": {
        "window": (90, 1),
        "softcap": 4.0,
        "sinks": SINKS,
        "alibi_slopes": uniform(0, 0.1, "heads"),
        "request_scale": uniform(0.5, 2, "requests"),
        "out_scale": uniform(0.5, 2, "heads"),
        "slot_bias": uniform(-9, 9, "slots"),
        "mask": uniform(-2, 2, "tokens", "heads", "keys"),
        "kv_starts": ints([40, 0, 3]),
    },
}
EMULATED_OPTIONS = {"window", "mask-infinite", "q-positions-window", "padded", "ragged", "fp32-out", "everything"}
EMULATED_OPTIONS |= {"ranges", "mask-cycled", "mask-scaled"}


def options():
    """Each option with one row to a KV head, with few and with many, which are different kernels."""
    for name, given in OPTIONS.items():
        yield f"{name}-lone", Gqa([150, 9, 77], kv_heads=6, **given)
        yield f"{name}-decode", Gqa([150, 9, 77], [1, 2, 1], emulated=name in EMULATED_OPTIONS, **given)
        yield f"{name}-prefill", Gqa([150, 9, 77], [60, 9, 45], width=128, **given)
    yield "everything-prefill-small", Gqa([70, 9, 20], [30, 9, 2], emulated=True, **OPTIONS["everything"])
    for name in ("everything", "sinks", "fp32-out", "padded", "kv-starts", "mask-infinite"):
        yield f"{name}-split", Gqa([2500, 9, 1100], [1, 2, 1], **OPTIONS[name] | {"window": (2000, 0)})
    per_head = [[70, 3], [0, 130], [16, 17]]
    yield "tables-per-head", Gqa(per_head, [1, 2, 3], causal=True)
    scales = {"dtype": INT8, "scale": "token"}
    yield "tables-per-head-into-one", Gqa(per_head, cache_heads=1, cache=scales, emulated=True)


# 3, 9 to 12, and many rows to a KV head, which read codes in different ways.
STAGES = {"decode": ([150, 9, 77], None), "draft": ([150, 9, 97], [4, 3, 3]), "prefill": ([130, 41], [50, 41])}


def formats():
    for stage, (kv_lens, queries) in STAGES.items():
        shape = partial(Gqa, kv_lens, queries, width=128, causal=True)
        small = stage == "decode"
        for layout in (Layout.BNSD, Layout.NZ):
            for name, dtype in TYPES.items():
                yield (
                    f"{layout.name}-{name}-{stage}",
                    shape(dtype=dtype, cache={"layout": layout}, emulated=small and dtype == FP16),
                )
            yield f"{layout.name}-int8-{stage}", shape(cache={"layout": layout, "dtype": INT8, "scale": "channel"})
        for name, codes in {"int8": INT8, "fp8": FP8}.items():
            for i, scale in enumerate(("tensor", "head", "channel", "token")):
                cache = {"dtype": codes, "scale": scale}
                emulated = small and i % 2 == (codes == FP8)
                yield f"{name}-per-{scale}-{stage}", shape(dtype=(BF16, FP16)[i // 2], cache=cache, emulated=emulated)
            yield f"{name}-fp32-{stage}", shape(dtype=FP32, cache={"dtype": codes, "scale": "token"})
        yield f"fp8-unscaled-{stage}", shape(cache={"dtype": FP8})
        yield f"int8-offset-{stage}", shape(cache={"dtype": INT8, "scale": "channel", "offset": True}, emulated=small)
        yield f"int8-keys-only-{stage}", shape(cache={"dtype": INT8, "scale": "head"}, v_cache={"layout": Layout.BNSD})
        yield f"fp8-values-only-{stage}", shape(v_cache={"dtype": FP8, "scale": "token"})
        yield f"int8-odd-width-{stage}", shape(width=43, cache={"dtype": INT8, "scale": "channel"}, emulated=small)
        yield f"int8-q-width-72-{stage}", shape(width=72, int8_q="head", cache={"dtype": INT8, "scale": "head"})
        for per, dtype in (("head", BF16), ("token", FP16)):
            yield f"int8-q-per-{per}-{stage}", shape(dtype=dtype, int8_q=per, cache={"dtype": INT8, "scale": per})


def cpu_formats():
    """ggml's blocks, and types that differ between queries, keys and values."""
    kinds = TYPES | {"q8": Format.Q8_0, "q4": Format.Q4_0}
    for stage, lengths in STAGES.items():
        shape = partial(Gqa, *lengths, width=128, causal=True)
        for i, (k, v) in enumerate(itertools.product(kinds, repeat=2)):
            caches = {"cache": {"dtype": kinds[k]}, "v_cache": {"dtype": kinds[v]}}
            yield f"{k}-{v}-{stage}", shape(dtype=(FP32, FP32, BF16, FP16)[i % 4], **caches)
        for name in ("q8", "q4"):
            blocks = {"dtype": kinds[name]}
            for width, value_width in ((32, 32), (96, 160), (576, 64)):
                yield f"{name}-{width}_{value_width}-{stage}", shape(width=width, value_width=value_width, cache=blocks)
            yield f"{name}-BNSD-{stage}", shape(cache=blocks | {"layout": Layout.BNSD}, page_size=5)
            yield f"{name}-ragged-{stage}", shape(cache=blocks, addressing="ragged")
            yield f"{name}-quantised-q-{stage}", shape(cache=blocks, dtype=FP32, quantise_q=True)
            yield f"{name}-everything-{stage}", shape(cache=blocks, **OPTIONS["everything"] | {"kv_starts": None})
            yield f"{name}-mla-{stage}", Mla(*lengths, cache=blocks, dtype=FP32, causal=True, sample=9)
        for (name, codes), per in itertools.product({"int8": INT8, "fp8": FP8}.items(), ("token", "channel")):
            yield f"{name}-per-{per}-quantised-q-{stage}", shape(cache={"dtype": codes, "scale": per}, quantise_q=True)
    for name, group in itertools.product(("q8", "q4"), (1, 2, 3, 5, 7, 8, 16)):
        yield f"{name}-groups-of-{group}", Gqa([2100, 3], heads=3 * group, kv_heads=3, cache={"dtype": kinds[name]})
    yield "rope-of-another-type", Mla([100, 33], rope=64, cache={"rope": 64, "rope_dtype": FP32, "dtype": FP16})


@for_each(dict(gqa_shapes()))
def test_gqa_shape(recipe, backend):
    recipe.build().check(backend)


@for_each(dict(mla_shapes()))
def test_mla_shape(recipe, backend):
    recipe.build().check(backend)


@for_each(dict(options()))
def test_option(recipe, backend):
    recipe.build().check(backend)


@for_each(dict(formats()))
def test_cache_format(recipe, backend):
    recipe.build().check(backend)


@for_each(dict(cpu_formats()))
def test_cpu_format(recipe, backend):
    if backend.is_cuda:
        pytest.skip("for the CPU only")
    recipe.build().check(backend)
