"""FlashAttention 2's attention calls, under the module name that they have there."""

from functools import partial
from typing import Any

from ..._attention import attention, paged_attention
from ..._types import Array, Context
from .._translate import called_as, check_integers, check_shape, check_stream, refuse_dropout
from ._kvcache import flash_attn_with_kvcache
from ._options import BATCHED, NAMES, attend, score_options

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_VARLEN_NAMES = NAMES | {"k_cache": "k", "v_cache": "v", "cu_seqlens_kv": "cu_seqlens_k", "kv_lens": "cu_seqlens_k"}
_KV_NAMES, _QKV_NAMES = dict.fromkeys("kv", "kv"), dict.fromkeys("qkv", "qkv")


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    context: Context | None = None,
) -> Any:
    """Attention of q [B, Sq, H, D] over k and v [B, S, G, D].

    With `return_attn_probs` the result is `(out, lse, None)`, where lse is [B, H, Sq].
    """
    with called_as("flash_attn_func", NAMES):
        refuse_dropout(dropout_p)
        check_shape("q", q, BATCHED, None, None, None, None)
        check_stream(q, context)
        options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
        out, lse = attend(partial(attention, k=k, v=v, context=context, **options), q, return_attn_probs)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
    *,
    context: Context | None = None,
) -> Any:
    """Attention of packed q [T, H, D] over ragged k and v [rows, G, D] or, with `block_table`, pages [N, P, G, D].

    With `return_attn_probs` the result is `(out, lse, None)`, where lse is [H, T]. The two maxima are not needed.
    """
    with called_as("flash_attn_varlen_func", _VARLEN_NAMES):
        refuse_dropout(dropout_p)
        check_shape("q", q, "[tokens, heads, channels]", None, None, None)
        check_stream(q, context)
        (entries,) = check_integers("cu_seqlens_q", cu_seqlens_q, "[batch + 1]", None)
        check_integers("cu_seqlens_k", cu_seqlens_k, "[batch + 1]", entries)
        if block_table is None:
            operator = partial(attention, k=k, v=v, cu_seqlens_kv=cu_seqlens_k)
        else:
            lengths = cu_seqlens_k[1:] - cu_seqlens_k[:-1]
            operator = partial(paged_attention, k_cache=k, v_cache=v, page_table=block_table, kv_lens=lengths)
        options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
        operator = partial(operator, cu_seqlens_q=cu_seqlens_q, context=context, **options)
        out, lse = attend(operator, q, return_attn_probs)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    context: Context | None = None,
) -> Any:
    """`flash_attn_func` on qkv [B, S, 3, H, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    with called_as("flash_attn_qkvpacked_func", _QKV_NAMES):
        check_shape("qkv", qkv, "[batch, tokens, 3, heads, channels]", None, None, 3, None, None)
        return flash_attn_func(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], *options, context=context)


def flash_attn_kvpacked_func(
    q: Array,
    kv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    context: Context | None = None,
) -> Any:
    """`flash_attn_func` on kv [B, S, 2, G, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    with called_as("flash_attn_kvpacked_func", _KV_NAMES):
        check_shape("kv", kv, "[batch, tokens, 2, kv_heads, channels]", None, None, 2, None, None)
        return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *options, context=context)


def flash_attn_varlen_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    context: Context | None = None,
) -> Any:
    """`flash_attn_varlen_func` on qkv [T, 3, H, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    names = _QKV_NAMES | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), "cu_seqlens")
    with called_as("flash_attn_varlen_qkvpacked_func", names):
        check_shape("qkv", qkv, "[tokens, 3, heads, channels]", None, 3, None, None)
        q, k, v = qkv[:, 0], qkv[:, 1], qkv[:, 2]
        return flash_attn_varlen_func(
            q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, context=context
        )


def flash_attn_varlen_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    context: Context | None = None,
) -> Any:
    """`flash_attn_varlen_func` on kv [rows, 2, G, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    with called_as("flash_attn_varlen_kvpacked_func", _KV_NAMES):
        check_shape("kv", kv, "[rows, 2, kv_heads, channels]", None, 2, None, None)
        return flash_attn_varlen_func(
            q, kv[:, 0], kv[:, 1], cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, context=context
        )
