"""One choice of keys, said in a general way and timed beside the simplest way to say it."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from .._attention import paged_attention
from .case import Call, Case, Workload, row_error
from .device import Device, to_host
from .pages import Pages, attend, page_table, sample_tokens, slots_of, tolerance

_PAGE_SIZE, _WIDTH = 64, 128


def _workload(device: Device, heads: int, kv_heads: int, dtype: str, table: Any, seen: Any, **call: Any) -> Workload:
    """`seen` [B, tokens, keys] says what each token sees through `table`, and `call` says it to the operator."""
    k, v = (Pages(device, (int(table.max()) + 1, _PAGE_SIZE, kv_heads, _WIDTH), dtype) for _ in "kv")
    q = device.normal((*seen.shape[:2], heads, _WIDTH), dtype)
    out, group = device.empty(q.shape, dtype), heads // kv_heads
    call |= {"page_table": table.astype(np.int32), "kv_lens": np.full(len(table), seen.shape[2], np.int32)}
    call = {name: device.put(value) if isinstance(value, np.ndarray) else value for name, value in call.items()}

    @functools.cache
    def expected(request: int, token: int) -> Any:
        slots, counts = k.distinct(slots_of(table[request, None], np.flatnonzero(seen[request, token]), _PAGE_SIZE))
        return attend(to_host(q[request, token, :group]), k.read(slots), v.read(slots), counts)

    samples = sample_tokens(device, *seen.shape[:2])
    return Workload(
        calls=[Call(paged_attention, q, k.cache, v.cache, out=out, **call)],
        outputs=[out],
        check=lambda out: max(
            row_error(to_host(out[b, t, :group]), expected(b, t), tolerance(dtype)) for b, t in samples
        ),
        bytes=int(seen.any(axis=1).sum()) * (k.row_bytes + v.row_bytes) + q.nbytes + out.nbytes,
        flops=4 * int(seen.sum()) * heads * _WIDTH,
    )


def band(
    device: Device,
    way: tuple[str, ...],
    requests: int = 1,
    tokens: int = 2048,
    keys: int = 2048,
    window: int = 128,
    heads: int = 32,
    kv_heads: int = 8,
    dtype: str = "bfloat16",
) -> Workload:
    """Each token sees itself and the `window` - 1 keys before it, or all before it if `window` is 0."""
    if tokens > keys:
        raise ValueError(f"expected tokens <= keys, but got {tokens=} {keys=}")
    last = np.tile(np.arange(keys - tokens, keys, dtype=np.int32), (requests, 1))
    first = last - (window or keys) + 1
    seen = (first[..., None] <= np.arange(keys)) & (np.arange(keys) <= last[..., None])
    options = {"window": (window - 1, 0), "mask": seen, "q_positions": last, "key_ranges": np.stack([first, last], -1)}
    table = page_table(device, [keys] * requests, _PAGE_SIZE)
    return _workload(device, heads, kv_heads, dtype, table, seen, **{name: options[name] for name in way})


def interleaved(
    device: Device,
    way: tuple[str, ...],
    sequences: int = 4,
    keys: int = 4096,
    heads: int = 32,
    kv_heads: int = 8,
    dtype: str = "bfloat16",
) -> Workload:
    """Sequences of `keys` keys take turns in one cache, in runs of 512. Each has one new token."""
    run = 512
    owner = np.arange(sequences * -(-keys // run) * run) // run % sequences
    pages, seen = np.arange(len(owner) // _PAGE_SIZE), owner == np.arange(sequences)[:, None]
    if "mask" in way:
        return _workload(device, heads, kv_heads, dtype, pages[None], seen[None], mask=seen[None])
    table = np.stack([pages[own[::_PAGE_SIZE]] for own in seen])
    return _workload(device, heads, kv_heads, dtype, table, np.ones((sequences, 1, len(owner) // sequences), bool))


def _beside(name: str, plain: Case, *way: str) -> Case:
    return replace(plain, name=name, build=functools.partial(plain.build, way=way), baseline=plain)


def cases(device_type: str) -> list[Case]:
    windowed = functools.partial(band, way=("window",))
    prefill, causal = Case("window", windowed), Case("causal", windowed, {"window": 0})
    decode = Case("window", windowed, {"requests": 64, "tokens": 1})
    ranges = [
        _beside("ranges-prefill", prefill, "key_ranges"),
        _beside("positions-prefill", prefill, "window", "q_positions"),
    ]
    if device_type == "cuda":
        return ranges
    return [
        _beside("mask-band-prefill", prefill, "mask"),
        _beside("mask-band-decode", decode, "mask"),
        _beside("mask-causal", causal, "mask"),
        _beside("mask-interleaved", Case("paged", functools.partial(interleaved, way=())), "mask"),
        *ranges,
    ]


def checks(device_type: str) -> list[Case]:
    small = {"requests": 2, "tokens": 70, "keys": 300, "window": 50, "heads": 4, "kv_heads": 2}
    ways = {"mask": ("mask",), "ranges": ("key_ranges",), "positions": ("window", "q_positions")}
    return [
        *(Case(f"band-by-{name}", functools.partial(band, way=way), small) for name, way in ways.items()),
        Case(
            "mask-with-holes",
            functools.partial(interleaved, way=("mask",)),
            {"sequences": 3, "keys": 600, "heads": 4, "kv_heads": 1},
        ),
    ]
