"""The cases of the operators that feed sparse MLA, and of a whole decode step of a DeepSeek-V4 layer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import reference
from .._attention import sparse_mla_attention
from .._caches import read_cache
from .._sparse_inputs import compress_kv, hadamard, index_topk, rope
from .._types import Array, Compressor, KeyStream, Pairing
from ..reference._sparse_inputs import ScoredKeys, index_error
from . import attention_peers
from .case import Call, Case, Peer, Workload, row_error
from .device import Device, to_host, to_torch
from .machine import Run
from .pages import Pages, attend, page_table, sample_tokens, slots_of, tolerance

_PAIRS = 32
_FLOAT8_TOLERANCE = 0.05  # for `row_error`: twice what rounding to float8 comes to
_CHECKED_KEYS = 16384  # at a time
_PEER_SCORES = 1 << 20  # in one product on the CPU, so that they stay in cache


@dataclass
class _Rows:
    """A causal stream of normal values, equally long for all requests."""

    pages: Pages
    table: NDArray[np.int32]
    length: int
    stream: KeyStream
    rewritten: bool = False  # a compressor replaces each request's last row

    def slots(self, request: int, positions: NDArray[Any]) -> NDArray[Any]:
        return slots_of(self.table[request, None], positions, self.pages.page_size)

    def last_row(self, device: Device, request: int) -> NDArray[np.float64]:
        slot = device.put(self.slots(request, np.array([self.length - 1])))
        return np.asarray(to_host(read_cache(self.pages.cache, slot))[0, 0], np.float64)

    def read(self, device: Device, request: int, positions: NDArray[Any]) -> NDArray[np.float64]:
        rows = self.pages.read(self.slots(request, positions))
        if self.rewritten:
            rows[positions == self.length - 1] = self.last_row(device, request)
        return rows


def _rows(device: Device, shape: tuple[int, int, int], page_size: int, dtype: str, storage: str, ratio: int) -> _Rows:
    requests, length, width = shape
    table = page_table(device, [length] * requests, page_size)
    pages = Pages(device, (table.size, page_size, 1, width), dtype, storage)
    lengths = device.put([length] * requests, "int32")
    return _Rows(pages, table, length, KeyStream(pages.cache, device.put(table), lengths, causal=True, ratio=ratio))


def _tables(device: Device, rows: int, pairs: int) -> tuple[Array, Array]:
    angles = device.rng.uniform(0, 7, (min(rows, 1021), pairs)).astype(np.float32)
    return device.tile(np.cos(angles), (rows, pairs)), device.tile(np.sin(angles), (rows, pairs))


def _index_peers(device: Device, q: Array, weights: Array, keys: _Rows, top_k: int) -> dict[str, Peer]:
    """They get contiguous, decoded keys. Their scores are rounded to the keys' type, so the check cannot judge them."""

    def prepare(dtype: str) -> Run:
        import torch

        requests, tokens = q.shape[:2]
        slots = slots_of(keys.table, np.tile(np.arange(keys.length), (requests, 1)), keys.pages.page_size)
        tensors = to_torch(q), to_torch(weights), keys.pages.for_torch()[:, 0][to_torch(device.put(slots))]
        u, w, z = (tensor.to(getattr(torch, dtype)) for tensor in tensors)
        ratio = keys.stream.ratio
        seen = (keys.length * ratio - tokens + 1 + torch.arange(tokens, device=u.device)) // ratio
        hidden = torch.arange(keys.length, device=u.device) >= seen[:, None]

        def at_once() -> Any:
            dots = torch.bmm(u.flatten(1, 2), z.mT).view(*w.shape, -1)
            return (dots.relu().float() * w.float()[..., None]).sum(dim=2)

        def in_blocks() -> Any:
            size = max(_PEER_SCORES // w[0].numel(), 256)
            parts = [w[b, :, None] @ (u[b] @ block.mT).relu_() for b in range(requests) for block in z[b].split(size)]
            return torch.cat(parts, dim=-1).reshape(tokens, requests, -1).transpose(0, 1)

        def select(score: Callable[[], Any]) -> Any:
            scores = score() if tokens == 1 else score().masked_fill(hidden, -torch.inf)
            return scores.topk(min(top_k, keys.length), sorted=False).indices

        chosen = torch.compile(lambda: select(at_once), dynamic=False) if u.is_cuda else lambda: select(in_blocks)

        def run() -> None:
            chosen()

        return run

    if device.type == "cuda":
        return {"torch.compile": lambda: prepare(q.dtype.name)}
    return {f"torch/{dtype}": functools.partial(prepare, dtype) for dtype in (q.dtype.name, "float32")}


def _index_stage(device: Device, keys: _Rows, shape: tuple[int, int, int], top_k: int, dtype: str) -> Workload:
    requests, (tokens, heads, width), ratio = len(keys.table), shape, keys.stream.ratio
    q, weights = device.normal((requests, *shape), dtype), device.normal((requests, tokens, heads), "float32")
    out = device.empty((requests, tokens, top_k), "int32")
    visible = np.maximum(keys.length * ratio - tokens + 1 + np.arange(tokens), 0) // ratio

    @functools.cache
    def scored(request: int, token: int) -> ScoredKeys:
        u, w = (to_host(array[request, token]).astype(np.float64) for array in (q, weights))
        positions = np.arange(visible[token])
        blocks = (
            keys.read(device, request, at) for at in np.array_split(positions, len(positions) // _CHECKED_KEYS + 1)
        )
        scores = np.hstack([[np.maximum(z @ u.T, 0) @ w, np.abs(z) @ (np.abs(w) @ np.abs(u))] for z in blocks])
        return ScoredKeys(request, token, positions, scores[0], scores[1])

    samples = sample_tokens(device, requests, tokens)
    return Workload(
        calls=[Call(index_topk, q, weights, keys.stream, out=out)],
        outputs=[out],
        check=lambda result: max(index_error(scored(*at), to_host(result[at])) for at in samples),
        bytes=requests * keys.length * keys.pages.row_bytes + q.nbytes + weights.nbytes + out.nbytes,
        flops=2 * requests * int(visible.sum()) * heads * width,
        peers=_index_peers(device, q, weights, keys, top_k),
    )


def _compress_stage(device: Device, rows: _Rows, width: int, tokens: int, groups: int, transform: bool) -> Workload:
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


def index(
    device: Device,
    requests: int = 1,
    tokens: int = 1,
    rows: int = 32768,
    heads: int = 64,
    width: int = 128,
    top_k: int = 512,
    ratio: int = 4,
    page_size: int = 64,
    dtype: str = "bfloat16",
    storage: str = "plain",
) -> Workload:
    keys = _rows(device, (requests, rows, width), page_size, dtype, storage, ratio)
    return _index_stage(device, keys, (tokens, heads, width), top_k, dtype)


def compress(
    device: Device, requests: int = 2, tokens: int = 1, width: int = 512, ratio: int = 4, storage: str = "plain"
) -> Workload:
    rows = _rows(device, (requests, 3 + tokens // ratio, width), 2, "bfloat16", storage, ratio)
    return _compress_stage(device, rows, width, tokens, 2 if ratio == 4 else 1, storage == "fp8_indexer")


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
    recent = _rows(device, (requests, window, width), 64, dtype, storage, 1)
    compressed = _rows(device, (requests, context // ratio, width), 64, dtype, storage, ratio)
    keys = _rows(device, (requests, context // ratio, index_width), 64, dtype, index_storage, ratio)
    compressors = [
        _compress_stage(device, compressed, width, 1, 2, transform=False),
        _compress_stage(device, keys, index_width, 1, 2, transform=fp8),
    ]
    indexer = _index_stage(device, keys, (1, index_heads, index_width), top_k, dtype)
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
    decode = {"requests": 8} if cpu else {"requests": 64, "storage": "fp8_indexer"}
    layer = {"requests": 1 if cpu else 8}
    return [
        Case("index-topk", index, decode, quick=True),
        Case("index-topk-single", index, {"rows": 1 << 18, "storage": "fp8_indexer"}),
        Case("index-prefill", index, {**decode, "requests": 1, "tokens": 32 if cpu else 2048, "rows": 8192}),
        Case("v4-layer", v4_layer, layer),
        Case("v4-layer-1m", v4_layer, {**layer, "context": 1 << 20}),
        Case("rope", rotation, {"tokens": 256 if cpu else 4096}),
        Case("hadamard", rotation, {"tokens": 1024 if cpu else 16384, "width": 128, "pairs": 0}),
    ]


def checks(device_type: str) -> list[Case]:
    small = {"requests": 3, "rows": 777, "top_k": 50}
    in_float32 = [Case("index-float32", index, {**small, "dtype": "float32"})] if device_type == "cpu" else []
    return [
        Case("index-bfloat16", index, {**small, "tokens": 5, "heads": 20, "page_size": 53}),
        Case("index-float16-wide", index, {**small, "tokens": 2, "width": 192, "dtype": "float16"}),
        Case("index-fp8", index, {**small, "requests": 1, "rows": 20011, "storage": "fp8_indexer"}),
        Case("index-fp8-unaligned", index, {**small, "heads": 70, "page_size": 1, "storage": "fp8_indexer"}),
        *in_float32,
        Case("compress-overlapping", compress, {"tokens": 7, "storage": "fp8_v4"}),
        Case("compress-128", compress, {"tokens": 3, "width": 72, "ratio": 128}),
        Case("compress-indexer", compress, {"width": 128, "storage": "fp8_indexer"}),
        Case("v4-layer-small", v4_layer, {"requests": 2, "context": 1000, "heads": 20, "top_k": 40}),
        Case("rope-adjacent", rotation, {"tokens": 7, "heads": 3}),
        Case("rope-halves", rotation, {"tokens": 7, "heads": 3, "width": 37, "pairs": 11, "halves": True}),
        Case("hadamard-128", rotation, {"tokens": 7, "heads": 3, "width": 128, "pairs": 0, "dtype": "float16"}),
    ]
