"""FlashMLA's calls, dense and sparse. Each also takes `context=`. docs/migrating.md lists the differences."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._arrays import dtype_of, empty, is_traced, last_extent, shape_of, torch_of
from .._attention import attention, mla_attention, sparse_mla_attention
from .._calls import make_plan
from .._types import Array, Cache, Context, Format, IndexMode, KeyStream
from ._translate import (
    BadArgumentError,
    called_as,
    check_integers,
    check_shape,
    check_stream,
    head_major_lse,
    integer_within,
    mark_empty_rows_positive,
    refuse_dropout,
)

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_FORMATS = {format.row_bytes(channels): format for format, channels in ((Format.FP8_V32, 576), (Format.FP8_V4, 512))}
# As FlashMLA has read these sizes since 2026-09-30. Before that they were split, and 528 was also V3.2's without RoPE.
_V41_FORMATS = {format.row_bytes(512): format for format in (Format.FP8_V41, Format.FP4_V41)}
_PACKED = "[tokens, heads, channels]"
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
_VARLEN_NAMES = {"scale": "softmax_scale", "cu_seqlens_q": "cu_seqlens_qo"}


def _stamp(lengths: Array | None) -> Hashable:
    """Changes if a tensor is replaced or written, as far as the host can tell without reading it."""
    if lengths is None or not torch_of(lengths):
        return None
    return lengths.data_ptr(), lengths.stride(), None if lengths.is_inference() else lengths._version


class FlashMLASchedMeta:
    """The plans of one step. The first call that is given it plans, and later ones with the same shapes reuse that.

    Like FlashMLA's, it is good only while `cache_seqlens` and the top-k lengths keep their values. A call plans again
    if it is given other tensors, or if torch has counted a write to them, which it does not in inference mode.
    """

    def __init__(self) -> None:
        # The lengths are kept so that no other tensor gets their address.
        self._plans: dict[Hashable, tuple[Array, list[Hashable], Sequence[Array]]] = {}

    def _plan(self, kind_of_call: Hashable, lengths: Sequence[Array], make: Callable[[], Array]) -> Array:
        stamps = [_stamp(each) for each in lengths]
        if kind_of_call not in self._plans or self._plans[kind_of_call][1] != stamps:
            self._plans[kind_of_call] = make(), stamps, lengths
        return self._plans[kind_of_call][0]


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """A fresh `(tile_scheduler_metadata, num_splits)`. The arguments of older versions are accepted and not needed."""
    return FlashMLASchedMeta(), None


def _data(cache: Cache | Array) -> Array:
    return cache.data if isinstance(cache, Cache) else cache


def _cache(name: str, q: Array, given: Cache | Array, is_fp8: bool | None, v41: Sequence[Format] = ()) -> Cache:
    """`v41` are those of V4.1's formats that FlashMLA tells by their size in this place."""
    if isinstance(given, Cache):
        return given
    row = check_shape(name, given, "[pages, page_size, kv_heads, channels]", None, None, None, None)[3]
    if row in _V41_FORMATS and (is_fp8 or (given.itemsize == 1 and row != last_extent(q))):
        if _V41_FORMATS[row] not in v41:
            problem = (
                f"has rows of {row} bytes, whose format FlashMLA leaves open here: it takes DeepSeek-V4.1's with "
                "indices only, k_cache in FP8 and extra_k_cache in FP8 or FP4. Pass an attnkit.Cache that names it"
            )
            raise BadArgumentError(name, problem)
        if is_fp8 is None or is_fp8:
            return Cache(given, format=_V41_FORMATS[row])
    elif is_fp8:
        if row not in _FORMATS:
            sizes = ", ".join(f"{size} ({format.name})" for size, format in (_FORMATS | _V41_FORMATS).items())
            raise BadArgumentError(name, f"has rows of {row} bytes, but a packed cache has one of {sizes}")
        return Cache(given, format=_FORMATS[row])
    elif row not in _FORMATS:
        return Cache(given)
    raise BadArgumentError("is_fp8_kvcache", f"is {is_fp8}, but {name} has packed rows of {row} bytes")


def _stream(prefix: str, q: Array, cache: Cache, indices: Array, lengths: Array | None) -> KeyStream:
    batch, queries = shape_of(q)[:2]
    check_shape(f"{prefix}.indices", indices, "[batch, tokens, topk]", batch, queries, None)
    if lengths is not None:
        check_shape(f"{prefix}.index_lens", lengths, "[batch]", batch)
        lengths = lengths[:, None]
    return KeyStream(cache, indices=indices, index_lens=lengths, index_mode=IndexMode.PHYSICAL)


