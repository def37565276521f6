"""ATB's PagedAttention: all five of its kernels are options of the native calls."""

from dataclasses import replace
from typing import Any

from ... import _attention as native
from ..._arrays import cache_width, dtype_of, empty, is_among
from ..._types import Array, Cache, Context, Layout
from .._translate import (
    BadArgumentError,
    called_as,
    check_device,
    check_integers,
    check_shape,
    check_stream,
    check_type,
    integer,
    integer_within,
    real,
)
from . import _masks
from ._inputs import cache_data, compact, has_nz_shape, layout_named, leading_channels, used_if

_INT8_CACHE, _INT8_OFFLINE, _INT8_ONLINE = 1, 2, 3  # quant_type
_RAZOR_ROPE = 2  # compress_type
_OUT_TYPES = {1: "float16", 27: "bfloat16"}  # aclDataType
_NAMES = {
    "cache": "k_cache",
    "page_table": "block_table",
    "kv_lens": "context_lens",
    "cu_seqlens_q": "q_lens",
    "scale": "qk_scale",
    "request_scale": "logn",
    "slot_bias": "razor_offset",
    "q_scale": "k_descale",
    "out_scale": "v_descale",
    "k_cache.scale": "k_descale",
    "k_cache.offset": "k_offset",
    "v_cache.scale": "v_descale",
    "v_cache.offset": "v_offset",
}


def _per_channel(name: str, cache: Cache, kv_heads: int, descale: Array, offset: Array | None) -> Cache:
    shape = (kv_heads, cache_width(cache))
    for field, given in (("scale", descale), ("offset", offset)):
        if given is not None:
            check_shape(f"{name}.{field}", given, "[kv_heads * channels]", shape[0] * shape[1])
    return replace(cache, scale=descale.reshape(shape), offset=None if offset is None else offset.reshape(shape))


def _int8_scales(heads: int, k_descale: Array, v_descale: Array, p_scale: Array | None) -> dict[str, Array]:
    """The weights are never rounded to int8, so of their scale only the factor that v_descale undoes remains."""
    for name, scale in (("k_descale", k_descale), ("v_descale", v_descale), ("p_scale", p_scale)):
        if scale is not None:
            check_shape(name, scale, "[heads]", heads)
            check_type(name, scale, "float32")
            check_device(name, scale, "k_descale", k_descale)
    return {"q_scale": k_descale, "out_scale": v_descale if p_scale is None else v_descale * p_scale}


