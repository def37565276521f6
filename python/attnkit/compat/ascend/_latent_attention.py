"""ATB's MultiLatentAttention, whose queries and caches hold the latent and rotary parts apart."""

from typing import Any

from ..._arrays import dtype_of, empty
from ..._attention import mla_attention
from ..._types import Array, Cache, Context, Layout
from .._translate import (
    BadArgumentError,
    beside,
    called_as,
    cast,
    check_device,
    check_integers,
    check_shape,
    check_stream,
    check_type,
    integer,
    integer_within,
    library,
    owners,
)
from ._inputs import Sequences, cache_data, compact, integers, mode, unless_empty, used_if
from ._masks import spec_mask

_MASK_TYPES = {"undefined": 0, "mask_type_spec": 1, "mask_type_free": 2, "mask_type_causal_mask": 3}
_CALC_TYPES = {"calc_type_undefined": 0, "calc_type_spec": 1, "calc_type_ring": 2, "calc_type_spec_and_ring": 3}
_CACHE_MODES = {"krope_ctkv": 1, "int8_nzcache": 2, "nzcache": 3}
_ALWAYS_CAUSAL_HEADS = 128
_NAMES = {
    "q": "q_nope",
    "cache": "ctkv",
    "cache.rope": "k_rope",
    "page_table": "block_tables",
    "kv_lens": "context_lens",
    "q_lens": "qseqlen",
    "cu_seqlens_q": "qseqlen",
    "scale": "qk_scale",
    "q_scale": "qk_descale",
    "out_scale": "pv_descale",
    "out": "output",
}


def _lift_masks(options: dict[str, Any], q: Array, sequences: Sequences, status: Any) -> None:
    """Where the status is 0, zeroes the mask and moves each query to the last position, which sees every key."""
    status = integers("mask_use_status", status, "[batch]", len(sequences.kv_lens), q)
    masked = beside(q, "mask_use_status", status) != 0
    where = library(q).where
    if (offsets := sequences.cu_seqlens_q) is not None and len(q) > 0:
        requests, places = owners(offsets, len(q))
        masked, last = masked[requests], sequences.kv_lens[requests] - 1
        later = (offsets[1:] - offsets[:-1])[requests] - 1 - places
        options["q_positions"] = where(masked, last - later, last)
    if (mask := options.get("mask")) is not None and len(q) > 0:
        check_device("mask", mask, "q", q)
        options["mask"] = where(masked[:, None], mask, library(q).zeros_like(mask[:1, :1]))


