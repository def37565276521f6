"""The cases of dense attention: grouped-query attention and MLA."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._attention import attention, mla_attention, paged_attention
from .._types import Array, Cache
from . import attention_checks, attention_peers, onnxruntime_peer
from .case import Call, Case, Peer, Workload, row_error
from .device import Device, to_host, to_torch
from .pages import Pages, attend, page_table, sample_tokens, slots_of, tolerance

checks = attention_checks.dense


@dataclass
class _Batch:
    """Requests whose queries q [B, tokens, H, D] are their last keys, and see only the keys before them."""

    device: Device
    q: Array
    out: Array
    keys: Pages
    values: Pages | None  # None if they are the keys' first channels
    kv_heads: int
    table: NDArray[np.int32]
    lengths: list[int]

    def slots(self, request: int, count: int) -> NDArray[Any]:
        return slots_of(self.table[request, None], np.arange(count), self.keys.page_size)

    def workload(self, call: Call, peers: dict[str, Peer]) -> Workload:
        requests, tokens, heads, width = self.q.shape
        pairs = tokens * sum(self.lengths) - requests * tokens * (tokens - 1) // 2
        row_bytes = self.keys.row_bytes + (self.values.row_bytes if self.values else 0)
        return Workload(
            calls=[call],
            outputs=[self.out],
            check=self._checker(),
            bytes=sum(self.lengths) * row_bytes + self.q.nbytes + self.out.nbytes,
            flops=2 * pairs * heads * (width + self.out.shape[-1]),
            peers=peers,
        )

    def _checker(self) -> Callable[[Array], float]:
        requests, tokens, heads, _ = self.q.shape
        group = heads // self.kv_heads

        @functools.cache
        def expected(request: int, token: int, kv_head: int) -> Any:
            slots, counts = self.keys.distinct(self.slots(request, self.lengths[request] - tokens + token + 1))
            k = self.keys.read(slots, kv_head)
            v = self.values.read(slots, kv_head) if self.values else k[:, : self.out.shape[-1]]
            return attend(to_host(self.q[request, token, kv_head * group :][:group]), k, v, counts)

        places = sample_tokens(self.device, requests, tokens)
        kv_heads = (self.kv_heads - 1, 0, self.kv_heads // 2)
        samples = {(*places[i % len(places)], kv_head) for i, kv_head in enumerate(kv_heads)}
        limit = tolerance(self.q.dtype.name)
        return lambda out: max(
            row_error(to_host(out[b, t, g * group :][:group]), expected(b, t, g), limit) for b, t, g in samples
        )

    def contiguous(self) -> tuple[Any, Any, Any]:
        """Tensors q [B, tokens, H, D], and k and v [B, G, S, D] without pages."""
        slots = to_torch(self.device.put([self.slots(b, length) for b, length in enumerate(self.lengths)]))
        k = self.keys.for_torch()[slots].transpose(1, 2).contiguous()
        v = self.values.for_torch()[slots].transpose(1, 2).contiguous() if self.values else k[..., : self.out.shape[-1]]
        return to_torch(self.q), k, v

    def torch_peers(self) -> dict[str, Peer]:
        if len(set(self.lengths)) > 1:
            return {}
        return attention_peers.dense(self.device.type, functools.cache(self.contiguous), self.q.shape[1])


def _lengths(requests: int, keys: int | Sequence[int], tokens: int) -> list[int]:
    lengths = [keys] * requests if isinstance(keys, int) else list(keys)
    if not 1 <= tokens <= min(lengths, default=0):
        raise ValueError(f"expected 1 or more requests and 1 <= tokens <= keys, but got {requests=} {tokens=} {keys=}")
    return lengths


def gqa(
    device: Device,
    requests: int = 1,
    keys: int | Sequence[int] = 4096,
    tokens: int = 1,
    heads: int = 32,
    kv_heads: int = 8,
    width: int = 128,
    value_width: int = 0,
    page_size: int = 64,
    dtype: str = "bfloat16",
    storage: str = "plain",
    layout: str = "bsnd",
    side_by_side: bool = False,
) -> Workload:
    """A `page_size` of 0 means dense keys, and a `value_width` of 0 the keys' width."""
    lengths, paged = _lengths(requests, keys, tokens), page_size != 0
    if not paged and (len(set(lengths)) > 1 or layout != "bsnd"):
        raise ValueError("dense keys need one length and layout=bsnd")
    page_size, value_width = page_size or np.gcd(lengths[0], 64).item(), value_width or width
    table = page_table(device, lengths, page_size, shuffle=paged)
    pages = (int(table.max()) + 1, page_size, kv_heads)
    if not side_by_side:
        k, v = (Pages(device, (*pages, channels), dtype, storage, layout) for channels in (width, value_width))
    elif storage == "plain" and layout != "nz":
        both = Pages(device, (*pages, width + value_width), dtype, storage, layout)
        k, v = both.channels(slice(width)), both.channels(slice(width, None))
    else:
        raise ValueError("keys and values side by side need storage=plain, and layout=bsnd or bnsd")
    q = device.normal((len(lengths), tokens, heads, width), dtype)
    out = device.empty((*q.shape[:-1], value_width), dtype)
    if paged:
        tables = device.put(table), device.put(lengths, "int32")
        call = Call(paged_attention, q, k.cache, v.cache, *tables, causal=True, out=out)
    else:
        rows = (len(lengths), lengths[0], kv_heads, -1)
        dense = [Cache(part.cache.data.reshape(rows), scale=part.cache.scale) for part in (k, v)]
        call = Call(attention, q, *dense, causal=True, out=out)
    batch = _Batch(device, q, out, k, v, kv_heads, table, lengths)
    peers = batch.torch_peers()
    if peers and device.type == "cpu" and value_width == width:
        peers |= onnxruntime_peer.dense(device, batch.contiguous, tokens)
    return batch.workload(call, peers)


