"""The cases of the indexer."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._index import index_topk
from .._types import Array
from ..reference._index import ScoredKeys, index_error
from .case import Call, Case, Peer, Workload
from .device import Device, to_host, to_torch
from .machine import Run
from .pages import sample_tokens, slots_of
from .rows import Rows, random_rows

_CHECKED_KEYS = 16384  # at a time
_PEER_SCORES = 1 << 20  # in one product on the CPU, so that they stay in cache


def _index_peers(device: Device, q: Array, weights: Array, keys: Rows, top_k: int) -> dict[str, Peer]:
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


def index_stage(device: Device, keys: Rows, shape: tuple[int, int, int], top_k: int, dtype: str) -> Workload:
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
    keys = random_rows(device, (requests, rows, width), page_size, dtype, storage, ratio)
    return index_stage(device, keys, (tokens, heads, width), top_k, dtype)


def cases(device_type: str) -> list[Case]:
    cpu = device_type == "cpu"
    decode = {"requests": 8} if cpu else {"requests": 64, "storage": "fp8_indexer"}
    return [
        Case("index-topk", index, decode, quick=True),
        Case("index-topk-single", index, {"rows": 1 << 18, "storage": "fp8_indexer"}),
        Case("index-prefill", index, {**decode, "requests": 1, "tokens": 32 if cpu else 2048, "rows": 8192}),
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
    ]
