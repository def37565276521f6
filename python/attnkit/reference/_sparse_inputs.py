"""Rotations and the compressor."""

from typing import Any

import numpy as np

from .._arrays import last_extent, shape_of
from .._types import Array, Compressor, KeyStream, Pairing
from ._arrays import Floats, to_floats, to_integers, to_numpy
from ._caches import Rows
from ._selection import request_tokens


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


def pooled_rows(values: Floats, gates: Floats, compressor: Compressor, ratio: int, width: int) -> Floats:
    """The unturned rows of the whole groups among some tokens."""
    count, channels = len(values) // ratio, values.shape[1]
    a = values[: count * ratio].reshape(count, ratio, channels)
    g = gates[: count * ratio].reshape(count, ratio, channels)
    if compressor.position_bias is not None:
        g = g + to_floats(compressor.position_bias)
    if channels > width:

        def overlap(x: Floats, before_first: float) -> Floats:
            earlier = np.concatenate([np.full((1, ratio, width), before_first), x[..., :width]])[:count]
            return np.concatenate([earlier, x[..., width:]], axis=1)

        a, g = overlap(a, 0), overlap(g, -np.inf)
    weights = np.exp(g - g.max(axis=1, keepdims=True))
    rows = (weights * a).sum(axis=1) / weights.sum(axis=1)
    if compressor.gain is not None:
        rows = to_floats(compressor.gain) * rows / np.sqrt((rows**2).mean(axis=1, keepdims=True) + compressor.epsilon)
    return np.asarray(rows)


def finished_rows(pooled: Floats, compressor: Compressor, positions: Array) -> Floats:
    """What is stored of rows whose groups start at `positions`."""
    if compressor.cos is not None:
        tables = compressor.cos, compressor.sin
        pooled = rope(pooled, *tables, positions, pairing=compressor.pairing, leading=compressor.leading)
    return hadamard(pooled) if compressor.hadamard else pooled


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
    state_table: Array | None = None,
    return_latents: bool = False,
    **_: Any,
) -> Any:
    """The rows [rows, D] that the call would store, request by request, and perhaps `latents`. It writes nothing."""
    ratio, channels = stream.ratio, last_extent(values)
    width = Rows(stream.cache, ragged=stream.cu_seqlens_kv is not None).width
    fresh = np.concatenate([to_floats(values), to_floats(gates)], axis=-1).reshape(-1, 2 * channels)
    lengths = np.diff(to_integers(stream.cu_seqlens_kv)) if stream.kv_lens is None else to_integers(stream.kv_lens)
    ends = lengths * ratio + (0 if stream.residual is None else to_integers(stream.residual))
    slots = np.arange(len(ends)) if state_slots is None else to_integers(state_slots)
    kept = to_numpy(state)
    results, latents = [np.zeros((0, width))], np.zeros((len(fresh), width))
    for b, tokens in enumerate(request_tokens(shape_of(values)[:-1], cu_seqlens_q, q_lens)):
        start = ends[b] - len(tokens)
        rows = np.arange(start // ratio, ends[b] // ratio)
        if slots[b] < 0 or len(rows) == 0:
            continue
        first_row = max(rows[0] - (channels > width), 0)
        columns, offsets = np.divmod(np.arange(first_row * ratio, start), kept.shape[1])
        pages = slots[b] if state_table is None else to_integers(state_table)[b, columns]
        history = np.vstack([to_floats(kept[pages, offsets]), fresh[tokens]])
        pooled = pooled_rows(history[:, :channels], history[:, channels:], compressor, ratio, width)[-len(rows) :]
        latents[np.asarray(tokens)[(rows + 1) * ratio - 1 - start]] = pooled
        results.append(finished_rows(pooled, compressor, rows * ratio))
    return (
        (np.vstack(results), latents.reshape(*shape_of(values)[:-1], width)) if return_latents else np.vstack(results)
    )