def mla(
    device: Device,
    requests: int = 1,
    keys: int | Sequence[int] = 4096,
    tokens: int = 1,
    heads: int = 128,
    width: int = 576,
    value_width: int = 512,
    page_size: int = 64,
    dtype: str = "bfloat16",
    storage: str = "plain",
    layout: str = "bsnd",
) -> Workload:
    lengths = _lengths(requests, keys, tokens)
    table = page_table(device, lengths, page_size)
    rows = Pages(device, (int(table.max()) + 1, page_size, 1, width), dtype, storage, layout)
    q = device.normal((len(lengths), tokens, heads, width), dtype)
    out = device.empty((*q.shape[:-1], value_width), dtype)
    tables = device.put(table), device.put(lengths, "int32")
    call = Call(mla_attention, q, rows.cache, *tables, scale=width**-0.5, causal=True, out=out)
    batch = _Batch(device, q, out, rows, None, 1, table, lengths)
    if device.type == "cpu":
        return batch.workload(call, batch.torch_peers())
    return batch.workload(call, {"FlashMLA": lambda: attention_peers.flash_mla_dense(q, rows, *tables, value_width)})


def cases(device_type: str) -> list[Case]:
    gpu = device_type == "cuda"
    prompt = {"tokens": 8192, "keys": 8192} if gpu else {"tokens": 2048, "keys": 2048}
    decode = Case("gqa-decode", gqa, {"requests": 64 if gpu else 16, "keys": 4096}, quick=True)
    both = [
        decode,
        Case("gqa-decode-long", gqa, {"requests": 1, "keys": 32768}),
        Case("gqa-decode-int8", gqa, {**decode.shape, "storage": "int8"}, baseline=decode),
        Case("gqa-decode-bnsd", gqa, {**decode.shape, "layout": "bnsd"}, baseline=decode),
        Case("gqa-decode-nz", gqa, {**decode.shape, "layout": "nz"}, baseline=decode),
        Case("gqa-prefill", gqa, prompt, quick=True),
        Case(
            "mla-prefill",
            gqa,
            {**prompt, "heads": 16, "kv_heads": 16, "width": 192, "value_width": 128, "page_size": 0},
        ),
    ]
    if not gpu:
        prefill = next(case for case in both if case.name == "gqa-prefill")
        return [
            *both,
            Case("gqa-decode-q8", gqa, {**decode.shape, "storage": "q8_0"}, baseline=decode),
            Case("gqa-decode-q4", gqa, {**decode.shape, "storage": "q4_0"}, baseline=decode),
            Case("gqa-prefill-q8", gqa, {**prompt, "storage": "q8_0"}, baseline=prefill),
            Case("mha-decode", gqa, {"requests": 1, "keys": 4096, "kv_heads": 32, "dtype": "float16"}),
            Case("mla-decode-16", mla, {"requests": 8, "heads": 16, "keys": 4096}, quick=True),
            Case("mla-decode-128", mla, {"requests": 1, "heads": 128, "keys": 8192}, quick=True),
            Case("mla-mtp", mla, {"requests": 4, "heads": 128, "tokens": 2, "keys": 4096}),
        ]
    return [
        *both,
        Case("mla-decode-16", mla, {"requests": 128, "heads": 16, "keys": 4096}, quick=True),
        Case("mla-decode-128", mla, {"requests": 64, "heads": 128, "keys": 4096}, quick=True),
        Case("mla-mtp", mla, {"requests": 128, "heads": 128, "tokens": 2, "keys": 4096}),
        Case("mla-single", mla, {"requests": 1, "heads": 16, "keys": 32768}),
        Case("mla-ragged", mla, {"heads": 16, "tokens": 4, "keys": (4641, 45118, 1730, 1696)}),
    ]
