"""FlashMLA's calls, dense and sparse. Each also takes `context=`. docs/migrating.md lists the differences."""

from collections.abc import Callable, Hashable
from typing import Any

from .._arrays import empty, is_traced, last_extent, shape_of
from .._attention import mla_attention, sparse_mla_attention
from .._calls import make_plan
from .._types import Array, Cache, Context, Format, IndexMode, KeyStream
from ._translate import BadArgumentError, called_as, check_shape, head_major_lse, mark_empty_rows_positive

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_FORMATS = {656: Format.FP8_V32, 584: Format.FP8_V4}
_KVCACHE_NAMES = {
    "cache": "k_cache",
    "page_table": "block_table",
    "kv_lens": "cache_seqlens",
    "scale": "softmax_scale",
    "sinks": "attn_sink",
    "plan": "tile_scheduler_metadata",
    "kv.cache": "k_cache",
    "kv.indices": "indices",
    "kv.index_lens": "topk_length",
    "extra.cache": "extra_k_cache",
    "extra.indices": "extra_indices_in_kvcache",
    "extra.index_lens": "extra_topk_length",
}
_PREFILL_NAMES = {
    "scale": "sm_scale",
    "sinks": "attn_sink",
    "kv.cache": "kv",
    "kv.indices": "indices",
    "kv.index_lens": "topk_length",
}