def _int8_output(q: Array, width: int, out: Array | None, out_data_type: int | None) -> Array:
    out_data_type = -1 if out_data_type is None else integer("out_data_type", out_data_type)
    if out is not None and out_data_type == -1:
        return out
    if out_data_type not in _OUT_TYPES:
        raise BadArgumentError("out_data_type", f"is {out_data_type}, expected 1 (float16) or 27 (bfloat16)")
    if out is None:
        return empty("", q, (*q.shape[:2], width), _OUT_TYPES[out_data_type])
    check_type("out", out, _OUT_TYPES[out_data_type])
    return out


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array | None = None,
    block_table: Array | None = None,
    context_lens: Array | list[int] | None = None,
    *,
    mask: Array | None = None,
    q_lens: Array | list[int] | None = None,
    batch_run_status: Array | list[int] | None = None,
    k_descale: Array | None = None,
    k_offset: Array | None = None,
    v_descale: Array | None = None,
    v_offset: Array | None = None,
    razor_offset: Array | None = None,
    p_scale: Array | None = None,
    logn: Array | None = None,
    head_num: int = 0,
    qk_scale: float = 1.0,
    kv_head_num: int = 0,
    mask_type: int = 0,
    batch_run_status_enable: bool = False,
    quant_type: int = 0,
    out_data_type: int | None = None,
    has_quant_offset: bool = False,
    compress_type: int = 0,
    calc_type: int = 0,
    scale_type: int = 0,
    input_layout: int | str = "BSND",
    mla_v_head_size: int = 0,
    q_scale: float = 0.0,
    out: Array | None = None,
    return_lse: bool = False,
    context: Context | None = None,
) -> Any:
    """ATB's PagedAttention of q [T, H, Dk]. The scale defaults to 1, and nothing is causal without a mask.

    A parameter turns on the inputs beside it:

    mask_type                1 norm, 2 alibi, 3 spec: `mask`. 4 and 5 are causal, whatever the mask holds
    calc_type                1: `q_lens`
    batch_run_status_enable  `batch_run_status`
    scale_type               1: `logn`
    quant_type               1, int8 caches: the descales [G * D], and with `has_quant_offset` the offsets.
                             2 (offline) and 3 (online), int8 q too: the descales [H], `out_data_type`, for 2 `p_scale`
    compress_type            1 and 2: a table row and a length for each KV head; for 2, `razor_offset`
    mla_v_head_size          above 0, values are that many leading channels of `k_cache`, and there is no `v_cache`

    A mask is added to the scores, except that with a bfloat16 combined cache and `q_lens` a spec mask hides a key where
    it is not 0.

    A sequence of length 0 owns no row of q. With `return_lse` the result is `(out, lse)`, where lse is float32 [T, H].
    """
    with called_as("paged_attention", _NAMES):
        mask_type = integer_within("mask_type", mask_type, 0, 5)
        quant_type = integer_within("quant_type", quant_type, 0, 3)
        compress_type = integer_within("compress_type", compress_type, 0, 2)
        calc_type = integer_within("calc_type", calc_type, 0, 1)
        scale_type = integer_within("scale_type", scale_type, 0, 1)
        _, heads, width = check_shape("q", q, "[tokens, heads, channels]", None, None, None)
        check_stream(q, context)
        mla_v_head_size = integer_within("mla_v_head_size", mla_v_head_size, 0, width)
        kv_head_num = integer_within("kv_head_num", kv_head_num, 0, heads)
        qk_scale, q_scale = real("qk_scale", qk_scale), real("q_scale", q_scale or 0)
        combined, int8_q = mla_v_head_size > 0, quant_type in (_INT8_OFFLINE, _INT8_ONLINE)
        kv_heads = kv_head_num or (1 if combined else max(heads, 1))
        if not is_among(integer("head_num", head_num), 0, heads):
            raise BadArgumentError("head_num", f"is {head_num}, but ", "q", f" has {heads} heads")
        if heads % kv_heads != 0:
            raise BadArgumentError(
                "kv_head_num", f"is {kv_heads}, which does not divide the {heads} heads of ", "q", ""
            )
        if has_quant_offset and quant_type != _INT8_CACHE:
            raise BadArgumentError("has_quant_offset", f"has no use with quant_type {quant_type}")
        if mask_type < _masks.MASK_FREE:
            used_if("mask_type", mask_type, mask_type != _masks.NONE, mask=mask)
        used_if("mla_v_head_size", mla_v_head_size, not combined, v_cache=v_cache)
        used_if("calc_type", calc_type, calc_type == 1, q_lens=q_lens)
        used_if("scale_type", scale_type, scale_type == 1, logn=logn)
        used_if("quant_type", quant_type, quant_type != 0, k_descale=k_descale, v_descale=v_descale)
        used_if("quant_type", quant_type, quant_type == _INT8_OFFLINE, p_scale=p_scale)
        used_if("has_quant_offset", has_quant_offset, has_quant_offset, k_offset=k_offset, v_offset=v_offset)
        used_if("compress_type", compress_type, compress_type == _RAZOR_ROPE, razor_offset=razor_offset)
        enabled = batch_run_status_enable
        used_if("batch_run_status_enable", enabled, enabled, batch_run_status=batch_run_status)

        cache_heads = 1 if compress_type else kv_heads
        layout = layout_named(input_layout)
        if layout is Layout.BSND and has_nz_shape(k_cache, cache_heads, width):
            layout = Layout.NZ
        keys = Cache(cache_data("k_cache", k_cache, layout, cache_heads, width), layout=layout)
        values = None if combined else Cache(cache_data("v_cache", v_cache, layout, cache_heads, None), layout=layout)
        check_type("q", q, *(("int8",) if int8_q else ("float16", "bfloat16", "float32")))
        for name, cache in (("k_cache", keys), ("v_cache", values)):
            if cache is not None:
                check_type(name, cache.data, "int8" if quant_type else dtype_of(q))

        sequences = compact(
            q,
            context_lens,
            q_lens if calc_type else None,
            batch_run_status if enabled else None,
            kv_heads if compress_type else None,
            context,
        )
        batch = len(sequences.kv_lens)
        table: Array = block_table
        if compress_type:
            columns = check_integers("block_table", table, "[batch * kv_heads, pages]", batch * kv_heads, None)[1]
            table = table.reshape(batch, kv_heads, columns)
        else:
            check_integers("block_table", table, "[batch, pages]", batch, None)
        sequences.check_table("block_table", table, keys)

        options = _masks.mask_options(mask_type, mask, q, sequences, multi_token=calc_type == 1)
        if mask_type == _masks.SPEC and combined and calc_type == 1 and dtype_of(q) == "bfloat16":
            options["mask"] = options["mask"] == 0  # ATB's bf16 multi-token MLA kernel takes 1 for hidden
        if scale_type:
            check_shape("logn", logn, "[batch]", batch)
            options["request_scale"] = logn
        if razor_offset is not None and compress_type == _RAZOR_ROPE:
            # q_scale applies to the dot product alone, but is folded into a scale that covers the offset too.
            options["slot_bias"] = razor_offset if q_scale in (0, 1) else razor_offset / q_scale
        if quant_type == _INT8_CACHE:
            values = values or Cache(leading_channels("mla_v_head_size", keys, mla_v_head_size), layout=layout)
            keys = _per_channel("k_cache", keys, kv_heads, k_descale, k_offset if has_quant_offset else None)
            values = _per_channel("v_cache", values, kv_heads, v_descale, v_offset if has_quant_offset else None)
        elif int8_q:
            options |= _int8_scales(heads, k_descale, v_descale, p_scale if quant_type == _INT8_OFFLINE else None)
            out = _int8_output(q, mla_v_head_size or cache_width(values), out, out_data_type)
        if out is not None:
            check_shape("out", out, "[tokens, heads, channels]", len(q), heads, mla_v_head_size or cache_width(values))

        options.update(cu_seqlens_q=sequences.cu_seqlens_q, scale=qk_scale * (q_scale or 1))
        options.update(out=out, return_lse=return_lse, context=context)
        if values is None:
            return native.mla_attention(q, keys, table, sequences.kv_lens, value_width=mla_v_head_size, **options)
        return native.paged_attention(q, keys, values, table, sequences.kv_lens, **options)
