"""Restates a call on a whole request as a call on the pages that this rank holds.

Those pages, in their order, make a shorter stream. `Shard.count` maps a position to the number of held rows before it,
which turns any range of true positions into a range of that stream. Nothing here waits for a GPU.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from .._types import Cache, IndexMode, KeyStream, Layout, MaskRows
from ..compat._translate import owners

SELECTION = ("causal", "window", "q_positions", "key_ranges", "indices", "index_lens", "block_size")
_UNBOUNDED = 2**30  # beyond every position


@dataclass(frozen=True)
class Tokens:
    """For each query token [Q]: its request, its distance from the request's end, and whether it is no padding."""

    request: torch.Tensor
    from_end: torch.Tensor
    used: torch.Tensor

    @classmethod
    def of(cls, q: torch.Tensor, cu_seqlens_q: torch.Tensor | None, q_lens: torch.Tensor | None) -> "Tokens":
        if cu_seqlens_q is not None:
            request, place = owners(cu_seqlens_q, len(q))
            counts = cu_seqlens_q.diff()
        else:
            each = q.shape[1] if q.ndim == 4 else 1
            token = torch.arange(len(q) * each, device=q.device).view(q.shape[:-2])
            request, place = token // each, token % each
            counts = torch.full((len(q),), each, device=q.device)
        from_end = (counts if q_lens is None else q_lens)[request] - place
        return cls(request, from_end, from_end > 0)


