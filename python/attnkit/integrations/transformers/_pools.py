"""A layer's pages, in the type and the form that its attention reads."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnkit import Cache, Format, read_cache, write_kv, write_mla

from . import _page_table
from ._inference import working_type
from ._page_table import Growth

# By a row's channels and its rotary ones: the format that DeepSeek trained with.
_PACKED_FP8 = {(576, 64): Format.FP8_V32, (512, 64): Format.FP8_V4}


@dataclass(frozen=True)
class Storage:
    """How an accelerated model wants its rows kept."""

    codes: torch.dtype | None
    latents: bool = False
    """Whether keys and values of one head are an MLA layer's latent and its rotary channels."""
    rotary: int = 0
    """How many channels are rotary, in a row that is both key and value."""


def new_pool(
    rows: tuple[int, ...], width: int, rotary: int, dtype: torch.dtype, codes: torch.dtype | None, device: torch.device
) -> Cache:
    """`rows` [N, P, G] of `dtype`, or of `codes` with a scale each and their last `rotary` channels unquantised."""

    def part(*channels: int, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # or it could be written only in that mode
            return torch.empty(*rows, *channels, dtype=dtype, device=device)

    if codes is None:
        return Cache(part(width, dtype=dtype))
    if codes == torch.float8_e4m3fn and (width, rotary) in _PACKED_FP8:
        format = _PACKED_FP8[width, rotary]
        return Cache(part(format.row_bytes(width), dtype=torch.uint8), format=format)
    rope = part(rotary, dtype=dtype) if rotary else None
    return Cache(part(width - rotary, dtype=codes), scale=part(dtype=torch.float32), rope=rope)


def parts(pool: Cache) -> dict[str, Tensor]:
    return {name: part for name in ("data", "scale", "rope") if (part := getattr(pool, name)) is not None}


def as_bytes(part: Tensor) -> Tensor:
    """A row of bytes for each page: torch cannot index float8 on every device."""
    return part.flatten(1).view(torch.uint8)


class Pools:
    """One pool for keys and one for values, or a single one whose rows hold both."""

    def __init__(self, keys: Tensor, values: Tensor, storage: Storage) -> None:
        self.dtype, self.given_types = working_type(values), (keys.dtype, values.dtype)
        self.heads, self.widths = (keys.shape[1], values.shape[1]), (keys.shape[3], values.shape[3])
        self.is_latent = storage.latents and self.heads == (1, 1)
        if self.is_latent:
            forms = [(1, sum(self.widths), self.widths[1])]
        elif storage.rotary and keys is values:
            forms = [(1, self.widths[0], storage.rotary)]
        else:
            forms = [(heads, width, 0) for heads, width in zip(self.heads, self.widths, strict=True)]
        self.caches = [
            new_pool((0, _page_table.PAGE_SIZE, heads), width, rotary, self.dtype, storage.codes, keys.device)
            for heads, width, rotary in forms
        ]

    def write(self, k: Tensor, v: Tensor, growth: Growth) -> None:
        """Takes rows [T, G, D]."""
        if growth.kept is not None:
            self._move(torch.as_tensor(growth.kept, device=k.device), growth.table.capacity)
        if growth.copies is not None:
            sources, targets = torch.as_tensor(growth.copies, dtype=torch.int64, device=k.device)
            for part in (as_bytes(part) for pool in self.caches for part in parts(pool).values()):
                part[targets] = part[sources]
        if k.dtype != v.dtype:
            k, v = k.to(self.dtype), v.to(self.dtype)
        if len(self.caches) == 2:
            write_kv(k, v, self.caches[0], self.caches[1], growth.slots)
        else:
            write_mla(k[:, 0], v[:, 0] if self.is_latent and v.shape[2] else None, self.caches[0], growth.slots)

    def read(self, slots: Tensor, requests: int) -> list[Tensor]:
        """Keys and values [B, G, S, D], as they were given."""
        rows = [read_cache(pool, slots).unflatten(0, (requests, -1)).transpose(1, 2) for pool in self.caches]
        pair = rows[0].split(self.widths, dim=3) if self.is_latent else (rows[0], rows[-1])
        return [
            x.to(dtype, memory_format=torch.contiguous_format, copy=True)
            for x, dtype in zip(pair, self.given_types, strict=True)
        ]

    def _move(self, kept: Tensor, capacity: int) -> None:
        for index, pool in enumerate(self.caches):
            moved: dict[str, Any] = {}
            for name, part in parts(pool).items():
                with torch.inference_mode(False):
                    moved[name] = part.new_empty(capacity, *part.shape[1:])
                torch.index_select(as_bytes(part), 0, kept, out=as_bytes(moved[name])[: len(kept)])
            self.caches[index] = replace(pool, **moved)
