"""Rotations and the compressor."""

from typing import Any

import numpy as np

from .._arrays import last_extent, shape_of
from .._types import Array, Compressor, KeyStream, Pairing
from ._arrays import Floats, to_floats, to_integers, to_numpy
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
