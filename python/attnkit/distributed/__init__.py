"""Attention over a cache whose pages are spread across the ranks of a `torch.distributed` group.

docs/distributed.md describes the sharding and what travels.
"""

from ._attention import mla_attention, paged_attention, sparse_mla_attention
from ._index import index_topk

__all__ = ["index_topk", "mla_attention", "paged_attention", "sparse_mla_attention"]
