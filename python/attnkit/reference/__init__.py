"""The operators in plain float64 NumPy: slow, short, and sharing no arithmetic with the kernels.

Each takes its native namesake's arguments, on any device, and returns float64 NumPy arrays. They do not validate.
"""

from ._attention import attention, merge_attention, mla_attention, paged_attention, sparse_mla_attention
from ._caches import read_cache, write_kv, write_mla
from ._index import index_topk
from ._preprocess import la_preprocess, last_tokens, mla_expand, mla_preprocess, mla_project_values, repad, unpad
from ._sparse_inputs import compress_kv, hadamard, rope

__all__ = [
    "attention",
    "compress_kv",
    "hadamard",
    "index_topk",
    "la_preprocess",
    "last_tokens",
    "merge_attention",
    "mla_attention",
    "mla_expand",
    "mla_preprocess",
    "mla_project_values",
    "paged_attention",
    "read_cache",
    "repad",
    "rope",
    "sparse_mla_attention",
    "unpad",
    "write_kv",
    "write_mla",
]
