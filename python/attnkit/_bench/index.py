"""The cases of the indexer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._index import index_topk
from .._types import Array, Format
from ..reference._index import ScoredKeys, as_mxfp4, index_error
from .case import Call, Case, Peer, Workload
from .device import Device, to_host, to_torch
from .machine import Run
from .pages import sample_tokens, slots_of
from .rows import Rows, random_rows

_CHECKED_KEYS = 16384  # at a time
_PEER_SCORES = 1 << 20  # in one product on the CPU, so that they stay in cache
_LISTED_BLOCK = 8


@dataclass(frozen=True)
class Search:
    """What is asked of the indexer."""

    top_k: int
    block_size: int = 1
    top_rows: int = 0
    summed: bool = True  # or else each head has a list
    listed: NDArray[np.int32] | None = None  # [requests, tokens, blocks]: the only ones to search


def _rows_of(blocks: NDArray[Any]) -> NDArray[Any]:
    return np.reshape(blocks[..., None] * _LISTED_BLOCK + np.arange(_LISTED_BLOCK), (*blocks.shape[:-1], -1))


def _peers(device: Device, q: Array, weights: Array | None, keys: Rows, search: Search) -> dict[str, Peer]:
    """They get contiguous, decoded keys. Their scores are rounded to the keys' type, so the check cannot judge them."""

    def prepare(dtype: str) -> Run:
        import torch

        requests, tokens, heads, _ = q.shape
        slots = slots_of(keys.table, np.tile(np.arange(keys.length), (requests, 1)), keys.pages.page_size)
        decoded = keys.pages.for_torch()[:, 0][to_torch(device.put(slots))]
        u, stored = (tensor.to(getattr(torch, dtype)) for tensor in (to_torch(q), decoded))
        w = None if weights is None else to_torch(weights).to(u.dtype)
        ratio = keys.stream.ratio
        seen = (keys.length * ratio - tokens + 1 + torch.arange(tokens, device=u.device)) // ratio
        hidden = (torch.arange(keys.length, device=u.device) >= seen[:, None])[:, None]
        listed = None if search.listed is None else to_torch(device.put(_rows_of(search.listed[:, 0])))

        def at_once(z: Any) -> Any:
            dots = torch.bmm(u.flatten(1, 2), z.mT).view(requests, tokens, heads, -1)
            return dots if w is None else (dots.relu().float() * w.float()[..., None]).sum(dim=2, keepdim=True)

        def in_parts(z: Any) -> Any:
            def score(b: int, part: Any) -> Any:
                dots = u[b] @ part.mT
                return dots if w is None else w[b, :, None] @ dots.relu_()

            size = max(_PEER_SCORES // (tokens * heads), 256)
            scores = torch.cat([score(b, part) for b in range(requests) for part in z[b].split(size)], dim=-1)
            return scores.unflatten(-1, (requests, -1)).movedim(2, 0)

        def best(scores: Any, count: int) -> Any:
            return scores.topk(min(count, scores.shape[-1]), sorted=False).indices

        def select(score: Callable[[Any], Any]) -> Any:
            pairs = () if listed is None else zip(stored, listed, strict=True)
            scores = score(stored if listed is None else torch.stack([z.index_select(0, at) for z, at in pairs]))
            scores = scores if tokens == 1 else scores.masked_fill(hidden, -torch.inf)
            if search.block_size == 1:
                return best(scores, search.top_k)
            whole = scores[..., : scores.shape[-1] // search.block_size * search.block_size]
            return best(whole.unflatten(-1, (-1, search.block_size)).amax(-1), search.top_k), best(
                scores, search.top_rows
            )

        chosen = torch.compile(lambda: select(at_once), dynamic=False) if u.is_cuda else lambda: select(in_parts)

        def run() -> None:
            chosen()

        return run

    if search.listed is not None and q.shape[1] > 1:
        return {}
    if device.type == "cuda":
        return {"torch.compile": lambda: prepare(q.dtype.name)}
    return {f"torch/{dtype}": functools.partial(prepare, dtype) for dtype in (q.dtype.name, "float32")}


def index_stage(device: Device, keys: Rows, shape: tuple[int, int, int], search: Search, dtype: str) -> Workload:
    requests, (tokens, heads, width), ratio = len(keys.table), shape, keys.stream.ratio
    q = device.normal((requests, *shape), dtype)
    weights = device.normal((requests, tokens, heads), "float32") if search.summed else None
    lists = (requests, tokens) if search.summed else (requests, tokens, heads)
    counts = {"out": search.top_k} | ({"rows": search.top_rows} if search.top_rows else {})
    outputs = {name: device.empty((*lists, count), "int32") for name, count in counts.items()}
    visible = np.maximum(keys.length * ratio - tokens + 1 + np.arange(tokens), 0) // ratio
    integers = keys.pages.cache.format is Format.MXFP4_INDEXER
    stream, searched = keys.stream, requests * int(visible.sum())
    if search.listed is not None:
        stream = replace(stream, indices=device.put(search.listed), block_size=_LISTED_BLOCK)
        searched = int((_rows_of(search.listed) < visible[:, None]).sum())

    @functools.cache
    def scored(request: int, token: int, least: float) -> ScoredKeys:
        """Channels of keys below `least` count as 0."""
        u = to_host(q[request, token]).astype(np.float64)
        u = as_mxfp4(u) if integers else u
        w = np.eye(heads)[-1] if weights is None else to_host(weights[request, token]).astype(np.float64)
        positions = np.arange(visible[token])
        if search.listed is not None:
            positions = np.intersect1d(positions, _rows_of(search.listed[request, token]))
        floor = 0 if search.summed else -np.inf
        parts = (
            keys.read(device, request, at) for at in np.array_split(positions, len(positions) // _CHECKED_KEYS + 1)
        )
        flushed = (np.where(np.abs(z) < least, 0, z) for z in parts)
        scores = np.hstack([[np.maximum(z @ u.T, floor) @ w, np.abs(z) @ (np.abs(w) @ np.abs(u))] for z in flushed])
        return ScoredKeys(request, token, positions, scores[0], scores[1])

    samples = sample_tokens(device, requests, tokens)

    def error(results: tuple[Array, ...], least: float) -> float:
        """Of lists for each head, it looks at the last."""
        return max(
            index_error(scored(*at, least).in_blocks(size, None), np.atleast_2d(to_host(result[at]))[-1])
            for result, size in zip(results, (search.block_size, 1), strict=False)
            for at in samples
        )

    def check(*results: Array) -> float:
        """A CPU may take subnormal keys for 0."""
        exact = error(results, 0)
        return exact if exact <= 1 or device.type != "cpu" else error(results, 2.0**-126)

    arrays = [q, *outputs.values(), *([] if weights is None else [weights])]
    operations = 2 * searched * heads * width
    return Workload(
        calls=[Call(index_topk, q, weights, stream, block_size=search.block_size, **outputs)],
        outputs=list(outputs.values()),
        check=check,
        bytes=min(searched, requests * keys.length) * keys.pages.row_bytes + sum(array.nbytes for array in arrays),
        flops=0 if integers else operations,
        int8_ops=operations if integers else 0,
        peers=_peers(device, q, weights, keys, search),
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
    block_size: int = 1,
    top_rows: int = 0,
    summed: bool = True,
    listed: int = 0,
) -> Workload:
    """With `listed`, each token searches that many blocks of 8 rows."""
    keys = random_rows(device, (requests, rows, width), page_size, dtype, storage, ratio)
    search = Search(top_k, block_size, top_rows, summed)
    if listed > rows // _LISTED_BLOCK:
        raise ValueError(f"expected at most {rows // _LISTED_BLOCK} listed blocks, but got {listed}")
    if listed:
        blocks = [np.sort(device.rng.choice(rows // _LISTED_BLOCK, listed, False)) for _ in range(requests * tokens)]
        search = replace(search, listed=np.array(blocks, np.int32).reshape(requests, tokens, listed))
    return index_stage(device, keys, (tokens, heads, width), search, dtype)


V41 = {"rows": 1 << 20, "heads": 32, "ratio": 1, "storage": "mxfp4_indexer"}


def cases(device_type: str) -> list[Case]:
    cpu = device_type == "cpu"
    decode = {"requests": 8} if cpu else {"requests": 64, "storage": "fp8_indexer"}
    two_levels = {**V41, "top_k": 2048, "block_size": 8, "top_rows": 512}
    by_head = {"tokens": 64 if cpu else 512, "heads": 4, "ratio": 1, "top_k": 16, "block_size": 128, "summed": False}
    return [
        Case("index-topk", index, decode, quick=True),
        Case("index-topk-single", index, {"rows": 1 << 18, "storage": "fp8_indexer"}),
        Case("index-prefill", index, {**decode, "requests": 1, "tokens": 32 if cpu else 2048, "rows": 8192}),
        Case("index-blocks-prefill", index, by_head),
        Case("v41-index", index, two_levels),
        Case("v41-index-over-fp8", index, two_levels, baseline=Case("FP8", index, V41 | {"storage": "fp8_indexer"})),
        Case("v41-reindex", index, {**V41, "listed": 2048}),
    ]


def checks(device_type: str) -> list[Case]:
    small = {"requests": 3, "rows": 777, "top_k": 50}
    mxfp4 = {**small, "heads": 32, "storage": "mxfp4_indexer"}
    in_float32 = [Case("index-float32", index, {**small, "dtype": "float32"})] if device_type == "cpu" else []
    return [
        Case("index-bfloat16", index, {**small, "tokens": 5, "heads": 20, "page_size": 53}),
        Case("index-float16-wide", index, {**small, "tokens": 2, "width": 192, "dtype": "float16"}),
        Case("index-fp8", index, {**small, "requests": 1, "rows": 20011, "storage": "fp8_indexer"}),
        Case("index-fp8-unaligned", index, {**small, "heads": 70, "page_size": 1, "storage": "fp8_indexer"}),
        Case("index-mxfp4-blocks", index, {**mxfp4, "tokens": 2, "block_size": 8, "top_rows": 30}),
        Case("index-mxfp4-listed", index, {**mxfp4, "heads": 5, "page_size": 7, "listed": 40}),
        Case(
            "index-each-head", index, {**small, "tokens": 3, "heads": 4, "top_k": 5, "block_size": 48, "summed": False}
        ),
        *in_float32,
    ]