class Shard:
    """This rank's part of a paged stream, and the true positions `begin` to `end` that each token sees of the whole."""

    def __init__(self, stream: KeyStream, tokens: Tokens, kv_starts: torch.Tensor | None = None) -> None:
        self.stream, self.tokens = stream, tokens
        cache = stream.cache if isinstance(stream.cache, Cache) else Cache(stream.cache)
        self.page_size: int = max(cache.data.shape[1 if cache.layout is Layout.BSND else -2], 1)
        table: Any = stream.page_table
        self.capacity = table.shape[1] * self.page_size
        self.held = torch.nn.functional.pad(table >= 0, (0, 1))
        self.held_before = self.held.cumsum(1) - self.held.long()
        self.columns = (table < 0).byte().argsort(dim=1, stable=True)
        self.table = table.gather(1, self.columns)

        requests = torch.arange(len(table), device=table.device)
        lens = torch.full_like(requests, self.capacity) if stream.kv_lens is None else stream.kv_lens.long()
        lens = lens.clamp(0, self.capacity)
        self.lens = self.count(requests, lens)

        covered = lens * stream.ratio + (0 if stream.residual is None else stream.residual)
        given = stream.q_positions
        self.position = covered[tokens.request] - tokens.from_end if given is None else given.long()
        left, right = (min(side, _UNBOUNDED) for side in stream.window)
        if stream.causal:
            right = 0
        self.end = lens[tokens.request] * tokens.used
        if right >= 0:
            self.end = self.end.minimum((self.position + right + 1).clamp(min=0) // stream.ratio)
        begin = torch.zeros_like(self.end) if kv_starts is None else kv_starts[tokens.request].long()
        if left >= 0:
            begin = begin.maximum(self.position - left)
        if stream.key_ranges is not None:
            first, last = stream.key_ranges.long().clamp(-1, _UNBOUNDED).unbind(-1)
            begin, self.end = begin.maximum(first), self.end.minimum(last + 1)
        self.has_begins = left >= 0 or kv_starts is not None or stream.key_ranges is not None
        self.begin = begin.clamp(min=0).minimum(self.end)
        self.local_begin, self.local_end = self.count(tokens.request, torch.stack([self.begin, self.end]))

    def count(self, request: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        """How many rows before `position`, which is 0 to the capacity, are held here."""
        column, offset = position // self.page_size, position % self.page_size
        return self.held_before[request, column] * self.page_size + self.held[request, column] * offset

    def true_positions(self, local: torch.Tensor) -> torch.Tensor:
        """Of local positions [Q, K] that are within the capacity."""
        columns = self.columns[self.tokens.request[..., None], local // self.page_size]
        return torch.add(columns * self.page_size, local % self.page_size)

    def range_tally(self) -> torch.Tensor:
        """[2, Q]: how many rows each token selects here, and in all."""
        return torch.stack([self.local_end - self.local_begin, self.end - self.begin])

    def local_ranges(self) -> torch.Tensor:
        return torch.stack([self.local_begin, self.local_end - 1], dim=-1)

    def local_stream(self) -> tuple[KeyStream, torch.Tensor]:
        """A stream that selects the same rows of this rank's cache, and the tally of them."""
        stream, local = self.stream, KeyStream(self.stream.cache, self.table, self.lens)
        if stream.mask is not None:
            local = replace(local, mask=self.local_mask(stream.mask, MaskRows.TOKEN).squeeze(-2))
        selection, tally = self._selection()
        return replace(local, **selection), tally

    def _selection(self) -> tuple[dict[str, Any], torch.Tensor]:
        """Every CUDA kernel takes a causal end, so ranges are used only where it does not say it all."""
        if self.stream.indices is not None:
            return self._lists()
        if self.has_begins:
            return {"key_ranges": self.local_ranges()}, self.range_tally()
        return {"causal": True, "q_positions": self.local_end - 1}, self.range_tally()

    def _lists(self) -> tuple[dict[str, Any], torch.Tensor]:
        """Of single keys, since a block may straddle ranks. In between, each tensor has an axis of KV heads."""
        stream, lens, tokens = self.stream, self.stream.index_lens, self.end.ndim
        blocks: Any = stream.indices
        blocks = (blocks if blocks.ndim > tokens + 1 else blocks.unsqueeze(-2)).long().clamp(-1, _UNBOUNDED)
        if lens is not None:
            lens = lens if lens.ndim > tokens else lens[..., None]
            blocks = blocks.where(torch.arange(blocks.shape[-1], device=blocks.device) < lens[..., None], -1)
        size = min(stream.block_size, max(self.capacity, 1))
        keys = (blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(-2)
        listed = (keys >= self.begin[..., None, None]) & (keys < self.end[..., None, None])
        request, keys = self.tokens.request[..., None, None], keys * listed
        here = listed & self.held[request, keys // self.page_size]
        # With this rank's entries first, a kernel does only this rank's share of the work.
        lists = self.count(request, keys).where(here, -1).sort(descending=True).values
        selection = {"indices": lists.squeeze(-2), "index_lens": here.sum(-1).squeeze(-1)}
        if stream.mask is not None:
            selection["key_ranges"] = self.local_ranges()  # a mask need reach no further
        return selection, torch.stack([here, listed]).sum((-2, -1))

    def local_mask(self, mask: torch.Tensor, rows: MaskRows) -> torch.Tensor:
        """The mask with a row for each token, and a column for each local position."""
        tokens = self.end.shape
        if rows is not MaskRows.TOKEN:
            mask = mask[(self.tokens.request if rows is MaskRows.REQUEST else self.position).clamp(0, len(mask) - 1)]
        if mask.ndim == len(tokens) + 1:
            mask = mask.unsqueeze(-2)
        heads, width = mask.shape[-2:]
        local = torch.arange(min(width, self.capacity), device=mask.device)
        columns = self.true_positions(local).clamp(max=width - 1).unsqueeze(-2)
        return mask.expand(*tokens, heads, width).gather(-1, columns.expand(*tokens, heads, len(local)))

    def local_paged_call(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], torch.Tensor]:
        """The arguments of `paged_attention` or `mla_attention` for this rank's pages, and the tally of their rows."""
        local = {name: value for name, value in arguments.items() if name not in (*SELECTION, "kv_starts")}
        if "mask" in local:
            local["mask"] = self.local_mask(local["mask"], local.pop("mask_rows", MaskRows.TOKEN))
        selection, tally = self._selection()
        return local | selection | {"page_table": self.table, "kv_lens": self.lens}, tally


def names_slots(stream: KeyStream) -> bool:
    """Slots belong to one rank's cache, so such a stream is local already."""
    return stream.index_mode is IndexMode.PHYSICAL
