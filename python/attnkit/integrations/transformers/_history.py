"""What a batch has seen so far, and how it lives inside transformers' cache object."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from ..._types import ArgumentError
from ._pages import Integers, Pages


class History:
    """The pages and compressor states of every layer.

    transformers counts the columns of a padded batch. Only real tokens are stored, so here lengths differ by request.
    """

    def __init__(self, recording: bool = False) -> None:
        self.clear()
        self.recording = recording
        """Whether draft tokens are being tried, so that all columns since `accepted` may yet be taken back."""
        self.is_running = False

    def clear(self) -> None:
        self.real = np.zeros((0, 0), bool)
        """[requests, columns]: False for padding."""
        self.pages: dict[tuple[int, int | None], Pages] = {}
        """By the tokens that a row stands for, and the window."""
        self.states: dict[Hashable, torch.Tensor] = {}
        self.angles: tuple[torch.Tensor, torch.Tensor] | None = None
        """The compressors' rotary tables."""
        self.accepted = 0
        self.least_columns = 0
        """Cropping to fewer would need rows or states that are gone."""

    @property
    def columns(self) -> int:
        return int(self.real.shape[1])

    def lengths(self, columns: int | None = None) -> Integers:
        return np.asarray(np.count_nonzero(self.real[:, :columns], axis=1))

    def crop(self, columns: int) -> None:
        if columns == 0:
            self.clear()
        elif columns < self.least_columns:
            raise ArgumentError(
                "accelerate",
                "cache",
                f"cannot be cropped to {columns} tokens: this model's windows or compressors keep only what "
                f"{self.least_columns} need. Call activate_past_recording() before the tokens that may be taken back",
            )
        self.real, self.accepted = self.real[:, :columns], columns

    def select(self, requests: torch.Tensor) -> None:
        """Makes the batch these of its requests, which may repeat."""
        if self.columns:
            chosen = torch.as_tensor(requests).cpu().numpy()
            self.real = self.real[chosen]
            for pages in self.pages.values():
                pages.table = pages.table[chosen]
            self.states = {name: state[requests] for name, state in self.states.items()}


class PagedLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """Stands for a layer in transformers' cache. The rows are in the `History`, which all layers share."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, history: History) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.history = history

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Passes the new keys and values on to the attention function, which stores them."""
        if not self.history.is_running:
            raise ArgumentError("accelerate", "cache", "holds attnkit's pages, which only an accelerated model can use")
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self.history.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.history.columns + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """transformers edits a cache layer by layer, and the first has done it for all."""

    lazy_initialization = reset = crop = reorder_cache = batch_select_indices = batch_repeat_interleave = _nothing


class FirstPagedLayer(PagedLayer):  # type: ignore[no-untyped-call]
    def reset(self) -> None:
        self.history.clear()

    def activate_past_recording(self, **kwargs: Any) -> None:
        if not self.history.recording:
            self.history.recording, self.history.accepted = True, self.history.columns

    def crop(self, tokens: int) -> None:
        """Removes `-tokens` columns or, as older versions of transformers allow, keeps at most `tokens`."""
        columns = self.history.columns
        self.history.crop(min(int(tokens), columns) if tokens > 0 else max(columns + int(tokens), 0))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.history.select(beam_idx)

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.history.select(torch.arange(len(self.history.real)).repeat_interleave(repeats))


def history_in(cache: Cache, layers: int) -> History:
    """An empty dynamic cache becomes a paged one in place, so whoever made it goes on using it as before."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        kind = "offloaded" if isinstance(cache, DynamicCache) else f"a {type(cache).__name__}"
        raise ArgumentError("accelerate", "cache", f"is {kind}, expected a DynamicCache: unset cache_implementation")
    if cache.layers and isinstance(cache.layers[0], PagedLayer):
        return cache.layers[0].history
    if cache.get_seq_length():
        raise ArgumentError("accelerate", "cache", "was filled by a model that is not accelerated")
    history = History(recording=any(getattr(layer, "record_past", False) for layer in cache.layers))
    cache.layers = [FirstPagedLayer(history), *(PagedLayer(history) for _ in range(1, layers))]
    return history
