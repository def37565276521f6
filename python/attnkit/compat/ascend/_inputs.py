"""ATB's conventions for modes, optional inputs, cache layouts and lengths."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._arrays import allows, dtype_of, is_traced, shape_of, torch_of
from ..._types import Array, Cache, Context, Layout
from .._translate import (
    BadArgumentError,
    beside,
    cast,
    check_integers,
    check_shape,
    checks_values,
    integer,
    library,
    offsets_ending_at,
    on_host,
    to_numpy,
)

_STRIP_BYTES = 32
_LAYOUTS: dict[object, Layout] = {0: Layout.BSND, 1: Layout.BNSD} | {layout.name: layout for layout in Layout}


def unless_empty(given: Any) -> Any:
    """Ascend's callers pass an empty tensor or list, as well as None, for what they leave out."""
    size = len(given) if isinstance(given, (list, tuple)) else math.prod(shape_of(given))
    return None if size == 0 else given


def check_choice(name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise BadArgumentError(name, f"is {value!r}, expected {' or '.join(map(repr, dict.fromkeys(allowed)))}")


def mode(name: str, given: int | str | None, modes: Mapping[str, int]) -> int:
    """A mode given by name or number. The default is the first."""
    if given is None:
        return next(iter(modes.values()))
    if isinstance(given, str) and given in modes:
        return modes[given]
    if not isinstance(given, str) and (number := integer(name, given)) in modes.values():
        return number
    raise BadArgumentError(name, f"is {given!r}, expected one of {dict(modes)}, by name or number")


def layout_named(given: int | str | Layout) -> Layout:
    if isinstance(given, Layout):
        return given
    if not isinstance(given, str):
        given = integer("input_layout", given)
    if given not in _LAYOUTS:
        raise BadArgumentError("input_layout", f"is {given!r}, expected 'BSND' (0), 'BNSD' (1) or 'NZ'")
    return _LAYOUTS[given]


def used_if(switch: str, value: object, used: bool, /, **inputs: Array) -> None:
    """Inputs must be given exactly when the parameter `switch` turns them on. An empty one counts as left out."""
    for name, given in inputs.items():
        if used and given is None:
            raise BadArgumentError(name, f"is required with {switch} {value}")
        if not used and unless_empty(given) is not None:
            raise BadArgumentError(name, f"has no use with {switch} {value}")


def _strip_width(data: Array) -> int:
    return int(_STRIP_BYTES // data.itemsize)


def has_nz_shape(data: Array, heads: int, width: int) -> bool:
    """Ascend tags a tensor as NZ. Here its shape has to tell, and a shape that also fits BSND is BSND."""
    shape = shape_of(data)
    if len(shape) != 4 or shape[2:] == (heads, width):
        return False
    return shape[3] == _strip_width(data) and shape[1] * shape[3] == heads * width


def _nz_view(name: str, data: Array, heads: int, width: int | None) -> Array:
    """An NZ cache as [N, G, D / C, P, C]. It comes as [N, G * D / C, P, C], or declared as [N, P, G, D]."""
    pages, second, third, last = shape_of(data)
    strip = _strip_width(data)
    if last == strip and second % heads == 0 and allows(width, second // heads * strip):
        return data.reshape(pages, heads, second // heads, third, strip)  # splitting an axis never copies
    if third != heads or last % strip != 0 or not allows(width, last):
        meaning = f"[pages, {heads} * {width or 'channels'} / {strip}, page_size, {strip}]"
        raise BadArgumentError(name, f"has shape {list(shape_of(data))}, expected the NZ shape {meaning}")
    shape = (pages, heads, last // strip, second, strip)
    if pages > 0 and not (data[0].is_contiguous() if torch_of(data) else data[0].flags.c_contiguous):
        raise BadArgumentError(name, "holds NZ bytes under a BSND shape, so each of its pages must be contiguous")
    return data.reshape(shape)


def cache_data(name: str, data: Array, layout: Layout, heads: int, width: int | None) -> Array:
    """A view of a cache in the form that `layout` has natively. `width` is None if the cache decides it."""
    if heads == 1 and len(shape_of(data)) == 3:  # [N, P, D]
        data = data[:, None] if layout is Layout.BNSD else data[:, :, None]
    if layout is Layout.BNSD:
        check_shape(name, data, "[pages, kv_heads, page_size, channels]", None, heads, None, width)
    elif layout is Layout.BSND:
        check_shape(name, data, "[pages, page_size, kv_heads, channels]", None, None, heads, width)
    else:
        check_shape(name, data, "[pages, strips, page_size, strip_width]", None, None, None, None)
        return _nz_view(name, data, heads, width)
    return data


def leading_channels(name: str, cache: Cache, width: int) -> Array:
    if cache.layout is not Layout.NZ:
        return cache.data[..., :width]
    strip = _strip_width(cache.data)
    if width % strip != 0:
        raise BadArgumentError(name, f"is {width}, which does not end on an NZ strip of {strip} channels")
    return cache.data[:, :, : width // strip]


def integers(name: str, given: Any, meaning: str, count: int | None, like: Array = None) -> Array:
    """Lengths or flags, given as a list or an array. A list joins the graph if `like` is traced."""
    if isinstance(given, (list, tuple)) and is_traced(like):
        given = like.new_tensor(given, dtype=library(like).int64)
    elif isinstance(given, (list, tuple)):
        given = np.array(given) if given else np.zeros(0, np.int32)
    if dtype_of(given) == "bool":
        given = cast(given, "int32")
    check_integers(name, given, meaning, count)
    return given


@dataclass(frozen=True)
class Sequences:
    """A batch as the native calls see it, on the queries' device."""

    kv_lens: Array
    """[B], or [B, G] for per-head caches."""
    cu_seqlens_q: Array | None
    """None if each sequence has one row of q."""
    rows: int | None
    """How many rows of q belong to a sequence, if the host knows."""
    longest: int | None
    """The most keys that a sequence has, if the host knows."""

    def check_table(self, name: str, table: Array, cache: Cache) -> None:
        """A native call on a GPU would cut the lengths to the table's reach, since it cannot read them."""
        reach = table.shape[-1] * cache.data.shape[1 if cache.layout is Layout.BSND else -2]
        if self.longest is not None and self.longest > reach:
            raise BadArgumentError(name, f"is too narrow: it reaches {reach} keys, but a sequence has {self.longest}")


def _check_sequences(lengths: Any, queries: Any, rows: int, q_rows: int) -> None:
    for b in np.flatnonzero((lengths < 0).any(1))[:1]:
        raise BadArgumentError("context_lens", f"is {lengths[b].min()} for sequence {b}, expected 0 or more")
    for b in np.flatnonzero(lengths.any(1) != lengths.all(1))[:1]:
        raise BadArgumentError("context_lens", f"is {lengths[b].tolist()} for sequence {b}: all or none must be 0")
    for b in np.flatnonzero(queries < 0)[:1]:
        raise BadArgumentError("q_lens", f"is {queries[b]} for sequence {b}, expected 0 or more")
    for b in np.flatnonzero(lengths.min(1) < queries)[:1]:
        problem = f"is {lengths[b].min()} for sequence {b}, but must include its {queries[b]} queries"
        raise BadArgumentError("context_lens", problem)
    if rows > q_rows:
        raise BadArgumentError("q", f"has {q_rows} rows, but the sequences that are not empty have {rows} queries")


def compact(
    q: Array, context_lens: Any, q_lens: Any, run_status: Any, heads: int | None, context: Context | None
) -> Sequences:
    """Applies ATB's rule that an empty or idle sequence owns no row of q. `heads` is G for per-head caches.

    Lengths on the host are checked and then sent to the device. Lengths on a GPU stay there.
    """
    lengths = integers("context_lens", context_lens, "[batch]", None, q)
    plain_decode = heads is None and q_lens is None and run_status is None
    readable = on_host(lengths) and not is_traced(lengths)
    if plain_decode and readable and len(lengths) == len(q) and (host := to_numpy(lengths)).min(initial=1) > 0:
        return Sequences(beside(q, "context_lens", lengths), None, len(q), int(host.max(initial=0)))
    batch = len(lengths) // (heads or 1)
    if len(lengths) % (heads or 1) != 0:
        raise BadArgumentError("context_lens", f"has {len(lengths)} entries, expected {heads} for each sequence")
    given = [lengths.reshape(batch, heads or 1)]
    for name, values in (("q_lens", q_lens), ("batch_run_status", run_status)):
        given.append(None if values is None else integers(name, values, "[batch]", batch, q))
    present = [values for values in given if values is not None]
    if on_host(q) and not all(map(on_host, present)):
        raise BadArgumentError("context_lens", "and the other lengths must be on the host, as the queries are")
    checked = all(checks_values(values, context) for values in present)
    lengths, queries, status = (
        None if values is None else to_numpy(values) if checked else beside(q, name, values)
        for name, values in zip(("context_lens", "q_lens", "batch_run_status"), given, strict=True)
    )

    assert lengths is not None
    if status is not None:
        lengths = lengths * (status != 0)[:, None]
    queries = cast(lengths[:, 0] > 0, "int64") * (1 if queries is None else queries)
    rows, longest = (int(queries.sum()), int(lengths.max(initial=0))) if checked else (None, None)
    if rows is not None:
        _check_sequences(lengths, queries, rows, len(q))
    offsets = None
    if not (checked and batch == len(q) and (queries == 1).all()):
        offsets = beside(q, "context_lens", offsets_ending_at(queries.cumsum(0)))
    return Sequences(beside(q, "context_lens", lengths if heads else lengths[:, 0]), offsets, rows, longest)
