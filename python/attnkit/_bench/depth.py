"""Checks that go as deep into the CUDA kernels as a real model does, at sizes that the reference takes whole.

The heads and widths are those of real models. On the two multiprocessors to which `verify` holds a second run, each
block then takes many units of several tiles, so that every ring of buffers and barriers goes round. Half of the heads
have scores that grow along the keys, so that their sums are rescaled. The others weigh all tiles alike, so that a lost
one shows. Each call has one request, because a batch of unknown lengths gets a block for each unit.
"""

from typing import Any

import numpy as np

from .._attention import mla_attention, paged_attention, sparse_mla_attention
from .._caches import write_kv
from .._types import Array, Cache, Format, KeyStream
from .attention_checks import checked_call
from .case import Case, Workload
from .device import Device
from .pages import page_table, slots_of
from .preprocess import preprocess

_PAGE_SIZE = 64
_SCORE_GROWTH = 24  # from the first key to the last; the kernels rescale after every 5.5
_KEY_GROWTH = 3  # in each of the first eighth of the channels
_VALUE_WIDTH = 512  # of latent rows


def _queries(device: Device, tokens: int, heads: int, width: int, dtype: str) -> Array:
    q, growing = device.host_normal((1, tokens, heads, width), "float32"), width // 8
    q[..., :growing] = 0
    q[..., ::2, :growing] = _SCORE_GROWTH * width**0.5 / (_KEY_GROWTH * growing)
    return device.put(q, dtype)


def _cache(device: Device, table: Any, shape: tuple[int, int, int], dtype: str, format: Format = Format.PLAIN) -> Cache:
    """Of rows [keys, heads, width]."""
    keys, heads, width = shape
    rows = device.host_normal(shape, "float32")
    rows[..., : width // 8] += np.linspace(0, _KEY_GROWTH, keys)[:, None, None]
    last, element = (width, dtype) if format is Format.PLAIN else (format.row_bytes(width), "uint8")
    cache = Cache(device.zeros((table.size, _PAGE_SIZE, heads, last), element), format=format)
    write_kv(
        device.put(rows, dtype), None, cache, None, device.put(slots_of(table, np.arange(keys)[None], _PAGE_SIZE)[0])
    )
    return cache


def _stream(device: Device, keys: int, width: int, dtype: str, format: Format, **selection: Any) -> KeyStream:
    table = page_table(device, [keys], _PAGE_SIZE)
    cache = _cache(device, table, (keys, 1, width), dtype, format)
    return KeyStream(cache, device.put(table), device.put([keys], "int32"), **selection)


def _gqa(
    device: Device, tokens: int, keys: int, heads: tuple[int, int], widths: tuple[int, int], dtype: str = "bfloat16"
) -> Workload:
    q, table = _queries(device, tokens, heads[0], widths[0], dtype), page_table(device, [keys], _PAGE_SIZE)
    caches = [_cache(device, table, (keys, heads[1], width), dtype) for width in widths]
    tables = device.put(table), device.put([keys], "int32")
    return checked_call(device, paged_attention, q, widths[1], *caches, *tables, causal=True)


def _mla(device: Device, tokens: int, keys: int, heads: int, dtype: str = "bfloat16") -> Workload:
    q, rows = _queries(device, tokens, heads, 576, dtype), _stream(device, keys, 576, dtype, Format.PLAIN)
    arguments = rows.cache, rows.page_table, rows.kv_lens
    return checked_call(device, mla_attention, q, _VALUE_WIDTH, *arguments, scale=576**-0.5, causal=True)


def _sparse(device: Device, tokens: int, heads: int, width: int, top_k: int, window: int, format: Format) -> Workload:
    keys, dtype = 4 * top_k, "bfloat16"
    indices = np.sort([device.rng.permutation(keys)[:top_k] for _ in range(tokens)])
    streams = [_stream(device, keys, width, dtype, format, indices=device.put(indices[None], "int32"))]
    if window:
        streams.insert(0, _stream(device, 4 * window, width, dtype, format, causal=True, window=(window - 1, 0)))
    q, sinks = _queries(device, tokens, heads, width, dtype), device.normal((heads,), "float32")
    return checked_call(device, sparse_mla_attention, q, _VALUE_WIDTH, *streams, scale=width**-0.5, sinks=sinks)


def cases(device_type: str) -> list[Case]:
    return []


def checks(device_type: str) -> list[Case]:
    if device_type != "cuda":
        return []
    llama = {"heads": (32, 8), "widths": (128, 128)}
    v4 = {"tokens": 12, "heads": 64, "width": 512, "top_k": 170, "window": 128}
    v32 = {"tokens": 6, "heads": 128, "width": 576, "top_k": 300, "window": 0}
    layer = {"hidden": 512, "q_rank": 384, "heads": 3}  # each with DeepSeek's 128 + 64 channels, and its rank of 512
    return [
        Case("deep-llama-decode", _gqa, {"tokens": 1, "keys": 900, **llama}),
        Case("deep-llama-prefill", _gqa, {"tokens": 50, "keys": 450, **llama}),
        Case("deep-gpt-oss-prefill", _gqa, {"tokens": 25, "keys": 450, "heads": (64, 8), "widths": (64, 64)}),
        Case("deep-gemma-prefill", _gqa, {"tokens": 150, "keys": 370, "heads": (8, 4), "widths": (256, 256)}),
        Case("deep-mla-prefill", _gqa, {"tokens": 100, "keys": 450, "heads": (16, 16), "widths": (192, 128)}),
        Case("deep-mla-decode-16", _mla, {"tokens": 1, "keys": 2500, "heads": 16}),
        Case("deep-mla-decode-128", _mla, {"tokens": 6, "keys": 300, "heads": 128, "dtype": "float16"}),
        Case("deep-v4", _sparse, {**v4, "format": Format.PLAIN}),
        Case("deep-v4-fp8", _sparse, {**v4, "format": Format.FP8_V4}),
        Case("deep-v32-fp8", _sparse, {**v32, "format": Format.FP8_V32}),
        *(
            Case(f"deep-preprocess-{weights}-{tokens}", preprocess, {**layer, "weights": weights, "tokens": tokens})
            for weights in ("float", "int8")
            for tokens in (3, 270)
        ),
    ]
