"""ATB's `unpad` and `pad`, and MindIE-SD's laser attention."""

import numpy as np

from ... import _preprocess
from ..._arrays import empty
from ..._attention import attention
from ..._types import Array, Context
from .._translate import (
    BadArgumentError,
    arange,
    called_as,
    cast,
    check_integers,
    check_shape,
    check_stream,
    check_type,
    checks_values,
    integer,
    to_numpy,
)
from ._inputs import unless_empty

_NO_PADDED_KEYS = 2**31 - 1


def unpad(
    input_ids: Array,
    cum_offsets_now: Array | None,
    token_num: Array | None,
    seq_len: Array,
    *,
    context: Context | None = None,
) -> tuple[Array, Array, Array]:
    """Returns (x_remove_padding [1, B * M], cum_offsets_out [B, 1], padding_offset [1, B * M]), with tails of zeros.

    `seq_len` decides everything. `cum_offsets_now` and `token_num` may be None, and must otherwise agree with it.
    """
    with called_as("unpad", {"padded": "input_ids", "lens": "seq_len"}):
        batch, places = check_shape("input_ids", input_ids, "[batch, places]", None, None)
        check_integers("seq_len", seq_len, "[batch, 1]", batch, 1)
        check_stream(input_ids, context)
        cum_offsets_now, token_num = unless_empty(cum_offsets_now), unless_empty(token_num)
        if cum_offsets_now is not None:
            check_integers("cum_offsets_now", cum_offsets_now, "[batch, 1]", batch, 1)
        if token_num is not None:
            check_integers("token_num", token_num, "[1, 1]", 1, 1)
        packed, offsets = empty("", input_ids, (1, batch * places)), empty("", input_ids, (1, batch * places), "int32")
        starts = empty("", input_ids, (batch + 1,), "int32")
        _preprocess.unpad(
            input_ids, seq_len[:, 0], out=packed[0], cu_seqlens=starts, padding_offsets=offsets[0], context=context
        )
        padding = cast(arange(starts, batch + 1) * places - starts, "int32")
        if checks_values(seq_len, context):
            for name, given, derived in (
                ("cum_offsets_now", cum_offsets_now, padding[1:]),
                ("token_num", token_num, starts[-1:]),
            ):
                if given is not None:
                    got, wanted = to_numpy(given)[:, 0], to_numpy(derived)
                    for i in np.flatnonzero(got != wanted)[:1]:
                        raise BadArgumentError(name, f"has {got[i]} at index {i}, but seq_len makes it {wanted[i]}")
    return packed, padding[:-1, None], offsets


def pad(
    tmp_out: Array, padding_offset: Array, seq_len: Array, input_ids: Array, *, context: Context | None = None
) -> Array:
    """Each sequence's last row of `tmp_out` [n, E]. `padding_offset` and `input_ids` give only their shapes."""
    with called_as("pad", {"packed": "tmp_out", "lens": "seq_len"}):
        check_shape("tmp_out", tmp_out, "[tokens, channels]", None, None)
        check_stream(tmp_out, context)
        check_shape("padding_offset", padding_offset, "[1, tokens]", 1, None)
        batch, places = check_shape("input_ids", input_ids, "[batch, places]", None, None)
        check_integers("seq_len", seq_len, "[batch, 1]", batch, 1)
        if checks_values(seq_len, context) and (longest := to_numpy(seq_len).max(initial=0)) > places:
            raise BadArgumentError("seq_len", f"has a length of {longest}, but input_ids has {places} places")
        return _preprocess.last_tokens(tmp_out, seq_len[:, 0], context=context)


def la_preprocess(
    query: Array, key: Array, value: Array, align_len: int = 256, *, context: Context | None = None
) -> tuple[Array, Array, Array]:
    """[B, S, N, D] to float16 [B, N, S', D], with S' a multiple of `align_len`."""
    with called_as("la_preprocess", {"q": "query", "k": "key", "v": "value", "align": "align_len"}):
        check_stream(query, context)
        return _preprocess.la_preprocess(query, key, value, align=integer("align_len", align_len), context=context)


def la(
    query: Array,
    key: Array,
    value: Array,
    atten_mask: None = None,
    alibi_mask: None = None,
    drop_mask: None = None,
    scale_value: float = 1.0,
    head_num: int = 2,
    input_layout: str = "BNSD",
    keep_prob: float = 1.0,
    pre_tokens: int = _NO_PADDED_KEYS,
    next_tokens: int = 1,
    is_highPrecision: bool = True,
    *,
    context: Context | None = None,
) -> tuple[Array, Array]:
    """Non-causal attention on float16 [B, N, S, D]. Returns float32 (LSE [B, N, Sq], output [B, N, Sq, D]).

    `pre_tokens` is no window: it counts the padded keys at the end. The heads are counted from the tensors, and sums
    are always float32, so `head_num`, `next_tokens` and `is_highPrecision` have no effect.
    """
    with called_as("la", {"q": "query", "k": "key", "v": "value", "scale": "scale_value"}):
        for name, mask in (("atten_mask", atten_mask), ("alibi_mask", alibi_mask), ("drop_mask", drop_mask)):
            if unless_empty(mask) is not None:
                raise BadArgumentError(name, "is given, but laser attention takes no masks: use attnkit.attention")
        if input_layout != "BNSD":
            raise BadArgumentError("input_layout", f"is {input_layout!r}, expected 'BNSD'")
        if keep_prob != 1:
            raise BadArgumentError("keep_prob", f"is {keep_prob}, but there is no dropout")
        meaning = "[batch, heads, tokens, channels]"
        batch, heads, tokens, width = check_shape("query", query, meaning, None, None, None, None)
        check_stream(query, context)
        check_type("query", query, "float16")
        _, kv_heads, keys, _ = check_shape("key", key, meaning, batch, None, None, width)
        value_width = check_shape("value", value, meaning, batch, kv_heads, keys, None)[3]
        if (pre_tokens := integer("pre_tokens", pre_tokens)) != _NO_PADDED_KEYS:
            if not 0 <= pre_tokens <= keys:
                raise BadArgumentError("pre_tokens", f"is {pre_tokens!r}, expected a count of padded keys: 0 to {keys}")
            keys -= pre_tokens
        out = empty("la", query, (batch, heads, tokens, value_width), "float32")
        lse = empty("la", query, (batch, heads, tokens), "float32")
        q, k, v = (each.swapaxes(1, 2) for each in (query, key[:, :, :keys], value[:, :, :keys]))
        attention(q, k, v, scale=scale_value, out=out.swapaxes(1, 2), lse=lse.swapaxes(1, 2), context=context)
    return lse, out
