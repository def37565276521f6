"""Checks of the cache writers, `read_cache` and `merge_attention`. They have no timed cases."""

from dataclasses import replace
from typing import Any

import numpy as np

from .. import reference
from .._arrays import FORMAT_BLOCKS
from .._caches import merge_attention, read_cache, write_kv, write_mla
from .._types import Array, Cache, Format
from .case import Call, Case, Workload, row_error
from .device import Device, to_host
from .pages import GGML_FORMATS, tolerance

_PAGES, _PAGE_SIZE, _TOKENS = 5, 24, 70


def _round_trip(device: Device, element: str, format: Format = Format.PLAIN, scale: Any = None) -> Workload:
    """Rows are written and read back. The cache must equal the reference's in every byte, the unwritten ones too."""
    width, stored = FORMAT_BLOCKS.get(format, (72, 72))
    heads = 3 if format in (Format.PLAIN, *GGML_FORMATS) else 1
    if format in GGML_FORMATS:
        width, stored = 3 * width, 3 * stored
    fields = {"data": device.empty((_PAGES, _PAGE_SIZE, heads, stored), element)}
    if scale == "token":
        fields["scale"] = device.empty((_PAGES, _PAGE_SIZE, heads), "float32")
    cache = replace(Cache(None, format=format, scale=scale), **fields)
    slots = device.put(np.append(device.rng.permutation(_PAGES * _PAGE_SIZE)[: _TOKENS - 1], -1))
    rows, out = device.normal((_TOKENS, heads, width)), device.empty((_TOKENS, heads, width), "float32")

    def check(read: Array, *written: Array) -> float:
        spoiled = {name: np.full(a.nbytes, 0xFF, np.uint8).view(a.dtype).reshape(a.shape) for name, a in fields.items()}
        expected = replace(cache, **spoiled)
        reference.write_kv(rows, None, expected, None, slots)
        for actual, (name, wanted) in zip(written, spoiled.items(), strict=True):
            if to_host(actual).tobytes() != wanted.tobytes():
                raise AssertionError(f"the cache's {name} differs from the reference's")
        return row_error(to_host(read), reference.read_cache(expected, slots), 1e-6)

    write = (
        Call(write_mla, rows[:, 0], None, cache, slots)
        if heads == 1
        else Call(write_kv, rows, None, cache, None, slots)
    )
    return Workload(
        calls=[write, Call(read_cache, cache, slots, out=out)], outputs=[out, *fields.values()], check=check
    )


def merge(
    device: Device, dtype: str = "bfloat16", tokens: int = _TOKENS, heads: int = 3, width: int = 72, gap: int = 1
) -> Workload:
    """Of three parts one is empty, and the others' LSEs are about `gap` apart."""
    shape = (tokens, heads, width)
    outs = [device.normal(shape, dtype) for _ in range(3)]
    lses = [device.put(device.rng.normal(mean, size=shape[:2]), "float32") for mean in (0, -np.inf, -gap)]
    out, lse = device.empty(shape, dtype), device.empty(shape[:2], "float32")

    def check(*results: Array) -> float:
        limits = tolerance(dtype), tolerance("float32")
        return max(
            map(row_error, map(to_host, results), reference.merge_attention(outs, lses, return_lse=True), limits)
        )

    call = Call(merge_attention, outs, lses, out=out, lse=lse)
    return Workload(calls=[call], outputs=[out, lse], check=check, bytes=3 * out.nbytes, copies=True)


def cases(device_type: str) -> list[Case]:
    return []


def checks(device_type: str) -> list[Case]:
    floats = ("bfloat16", "float16", "float32")
    return [
        *(Case(f"cache-{element}", _round_trip, {"element": element}) for element in floats),
        *(
            Case(f"cache-{element}-{scale}", _round_trip, {"element": element, "scale": scale})
            for element in ("int8", "float8_e4m3fn")
            for scale in (0.037, "token")
        ),
        *(
            Case(f"cache-{kind.name.lower()}", _round_trip, {"element": "uint8", "format": kind})
            for kind in FORMAT_BLOCKS
            if device_type == "cpu" or kind not in GGML_FORMATS
        ),
        *(Case(f"merge-{dtype}", merge, {"dtype": dtype}) for dtype in floats),
    ]
