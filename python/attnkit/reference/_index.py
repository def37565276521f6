"""The indexer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._arrays import last_extent, shape_of
from .._types import Array, KeyStream
from ._arrays import Floats, Integers, to_floats, to_integers
from ._selection import Stream, request_tokens


@dataclass
class ScoredKeys:
    """All that one query sees."""

    request: int
    token: int  # numbered through q's token axes
    positions: Integers
    scores: Floats
    magnitudes: Floats  # the scores if no term were negative, which bound a kernel's error


def scored_keys(
    q: Array, weights: Array, keys: KeyStream, cu_seqlens_q: Array | None = None, q_lens: Array | None = None
) -> Iterator[ScoredKeys]:
    *token_axes, heads, width = shape_of(q)
    queries, w = to_floats(q).reshape(-1, heads, width), to_floats(weights).reshape(-1, heads)
    stream = Stream(keys, tuple(token_axes))
    for request, tokens in enumerate(request_tokens(tuple(token_axes), cu_seqlens_q, q_lens)):
        if len(tokens) == 0:
            continue
        selection = stream.select(request, 0, tokens, np.arange(-len(tokens), 0))
        rows = stream.keys.read(selection.slots, 0)
        for token, visible, (terms,) in zip(tokens, selection.visible, selection.terms, strict=True):
            scores = np.maximum(rows[visible] @ queries[token].T, 0) @ w[token] + terms[visible]
            magnitudes = np.abs(rows[visible]) @ (np.abs(w[token]) @ np.abs(queries[token])) + np.abs(terms[visible])
            yield ScoredKeys(request, token, selection.key_positions[visible], scores, magnitudes)


def index_topk(
    q: Array,
    weights: Array,
    keys: KeyStream,
    top_k: int | None = None,
    *,
    cu_seqlens_q: Array | None = None,
    q_lens: Array | None = None,
    slots_in: KeyStream | None = None,
    out: Array | None = None,
    return_scores: bool = False,
    **_: Any,
) -> Any:
    """A stable sort of all the scores. The indices are int64."""
    token_axes, count = shape_of(q)[:-2], last_extent(out) if top_k is None else top_k
    indices = np.full((int(np.prod(token_axes)), count), -1)
    scores = np.full(indices.shape, -np.inf)
    target = slots_in and Stream(replace(slots_in, indices=None, causal=False, window=(-1, -1)), token_axes)
    for seen in scored_keys(q, weights, keys, cu_seqlens_q, q_lens):
        best = np.sort(np.argsort(-seen.scores, kind="stable")[:count])
        listed = seen.positions[best]
        if target:
            slots = np.append(target.select(seen.request, 0, np.array([seen.token]), np.array([-1])).slots, -1)
            listed = slots[np.minimum(listed, len(slots) - 1)]
        indices[seen.token, : len(best)], scores[seen.token, : len(best)] = listed, seen.scores[best]
    indices, scores = indices.reshape(*token_axes, count), scores.reshape(*token_axes, count)
    return (indices, scores) if return_scores else indices


def index_error(seen: ScoredKeys, indices: Array, scores: Array | None = None, rounding: float = 2.0**-21) -> float:
    """How far a query's list of positions is from one that float32 sums could give, as a multiple of their error."""
    given = to_integers(indices)
    listed = given[: len(seen.positions)]
    chosen = np.isin(seen.positions, listed)
    if not np.array_equal(seen.positions[chosen], listed) or (given[len(listed) :] != -1).any():
        return np.inf
    allowed = rounding * seen.magnitudes + np.finfo(np.float32).tiny
    errors = [0.0]
    if chosen.any() and not chosen.all():
        worst_in = np.where(chosen, seen.scores + allowed, np.inf).argmin()
        best_out = np.where(chosen, -np.inf, seen.scores - allowed).argmax()
        errors.append((seen.scores[best_out] - seen.scores[worst_in]) / (allowed[best_out] + allowed[worst_in]))
    if scores is not None:
        found = to_floats(scores)
        errors += list(np.abs(found[: len(listed)] - seen.scores[chosen]) / allowed[chosen])
        errors.append(0 if (found[len(listed) :] == -np.inf).all() else np.inf)
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))
