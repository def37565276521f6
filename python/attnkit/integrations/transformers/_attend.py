"""The attention function. It computes what the model passes, by the shortest way that gives the same result."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from attnkit import ArgumentError, Cache, KeyStream, attention, mla_attention, paged_attention, sparse_mla_attention

from ._cache import Stored
from ._inference import untraced, without_backward, working_type
from ._latents import Expanded
from ._lazy import real, untouched
from ._lists import Lists, block_lists, mask_within_blocks, narrowed, token_lists
from ._masks import mask_options


class Call(NamedTuple):
    operator: str
    read_pages: bool
    read_mask: bool
    remark: str | None


last_calls: WeakKeyDictionary[torch.nn.Module, Call] = WeakKeyDictionary()


@untraced
def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [B, heads, tokens, D] and returns [B, Sq, H, Dv].

    `indices` [B, Sq, K] narrows what the mask shows, and so does `block_indices` [B, KV heads, Sq, K].
    """
    refuse_dropout(dropout)
    sinks = sinks if s_aux is None else s_aux
    options: dict[str, Any] = {"scale": query.shape[3] ** -0.5 if scaling is None else scaling}
    if softcap:
        options["softcap"] = softcap
    if block_indices is not None:
        options |= block_lists(module, block_indices)
        if attention_mask is None:
            attention_mask = mask_within_blocks(module, query, key.shape[2])
    is_ragged = attention_mask is None and others.get("cu_seq_lens_q") is not None
    is_causal = attention_mask is None and (getattr(module, "is_causal", False) if is_causal is None else is_causal)

    listed = None
    if indices is not None and options.keys() == {"scale"} and position_bias is None and not (is_ragged or is_causal):
        listed = token_lists(indices, attention_mask, key.shape[2])
    if listed is not None and "indices" not in listed:
        options, listed, indices = options | listed, None, None
    queries = others["max_length_q"] if is_ragged else query.shape[2]
    keys = Keys(key, value, queries, prefers_latents=listed is not None, whole="block_size" in (listed or options))
    if listed is None:
        mask = attention_mask if indices is None else narrowed(attention_mask, indices, keys.length)
        shape = (max(len(query), keys.requests), 1, query.shape[2], keys.length)
        options |= mask_options(mask, position_bias, shape, keys.stored)
        if is_ragged:
            options |= _ragged_options(module, others)
        if mask is None and is_causal:
            options["causal"] = True
            if 1 < shape[2] < shape[3] and not is_ragged:  # as in sdpa, the keys after the queries are a cache's spare
                end = shape[2] + (keys.stored.start if keys.stored else 0)
                options["kv_lens"] = torch.full(shape[:1], end, device=query.device)

    def run() -> Any:
        q = query.transpose(1, 2)
        if sinks is None or sinks.ndim == 1:
            return keys.attend(module, q, listed, options if sinks is None else options | {"sinks": sinks})
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        out = keys.attend(module, q, listed, options | {"lse": lse})
        # Each query has sinks of its own [B, H, Sq, n], which take their share from the result.
        return (out * torch.sigmoid(lse - sinks.float().logsumexp(3).transpose(1, 2))[..., None]).to(out.dtype)

    return without_backward(run, (query, *keys.inputs, options.get("mask"), sinks)), None


def refuse_dropout(dropout: float) -> None:
    if dropout:
        raise ArgumentError("attention", "dropout", f"is {dropout}, but attnkit is for inference: call model.eval()")


