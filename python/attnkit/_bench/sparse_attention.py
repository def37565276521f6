"""The cases of sparse MLA: a window beside compressed rows as in DeepSeek-V4, or an index list alone as in V3.2."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._attention import sparse_mla_attention
from .._types import Array, KeyStream
from . import attention_checks, attention_peers
from .case import Call, Case, Workload, row_error
from .device import Device, to_host
from .pages import Pages, attend, page_table, sample_tokens, slots_of, tolerance

checks = attention_checks.sparse

_VALUE_WIDTH = 512
_STALE_ROWS = 21  # behind the window, so that it does not start on a page


@dataclass
class _Stream:
    pages: Pages
    table: NDArray[np.int32]
    positions: NDArray[Any]  # [B, tokens, K]: the rows that each query selects
    argument: KeyStream

    def slots(self) -> NDArray[Any]:
        return slots_of(self.table, self.positions, self.pages.page_size)

    def distinct_bytes(self) -> int:
        return self.pages.row_bytes * sum(int(np.count_nonzero(np.bincount(rows.ravel()))) for rows in self.positions)


def _draw_indices(device: Device, queries: tuple[int, int], top_k: int, rows: int) -> NDArray[np.int32]:
    """Unsorted lists without repeats. Each is a stretch of one of a few shuffles of the rows."""
    shuffles = np.stack([device.rng.permutation(rows).astype(np.int32) for _ in range(16)])
    stretches = np.lib.stride_tricks.sliding_window_view(np.hstack([shuffles, shuffles[:, :top_k]]), top_k, axis=1)
    return stretches[device.rng.integers(len(shuffles), size=queries), device.rng.integers(rows, size=queries)]


def sparse(
    device: Device,
    requests: int = 1,
    tokens: int = 1,
    heads: int = 64,
    width: int = 512,
    window: int = 128,
    top_k: int = 512,
    rows: int = 8192,
    ratio: int = 4,
    page_size: int = 64,
    dtype: str = "bfloat16",
    storage: str = "plain",
    window_storage: str = "",
) -> Workload:
    """Each query selects `top_k` of `rows` rows that all can see, or with 0 all of them.

    A window brings sinks. It is stored as the rows are, unless `window_storage` says otherwise.
    """
    if not (0 <= top_k <= rows and (top_k or tokens == 1)):
        raise ValueError(f"expected 1 <= top_k <= rows, or top_k=0 with tokens=1, but got {top_k=} {rows=} {tokens=}")

    def stream(length: int, positions: NDArray[Any], storage: str, **selection: Any) -> _Stream:
        table = page_table(device, [length] * requests, page_size)
        pages = Pages(device, (table.size, page_size, 1, width), dtype, storage)
        argument = KeyStream(pages.cache, device.put(table), device.put([length] * requests, "int32"), **selection)
        return _Stream(pages, table, np.broadcast_to(positions, (requests, tokens, positions.shape[-1])), argument)

    streams = []
    if window:
        seen = _STALE_ROWS + np.arange(tokens)[:, None] + np.arange(window)
        streams.append(
            stream(int(seen.max()) + 1, seen, window_storage or storage, causal=True, window=(window - 1, 0))
        )
    listed = _draw_indices(device, (requests, tokens), top_k, rows) if top_k else np.arange(rows)
    indices = device.put(listed) if top_k else None
    streams.append(stream(rows - (1 - tokens) // ratio, listed, storage, indices=indices, causal=True, ratio=ratio))

    q = device.normal((requests, tokens, heads, width), dtype)
    out = device.empty((requests, tokens, heads, _VALUE_WIDTH), dtype)
    # Smaller sinks would take too little of the softmax for the check to notice them.
    sinks = device.put(device.rng.uniform(2, 6, heads), "float32") if window else None

    @functools.cache
    def expected(request: int, token: int) -> Any:
        chosen = [slots_of(s.table[request, None], s.positions[request, token], page_size) for s in streams]
        k = np.vstack([s.pages.read(slots) for s, slots in zip(streams, chosen, strict=True)])
        return attend(to_host(q[request, token]), k, k[:, :_VALUE_WIDTH], np.ones(len(k)), sinks=sinks)

    samples = sample_tokens(device, requests, tokens)

    def check(result: Array) -> float:
        return max(row_error(to_host(result[at]), expected(*at), tolerance(dtype)) for at in samples)

    def selected() -> list[tuple[Pages, Array]]:
        return [(s.pages, device.put(s.slots(), "int32")) for s in streams]

    arguments = [s.argument for s in streams]
    return Workload(
        calls=[Call(sparse_mla_attention, q, *arguments, scale=width**-0.5, sinks=sinks, out=out)],
        outputs=[out],
        check=check,
        bytes=sum(s.distinct_bytes() for s in streams)
        + q.nbytes
        + out.nbytes
        + (0 if indices is None else indices.nbytes),
        flops=2 * heads * (width + _VALUE_WIDTH) * sum(s.positions.size for s in streams),
        peers=attention_peers.sparse(device.type, q, selected, sinks, _VALUE_WIDTH, packed=storage != "plain"),
    )


def _million_tokens(**shape: Any) -> Case:
    """The cost of attention should not depend on the length of the context."""
    baseline = Case("32K tokens", sparse, {**shape, "rows": (32 << 10) // 4})
    return Case("sparse-decode-1m", sparse, {**shape, "rows": (1 << 20) // 4}, baseline=baseline)


def cases(device_type: str) -> list[Case]:
    hca = {"top_k": 0, "rows": 1024, "ratio": 128}
    v41 = {"window_storage": "fp8_v41", "storage": "fp4_v41"}
    if device_type == "cpu":
        plain = Case("sparse-decode", sparse, {"requests": 8}, quick=True)
        return [
            plain,
            Case("sparse-decode-fp8", sparse, {"requests": 8, "storage": "fp8_v4"}),
            Case("v41-decode", sparse, {"requests": 8, **v41}, baseline=plain),
            _million_tokens(requests=4),
            Case("sparse-prefill", sparse, {"tokens": 256}, quick=True),
            Case("hca-decode", sparse, {"requests": 8, **hca}),
        ]
    v4 = {"requests": 64, "storage": "fp8_v4"}
    v32 = {"heads": 128, "width": 576, "window": 0, "ratio": 1, "top_k": 2048}
    return [
        Case("sparse-decode-single", sparse, {**v4, "requests": 1}),
        Case("sparse-decode", sparse, v4, quick=True),
        Case("sparse-decode-16", sparse, {**v4, "heads": 16}),
        Case("v41-decode", sparse, {**v4, **v41}),
        _million_tokens(requests=16, storage="fp8_v4"),
        Case("sparse-decode-v32", sparse, {"requests": 128, "tokens": 2, **v32, "storage": "fp8_v32"}),
        Case("sparse-prefill", sparse, {"tokens": 4096}, quick=True),
        Case("sparse-prefill-v32", sparse, {"tokens": 4096, **v32, "rows": 32768}),
        Case("hca-decode", sparse, {**v4, **hca}),
    ]
