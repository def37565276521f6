"""Inputs on which kernels tend to be slow, each timed beside a neighbour with as much work."""

from collections.abc import Callable
from typing import Any

from .attention import gqa
from .caches import merge
from .case import Case, Workload
from .index import V41, index


def _cliff(name: str, neighbour: str, build: Callable[..., Workload], shape: dict[str, Any], **changes: Any) -> Case:
    return Case(f"cliff-{name}", build, shape | changes, baseline=Case(neighbour, build, shape))


def cases(device_type: str) -> list[Case]:
    if device_type != "cpu":
        return []
    decode, one_head = {"requests": 8, "keys": 3072}, {"requests": 16, "keys": 8192, "heads": 8, "kv_heads": 1}
    indexer = {"rows": 1 << 17, "heads": 32}
    return [
        _cliff("subnormal", "normal", gqa, decode, storage="subnormal"),
        _cliff("subnormal-index", "normal", index, indexer, storage="subnormal"),
        _cliff("merge", "close LSEs", merge, {"tokens": 256, "heads": 32, "width": 128}, gap=90),
        *(_cliff(f"index-{heads}-heads", "32 heads", index, indexer, heads=heads) for heads in (4, 16)),
        _cliff("index-listed", "adjacent rows", index, V41 | {"rows": 8 * 2048}, rows=V41["rows"], listed=2048),
        _cliff("side-by-side", "apart", gqa, decode, side_by_side=True),
        _cliff("side-by-side-bnsd", "apart", gqa, decode | {"layout": "bnsd"}, side_by_side=True),
        *(_cliff(f"width-{n}", "width 128", gqa, decode, width=n, keys=3072 * 128 // n) for n in (192, 256)),
        _cliff("pages-of-1", "pages of 16", gqa, one_head | {"page_size": 16}, page_size=1),
    ]


def checks(device_type: str) -> list[Case]:
    return []
