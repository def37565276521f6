"""FlashAttention's rotary embeddings. `cos` and `sin` [positions, R / 2] turn a head's first R channels."""

from typing import Any

from ...._arrays import dtype_of, shape_of
from ...._types import Array, Context
from ..._translate import (
    BadArgumentError,
    arange,
    called_as,
    cast,
    check_device,
    check_integers,
    check_shape,
    check_stream,
    integer,
    integer_within,
    is_scalar,
    owners,
)
from .._options import BATCHED, rotation

__all__ = [
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
]

_NAMES = {"positions": "seqlen_offsets", "out": "x"}


def _check_shifts(x: Array, shifts: Array, batch: int) -> None:
    check_integers("seqlen_offsets", shifts, "[batch]", batch)
    check_device("seqlen_offsets", shifts, "x", x)


def _batched_positions(x: Array, cos: Array, shifts: Any) -> Array:
    batch, tokens, _, _ = check_shape("x", x, BATCHED, None, None, None, None)
    if not is_scalar(shifts):
        _check_shifts(x, shifts, batch)
        return shifts[:, None] + arange(x, tokens)
    shift, rows = integer("seqlen_offsets", shifts), check_shape("cos", cos, "[positions, pairs]", None, None)[0]
    if not 0 <= shift <= rows - tokens:
        raise BadArgumentError("seqlen_offsets", f"is {shift} before {tokens} tokens, but cos has {rows} positions")
    return shift + arange(x, tokens)[None]


def _packed_positions(x: Array, offsets: Array, shifts: Any) -> Array:
    tokens = check_shape("x", x, "[tokens, heads, channels]", None, None, None)[0]
    (entries,) = check_integers("cu_seqlens", offsets, "[batch + 1]", None)
    if entries < (2 if tokens > 0 else 1):
        raise BadArgumentError("cu_seqlens", f"has {entries} entries, expected one more than there are sequences")
    check_device("cu_seqlens", offsets, "x", x)
    requests, places = owners(offsets, tokens)
    if is_scalar(shifts):
        return places + integer("seqlen_offsets", shifts)
    _check_shifts(x, shifts, entries - 1)
    return places + shifts[requests]


def apply_rotary_emb(
    x: Array,
    cos: Array,
    sin: Array,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Array | int = 0,
    cu_seqlens: Array | None = None,
    max_seqlen: int | None = None,
    *,
    context: Context | None = None,
) -> Array:
    """Rotates x [B, S, H, D] or, with `cu_seqlens`, [T, H, D]. Sequence b starts at position `seqlen_offsets[b]`."""
    with called_as("apply_rotary_emb", _NAMES):
        check_stream(x, context)
        if cu_seqlens is None:
            positions = _batched_positions(x, cos, seqlen_offsets)
        else:
            positions = _packed_positions(x, cu_seqlens, seqlen_offsets)
        return rotation(cos, sin, interleaved, context)(x, positions=positions, out=x if inplace else None)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_torch(
    x: Array, cos: Array, sin: Array, interleaved: bool = False, *, context: Context | None = None
) -> Array:
    """Rotates x [B, S, H, D] by angles that are already looked up, [S, R / 2] or [B, S, R / 2]. Types are promoted."""
    with called_as("apply_rotary_emb_torch", {}):
        check_stream(x, context)
        if len(shape_of(x)) < 3:
            check_shape("x", x, BATCHED, None, None, None, None)
        if len(shape_of(x)) == 4 and len(shape_of(cos)) == len(shape_of(sin)) == 2:
            cos, sin = cos[None], sin[None]
        return rotation(cos, sin, interleaved, context)(x if dtype_of(x) == dtype_of(cos) else cast(x, "float32"))


def apply_rotary_emb_qkv_(
    qkv: Array,
    cos: Array,
    sin: Array,
    cos_k: Array | None = None,
    sin_k: Array | None = None,
    interleaved: bool = False,
    seqlen_offsets: Array | int = 0,
    num_heads_q: int | None = None,
    *,
    context: Context | None = None,
) -> Array:
    """Rotates the queries and keys of qkv [B, S, 3, H, D] or, with `num_heads_q`, [B, S, H + 2 * G, D] in place."""
    name, names = "apply_rotary_emb_qkv_", {"x": "qkv"}
    with called_as(name, names):
        if len(shape_of(qkv)) == 4:
            heads = integer_within("num_heads_q", num_heads_q, 0, qkv.shape[2])
            kv_heads = (qkv.shape[2] - heads) // 2
            if heads + 2 * kv_heads != qkv.shape[2]:
                raise BadArgumentError("num_heads_q", f"is {heads}, which leaves an odd number of {qkv.shape[2]} heads")
            q, k = qkv[:, :, :heads], qkv[:, :, heads : heads + kv_heads]
        else:
            check_shape("qkv", qkv, "[batch, tokens, 3, heads, channels]", None, None, 3, None, None)
            q, k = qkv[:, :, 0], qkv[:, :, 1]
        # The queries change only once the keys' own tables have been accepted too.
        rotated = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets, context=context)
    own = {"cos": "cos" if cos_k is None else "cos_k", "sin": "sin" if sin_k is None else "sin_k"}
    with called_as(name, names | own):
        tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
        apply_rotary_emb(k, *tables, interleaved, True, seqlen_offsets, context=context)
    q[...] = rotated
    return qkv


def apply_rotary_emb_kv_(
    kv: Array,
    cos: Array,
    sin: Array,
    interleaved: bool = False,
    seqlen_offsets: Array | int = 0,
    *,
    context: Context | None = None,
) -> Array:
    """Rotates the keys of kv [B, S, 2, G, D] in place."""
    with called_as("apply_rotary_emb_kv_", {"x": "kv"}):
        check_shape("kv", kv, "[batch, tokens, 2, kv_heads, channels]", None, None, 2, None, None)
        apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets, context=context)
    return kv
