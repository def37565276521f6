"""torch_npu's wrappers of PagedAttention and ReshapeAndCache. Like the originals, they write in place."""

from typing import Any

from ..._arrays import empty
from ..._types import Array, Context
from .._translate import BadArgumentError, called_as
from ._masks import SPEC
from ._paged_attention import paged_attention
from ._reshape_and_cache import reshape_and_cache

_NAMES = {
    "q": "query",
    "k_cache": "key_cache",
    "v_cache": "value_cache",
    "kv_head_num": "num_kv_heads",
    "head_num": "num_heads",
    "qk_scale": "scale_value",
    "q_lens": "seq_len",
    "mla_v_head_size": "mla_vheadsize",
    "out_data_type": "outdata_type",
    "slots": "slot_indices",
}


def _attend(
    name: str, inputs: tuple[Array, ...], kv_heads: int, heads: int, scale: float, out: Array, **options: Any
) -> None:
    with called_as(name, _NAMES):
        if out is None:
            raise BadArgumentError("out", "is required")
        paged_attention(*inputs, kv_head_num=kv_heads, head_num=heads, qk_scale=scale, out=out, **options)


def _npu_paged_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Array,
    context_lens: Array | list[int],
    out: Array,
    *,
    workspace: Array | None = None,
    context: Context | None = None,
) -> None:
    """Decodes one token per sequence. `workspace` is sized for Ascend's kernels, and is not used."""
    inputs = (query, key_cache, value_cache, block_table, context_lens)
    _attend("_npu_paged_attention", inputs, num_kv_heads, num_heads, scale_value, out, context=context)


def _no_workspace(query: Array, *args: Any, **kwargs: Any) -> Array:
    """An empty workspace for a call with these arguments. The calls here allocate what they need."""
    return empty("", query, (0,), "uint8")


def _npu_paged_attention_quant(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Array,
    context_lens: Array | list[int],
    quant_type: int,
    outdata_type: int,
    k_descale: Array,
    v_descale: Array,
    out: Array,
    *,
    context: Context | None = None,
) -> None:
    """Decodes from int8 caches: `quant_type` is 1 for a 16-bit query, or 3 for an int8 one."""
    inputs = (query, key_cache, value_cache, block_table, context_lens)
    options = {"quant_type": quant_type, "out_data_type": outdata_type, "k_descale": k_descale, "v_descale": v_descale}
    _attend("_npu_paged_attention_quant", inputs, num_kv_heads, num_heads, scale_value, out, context=context, **options)


def _npu_paged_attention_mla(
    query: Array,
    key_cache: Array,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Array,
    context_lens: Array | list[int],
    mla_vheadsize: int,
    out: Array,
    *,
    context: Context | None = None,
) -> None:
    """Decodes from a combined MLA cache, whose first `mla_vheadsize` channels are the value."""
    inputs = (query, key_cache, None, block_table, context_lens)
    options = {"mla_v_head_size": mla_vheadsize, "context": context}
    _attend("_npu_paged_attention_mla", inputs, num_kv_heads, num_heads, scale_value, out, **options)


def _npu_paged_attention_splitfuse(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_table: Array,
    context_lens: Array | list[int],
    mask: Array,
    seq_len: Array | list[int],
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Array,
    *,
    context: Context | None = None,
) -> None:
    """Attends with `seq_len[b]` queries per sequence, under the additive `mask` [T, S]."""
    inputs = (query, key_cache, value_cache, block_table, context_lens)
    options = {"mask": mask, "mask_type": SPEC, "q_lens": seq_len, "calc_type": 1, "context": context}
    _attend("_npu_paged_attention_splitfuse", inputs, num_kv_heads, num_heads, scale_value, out, **options)


def _npu_reshape_and_cache(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_indices: Array,
    *,
    context: Context | None = None,
) -> None:
    """Copies keys and values [T, G, D] to their slots, in BSND or NZ caches."""
    with called_as("_npu_reshape_and_cache", _NAMES):
        reshape_and_cache(key, value, key_cache, value_cache, slot_indices, context=context)


def _npu_reshape_and_cache_siso(
    key: Array, key_cache: Array, slot_indices: Array, *, context: Context | None = None
) -> None:
    """Copies keys alone, as for a combined MLA cache."""
    with called_as("_npu_reshape_and_cache_siso", _NAMES):
        reshape_and_cache(key, None, key_cache, None, slot_indices, kv_cache_cfg=1, context=context)
