"""Cache layers that also hold compressed rows, each of which pools a group of tokens.

The rows stay where transformers keeps them, so its crops and forks apply. Quantised, each is a string of bytes there.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit import Cache, read_cache, write_mla

from ._inference import untraced, without_backward, working_type
from ._lazy import Recipe
from ._pools import as_bytes, new_pool, parts

_ALIGNMENT = 16  # of each part of a row, for CUDA's fastest loads
_ROOM = "attnkit_room"


class Quantised(Recipe):
    """Rows [B, T, D], in a `pool` with a page for each."""

    def __init__(self, strings: Tensor, form: Cache, like: Tensor) -> None:
        self.shape, self.like = (*strings.shape[:2], like.shape[2]), like
        fields: dict[str, Any] = {}
        rest = strings.flatten(0, 1)
        for name, part in parts(form).items():
            size = as_bytes(part).shape[1]
            fields[name] = rest[:, :size].view(part.dtype).unflatten(1, part.shape[1:])
            rest = rest[:, size + -size % _ALIGNMENT :]
        self.pool = replace(form, **fields)
        self.pages = torch.arange(len(rest), device=rest.device).view(strings.shape[:2])

    def make(self) -> Sequence[Tensor]:
        def read() -> Any:
            return read_cache(self.pool, self.pages.flatten()).view(self.shape).to(self.like.dtype, copy=True)

        return [without_backward(read, [self.like])]


class CompressedRows:
    """A part of `PagedLayer`."""

    form: Cache | None = None
    """An empty pool of the kind that the compressor's rows are quantised to."""

    @untraced
    def update_compressed_states(
        self: Any,
        states: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Any:
        """`attention_mask` counts the real tokens up to each column."""
        if group_size > 1:
            self.note_padding((attention_mask[:, -query_length - 1 :].diff() > 0).cpu().numpy(), query_length)
        held = self.compressed_states.get(name)
        if held is not None and held.is_inference() and not torch.is_inference_mode_enabled():
            held = self.compressed_states[name] = held.clone()  # which can be written in this mode
        update = super().update_compressed_states  # type: ignore[misc]
        if name != "compressor" or not (self.form or self.storage.codes):
            rows = -(-(attention_mask.shape[1] - 1) // group_size)
            if held is not None and held.shape[1] < rows and not (held.requires_grad or states.requires_grad):
                self.compressed_states[name] = _grown(held, rows)
            return update(states, attention_mask, query_length, group_size, name, tail, groups)

        if self.form is None:
            rotary, dtype = self.storage.rotary, self.pools.dtype if self.pools else working_type(states)
            self.form = new_pool((0, 1, 1), states.shape[2], rotary, dtype, self.storage.codes, states.device)
        if held is not None and held.dtype != torch.uint8:
            self.compressed_states[name] = _encode(held, self.form)
        strings = update(_encode(states, self.form), attention_mask, query_length, group_size, name, tail, groups)
        quantised = Quantised(strings, self.form, states)
        return quantised.lazy(0, quantised.shape, states.dtype, states.device)

    def select_history(self: Any, requests: Tensor) -> None:
        """transformers forks the rows, but not what it has recorded for `crop`."""
        for calls in self.compression_history.values():
            for index, (group_size, counts, groups) in enumerate(list(calls)):
                calls[index] = (group_size, counts[requests], groups[requests])


def _grown(held: Tensor, rows: int) -> Tensor:
    """`held` [B, T, D], then zeros. transformers would copy every row to add one, so this keeps room for more.

    Only the newest view knows of the room, so what is cropped, forked or restored starts afresh.
    """
    room = vars(held).pop(_ROOM, None)
    if room is None or room.shape[1] < rows:
        room = pad(held, (0, 0, 0, rows + rows // 16 - held.shape[1]))
    grown: Tensor = room[:, :rows]
    vars(grown)[_ROOM] = room
    return grown


def _encode(rows: Tensor, form: Cache) -> Tensor:
    flat = rows.detach().flatten(0, 1)
    fields: dict[str, Any] = {name: part.new_zeros(len(flat), *part.shape[1:]) for name, part in parts(form).items()}
    write_mla(flat, None, replace(form, **fields), torch.arange(len(flat), device=flat.device))
    strings = [pad(string, (0, -string.shape[1] % _ALIGNMENT)) for string in map(as_bytes, fields.values())]
    return torch.unflatten(torch.cat(strings, dim=1), 0, rows.shape[:2])