def flash_mla_with_kvcache(
    q: Array,
    k_cache: Cache | Array,
    block_table: Array | None,
    cache_seqlens: Array | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | None,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Array | None = None,
    attn_sink: Array | None = None,
    extra_k_cache: Cache | Array | None = None,
    extra_indices_in_kvcache: Array | None = None,
    topk_length: Array | None = None,
    extra_topk_length: Array | None = None,
    enable_batch_invariant: bool = False,
    *,
    context: Context | None = None,
) -> tuple[Array, Array]:
    """MLA of q [B, Sq, H, D] over `k_cache` [N, P, 1, D]: out [B, Sq, H, head_dim_v] and lse [B, H, Sq].

    With `indices` [B, Sq, K] a query attends to those slots of the cache, and to those of `extra_k_cache` that
    `extra_indices_in_kvcache` lists. `attn_sink` scales the output and is no part of the LSE.

    Rows of 528 and 288 bytes are V4.1's interleaved ones, and need no `is_fp8_kvcache`. For any other format of those
    sizes, pass a `Cache` that names it.
    """
    with called_as("flash_mla_with_kvcache", _KVCACHE_NAMES):
        shape = check_shape("q", q, "[batch, tokens, heads, channels]", None, None, None, None)
        check_stream(q, context)
        head_dim_v = integer_within("head_dim_v", head_dim_v, 1, shape[3])
        if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta | None):
            kind = type(tile_scheduler_metadata).__name__
            raise BadArgumentError("tile_scheduler_metadata", f"is a {kind}, expected what get_mla_metadata returns")
        out = empty("", q, (*shape[:3], head_dim_v))
        lse, token_major = head_major_lse(q)
        scale = shape[3] ** -0.5 if softmax_scale is None else softmax_scale
        arguments: dict[str, Any] = {"scale": scale, "out": out, "lse": token_major, "context": context}
        arguments["batch_invariant"] = bool(enable_batch_invariant)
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
            cache = _cache("k_cache", q, k_cache, is_fp8_kvcache)
            arguments.update(cache=cache, page_table=block_table, kv_lens=cache_seqlens, causal=causal)
        else:
            if causal:
                raise BadArgumentError("causal", "cannot be combined with indices, which name slots, not positions")
            operator = sparse_mla_attention
            cache = _cache("k_cache", q, k_cache, is_fp8_kvcache, [Format.FP8_V41])
            kv = _stream("kv", q, cache, indices, topk_length)
            arguments.update(kv=kv, sinks=attn_sink, lse_counts_sink=False)
            if any(given is not None for given in extras.values()):
                v41 = list(_V41_FORMATS.values()) if cache.format is Format.FP8_V41 else []
                extra = _cache("extra_k_cache", q, extra_k_cache, is_fp8_kvcache, v41)
                arguments["extra"] = _stream("extra", q, extra, extra_indices_in_kvcache, extra_topk_length)

        # A graph cannot keep plans in a Python object, and a call without one plans for itself.
        if tile_scheduler_metadata is not None and not is_traced(q):
            shapes = map(shape_of, (indices, extra_indices_in_kvcache, topk_length, extra_topk_length))
            rows = [(dtype_of(data), shape_of(data)[1:]) for data in map(_data, (k_cache, extra_k_cache))]
            choices = head_dim_v, bool(causal), arguments["batch_invariant"], context and context.kernel_set
            arguments["plan"] = tile_scheduler_metadata._plan(
                (shape, *shapes, *rows, *choices),
                [cache_seqlens] if indices is None else [topk_length, extra_topk_length],
                lambda: make_plan(operator, q, **arguments),
            )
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
        tokens, heads, width = check_shape("q", q, _PACKED, None, None, None)
        check_stream(q, context)
        d_v = integer_within("d_v", d_v, 1, width)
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


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_qo: Array,
    cu_seqlens_kv: Array,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    *,
    context: Context | None = None,
) -> tuple[Array, Array]:
    """Dense prefill of packed q [T, H, Dk] over ragged k [rows, G, Dk] and v [rows, G, Dv].

    Returns out [T, H, Dv] and lse [T, H]. The offsets decide, so the maxima and `is_varlen` are not needed.
    """
    with called_as("flash_attn_varlen_func", _VARLEN_NAMES):
        refuse_dropout(dropout_p)
        check_shape("q", q, _PACKED, None, None, None)
        check_stream(q, context)
        (entries,) = check_integers("cu_seqlens_qo", cu_seqlens_qo, "[batch + 1]", None)
        check_integers("cu_seqlens_kv", cu_seqlens_kv, "[batch + 1]", entries)
        _, lse = head_major_lse(q)
        offsets = {"cu_seqlens_q": cu_seqlens_qo, "cu_seqlens_kv": cu_seqlens_kv}
        return attention(q, k, v, **offsets, scale=softmax_scale, causal=causal, lse=lse, context=context), lse


def flash_attn_varlen_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    *,
    context: Context | None = None,
) -> tuple[Array, Array]:
    """`flash_attn_varlen_func` on rows [T, H, 2 * head_dim_qk + Dv] that hold a query, a key and a value."""
    names = dict.fromkeys("qkv", "qkv") | dict.fromkeys(("cu_seqlens_qo", "cu_seqlens_kv"), "cu_seqlens")
    with called_as("flash_attn_varlen_qkvpacked_func", names):
        channels = check_shape("qkv", qkv, _PACKED, None, None, None)[2]
        width = integer_within("head_dim_qk", head_dim_qk, 1, (channels - 1) // 2)
        rows = qkv[..., :width], qkv[..., width : 2 * width], qkv[..., 2 * width :]
        lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
        return flash_attn_varlen_func(*rows, *lengths, dropout_p, softmax_scale, causal, context=context)


def flash_attn_varlen_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_qo: Array,
    cu_seqlens_kv: Array,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    *,
    context: Context | None = None,
) -> tuple[Array, Array]:
    """`flash_attn_varlen_func` on rows [rows, G, head_dim_qk + Dv] that hold a key and a value."""
    with called_as("flash_attn_varlen_kvpacked_func", dict.fromkeys("kv", "kv")):
        channels = check_shape("kv", kv, _PACKED, None, None, None)[2]
        width = integer_within("head_dim_qk", head_dim_qk, 1, channels - 1)
        rows = q, kv[..., :width], kv[..., width:]
        lengths = cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv
        return flash_attn_varlen_func(*rows, *lengths, dropout_p, softmax_scale, causal, context=context)
