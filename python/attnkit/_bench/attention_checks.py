"""Small attention calls for `attnkit verify`: every tile shape in every type, then each format and modifier."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._attention import attention, mla_attention, paged_attention, sparse_mla_attention
from .._types import Array, KeyStream
from ..reference._tolerance import expect
from .case import Call, Case, Workload, row_error
from .device import Device, to_host
from .pages import Pages, page_table, tolerance

_PAGE_SIZE = 24
_LENGTHS = (1100, 0, 37)  # one to split among threads, an empty one, and one that ends within a tile
_PROMPT_TOKENS = (50, 1, 37)


def _types(device_type: str) -> list[str]:
    return ["bfloat16", "float16", *["float32"] * (device_type == "cpu")]


def checked_call(
    device: Device, operator: Callable[..., Any], q: Array, value_width: int, *args: Any, **options: Any
) -> Workload:
    """An attention call whose every result is held to the reference's bound."""
    dtype = "bfloat16" if q.dtype == np.int8 else q.dtype.name
    out, lse = device.empty((*q.shape[:-1], value_width), dtype), device.empty(q.shape[:-1], "float32")
    expected = functools.cache(lambda: expect(operator, q, *args, out=out, **options))

    def check(*results: Array) -> float:
        expected().check(*map(to_host, results))
        return row_error(to_host(results[0]), expected().out, tolerance(dtype))

    return Workload(calls=[Call(operator, q, *args, out=out, lse=lse, **options)], outputs=[out, lse], check=check)


def _offsets(device: Device, lengths: tuple[int, ...]) -> Array:
    return device.put(np.cumsum((0, *lengths)), "int32")


def _paged(
    device: Device,
    widths: tuple[int, int] = (128, 128),
    prefill: bool = False,
    dtype: str = "bfloat16",
    storage: str = "plain",
    layout: str = "bsnd",
    extra: str = "",
) -> Workload:
    heads, kv_heads = 6, 2
    tokens, lengths = (_PROMPT_TOKENS, (150, 0, 37)) if prefill else ((1, 1, 1), _LENGTHS)
    table = page_table(device, lengths, _PAGE_SIZE)
    rows = (int(table.max()) + 1, _PAGE_SIZE, kv_heads)
    caches = [Pages(device, (*rows, width), dtype, storage, layout).cache for width in widths]
    q = device.normal((sum(tokens), heads, widths[0]), dtype)
    options: dict[str, Any] = {"causal": True, "cu_seqlens_q": _offsets(device, tokens)}

    def uniform(low: float, high: float, *shape: int) -> Array:
        return device.put(device.rng.uniform(low, high, shape), "float32")

    if extra == "modifiers":
        options |= {"window": (70, 0), "softcap": 5.0, "sinks": uniform(0, 4, heads)}
        options |= {"alibi_slopes": uniform(0, 0.1, heads), "mask": uniform(-2, 2, sum(tokens), max(lengths))}
    elif extra == "mask-heads":
        options |= {"mask": uniform(-2, 2, sum(tokens), 2, max(lengths)), "mask_scale": uniform(0, 1, heads)}
        options["cycle_mask_heads"] = True
    elif extra in ("float32-queries", "quantised-queries"):
        q, options["quantise_q"] = device.normal(q.shape, "float32"), extra == "quantised-queries"
    elif extra in ("token-scales", "int8-queries"):
        caches = [replace(cache, scale=uniform(0.02, 0.04, *rows)) for cache in caches]
    if extra == "int8-queries":
        q, options["q_scale"] = device.normal(q.shape, "int8", 30), uniform(0.02, 0.04, heads)
    tables = device.put(table), device.put(lengths, "int32")
    return checked_call(device, paged_attention, q, widths[1], *caches, *tables, **options)


def _ragged(device: Device, width: int) -> Workload:
    q, k, v = (device.normal((sum(_PROMPT_TOKENS), heads, width)) for heads in (5, 1, 1))
    offsets = _offsets(device, _PROMPT_TOKENS)
    return checked_call(device, attention, q, width, k, v, cu_seqlens_q=offsets, cu_seqlens_kv=offsets)


