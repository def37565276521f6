"""The attention layer of LLM inference: paged attention, MLA, sparse MLA, and the operators that feed them."""

import sys as _sys

from ._attention import (
    AttentionOptions,
    SparseMlaOptions,
    attention,
    mla_attention,
    paged_attention,
    sparse_mla_attention,
)
from ._caches import merge_attention, read_cache, write_kv, write_mla
from ._calls import describe, devices, make_plan
from ._index import index_topk
from ._preprocess import (
    MlaWeights,
    Projection,
    WeightLayout,
    la_preprocess,
    last_tokens,
    mla_expand,
    mla_preprocess,
    mla_project_values,
    pack_projection,
    repad,
    unpad,
)
from ._sparse_inputs import compress_kv, hadamard, rope
from ._types import (
    ArgumentError,
    Array,
    Cache,
    CallInfo,
    Compressor,
    Context,
    DeviceError,
    DeviceInfo,
    Format,
    IndexMode,
    KeyStream,
    Layout,
    MaskRows,
    Pairing,
)

if _sys.modules.get("torch"):
    from . import _torch_ops  # noqa: F401

__all__ = [
    "ArgumentError",
    "Array",
    "AttentionOptions",
    "Cache",
    "CallInfo",
    "Compressor",
    "Context",
    "DeviceError",
    "DeviceInfo",
    "Format",
    "IndexMode",
    "KeyStream",
    "Layout",
    "MaskRows",
    "MlaWeights",
    "Pairing",
    "Projection",
    "SparseMlaOptions",
    "WeightLayout",
    "attention",
    "compress_kv",
    "describe",
    "devices",
    "hadamard",
    "index_topk",
    "la_preprocess",
    "last_tokens",
    "make_plan",
    "merge_attention",
    "mla_attention",
    "mla_expand",
    "mla_preprocess",
    "mla_project_values",
    "pack_projection",
    "paged_attention",
    "read_cache",
    "repad",
    "rope",
    "sparse_mla_attention",
    "unpad",
    "write_kv",
    "write_mla",
]
