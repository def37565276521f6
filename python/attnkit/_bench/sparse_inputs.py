"""The cases of the compressor and the rotations, and of a whole decode step of a DeepSeek-V4 layer."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from .. import reference
from .._attention import sparse_mla_attention
from .._sparse_inputs import compress_kv, hadamard, rope
from .._types import Array, Compressor, Pairing
from . import attention_peers
from .case import Call, Case, Workload, row_error
from .device import Device, to_host
from .index import Search, index_stage
from .machine import Run
from .pages import Pages, attend, slots_of, tolerance
from .rows import Rows, random_rows

_PAIRS = 32
_FLOAT8_TOLERANCE = 0.05  # for `row_error`: twice what rounding to float8 comes to
_FLOAT4_TOLERANCE = 0.2  # likewise


def _tables(device: Device, rows: int, pairs: int) -> tuple[Array, Array]:
    angles = device.rng.uniform(0, 7, (min(rows, 1021), pairs)).astype(np.float32)
    return device.tile(np.cos(angles), (rows, pairs)), device.tile(np.sin(angles), (rows, pairs))


def _compress_stage(device: Device, rows: Rows, width: int, tokens: int, groups: int, transform: bool) -> Workload:
    """Its tokens end a group. The state has room for them all, so that the call can be repeated."""
    requests, ratio, channels = len(rows.table), rows.stream.ratio, groups * width
    constants = device.normal((ratio, channels), "float32"), device.normal((width,), "float32")
    compressor = Compressor(
        *constants, *_tables(device, rows.length * ratio, min(_PAIRS, width // 2)), hadamard=transform
    )
    values, gates = (device.normal((requests, tokens, channels), "float32") for _ in range(2))
    state = device.normal((requests, groups * ratio + tokens, 2 * channels), "float32")
    arguments = (values, gates, compressor, state, rows.stream)
    rows.rewritten = True

    def check() -> float:
        expected = reference.compress_kv(*arguments).reshape(requests, -1, width)[:, -1]
        limit = _FLOAT8_TOLERANCE if rows.pages.row_bytes < 2 * width else tolerance(rows.pages.cache.data.dtype.name)
        return max(row_error(rows.last_row(device, b), expected[b], limit) for b in {0, requests - 1})

    return Workload(calls=[Call(compress_kv, *arguments)], outputs=[], check=check, bytes=2 * values.nbytes)


def compress(
    device: Device, requests: int = 2, tokens: int = 1, width: int = 512, ratio: int = 4, storage: str = "plain"
) -> Workload:
    rows = random_rows(device, (requests, 3 + tokens // ratio, width), 2, "bfloat16", storage, ratio)
    return _compress_stage(device, rows, width, tokens, 2 if ratio == 4 else 1, storage == "fp8_indexer")


def pool(
    device: Device, norm: bool = False, halves: bool = False, storage: str = "plain", width: int = 128
) -> Workload:
    """The compressor without a position bias, with a paged state and its latents. Its 7 tokens follow 5."""
    requests, ratio, tokens = 2, 4, 7
    rows = random_rows(device, (requests, 3, width), 2, "bfloat16", storage, ratio)
    gain = device.normal((width,), "float32") if norm else None
    pairing = Pairing.HALVES if halves else Pairing.ADJACENT
    compressor = Compressor(None, gain, *_tables(device, 12, _PAIRS), pairing=pairing, leading=halves)
    values, gates = (device.normal((requests, tokens, width)) for _ in range(2))
    arguments = values, gates, compressor, device.normal((8, 3, 2 * width), "float32"), rows.stream
    table = device.put(device.rng.permutation(8).reshape(requests, 4), "int32")
    latents = device.empty((requests, tokens, width), "float32")

    def check(result: Array) -> float:
        stored, expected = reference.compress_kv(*arguments, state_table=table, return_latents=True)
        limit = tolerance("bfloat16") if storage == "plain" else _FLOAT4_TOLERANCE
        last = row_error(rows.last_row(device, requests - 1), stored[-1], limit)
        return max(last, row_error(to_host(result), expected, tolerance("float32")))

    call = Call(compress_kv, *arguments, state_table=table, latents=latents)
    return Workload(calls=[call], outputs=[latents], check=check)


def v4_layer(
    device: Device,
    requests: int = 1,
    context: int = 1 << 17,
    heads: int = 64,
    index_heads: int = 64,
    top_k: int = 512,
    window: int = 128,
    fp8: bool = True,
) -> Workload:
    """One decode step of a CSA layer, at a token that completes a group."""
    dtype, ratio, width, index_width = "bfloat16", 4, 512, 128
    if context < ratio or window < 1:
        raise ValueError(f"expected context >= {ratio} and window >= 1, but got {context=} {window=}")
    storage, index_storage = ("fp8_v4", "fp8_indexer") if fp8 else ("plain", "plain")
    recent = random_rows(device, (requests, window, width), 64, dtype, storage, 1)
    compressed = random_rows(device, (requests, context // ratio, width), 64, dtype, storage, ratio)
    keys = random_rows(device, (requests, context // ratio, index_width), 64, dtype, index_storage, ratio)
    compressors = [
        _compress_stage(device, compressed, width, 1, 2, transform=False),
        _compress_stage(device, keys, index_width, 1, 2, transform=fp8),
    ]
    indexer = index_stage(device, keys, (1, index_heads, index_width), Search(top_k), dtype)
    q, out = device.normal((requests, 1, heads, width)), device.empty((requests, 1, heads, width))
    sinks = device.put(device.rng.uniform(2, 6, heads), "float32")
    streams = recent.stream, replace(compressed.stream, indices=indexer.outputs[0])
    stages = {
        "compressor": [call for part in compressors for call in part.calls],
        "indexer": indexer.calls,
        "attention": [Call(sparse_mla_attention, q, *streams, scale=width**-0.5, sinks=sinks, out=out)],
    }

    def check(indices: Array, result: Array) -> float:
        last = requests - 1
        listed = to_host(indices[last, 0])
        k = np.vstack(
            [recent.read(device, last, np.arange(window)), compressed.read(device, last, listed[listed >= 0])]
        )
        expected = attend(to_host(q[last, 0]), k, k, np.ones(len(k)), sinks=sinks)
        errors = [part.check() for part in compressors]
        return max(*errors, indexer.check(indices), row_error(to_host(result[last, 0]), expected, tolerance(dtype)))

    def selected() -> list[tuple[Pages, Array]]:
        positions = np.broadcast_to(np.arange(window), (requests, 1, window)), to_host(indexer.outputs[0]).clip(0)
        pairs = zip((recent, compressed), positions, strict=True)
        return [(rows.pages, device.put(slots_of(rows.table, at, rows.pages.page_size))) for rows, at in pairs]

    def peer(index_type: str, variant: str) -> Run:
        """It has no compressor, and attends to the rows that our indexer chose."""
        attention = attention_peers.sparse(device.type, q, selected, sinks, width, packed=fp8)
        choose, weigh = indexer.peers[f"torch/{index_type}"](), attention[f"torch/{variant}"]()

        def run() -> None:
            choose()
            weigh()

        return run

    variants = {"sdpa": dtype, "bmm": dtype, "float32": "float32"} if device.type == "cpu" else {}
    attended = requests * (window + min(top_k, compressed.length))
    return Workload(
        calls=[call for calls in stages.values() for call in calls],
        outputs=[*indexer.outputs, out],
        check=check,
        bytes=sum(part.bytes for part in (*compressors, indexer)) + attended * recent.pages.row_bytes + 2 * q.nbytes,
        flops=indexer.flops + 4 * attended * heads * width,
        stages=stages,
        peers={f"torch/{name}": functools.partial(peer, index_type, name) for name, index_type in variants.items()},
    )


def rotation(
    device: Device,
    tokens: int = 1,
    heads: int = 64,
    width: int = 512,
    pairs: int = _PAIRS,
    halves: bool = False,
    dtype: str = "bfloat16",
) -> Workload:
    """`rope`, or `hadamard` if there are no pairs."""
    x, out = device.normal((tokens, heads, width), dtype), device.empty((tokens, heads, width), dtype)
    arguments: tuple[Array, ...] = ()
    options: dict[str, Any] = {}
    if pairs:
        arguments = (*_tables(device, tokens, pairs), device.put(device.rng.permutation(tokens)))
        options = {"pairing": Pairing.HALVES if halves else Pairing.ADJACENT}

    def check(result: Array) -> float:
        exact: Any = reference.rope if pairs else reference.hadamard
        expected = exact(to_host(x[:, -1]), *arguments, **options)
        return row_error(to_host(result[:, -1]), expected, tolerance(dtype))

    call = Call(rope if pairs else hadamard, x, *arguments, **options, out=out)
    return Workload(calls=[call], outputs=[out], check=check, bytes=2 * x.nbytes, copies=True)


def cases(device_type: str) -> list[Case]:
    cpu = device_type == "cpu"
    layer = {"requests": 1 if cpu else 8}
    return [
        Case("v4-layer", v4_layer, layer),
        Case("v4-layer-1m", v4_layer, {**layer, "context": 1 << 20}),
        Case("rope", rotation, {"tokens": 256 if cpu else 4096}),
        Case("hadamard", rotation, {"tokens": 1024 if cpu else 16384, "width": 128, "pairs": 0}),
    ]


def checks(device_type: str) -> list[Case]:
    return [
        Case("compress-overlapping", compress, {"tokens": 7, "storage": "fp8_v4"}),
        Case("compress-128", compress, {"tokens": 3, "width": 72, "ratio": 128}),
        Case("compress-indexer", compress, {"width": 128, "storage": "fp8_indexer"}),
        Case("compress-bare", pool),
        Case("compress-halves", pool, {"norm": True, "halves": True, "storage": "mxfp4_indexer"}),
        Case("compress-fp4", pool, {"norm": True, "width": 512, "storage": "fp4_v41"}),
        Case("v4-layer-small", v4_layer, {"requests": 2, "context": 1000, "heads": 20, "top_k": 40}),
        Case("rope-adjacent", rotation, {"tokens": 7, "heads": 3}),
        Case("rope-halves", rotation, {"tokens": 7, "heads": 3, "width": 37, "pairs": 11, "halves": True}),
        Case("hadamard-128", rotation, {"tokens": 7, "heads": 3, "width": 128, "pairs": 0, "dtype": "float16"}),
    ]
