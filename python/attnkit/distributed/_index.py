"""The sharded indexer: each rank offers its best candidates, and every rank picks the same best of those."""

from typing import Any

import torch

from .. import _index as native
from .._calls import describe
from .._types import Context, KeyStream
from ..compat._translate import BadArgumentError, called_as, checks_values
from ._checks import check_owners, check_table, check_tensor
from ._collectives import Group, exchange
from ._shard import Shard, Tokens

_POSITIONS = 2**30


def _check_lengths(keys: KeyStream, capacity: int) -> None:
    """The local call sees only local lengths."""
    for name, values, most in (("kv_lens", keys.kv_lens, capacity), ("residual", keys.residual, keys.ratio - 1)):
        for (request,) in [] if values is None else ((values < 0) | (values > most)).nonzero()[:1].tolist():
            raise BadArgumentError(f"keys.{name}", f"is out of 0 to {most} for request {request}")


def _ranking(positions: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Integers in the native order: by score, with NaN last and ties to the lower position. Then the entries of -1."""
    bits = (scores + 0.0).view(torch.int32).long()  # the sum makes -0 equal to 0
    ordered = bits.where(bits >= 0, bits ^ 0x7FFFFFFF).masked_fill(scores.isnan(), -(2**31))
    return (ordered * _POSITIONS - positions).masked_fill(positions < 0, -(2**63))


def index_topk(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: KeyStream,
    top_k: int,
    *,
    cu_seqlens_q: torch.Tensor | None = None,
    q_lens: torch.Tensor | None = None,
    return_scores: bool = False,
    group: Group = None,
    context: Context | None = None,
) -> Any:
    """`attnkit.index_topk` over keys that are sharded as in `paged_attention`.

    Every rank passes the same queries, with all their heads, and gets the same positions in the whole stream.
    """
    options: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_q, "q_lens": q_lens, "context": context}
    with called_as("distributed.index_topk", {}):
        check_tensor("q", q)
        check_tensor("weights", weights)
        describe(native.index_topk, q, weights, keys, top_k, **options)
        check_table("keys.page_table", keys.page_table)
        tokens = Tokens.of(q, cu_seqlens_q, q_lens)
        shard = Shard(keys, tokens)
        if checks_values(q, context):
            _check_lengths(keys, shard.capacity)
        stream, tally = shard.local_stream()
        positions, scores = native.index_topk(q, weights, stream, top_k, return_scores=True, **options)
        if shard.capacity > 0:
            positions = shard.true_positions(positions.clamp(min=0)).where(positions >= 0, -1).int()
        positions, scores, counts = exchange([positions[None], scores[None], tally[:1].int()], group)
        if checks_values(q, context):
            check_owners("keys.page_table", tokens, counts.sum(0), tally[1])

    positions, scores = (candidates.movedim(0, -2).flatten(-2) for candidates in (positions, scores))
    best = _ranking(positions, scores).topk(top_k, sorted=False).indices
    chosen = positions.gather(-1, best)
    best = best.gather(-1, chosen.where(chosen >= 0, _POSITIONS).argsort())
    return (positions.gather(-1, best), scores.gather(-1, best)) if return_scores else positions.gather(-1, best)