class FlashMLASchedMeta:
    """The plans of one step. The first call that is given it plans, and later ones with the same shapes reuse that.

    Like FlashMLA's, it is good only while `cache_seqlens` and the top-k lengths keep their values.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, Array] = {}


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """A fresh `(tile_scheduler_metadata, num_splits)`. The arguments of older versions are accepted and not needed."""
    return FlashMLASchedMeta(), None


def _check_value_width(name: str, width: int, q: Array) -> None:
    if not 1 <= width <= last_extent(q):
        raise BadArgumentError(name, f"is {width}, expected 1 to the {last_extent(q)} channels of q")


def _cache(name: str, data: Array, is_fp8: bool) -> Cache:
    row = check_shape(name, data, "[pages, page_size, kv_heads, channels]", None, None, None, None)[3]
    if not is_fp8:
        if row in _FORMATS:
            raise BadArgumentError("is_fp8_kvcache", f"is False, but {name} has packed rows of {row} bytes")
        return Cache(data)
    if row not in _FORMATS:
        raise BadArgumentError(name, f"has rows of {row} bytes, but an FP8 cache has 656 (V3.2) or 584 (V4)")
    return Cache(data, format=_FORMATS[row])


def _stream(prefix: str, q: Array, data: Array, is_fp8: bool, indices: Array, lengths: Array | None) -> KeyStream:
    batch, queries = shape_of(q)[:2]
    check_shape(f"{prefix}.indices", indices, "[batch, tokens, topk]", batch, queries, None)
    if lengths is not None:
        check_shape(f"{prefix}.index_lens", lengths, "[batch]", batch)
        lengths = lengths[:, None]
    cache = _cache(f"{prefix}.cache", data, is_fp8)
    return KeyStream(cache, indices=indices, index_lens=lengths, index_mode=IndexMode.PHYSICAL)


def flash_mla_with_kvcache(
    q: Array,
    k_cache: Array,
    block_table: Array | None,
    cache_seqlens: Array | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | None,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Array | None = None,
    attn_sink: Array | None = None,
    extra_k_cache: Array | None = None,
    extra_indices_in_kvcache: Array | None = None,
    topk_length: Array | None = None,
    extra_topk_length: Array | None = None,
    *,
    context: Context | None = None,
) -> tuple[Array, Array]:
    """MLA of q [B, Sq, H, D] over `k_cache` [N, P, 1, D]: out [B, Sq, H, head_dim_v] and lse [B, H, Sq].

    With `indices` [B, Sq, K] a query attends to those slots of the cache, and to those of `extra_k_cache` that
    `extra_indices_in_kvcache` lists. `attn_sink` scales the output and is no part of the LSE.
    """
    with called_as("flash_mla_with_kvcache", _KVCACHE_NAMES):
        shape = check_shape("q", q, "[batch, tokens, heads, channels]", None, None, None, None)
        _check_value_width("head_dim_v", head_dim_v, q)
        if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta | None):
            kind = type(tile_scheduler_metadata).__name__
            raise BadArgumentError("tile_scheduler_metadata", f"is a {kind}, expected what get_mla_metadata returns")
        out = empty("", q, (*shape[:3], head_dim_v))
        lse, token_major = head_major_lse(q)
        scale = shape[3] ** -0.5 if softmax_scale is None else softmax_scale
        arguments: dict[str, Any] = {"scale": scale, "out": out, "lse": token_major, "context": context}
        extras = {
            "extra_k_cache": extra_k_cache,
            "extra_indices_in_kvcache": extra_indices_in_kvcache,
            "extra_topk_length": extra_topk_length,
        }

        operator: Callable[..., Any]
        if indices is None:
            for name, given in (extras | {"attn_sink": attn_sink, "topk_length": topk_length}).items():
                if given is not None:
                    raise BadArgumentError(name, "needs indices")
            operator = mla_attention
            cache = _cache("k_cache", k_cache, is_fp8_kvcache)
            arguments.update(cache=cache, page_table=block_table, kv_lens=cache_seqlens, causal=causal)
        else:
            if causal:
                raise BadArgumentError("causal", "cannot be combined with indices, which name slots, not positions")
            operator = sparse_mla_attention
            kv = _stream("kv", q, k_cache, is_fp8_kvcache, indices, topk_length)
            arguments.update(kv=kv, sinks=attn_sink, lse_counts_sink=False)
            if any(given is not None for given in extras.values()):
                arguments["extra"] = _stream(
                    "extra", q, extra_k_cache, is_fp8_kvcache, extra_indices_in_kvcache, extra_topk_length
                )

        # A graph cannot keep plans in a Python object, and a call without one plans for itself.
        if tile_scheduler_metadata is not None and not is_traced(q):
            plans = tile_scheduler_metadata._plans
            shapes = map(shape_of, (indices, extra_indices_in_kvcache, topk_length, extra_topk_length))
            kind_of_call = (shape, k_cache.shape[2], head_dim_v, causal, *shapes, context and context.kernel_set)
            if kind_of_call not in plans:
                plans[kind_of_call] = make_plan(operator, q, **arguments)
            arguments["plan"] = plans[kind_of_call]
        operator(q, **arguments)
    return out, mark_empty_rows_positive(lse)


def flash_mla_sparse_fwd(
    q: Array,
    kv: Array,
    indices: Array,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Array | None = None,
    topk_length: Array | None = None,
    *,
    context: Context | None = None,
) -> tuple[Array, Array, Array]:
    """Sparse prefill of q [T, H, D] over the rows of `kv` [S, 1, D] that `indices` [T, 1, K] lists.

    Returns out [T, H, d_v], and the largest scaled score and the LSE, both [T, H] and without the sink.
    """
    with called_as("flash_mla_sparse_fwd", _PREFILL_NAMES):
        tokens, heads, _ = check_shape("q", q, "[tokens, heads, channels]", None, None, None)
        _check_value_width("d_v", d_v, q)
        check_shape("kv", kv, "[rows, kv_heads, channels]", None, 1, None)
        check_shape("indices", indices, "[tokens, kv_heads, topk]", tokens, 1, None)
        if topk_length is not None:
            check_shape("topk_length", topk_length, "[tokens]", tokens)
        max_logits = empty("", q, (tokens, heads), "float32")
        out, lse = sparse_mla_attention(
            q,
            KeyStream(kv[None], indices=indices[:, 0], index_lens=topk_length, index_mode=IndexMode.PHYSICAL),
            value_width=d_v,
            scale=sm_scale,
            sinks=attn_sink,
            return_lse=True,
            lse_counts_sink=False,
            max_scores=max_logits,
            context=context,
        )
    return out, max_logits, mark_empty_rows_positive(lse)
