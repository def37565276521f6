"""The attention operators. Options that only steer a kernel or name an array to fill are accepted and ignored."""

from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np

from .._attention import AttentionOptions, SparseMlaOptions, latent_width
from .._types import Array, Cache, KeyStream
from ._arrays import to_floats
from ._softmax import Problem, log_sum_exp, normalised


def _stream(cache: Cache | Array, page_table: Array | None, kv_lens: Array | None, options: Any) -> list[KeyStream]:
    names: tuple[str, ...] = ("cu_seqlens_kv", "causal", "window", "q_positions", "key_ranges", "mask")
    names += ("indices", "index_lens", "block_size")
    selection = {name: options[name] for name in names if options.get(name) is not None}
    return [KeyStream(cache, page_table, kv_lens, **selection)]


def _paged(q: Array, k_cache: Array, v_cache: Array, page_table: Array, kv_lens: Array, **options: Any) -> Problem:
    return Problem(q, _stream(k_cache, page_table, kv_lens, options), v_cache, options)


def _unpaged(q: Array, k: Array, v: Array, **options: Any) -> Problem:
    return Problem(q, _stream(k, None, options.get("kv_lens"), options), v, options)


def _mla(q: Array, cache: Array, page_table: Array, kv_lens: Array, **options: Any) -> Problem:
    width = latent_width("mla_attention", q, cache, options.get("value_width"), options.get("out"))
    return Problem(q, _stream(cache, page_table, kv_lens, options), int(width), options)


def _sparse(q: Array, kv: KeyStream, extra: KeyStream | None = None, **options: Any) -> Problem:
    width = latent_width("sparse_mla_attention", q, kv.cache, options.get("value_width"), options.get("out"))
    return Problem(q, [kv] if extra is None else [kv, extra], int(width), options)


PROBLEMS: dict[str, Any] = {
    "paged_attention": _paged,
    "attention": _unpaged,
    "mla_attention": _mla,
    "sparse_mla_attention": _sparse,
}


def paged_attention(
    q: Array,
    k_cache: Cache | Array,
    v_cache: Cache | Array,
    page_table: Array,
    kv_lens: Array,
    **options: Unpack[AttentionOptions],
) -> Any:
    return _paged(q, k_cache, v_cache, page_table, kv_lens, **options).solve()


def attention(
    q: Array,
    k: Cache | Array,
    v: Cache | Array,
    *,
    cu_seqlens_kv: Array | None = None,
    kv_lens: Array | None = None,
    **options: Unpack[AttentionOptions],
) -> Any:
    return _unpaged(q, k, v, cu_seqlens_kv=cu_seqlens_kv, kv_lens=kv_lens, **options).solve()


def mla_attention(
    q: Array,
    cache: Cache | Array,
    page_table: Array,
    kv_lens: Array,
    *,
    value_width: int | None = None,
    **options: Unpack[AttentionOptions],
) -> Any:
    return _mla(q, cache, page_table, kv_lens, value_width=value_width, **options).solve()


def sparse_mla_attention(
    q: Array,
    kv: KeyStream,
    extra: KeyStream | None = None,
    *,
    value_width: int | None = None,
    **options: Unpack[SparseMlaOptions],
) -> Any:
    return _sparse(q, kv, extra, value_width=value_width, **options).solve()


def merge_attention(outs: Iterable[Array], lses: Iterable[Array], *, return_lse: bool = False, **_: Any) -> Any:
    """A part whose LSE is infinite is empty, whatever its out."""
    logs = np.stack([to_floats(lse) for lse in lses])
    logs[np.isinf(logs)] = -np.inf
    parts = np.where(logs[..., None] == -np.inf, 0, np.stack([to_floats(out) for out in outs]))
    lse = log_sum_exp(logs, axis=0)
    out = (normalised(logs, lse)[..., None] * parts).sum(axis=0)
    return (out, lse) if return_lse else out
