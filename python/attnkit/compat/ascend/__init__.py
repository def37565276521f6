"""The calls of Ascend's ATB, torch_npu and vllm-ascend, on the same cache bytes."""

from ._fused_infer_attention import npu_fused_infer_attention_score, npu_fused_infer_attention_score_v2
from ._latent_attention import npu_multi_head_latent_attention
from ._mla_preprocess import mla_preprocess
from ._padding import la, la_preprocess, pad, unpad
from ._paged_attention import paged_attention
from ._reshape_and_cache import reshape_and_cache
from ._sparse_flash_mla import sparse_flash_mla, sparse_flash_mla_metadata
from ._torch_npu import (
    _no_workspace,
    _npu_paged_attention,
    _npu_paged_attention_mla,
    _npu_paged_attention_quant,
    _npu_paged_attention_splitfuse,
    _npu_reshape_and_cache,
    _npu_reshape_and_cache_siso,
)

_npu_fused_infer_attention_score_get_max_workspace = _no_workspace
_npu_fused_infer_attention_score_v2_get_max_workspace = _no_workspace
_npu_paged_attention_get_workspace = _no_workspace

__all__ = [
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "_npu_paged_attention",
    "_npu_paged_attention_get_workspace",
    "_npu_paged_attention_mla",
    "_npu_paged_attention_quant",
    "_npu_paged_attention_splitfuse",
    "_npu_reshape_and_cache",
    "_npu_reshape_and_cache_siso",
    "la",
    "la_preprocess",
    "mla_preprocess",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_multi_head_latent_attention",
    "pad",
    "paged_attention",
    "reshape_and_cache",
    "sparse_flash_mla",
    "sparse_flash_mla_metadata",
    "unpad",
]
