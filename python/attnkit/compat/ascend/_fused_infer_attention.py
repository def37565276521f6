"""torch_npu's two spellings of FusedInferAttentionScore. They take the forms that vllm-ascend uses."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from ..._types import Array, Context
from .._translate import BadArgumentError, called_as, integer
from ._fused_lowering import UNBOUNDED, FusedCall
from ._inputs import check_choice, unless_empty

Lengths: TypeAlias = Sequence[int] | Array

_PER_TOKEN_AND_HEAD = 3  # query_quant_mode
_NAMES = {
    "q": "query",
    "q_rope": "query_rope",
    "page_table": "block_table",
    "mask": "atten_mask",
    "lse": "softmax_lse",
    **dict.fromkeys(("k", "k_cache", "cache"), "key"),
    **dict.fromkeys(("k.rope", "k_cache.rope", "cache.rope"), "key_rope"),
    **dict.fromkeys(("v", "v_cache"), "value"),
}


def _names(q_lens: str, kv_lens: str, key_scale: str, value_scale: str, **others: str) -> dict[str, str]:
    lengths = {"q_lens": q_lens, "cu_seqlens_q": q_lens, "kv_lens": kv_lens, "cu_seqlens_kv": kv_lens}
    return _NAMES | lengths | {"key_scale": key_scale, "value_scale": value_scale} | others


_V1_NAMES = _names("actual_seq_lengths", "actual_seq_lengths_kv", "key_antiquant_scale", "value_antiquant_scale")
_V2_NAMES = _names(
    "actual_seq_qlen",
    "actual_seq_kvlen",
    "dequant_scale_key",
    "dequant_scale_value",
    query_scale="dequant_scale_query",
    num_heads="num_query_heads",
    scale="softmax_scale",
    sinks="learnable_sink",
)


def _refuse(**unsupported: Any) -> None:
    for name, given in unsupported.items():
        if unless_empty(given) is not None:
            raise BadArgumentError(name, "is not supported")


def _check_per_channel(**modes: int) -> None:
    for name, given in modes.items():
        if integer(name, given) != 0:
            raise BadArgumentError(name, f"is {given}, but only 0 is supported: a scale per channel or per tensor")


def npu_fused_infer_attention_score(
    query: Array,
    key: Array,
    value: Array,
    *,
    pse_shift: Array | None = None,
    atten_mask: Array | None = None,
    actual_seq_lengths: Lengths | None = None,
    actual_seq_lengths_kv: Lengths | None = None,
    dequant_scale1: Array | None = None,
    quant_scale1: Array | None = None,
    dequant_scale2: Array | None = None,
    quant_scale2: Array | None = None,
    quant_offset2: Array | None = None,
    antiquant_scale: Array | None = None,
    antiquant_offset: Array | None = None,
    key_antiquant_scale: Array | None = None,
    key_antiquant_offset: Array | None = None,
    value_antiquant_scale: Array | None = None,
    value_antiquant_offset: Array | None = None,
    block_table: Array | None = None,
    query_padding_size: Array | None = None,
    kv_padding_size: Array | None = None,
    key_shared_prefix: Array | None = None,
    value_shared_prefix: Array | None = None,
    actual_shared_prefix_len: Lengths | None = None,
    query_rope: Array | None = None,
    key_rope: Array | None = None,
    key_rope_antiquant_scale: Array | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    workspace: Array | None = None,
    out: Sequence[Array] | None = None,
    context: Context | None = None,
) -> tuple[Array, Array]:
    """Attention in any phase: `(attention_out, softmax_lse)`, which `out` may supply. The scale defaults to 1.

    input_layout  TND, BSND or BNSD; or TND_NTD, BSND_NBSD or BNSD_NBSD, whose second half is the output's
    block_table   key, value and `key_rope` are pages: [N, P, G * D], [N, G, P, D] or NZ [N, G, D / C, P, C]
    lengths       under TND they are running totals, except those of paged keys
    sparse_mode   0: `atten_mask` [B, Sq, S], if given, hides where it is not 0. 3: causal. 4: from `pre_tokens` before
                  to `next_tokens` after. 3 and 4 align the queries with the last keys, and take the 2048 x 2048 mask
    int8 keys     need `key_antiquant_scale` and `value_antiquant_scale`, per channel or per tensor

    The LSE is float32 [T, H, 1] or [B, H, Sq, 1], with +inf for an empty row, and is empty unless it is asked for.
    `inner_precise` and `workspace` have no effect. Every other feature is refused by name.
    """
    with called_as("npu_fused_infer_attention_score", _V1_NAMES):
        _refuse(
            pse_shift=pse_shift,
            dequant_scale1=dequant_scale1,
            quant_scale1=quant_scale1,
            dequant_scale2=dequant_scale2,
            quant_scale2=quant_scale2,
            quant_offset2=quant_offset2,
            antiquant_scale=antiquant_scale,
            antiquant_offset=antiquant_offset,
            key_antiquant_offset=key_antiquant_offset,
            value_antiquant_offset=value_antiquant_offset,
            query_padding_size=query_padding_size,
            kv_padding_size=kv_padding_size,
            key_shared_prefix=key_shared_prefix,
            value_shared_prefix=value_shared_prefix,
            actual_shared_prefix_len=actual_shared_prefix_len,
            key_rope_antiquant_scale=key_rope_antiquant_scale,
        )
        _check_per_channel(
            antiquant_mode=antiquant_mode,
            key_antiquant_mode=key_antiquant_mode,
            value_antiquant_mode=value_antiquant_mode,
        )
        call = FusedCall(query, query_rope, input_layout, num_heads, context)
        call.set_keys(key, key_rope, value, num_key_value_heads, block_table, block_size)
        call.set_scales(None, key_antiquant_scale, value_antiquant_scale)
        call.set_lengths(actual_seq_lengths, actual_seq_lengths_kv)
        call.set_mask(sparse_mode, atten_mask, pre_tokens, next_tokens)
        return call.run(scale, None, softmax_lse_flag, out)


def npu_fused_infer_attention_score_v2(
    query: Array,
    key: Array,
    value: Array,
    *,
    query_rope: Array | None = None,
    key_rope: Array | None = None,
    pse_shift: Array | None = None,
    atten_mask: Array | None = None,
    actual_seq_qlen: Lengths | None = None,
    actual_seq_kvlen: Lengths | None = None,
    block_table: Array | None = None,
    dequant_scale_query: Array | None = None,
    dequant_scale_key: Array | None = None,
    dequant_offset_key: Array | None = None,
    dequant_scale_value: Array | None = None,
    dequant_offset_value: Array | None = None,
    dequant_scale_key_rope: Array | None = None,
    quant_scale_out: Array | None = None,
    quant_offset_out: Array | None = None,
    quant_scale_p: Array | None = None,
    learnable_sink: Array | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: int | None = None,
    key_dtype: int | None = None,
    value_dtype: int | None = None,
    query_rope_dtype: int | None = None,
    key_rope_dtype: int | None = None,
    key_shared_prefix_dtype: int | None = None,
    value_shared_prefix_dtype: int | None = None,
    dequant_scale_query_dtype: int | None = None,
    dequant_scale_key_dtype: int | None = None,
    dequant_scale_value_dtype: int | None = None,
    dequant_scale_key_rope_dtype: int | None = None,
    out_dtype: int | None = None,
    workspace: Array | None = None,
    out: Sequence[Array] | None = None,
    context: Context | None = None,
) -> tuple[Array, Array]:
    """`npu_fused_infer_attention_score` under newer names, with two more forms.

    `learnable_sink` [H] joins each head's softmax and its LSE. With `dequant_scale_query`, one for each token and head,
    MLA's query, key and value are int8 or float8, and the other two scales are per tensor. The query's and the key's
    scales then multiply the whole score, so `query_rope` comes divided by both.
    """
    with called_as("npu_fused_infer_attention_score_v2", _V2_NAMES):
        _refuse(
            pse_shift=pse_shift,
            dequant_offset_key=dequant_offset_key,
            dequant_offset_value=dequant_offset_value,
            dequant_scale_key_rope=dequant_scale_key_rope,
            quant_scale_out=quant_scale_out,
            quant_offset_out=quant_offset_out,
            quant_scale_p=quant_scale_p,
            query_dtype=query_dtype,
            key_dtype=key_dtype,
            value_dtype=value_dtype,
            query_rope_dtype=query_rope_dtype,
            key_rope_dtype=key_rope_dtype,
            key_shared_prefix_dtype=key_shared_prefix_dtype,
            value_shared_prefix_dtype=value_shared_prefix_dtype,
            dequant_scale_query_dtype=dequant_scale_query_dtype,
            dequant_scale_key_dtype=dequant_scale_key_dtype,
            dequant_scale_value_dtype=dequant_scale_value_dtype,
            dequant_scale_key_rope_dtype=dequant_scale_key_rope_dtype,
            out_dtype=out_dtype,
        )
        _check_per_channel(key_quant_mode=key_quant_mode, value_quant_mode=value_quant_mode)
        if unless_empty(dequant_scale_query) is not None:
            check_choice("query_quant_mode", integer("query_quant_mode", query_quant_mode), _PER_TOKEN_AND_HEAD)
        call = FusedCall(query, query_rope, input_layout, num_query_heads, context)
        call.set_keys(key, key_rope, value, num_key_value_heads, block_table, block_size)
        call.set_scales(dequant_scale_query, dequant_scale_key, dequant_scale_value)
        call.set_lengths(actual_seq_qlen, actual_seq_kvlen)
        call.set_mask(sparse_mode, atten_mask, pre_tokens, next_tokens)
        return call.run(softmax_scale, learnable_sink, return_softmax_lse, out)


# torch_npu's callers name the overload that takes `out`.
for _function in (npu_fused_infer_attention_score, npu_fused_infer_attention_score_v2):
    vars(_function)["out"] = _function
