"""Rotations, the compressor and the indexer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._arrays import last_extent, shape_of
from .._types import Array, Compressor, KeyStream, Pairing
from ._arrays import Floats, Integers, to_floats, to_integers, to_numpy
from ._selection import Stream, request_tokens


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    pairing: Pairing = Pairing.ADJACENT,
    leading: bool = False,
    inverse: bool = False,
    **_: Any,
) -> Floats:
    """Each pair is a complex number, and is multiplied by cos + i sin."""
    rows = to_floats(x)
    at = ... if positions is None else to_integers(positions)
    turn = to_floats(to_numpy(cos)[at]) + (-1j if inverse else 1j) * to_floats(to_numpy(sin)[at])
    if rows.ndim > turn.ndim:
        turn = turn[..., None, :]
    pairs = turn.shape[-1]
    channels = np.arange(2 * pairs) + (0 if leading else rows.shape[-1] - 2 * pairs)
    real, imaginary = channels.reshape(pairs, 2).T if pairing is Pairing.ADJACENT else channels.reshape(2, pairs)
    turned = (rows[..., real] + 1j * rows[..., imaginary]) * turn
    rows[..., real], rows[..., imaginary] = turned.real, turned.imag
    return rows


def hadamard(x: Array, **_: Any) -> Floats:
    """A product with Sylvester's matrix."""
    matrix = np.ones((1, 1))
    while len(matrix) < last_extent(x):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.asarray(to_floats(x) @ matrix / np.sqrt(len(matrix)))


def compressed_rows(values: Floats, gates: Floats, compressor: Compressor, first_row: int = 0) -> Floats:
    """The rows of the whole groups among a request's tokens, which start with group `first_row`."""
    bias, gain = to_floats(compressor.position_bias), to_floats(compressor.gain)
    (ratio, channels), width = bias.shape, len(gain)
    count = len(values) // ratio
    a = values[: count * ratio].reshape(count, ratio, channels)
    g = gates[: count * ratio].reshape(count, ratio, channels) + bias
    if channels > width:

        def overlap(x: Floats, before_first: float) -> Floats:
            earlier = np.concatenate([np.full((1, ratio, width), before_first), x[..., :width]])[:count]
            return np.concatenate([earlier, x[..., width:]], axis=1)

        a, g = overlap(a, 0), overlap(g, -np.inf)
    weights = np.exp(g - g.max(axis=1, keepdims=True))
    rows = (weights * a).sum(axis=1) / weights.sum(axis=1)
    rows = gain * rows / np.sqrt((rows**2).mean(axis=1, keepdims=True) + compressor.epsilon)
    if compressor.cos is not None:
        rows = rope(rows, compressor.cos, compressor.sin, (first_row + np.arange(count)) * ratio)
    return hadamard(rows) if compressor.hadamard else np.asarray(rows)


def compress_kv(
    values: Array,
    gates: Array,
    compressor: Compressor,
    state: Array,
    stream: KeyStream,
    *,
    cu_seqlens_q: Array | None = None,
    q_lens: Array | None = None,
    state_slots: Array | None = None,
    **_: Any,
) -> Floats:
    """The rows [rows, D] that the call would store, request by request. It changes neither the cache nor the state."""
    ratio, channels = stream.ratio, last_extent(values)
    width = last_extent(compressor.gain)
    fresh = np.concatenate([to_floats(values), to_floats(gates)], axis=-1).reshape(-1, 2 * channels)
    lengths = np.diff(to_integers(stream.cu_seqlens_kv)) if stream.kv_lens is None else to_integers(stream.kv_lens)
    ends = lengths * ratio + (0 if stream.residual is None else to_integers(stream.residual))
    slots = np.arange(len(ends)) if state_slots is None else to_integers(state_slots)
    rings = to_numpy(state)
    results = [np.zeros((0, width))]
    for tokens, end, slot in zip(request_tokens(shape_of(values)[:-1], cu_seqlens_q, q_lens), ends, slots, strict=True):
        if slot < 0:
            continue
        start = end - len(tokens)
        first_row = max(start // ratio - (channels > width), 0)
        kept = to_floats(rings[slot, np.arange(first_row * ratio, start) % rings.shape[1]])
        history = np.vstack([kept, fresh[tokens]])
        rows = compressed_rows(history[:, :channels], history[:, channels:], compressor, first_row)
        results.append(rows[start // ratio - first_row :])
    return np.vstack(results)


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
