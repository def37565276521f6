"""Grouped-query attention over listed blocks of keys, as in Qwen's indexed attention and MiniMax M3."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._attention import paged_attention
from .._types import Array
from .case import Call, Case, Workload, row_error
from .device import Device, to_host, to_torch
from .machine import Run
from .pages import Pages, attend, page_table, sample_tokens, slots_of, tolerance

_GATHERED_ROWS = 1 << 14  # for each product of the peer, so that they stay in cache


def _draw_lists(device: Device, shape: tuple[int, ...], last: NDArray[Any], top_k: int, shared: int) -> NDArray[Any]:
    """[B, tokens, lists, top_k]: each token's `last` block, and older ones, of which `shared` suit all tokens."""
    older = int(last.min())
    lists = np.full((*shape, top_k), -1)
    lists[..., 0] = last[:, None]
    for request, head in np.ndindex(shape[0], shape[2]):
        order = device.rng.permutation(older)
        common, rest = np.split(order, [min(shared, top_k - 1)])
        for own in lists[request, :, head]:
            chosen = np.append(common, device.rng.choice(rest, min(top_k - 1 - len(common), len(rest)), replace=False))
            own[1 : 1 + len(chosen)] = np.sort(chosen)
    return lists


def _gather_and_attend(q: Array, k: Pages, v: Pages, slots: NDArray[Any], seen: NDArray[Any], dtype: str) -> Run:
    """`slots` and `seen` are [B, tokens, G, keys]."""
    import torch

    kv_heads, element = slots.shape[2], getattr(torch, dtype)
    pools = [part.for_torch().flatten(0, 1) for part in (k, v)]
    queries = to_torch(q).reshape(-1, 1, q.shape[2] // kv_heads, q.shape[3]).to(element)
    rows, masks = (
        torch.from_numpy(each).flatten(0, 2).to(queries.device)
        for each in (slots * kv_heads + np.arange(kv_heads)[:, None], seen[..., None, None, :])
    )
    pieces = list(
        zip(*(each.split(_GATHERED_ROWS // rows.shape[1] + 1) for each in (queries, rows, masks)), strict=True)
    )

    def piece(queries: Any, rows: Any, mask: Any) -> Any:
        keys, values = (pool.index_select(0, rows.flatten()).view(len(rows), 1, rows.shape[1], -1) for pool in pools)
        return torch.nn.functional.scaled_dot_product_attention(queries, keys.to(element), values.to(element), mask)

    return lambda: torch.cat([piece(*each) for each in pieces]).view(q.shape)


def listed(
    device: Device,
    requests: int = 1,
    tokens: int = 1,
    keys: int = 32768,
    heads: int = 64,
    kv_heads: int = 4,
    width: int = 128,
    top_k: int = 16,
    block_size: int = 128,
    by_head: bool = True,
    shared: int = 0,
    page_size: int = 64,
    dtype: str = "bfloat16",
    storage: str = "plain",
) -> Workload:
    """Each token lists the block that holds it and random older ones. A request's tokens have `shared` in common."""
    if tokens > keys or min(page_size, top_k) < 1:
        raise ValueError(f"expected tokens <= keys, pages and lists, but got {tokens=} {keys=} {page_size=} {top_k=}")
    positions, group = np.arange(keys - tokens, keys), heads // kv_heads
    lists = _draw_lists(device, (requests, tokens, kv_heads if by_head else 1), positions // block_size, top_k, shared)
    named = (lists[..., None] * block_size + np.arange(block_size)).reshape(*lists.shape[:3], -1)
    named = np.broadcast_to(named, (requests, tokens, kv_heads, named.shape[-1]))
    seen = (named >= 0) & (named <= positions[:, None, None])
    table = page_table(device, [keys] * requests, page_size)
    slots = slots_of(table, np.where(seen, named, 0).reshape(requests, -1), page_size).reshape(named.shape)

    k, v = (Pages(device, (int(table.max()) + 1, page_size, kv_heads, width), dtype, storage) for _ in "kv")
    q = device.normal((requests, tokens, heads, width), dtype)
    out = device.empty(q.shape, dtype)
    tables = device.put(table), device.put([keys] * requests, "int32")
    options = {"indices": device.put(lists, "int32"), "block_size": block_size, "causal": True, "out": out}

    @functools.cache
    def expected(request: int, token: int, kv_head: int) -> Any:
        own, counts = k.distinct(slots[request, token, kv_head][seen[request, token, kv_head]])
        queries = to_host(q[request, token, kv_head * group :][:group])
        return attend(queries, k.read(own, kv_head), v.read(own, kv_head), counts)

    samples = [(*place, head) for place in sample_tokens(device, requests, tokens) for head in {0, kv_heads - 1}]
    distinct_rows = sum(len(np.unique(slots[:, :, head][seen[:, :, head]])) for head in range(kv_heads))
    return Workload(
        calls=[Call(paged_attention, q, k.cache, v.cache, *tables, **options)],
        outputs=[out],
        check=lambda out: max(
            row_error(to_host(out[b, t, g * group :][:group]), expected(b, t, g), tolerance(dtype))
            for b, t, g in samples
        ),
        bytes=distinct_rows * (k.row_bytes + v.row_bytes) // kv_heads + q.nbytes + out.nbytes,
        flops=4 * int(seen.sum()) * group * width,
        peers={
            f"torch/{name}": functools.partial(_gather_and_attend, q, k, v, slots, seen, name)
            for name in {dtype, "float32"}
        },
    )


_QWEN = {"heads": 24, "kv_heads": 2, "width": 256, "top_k": 512, "block_size": 4, "by_head": False}


def cases(device_type: str) -> list[Case]:
    shorter = Case("128K keys", listed, _QWEN | {"keys": 1 << 17})
    return [
        Case("indexed-gqa-decode", listed, _QWEN | {"requests": 8, "keys": 1 << 17}),
        # One request, since its cache alone takes 2 GiB.
        Case("indexed-gqa-decode-long", listed, _QWEN | {"keys": 1 << 20}, baseline=shorter),
        Case("indexed-gqa-prefill", listed, _QWEN | {"tokens": 512, "shared": 448}),
        Case("block-sparse-prefill", listed, {"tokens": 512}),
    ]


def checks(device_type: str) -> list[Case]:
    small = {"requests": 2, "tokens": 9, "keys": 700, "heads": 12, "kv_heads": 2, "width": 64, "page_size": 16}
    return [
        Case("blocks-by-head", listed, small | {"top_k": 3, "block_size": 50}),
        Case("blocks-in-common", listed, small | {"top_k": 40, "block_size": 4, "by_head": False, "shared": 36}),
    ]