def _stream(device: Device, width: int, dtype: str, storage: str, **selection: Any) -> KeyStream:
    table = page_table(device, _LENGTHS, _PAGE_SIZE)
    cache = Pages(device, (int(table.max()) + 1, _PAGE_SIZE, 1, width), dtype, storage).cache
    return KeyStream(cache, device.put(table), device.put(_LENGTHS, "int32"), **selection)


def _mla(device: Device, width: int, heads: int, dtype: str = "bfloat16", storage: str = "plain") -> Workload:
    rows, q = _stream(device, width, dtype, storage), device.normal((len(_LENGTHS), 2, heads, width), dtype)
    return checked_call(
        device, mla_attention, q, 512, rows.cache, rows.page_table, rows.kv_lens, scale=0.05, causal=True
    )


def _sparse(
    device: Device, variant: str, heads: int, dtype: str = "bfloat16", storage: str = "plain", window_storage: str = ""
) -> Workload:
    width, tokens = 576 if variant == "v32" else 512, (len(_LENGTHS), 2)
    # Some entries are padding, and some lie beyond their request's rows.
    indices = device.put(device.rng.integers(-100, max(_LENGTHS) + 100, (*tokens, 200)), "int32")
    selections: dict[str, list[dict[str, Any]]] = {
        "hca": [{"window": (127, 0)}, {"ratio": 128}],
        "csa": [{"window": (127, 0)}, {"ratio": 4, "indices": indices}],
        "v32": [{"indices": indices}],
    }
    streams = [
        _stream(device, width, dtype, ("window" in selection and window_storage) or storage, causal=True, **selection)
        for selection in selections[variant]
    ]
    q, sinks = device.normal((*tokens, heads, width), dtype), device.normal((heads,), "float32")
    return checked_call(device, sparse_mla_attention, q, 512, *streams, scale=0.05, sinks=sinks)


def dense(device_type: str) -> list[Case]:
    variants: dict[str, dict[str, Any]] = {
        f"{k}x{v}-{dtype}": {"widths": (k, v), "dtype": dtype}
        for k, v in ((64, 64), (128, 128), (192, 128), (256, 256), (576, 576))
        for dtype in _types(device_type)
    }
    variants |= {layout: {"layout": layout} for layout in ("bnsd", "nz")}
    for storage in ("int8", "fp8"):
        variants |= {storage: {"storage": storage}, f"{storage}-token": {"storage": storage, "extra": "token-scales"}}
    variants |= {"int8-queries": {"storage": "int8", "extra": "int8-queries"}, "modifiers": {"extra": "modifiers"}}
    variants["mask-heads"] = {"extra": "mask-heads"}
    if device_type == "cpu":
        variants |= {storage: {"storage": storage} for storage in ("q8_0", "q4_0")}
        variants |= {"mixed": {"extra": "float32-queries"}}
        variants |= {"quantised-queries": {"storage": "q8_0", "extra": "quantised-queries"}}
    return [
        *(Case(f"gqa-decode-{name}", _paged, shape) for name, shape in variants.items()),
        *(Case(f"gqa-prefill-{name}", _paged, {**shape, "prefill": True}) for name, shape in variants.items()),
        *(Case(f"ragged-{width}", _ragged, {"width": width}) for width in (37, 80)),
        *(
            Case(f"mla-{heads}x{width}-{dtype}", _mla, {"width": width, "heads": heads, "dtype": dtype})
            for width in (512, 576)
            for heads in (3, 16, 40)
            for dtype in _types(device_type)
        ),
        Case("mla-fp8", _mla, {"width": 576, "heads": 64, "storage": "fp8_v32"}),
    ]


def sparse(device_type: str) -> list[Case]:
    cases = []
    for variant, packed in (("hca", "fp8_v4"), ("csa", "fp8_v4"), ("v32", "fp8_v32")):
        types = {dtype: {"dtype": dtype} for dtype in _types(device_type)} | {"fp8": {"storage": packed}}
        for order in ("v41", "v41_split") if variant == "csa" else ():
            types[order.replace("_", "-")] = {"window_storage": f"fp8_{order}", "storage": f"fp4_{order}"}
        for heads in (7, 64):
            shape = {"variant": variant, "heads": heads}
            cases += [Case(f"sparse-{variant}-{heads}-{name}", _sparse, shape | own) for name, own in types.items()]
    return cases
