"""The indexer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._arrays import last_extent, shape_of
from .._types import Array, Cache, Format, KeyStream
from ._arrays import Floats, Integers, to_floats, to_integers
from ._packed import float4_values, mxfp4_groups
from ._selection import Stream, request_tokens


@dataclass
class ScoredKeys:
    """All that one list is chosen from."""

    request: int
    token: int  # numbered through q's token axes
    positions: Integers  # or blocks
    scores: Floats
    magnitudes: Floats  # the scores if no term were negative, which bound a kernel's error
    head: int = 0  # if each has a list
    kept: int = 0  # this many at the end are always listed

    def in_blocks(self, size: int, newest: int | None) -> "ScoredKeys":
        blocks, firsts = np.unique(self.positions // size, return_index=True)
        scores, magnitudes = (np.fmax.reduceat(x, firsts) for x in (self.scores, self.magnitudes))
        kept = min(int(size > 1) if newest is None or newest < 0 else newest, len(blocks))
        scores[len(blocks) - kept :] = np.inf
        return replace(self, positions=blocks, scores=scores, magnitudes=magnitudes, kept=kept)

    def best(self, count: int) -> Integers:
        """Their places, in order."""
        free = len(self.scores) - self.kept
        order = np.append(np.arange(free, len(self.scores)), np.argsort(-self.scores[:free], kind="stable"))
        return np.sort(order[:count])


def as_mxfp4(x: Floats) -> Floats:
    codes, exponents = mxfp4_groups(x.astype(np.float32).reshape(*x.shape[:-1], x.shape[-1] // 32, 32))
    scales = np.where(exponents == 255, np.nan, np.exp2(exponents.astype(np.float64) - 127))
    return np.asarray(float4_values(codes) * scales[..., None]).reshape(x.shape)


def scored_keys(
    q: Array, weights: Array | None, keys: KeyStream, cu_seqlens_q: Array | None = None, q_lens: Array | None = None
) -> Iterator[ScoredKeys]:
    *token_axes, heads, width = shape_of(q)
    queries = to_floats(q).reshape(-1, heads, width)
    if isinstance(keys.cache, Cache) and keys.cache.format is Format.MXFP4_INDEXER:
        queries = as_mxfp4(queries)
    w = None if weights is None else to_floats(weights).reshape(-1, heads)
    stream = Stream(keys, tuple(token_axes))
    for request, tokens in enumerate(request_tokens(tuple(token_axes), cu_seqlens_q, q_lens)):
        from_end = np.arange(-len(tokens), 0)
        together = len(tokens) if keys.indices is None else 1
        for first in range(0, len(tokens), max(together, 1)):
            some = slice(first, first + together)
            selection = stream.select(request, 0, tokens[some], from_end[some])
            positions, once = np.unique(selection.key_positions, return_index=True)
            rows = stream.keys.read(selection.slots[once], 0)
            seen_by_each = zip(tokens[some], selection.visible[:, once], selection.terms[:, 0, once], strict=True)
            for token, visible, terms in seen_by_each:
                u, z = queries[token], rows[visible]
                dots, bounds = u @ z.T, np.abs(u) @ np.abs(z.T)
                if w is not None:
                    dots, bounds = w[token, None] @ np.maximum(dots, 0), np.abs(w[token, None]) @ bounds
                for head, (scores, bound) in enumerate(zip(dots + terms[visible], bounds, strict=True)):
                    yield ScoredKeys(request, token, positions[visible], scores, bound + np.abs(terms[visible]), head)


def index_topk(
    q: Array,
    weights: Array | None,
    keys: KeyStream,
    top_k: int | None = None,
    *,
    cu_seqlens_q: Array | None = None,
    q_lens: Array | None = None,
    block_size: int = 1,
    newest_blocks: int | None = None,
    top_rows: int | None = None,
    slots_in: KeyStream | None = None,
    out: Array | None = None,
    rows: Array | None = None,
    return_scores: bool = False,
    **_: Any,
) -> Any:
    """A stable sort of all the scores. The indices are int64."""
    token_axes, lists = shape_of(q)[:-2], shape_of(q)[-2:-1] if weights is None else ()
    rows_asked = top_rows is not None or rows is not None
    count = last_extent(out) if top_k is None else top_k
    row_count = top_rows or (0 if rows is None else last_extent(rows))
    indices, best_rows = (np.full((int(np.prod(token_axes)), *(lists or (1,)), n), -1) for n in (count, row_count))
    scores = np.full(indices.shape, -np.inf)
    target = slots_in and Stream(replace(slots_in, indices=None, causal=False, window=(-1, -1)), token_axes)

    def placed(seen: ScoredKeys, positions: Integers) -> Integers:
        if not target:
            return positions
        slots = np.append(target.select(seen.request, 0, np.array([seen.token]), np.array([-1])).slots, -1)
        return np.asarray(slots[np.minimum(positions, len(slots) - 1)])

    for seen in scored_keys(q, weights, keys, cu_seqlens_q, q_lens):
        blocks = seen.in_blocks(block_size, newest_blocks)
        listed = blocks.positions[best := blocks.best(count)]
        indices[seen.token, seen.head, : len(best)] = placed(seen, listed) if block_size == 1 else listed
        scores[seen.token, seen.head, : len(best)] = blocks.scores[best]
        best = seen.best(row_count)
        best_rows[seen.token, seen.head, : len(best)] = placed(seen, seen.positions[best])
    asked = [indices, *[scores] * return_scores, *[best_rows] * rows_asked]
    results = tuple(x.reshape(*token_axes, *lists, x.shape[-1]) for x in asked)
    return results if len(results) > 1 else results[0]


def index_error(seen: ScoredKeys, indices: Array, scores: Array | None = None, rounding: float = 2.0**-21) -> float:
    """How far a query's list of positions is from one that float32 sums could give, as a multiple of their error."""
    given = to_integers(indices)
    listed = given[: len(seen.positions)]
    chosen = np.isin(seen.positions, listed)
    if not np.array_equal(seen.positions[chosen], listed) or (given[len(listed) :] != -1).any():
        return np.inf
    free = np.arange(len(chosen)) < len(chosen) - seen.kept
    if len(given) > 0 and not chosen[~free].all():
        return np.inf
    allowed = rounding * seen.magnitudes + np.finfo(np.float32).tiny
    errors = [0.0]
    if chosen[free].any() and not chosen.all():
        worst_in = np.where(chosen, seen.scores + allowed, np.inf).argmin()
        best_out = np.where(chosen, -np.inf, seen.scores - allowed).argmax()
        errors.append((seen.scores[best_out] - seen.scores[worst_in]) / (allowed[best_out] + allowed[worst_in]))
    if scores is not None:
        found = to_floats(scores)
        ranked = chosen & free
        errors += list(np.abs(found[: ranked.sum()] - seen.scores[ranked]) / allowed[ranked])
        errors.append(0 if (found[ranked.sum() : len(listed)] == np.inf).all() else np.inf)
        errors.append(0 if (found[len(listed) :] == -np.inf).all() else np.inf)
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))