class Keys:
    """Keys and values in the least form that they came in: pages or tensors, of latents or of every head."""

    def __init__(self, key: Tensor, value: Tensor, queries: int, prefers_latents: bool, whole: bool = False) -> None:
        """With `whole`, the operator's key 0 must be the model's, as it is not in pages behind a window."""
        self.expanded, self.remark = untouched(Expanded, key, value), None
        if self.expanded:
            stored = untouched(Stored, *self.expanded.rows)
            if prefers_latents or (stored and stored.window) or not self.expanded.is_cheaper(queries):
                key, value = self.expanded.rows
            else:
                self.expanded, self.remark = None, "so many queries take fewer products with the latents expanded"
        stored = untouched(Stored, key, value)
        fits = stored and stored.pools.is_latent == bool(self.expanded) and not (whole and stored.start)
        self.stored = stored if fits else None
        self.inputs: tuple[Any, ...]
        if self.stored:
            table = self.stored.table
            self.requests, self.length = len(table.entries), table.columns - self.stored.start
            self.dtype, self.inputs = self.stored.pools.dtype, self.stored.inputs
        else:
            self.inputs = key, value = real(key), real(value)
            self.requests, self.length, self.dtype = len(key), key.shape[2], working_type(value)
        if self.expanded:
            self.inputs += (self.expanded.weight,)

    def attend(self, module: torch.nn.Module, q: Tensor, listed: Lists | None, options: dict[str, Any]) -> Any:
        """For queries [B, Sq, H, D]. With `listed`, each sees those keys and no others."""
        given_type = working_type(q)
        if q.dtype != self.dtype or len(q) < self.requests:
            q = q.to(self.dtype).expand(max(len(q), self.requests), -1, -1, -1)
        if self.expanded:
            q = self.expanded.absorb(q)
        operator, out = self._on_pages(q, listed, options) if self.stored else self._on_tensors(q, listed, options)
        last_calls[module] = Call(operator.__name__, self.stored is not None, "mask" in options, self.remark)
        if self.expanded:
            out = self.expanded.values(out)
        return out if self.stored is None or out.dtype == given_type else out.to(given_type)

    def _on_pages(self, q: Tensor, listed: Lists | None, options: dict[str, Any]) -> tuple[Any, Any]:
        assert self.stored
        table, pools, start = self.stored.table, self.stored.pools, self.stored.start
        if "kv_lens" not in options:
            options = options | {"kv_lens": table.lengths}
        if listed and start:
            listed = listed | {"indices": listed["indices"].where(listed["indices"] < 0, listed["indices"] + start)}
        if len(pools.caches) == 2:
            options = options | (listed or {})
            return paged_attention, paged_attention(q, pools.caches[0], pools.caches[1], table.tensor, **options)
        options = options | {"value_width": pools.widths[0]}
        if listed is None:
            return mla_attention, mla_attention(q, pools.caches[0], table.tensor, **options)
        stream = KeyStream(pools.caches[0], table.tensor, options.pop("kv_lens"), **listed)
        return sparse_mla_attention, sparse_mla_attention(q, stream, **options)

    def _on_tensors(self, q: Tensor, listed: Lists | None, options: dict[str, Any]) -> tuple[Any, Any]:
        k, v = (x.to(self.dtype).expand(len(q), -1, -1, -1).transpose(1, 2) for x in self.inputs[:2])
        if is_ragged := "cu_seqlens_q" in options:
            q, k, v = q[0], k[0], v[0]
        if self.expanded:
            rows = Cache(k, rope=v if v.shape[-1] else None)
            if listed is not None:
                stream = KeyStream(rows, **listed)
                return sparse_mla_attention, sparse_mla_attention(q, stream, value_width=k.shape[-1], **options)
            k, v = rows, k
        out = attention(q, k, v, **options, **listed or {})
        return attention, out[None] if is_ragged else out


def _ragged_options(module: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Continuous batching joins its requests into one row, and builds no mask."""
    options = {"cu_seqlens_q": given["cu_seq_lens_q"], "cu_seqlens_kv": given["cu_seq_lens_k"]}
    window = given.get("sliding_window")
    if "sliding_window" not in given:  # some models have it only in their masks, which it would build by this rule
        kinds = getattr(module.config, "layer_types", None)
        if kinds is None or kinds[module.layer_idx] == "sliding_attention":
            window = getattr(module.config, "sliding_window", None)
    return options | {"window": (window - 1, window - 1)} if window else options
