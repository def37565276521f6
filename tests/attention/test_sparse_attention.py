"""sparse_mla_attention against the reference: the layers of DeepSeek-V4 and V3.2, then each way to select rows."""

import math
from functools import partial

import torch
from attention_cases import SINKS, Recipe, for_each, sparse, uniform
from helpers import BF16, FP8, FP16, FP32, ints

from attnkit import Format, IndexMode

Sparse = partial(Recipe, sparse)
V4, V32 = {"dtype": Format.FP8_V4}, {"dtype": Format.FP8_V32}
V41 = {"interleaved": (Format.FP8_V41, Format.FP4_V41), "split": (Format.FP8_V41_SPLIT, Format.FP4_V41_SPLIT)}
PHYSICAL = {"index_mode": IndexMode.PHYSICAL}


def v4_layer(tokens, queries=None, *, ratio=None, topk=None, window=128, cache=None, physical=False, **options):
    """A window of recent rows, and a row for each `ratio` tokens: all that are visible, or `topk` of them."""
    recent = {"kv_lens": tokens, "window": (window - 1, 0), "page_size": 256, "cache": cache}
    compressed = ratio and {
        "kv_lens": [length // ratio for length in tokens],
        "residual": ints(tokens) % ratio,
        "ratio": ratio,
        "causal": True,
        "topk": topk,
        "page_size": max(256 // ratio, 1),
        "cache": cache,
    }
    if physical:
        recent, compressed = recent | PHYSICAL | {"topk": window}, compressed | PHYSICAL
    return Sparse(recent, compressed, queries, sinks=SINKS, **options)


def v32_layer(tokens, queries=None, *, topk, cache=None, physical=False, **options):
    stream = {"kv_lens": tokens, "causal": True, "topk": topk, "cache": cache} | (PHYSICAL if physical else {})
    return Sparse(stream, None, queries, width=576, **options)


def layers():
    for name, v4, v32 in (("bf16", None, None), ("fp8", V4, V32)):
        yield f"csa-{name}-small", v4_layer([203, 3], ratio=4, topk=40, window=20, cache=v4, emulated=True)
        yield f"v32-{name}-small", v32_layer([90], [2], topk=50, heads=64, cache=v32, emulated=True)
        for heads in (8, 16, 32, 64, 128):
            yield f"csa-{name}-{heads}-heads", v4_layer([1203, 2, 130], ratio=4, topk=200, heads=heads, cache=v4)
            yield f"v32-{name}-{heads}-heads", v32_layer([500, 70], [2, 2], topk=192, heads=heads, cache=v32)
        yield f"swa-{name}", v4_layer([1000, 5, 128], [1, 5, 2], heads=64, cache=v4)
        yield f"hca-{name}", v4_layer([20000, 127, 257], [2, 1, 3], ratio=128, heads=64, cache=v4)
        yield f"csa-{name}-single", v4_layer([9001], ratio=4, topk=1024, heads=64, cache=v4)
        yield f"v32-{name}-single", v32_layer([3000], topk=2048, heads=128, cache=v32)
        yield (
            f"csa-{name}-physical",
            v4_layer([900, 70], [2, 2], ratio=4, topk=128, heads=64, cache=v4, physical=True, form="batched"),
        )
        yield f"v32-{name}-physical", v32_layer([300, 70], topk=128, heads=128, cache=v32, physical=True)
        yield f"csa-{name}-prefill", v4_layer([420, 30], [150, 30], ratio=4, topk=64, heads=64, cache=v4, sample=25)
        yield f"csa-{name}-fp16", v4_layer([403, 9], [1, 3], ratio=4, topk=70, heads=64, cache=v4, dtype=FP16)
    yield "hca-small", v4_layer([300, 17], [3, 2], ratio=8, window=20, heads=8, emulated=True)
    yield "hca-prefill", v4_layer([400], [290], ratio=128, heads=16, sample=40)
    yield "v32-prefill", v32_layer([300], [140], topk=100, heads=128, sample=15)
    yield (
        "csa-many-requests",
        v4_layer([5 + 13 * i % 90 for i in range(140)], ratio=4, topk=16, window=16, heads=64, sample=20),
    )
    yield "csa-fp32", v4_layer([403, 9], [1, 3], ratio=4, topk=70, dtype=FP32)
    for name, (fp8, fp4) in V41.items():
        recent = {"kv_lens": [203, 3], "window": (19, 0), "page_size": 7, "cache": {"dtype": fp8}}
        rows = {"kv_lens": [101, 1], "residual": ints([1, 1]), "ratio": 2, "causal": True, "page_size": 5}
        rows |= {"topk": 70, "invalid": 0.2, "cache": {"dtype": fp4}}
        for heads, dtype in ((3, FP16), (20, BF16), (64, BF16), (64, FP32)):
            recipe = Sparse(recent, rows, [2, 1], heads=heads, dtype=dtype, sinks=SINKS, emulated=dtype != FP32)
            yield f"v41-{name}-{heads}-{dtype}", recipe
    index_keys = {"kv_lens": [70], "page_size": 8, "cache": {"dtype": Format.MXFP4_INDEXER}}
    yield "mxfp4", Sparse(index_keys, None, width=128, value_width=128, emulated=True)
    yield "mxfp4-unaligned", Sparse(index_keys | {"page_size": 3}, None, width=128, value_width=96, emulated=True)
    for ratio in (1, 2):
        yield f"csa-ratio-{ratio}", v4_layer([403, 9], [2, 3], ratio=ratio, topk=70)


LENGTHS = {"kv_lens": [90, 0, 37], "page_size": 7}
STREAMS = {
    "all": {},
    "causal": {"causal": True},
    "band": {"window": (11, 2)},
    "band-open-right": {"window": (11, -1)},
    "ratio": {"ratio": 3, "causal": True, "residual": ints([2, 1, 0])},
    "ratio-without-residual": {"ratio": 4, "causal": True},
    "ratio-without-mask": {"ratio": 4, "residual": ints([2, 1, 0])},
    "ratio-with-positions": {"ratio": 4, "causal": True, "q_positions": uniform(-2, 300, "tokens", dtype=torch.int32)},
    "ranges": {"key_ranges": uniform(-9, 99, "tokens", 2, dtype=torch.int32)},
    "indices-in-ranges": {"topk": 60, "key_ranges": uniform(-9, 99, "tokens", 2, dtype=torch.int64)},
    "mask": {"mask": uniform(-1, 1, "tokens", "keys", dtype=torch.bool), "causal": True},
    "mask-of-terms": {"mask": uniform(-3, 3, 1, "keys", dtype=FP16), "ratio": 3, "causal": True},
    "indices-masked": {"topk": 60, "invalid": 0.2, "mask": uniform(-1, 1, "tokens", "keys", dtype=torch.bool)},
    "q4": {"cache": {"dtype": Format.Q4_0}, "topk": 40},
    "indices": {"topk": 50},
    "indices-top-1": {"topk": 1},
    "indices-top-0": {"topk": 0},
    "indices-invalid": {"topk": 70, "invalid": 0.4},
    "indices-in-a-window": {"topk": 90, "window": (30, 0)},
    "indices-with-lengths": {"topk": 70, "index_lens": uniform(-9, 90, "tokens", dtype=torch.int32)},
    "indices-with-one-length": {"topk": 70, "index_lens": ints([33], torch.int64)},
    "physical-invalid": {"topk": 70, "invalid": 0.4, **PHYSICAL},
    "physical-ignores-masks": {"topk": 70, "window": (3, 0), **PHYSICAL},
    "dense": {"addressing": "dense", "causal": True},
    "dense-indices": {"addressing": "dense", "topk": 40, "invalid": 0.2},
    "ragged": {"addressing": "ragged", "window": (40, 0)},
    "ragged-indices": {"addressing": "ragged_padded", "topk": 40, "invalid": 0.2, "causal": True},
    "v4-pages-of-1": {"cache": V4, "page_size": 1, "topk": 40},
    "v4-dense": {"cache": V4, "addressing": "dense"},
    "fp8-per-token": {"cache": {"dtype": FP8, "scale": "token", "rope": 64}, "topk": 40},
}
EMULATED_STREAMS = {"ratio", "indices-with-lengths", "physical-invalid", "ragged-indices", "ranges"}
OPTIONS = {
    "lse-without-sink": {"sinks": SINKS, "lse_counts_sink": False},
    "sinks-extreme": {"heads": 6, "sinks": torch.tensor([-math.inf, math.inf, 1e4, -1e4, 90, 0])},
    "padded": {"form": "padded", "sinks": SINKS},
    "batched": {"form": "batched"},
    "rope-apart": {"rope": 64},
    "fp32-out": {"out_dtype": FP32},
    "one-head": {"heads": 1},
    "200-heads": {"heads": 200},
    "negative-scale": {"scale": -0.05},
    "narrow": {"width": 72, "value_width": 40},
    "batch-invariant": {"batch_invariant": True},
}


def selections():
    """Each kind of stream alone, with few heads, and as the second of two, with many."""
    window = {"kv_lens": [40, 5, 0], "window": (9, 0), "page_size": 16}
    for name, fields in STREAMS.items():
        yield name, Sparse(LENGTHS | fields, None, [3, 1, 2], heads=5, emulated=name in EMULATED_STREAMS)
        yield f"{name}-second", Sparse(window, LENGTHS | fields, [3, 1, 2], heads=64, sinks=SINKS)
    for name, options in OPTIONS.items():
        emulated = name in ("lse-without-sink", "padded")
        yield name, Sparse(window, LENGTHS | {"topk": 40}, [2, 1, 2], emulated=emulated, **options)


@for_each(dict(layers()))
def test_layer(recipe, backend):
    recipe.build().check(backend)


@for_each(dict(selections()))
def test_selection(recipe, backend):
    recipe.build().check(backend)
