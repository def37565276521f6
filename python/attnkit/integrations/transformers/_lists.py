"""Turns the keys that a model selects into attention's lists, so that kernels read no others and no mask."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit import ArgumentError

from ._lazy import Recipe, real, untouched
from ._masks import make_mask

Lists: TypeAlias = dict[str, Any]
"""`indices`, `block_size` and `causal`, which attention's options and a `KeyStream` share. Any may be left out."""


def columns_of(ranks: Tensor, counts: Tensor) -> Tensor:
    """Where real tokens [B, Sq, K] are cached, or -1. `counts` [B, columns + 1] counts them up to each column."""
    # A static cache's counts begin with a negative one for each of its spare columns.
    columns = torch.searchsorted(counts, ranks.flatten(1).long(), right=True) - 1 + counts[0, 0]
    return columns.view_as(ranks).int()


class Groups(Recipe):
    """The columns [B, Sq, K] of the `best` groups of `size` real tokens, and with `tail` of the unfinished one."""

    def __init__(self, best: Tensor, counts: Tensor, size: int, budget: int, tail: bool) -> None:
        self.counts, self.size, self.width = counts, size, budget + (size - 1) * tail
        self.leaves_none_out = tail and (counts.shape[1] - 1) // size <= budget // size
        own = counts[:, -best.shape[1] - 1 :]
        self.seen = (own[:, 1:] * (own.diff() > 0))[..., None]
        self.groups = torch.cat([best, (self.seen // size).to(best.dtype)], dim=2) if tail else best

    def tensor(self) -> Tensor:
        return self.lazy(0, (*self.groups.shape[:2], self.width), torch.int32, self.groups.device)

    def make(self) -> Sequence[Tensor]:
        ranks = (self.groups[..., None] * self.size + torch.arange(self.size, device=self.groups.device)).flatten(2)
        ranks = ranks.where((ranks >= 0) & (ranks < self.seen), -1)
        return [columns_of(pad(ranks, (0, self.width - ranks.shape[2]), value=-1), self.counts)]

    @cached_property
    def lists(self) -> Lists:
        """Without padding, a group is a block of columns, and causality cuts the unfinished one."""
        if (self.counts[:, -1] != self.counts.shape[1] - 1).any():
            return {"indices": self.make()[0]}
        return {"causal": True} | ({} if self.leaves_none_out else {"indices": self.groups, "block_size": self.size})


def token_lists(indices: Tensor, mask: Tensor | None, keys: int) -> Lists | None:
    """`indices` [B, Sq, K] less those that the mask hides, or None if they would be no shorter a way to say it."""
    if mask is None and (groups := untouched(Groups, indices)) and groups.counts.shape[1] == keys + 1:
        return groups.lists
    if indices.shape[2] >= keys or (mask is not None and mask.shape != (len(indices), 1, indices.shape[1], keys)):
        return None
    indices = real(indices).sort().values
    shown = pad(indices.diff() != 0, (1, 0), value=True)  # to a mask, a key that is listed twice counts once
    if mask is not None:
        added = mask[:, 0].gather(2, indices.clamp(0, keys - 1).long())
        if added.dtype != torch.bool and ((added != 0) & (added > torch.finfo(added.dtype).min)).any():
            return None
        shown &= added if added.dtype == torch.bool else added == 0
    return {"indices": indices.where(shown, -1)}


def narrowed(mask: Tensor | None, indices: Tensor, keys: int) -> Tensor:
    """The same as one mask."""
    spare_column = indices.where((indices >= 0) & (indices < keys), keys).long()
    chosen = indices.new_zeros(*indices.shape[:2], keys + 1, dtype=torch.bool).scatter_(2, spare_column, True)
    chosen = chosen[:, None, :, :keys]
    if mask is None:
        return chosen
    return mask & chosen if mask.dtype == torch.bool else mask.where(chosen, -torch.inf)


def block_lists(module: Any, blocks: Tensor) -> Lists:
    """`blocks` is [B, KV heads, Sq, K]."""
    if (size := getattr(getattr(module, "indexer", None), "block_size", None)) is None:
        raise ArgumentError("attention", "block_indices", "comes from a layer with no indexer.block_size")
    return {"indices": blocks.transpose(1, 2), "block_size": size}


def shown_columns(counts: Tensor) -> Tensor:
    """[B, columns so far]: False for padding."""
    return counts[:, -int(counts[0, 0]) :].diff() > 0


def mask_within_blocks(module: torch.nn.Module, query: Tensor, keys: int) -> Tensor:
    """Causality and padding, which MiniMax-M3 leaves out when it passes blocks. The layer's own call has them."""
    counts = _arguments_of(module).get("attention_mask")
    if not isinstance(counts, Tensor) or counts.shape != (len(query), keys + 1):
        problem = "comes with no mask, and the layer was not called with the counts that tell where its padding is"
        raise ArgumentError("attention", "block_indices", problem)
    shown, queries = shown_columns(counts), query.shape[2]
    sizes = {"batch_size": len(query), "q_length": queries, "kv_length": keys, "q_offset": shown.shape[1] - queries}
    return make_mask(**sizes, attention_mask=None if shown.all() else shown, dtype=query.dtype, device=query.device)


def _arguments_of(module: torch.nn.Module) -> dict[str, Any]:
    """Those of its call that is under way. A model that only names attnkit as its attention has no hook of ours."""
    frame, call = inspect.currentframe(), torch.nn.Module._call_impl.__code__
    while frame is not None:
        if frame.f_code is call and (given := frame.f_locals)["self"] is module:
            return inspect.signature(module.forward).bind(*given["args"], **given["kwargs"]).arguments
        frame = frame.f_back
    return {}