def npu_multi_head_latent_attention(
    q_nope: Array,
    q_rope: Array,
    ctkv: Array,
    k_rope: Array,
    block_tables: Array,
    context_lens: Array | list[int],
    q_headnum: int,
    qk_scale: float,
    kv_headnum: int,
    return_lse: bool | None = None,
    *,
    mask: Array | None = None,
    qseqlen: Array | list[int] | None = None,
    qk_descale: Array | None = None,
    pv_descale: Array | None = None,
    mask_use_status: Array | list[int] | None = None,
    mask_type: int | str | None = None,
    calc_type: int | str | None = None,
    cache_mode: int | str | None = None,
    output: Array | None = None,
    lse: Array | None = None,
    context: Context | None = None,
    workspace: Array | None = None,
) -> Any:
    """MLA of `q_nope` [T, H, 512] and `q_rope` [T, H, 64] over the pages of `ctkv` and `k_rope`.

    cache_mode  1 "krope_ctkv"; 3 "nzcache"; 2 "int8_nzcache", which needs `qk_descale` and `pv_descale` [H]
    calc_type   0 one query per sequence; 1 `qseqlen` queries; 2 and 3 are the same and also return the LSE
    mask_type   0 none; 1 `mask` [T, S] is added; 2 and 3 are causal. 128 heads or int8 are always causal

    `mask_use_status[b] = 0` lifts all masking for sequence b. The result is out [T, H, 512], or `(out, lse)` for calc
    types 2 and 3 or if `return_lse` is given. lse is [T, H, 1], of out's type, or float32 in the int8 mode.
    """
    with called_as("npu_multi_head_latent_attention", _NAMES):
        mask_type = mode("mask_type", mask_type, _MASK_TYPES)
        calc_type = mode("calc_type", calc_type, _CALC_TYPES)
        cache_mode = mode("cache_mode", cache_mode, _CACHE_MODES)
        multi_token, int8 = calc_type in (1, 3), cache_mode == _CACHE_MODES["int8_nzcache"]
        with_lse = calc_type >= 2 or return_lse is not None
        used_if("calc_type", calc_type, multi_token, qseqlen=qseqlen)
        used_if("cache_mode", cache_mode, int8, qk_descale=qk_descale, pv_descale=pv_descale)
        if mask_type <= 1:
            used_if("mask_type", mask_type, mask_type == 1, mask=mask)
        elif unless_empty(mask) is not None and len(getattr(mask, "shape", ())) > 2:
            check_shape("mask", mask, "one causal template [rows, columns]", None, None)
        if not with_lse:
            used_if("calc_type", calc_type, False, lse=lse)

        tokens, heads, width = check_shape("q_nope", q_nope, "[tokens, heads, channels]", None, None, None)
        check_stream(q_nope, context)
        rope_width = check_shape("q_rope", q_rope, "[tokens, heads, channels]", tokens, heads, None)[2]
        if integer("q_headnum", q_headnum) != heads:
            raise BadArgumentError("q_headnum", f"is {q_headnum}, but q_nope has {heads} heads")
        kv_headnum = integer_within("kv_headnum", kv_headnum, 0, heads)
        layout = Layout.BSND if cache_mode == _CACHE_MODES["krope_ctkv"] else Layout.NZ
        check_type("q_nope", q_nope, "int8" if int8 else dtype_of(q_rope))
        check_type("ctkv", ctkv, dtype_of(q_nope))
        check_type("k_rope", k_rope, dtype_of(q_rope))
        cache = Cache(
            cache_data("ctkv", ctkv, layout, kv_headnum or 1, width),
            rope=cache_data("k_rope", k_rope, layout, kv_headnum or 1, rope_width),
            layout=layout,
        )
        sequences = compact(q_nope, context_lens, qseqlen if multi_token else None, None, None, context)
        check_integers("block_tables", block_tables, "[batch, pages]", len(sequences.kv_lens), None)
        sequences.check_table("block_tables", block_tables, cache)
        if output is not None:
            check_shape("output", output, "[tokens, heads, channels]", tokens, heads, width)
        if with_lse and lse is not None:
            check_shape("lse", lse, "[tokens, heads, 1]", tokens, heads, 1)
            check_type("lse", lse, "float32", dtype_of(q_rope))
            check_device("lse", lse, "q_nope", q_nope)

        options: dict[str, Any] = {"causal": multi_token and (mask_type >= 2 or int8 or heads == _ALWAYS_CAUSAL_HEADS)}
        if mask_type == 1:
            options["mask"] = spec_mask(mask, q_nope, sequences)
        if unless_empty(mask_use_status) is not None:
            _lift_masks(options, q_nope, sequences, mask_use_status)
        if int8:
            check_shape("qk_descale", qk_descale, "[heads]", heads)
            options.update(q_scale=qk_descale, out_scale=pv_descale)
        wide_lse: Array = empty("", q_nope, (tokens, heads, 1), "float32") if with_lse else None
        out = mla_attention(
            q_nope,
            cache,
            block_tables,
            sequences.kv_lens,
            q_rope=q_rope,
            cu_seqlens_q=sequences.cu_seqlens_q,
            value_width=width,
            scale=qk_scale,
            out=output,
            lse=wide_lse[..., 0] if with_lse else None,
            context=context,
            **options,
        )
    if not with_lse:
        return out
    if lse is None:
        return out, wide_lse if int8 else cast(wide_lse, dtype_of(out))
    lse[...] = wide_lse
    return out, lse
