"""The computation behind every attention operator: queries run one softmax over the rows that they select."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._types import Array, Cache, KeyStream
from ._arrays import Floats, Integers, to_floats, to_numpy
from ._caches import Rows
from ._packed import q8_0_groups
from ._selection import Stream, request_tokens

_QUERIES_AT_ONCE = 64  # bounds the memory of a long prefill


@dataclass
class Block:
    """Some tokens of one request, with the heads that share a KV head. Unlabelled arrays are [tokens, heads, keys]."""

    at: tuple[Integers, slice]  # where its rows are in a result [all tokens, all heads, ...]
    q: Floats  # [tokens, heads, Dk], with every scale but the score's applied
    k: Floats  # [keys, Dk]
    v: Floats  # [keys, Dv]
    scale: Floats  # [heads, 1]
    dots: Floats
    scores: Floats
    weights: Floats
    out: Floats  # [tokens, heads, Dv], before out_scale
    lse: Floats  # [tokens, heads]


def product(a: Floats, b: Floats) -> Floats:
    """`a @ b` for a matrix b, as one product and not one per token."""
    return np.tensordot(a, b, axes=1)


def log_sum_exp(x: Floats, axis: int) -> Floats:
    largest = x.max(axis, initial=-np.inf)
    shift = np.where(np.isfinite(largest), largest, 0)
    with np.errstate(divide="ignore"):
        return np.asarray(shift + np.log(np.exp(x - np.expand_dims(shift, axis)).sum(axis)))


def normalised(scores: Floats, lse: Floats) -> Floats:
    """exp(scores - lse), which is 0 in a row that saw nothing."""
    return np.exp(scores - np.where(lse == -np.inf, 0, lse))


class Problem:
    """An attention call. `values` is a cache, or the number of leading key channels that are the value."""

    def __init__(
        self, q: Array, streams: list[KeyStream], values: Cache | Array | int, options: dict[str, Any]
    ) -> None:
        self.options = {name: value for name, value in options.items() if value is not None}
        self.given_q = to_numpy(q)
        self.token_shape, self.heads = self.given_q.shape[:-2], self.given_q.shape[-2]
        self.tokens = int(np.prod(self.token_shape))
        self.requests = request_tokens(self.token_shape, options.get("cu_seqlens_q"), options.get("q_lens"))
        self.streams = [Stream(stream, self.token_shape, self.heads, **self.options) for stream in streams]
        self.values = None if isinstance(values, int) else Rows(values, streams[0].cu_seqlens_kv is not None)
        self.value_width = int(values) if self.values is None else self.values.width  # type: ignore[arg-type]
        self.q_rope = to_numpy(self.options.get("q_rope", self.given_q[..., :0]))

        per_request = (len(self.requests), self.heads)
        scale = self.options.get("scale", self.streams[0].keys.width ** -0.5)
        factor = self._floats("request_scale", 1)
        self.scale = np.broadcast_to(scale * (factor[:, None] if factor.ndim == 1 else factor), per_request)
        self.slopes = np.broadcast_to(self._floats("alibi_slopes", 0), per_request)
        self.q_scale = np.broadcast_to(self._floats("q_scale", 1), (*self.token_shape, self.heads))
        self.out_scale = np.broadcast_to(self._floats("out_scale", 1), self.heads)
        self.sinks = np.broadcast_to(self._floats("sinks", -np.inf), self.heads)
        self.slot_bias = None if options.get("slot_bias") is None else to_floats(options["slot_bias"]).ravel()
        self.softcap = self.options.get("softcap", 0)

    def _floats(self, name: str, default: float) -> Floats:
        return to_floats(self.options.get(name, default))

    def solve(self) -> Any:
        out = np.zeros((self.tokens, self.heads, self.value_width))
        lse = np.full((self.tokens, self.heads), -np.inf)
        for block in self.blocks():
            out[block.at], lse[block.at] = block.out, block.lse
        out = (out * self.out_scale[:, None]).reshape(*self.token_shape, *out.shape[1:])
        return (out, lse.reshape(out.shape[:-1])) if self.options.get("return_lse") else out

    def batches(self, only_tokens: Integers | None = None) -> Iterator[tuple[int, Integers, Integers]]:
        """A request, some of its tokens, and their places counted from its end."""
        step = 1 if any(stream.indices is not None for stream in self.streams) else _QUERIES_AT_ONCE
        wanted = np.full(self.tokens, only_tokens is None)
        if only_tokens is not None:
            wanted[only_tokens] = True
        for request, used in enumerate(self.requests):
            chosen = used[wanted[used]]
            for first in range(0, len(chosen), step):
                tokens = chosen[first : first + step]
                yield request, tokens, tokens - used[-1] - 1

    def blocks(self, only_tokens: Integers | None = None) -> Iterator[Block]:
        for request, tokens, from_end in self.batches(only_tokens):
            for kv_head in range(self.streams[0].kv_heads):
                yield self._block(request, kv_head, tokens, from_end)

    def _block(self, request: int, kv_head: int, tokens: Integers, from_end: Integers) -> Block:
        group = self.heads // self.streams[0].kv_heads
        heads = slice(kv_head * group, (kv_head + 1) * group)
        at: tuple[Any, ...] = (*np.unravel_index(tokens, self.token_shape), heads)
        q = self.given_q[at].astype(np.float64) * self.q_scale[at][..., None]
        q = np.concatenate([q, self.q_rope[at].astype(np.float64)], axis=-1)
        if self.options.get("quantise_q"):
            with np.errstate(divide="ignore"):
                codes, scales = q8_0_groups(q.astype(np.float32).reshape(*q.shape[:-1], -1, 32))
            q = (codes * scales.astype(np.float16)[..., None]).reshape(q.shape)
        selections = [stream.select(request, kv_head, tokens, from_end) for stream in self.streams]
        first = selections[0]  # only operators with one stream have other biases, or values of their own
        k = np.vstack([s.keys.read(chosen.slots, kv_head) for s, chosen in zip(self.streams, selections, strict=True)])
        v = k[:, : self.value_width] if self.values is None else self.values.read(first.slots, kv_head)

        dots = product(q, k.T)
        scale = self.scale[request, heads, None]
        scores = scale * (dots if self.slot_bias is None else dots + self.slot_bias[first.slots])
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if self.slopes.any():
            distance = np.abs(first.query_positions[:, None, None] - first.key_positions)
            scores -= self.slopes[request, heads, None] * distance
        terms = np.concatenate([chosen.terms for chosen in selections], axis=-1)
        scores = np.where(terms == -np.inf, -np.inf, scores + np.where(terms == -np.inf, 0, terms))

        keys_lse = log_sum_exp(scores, axis=-1)
        lse = np.logaddexp(keys_lse, self.sinks[heads])
        weights = normalised(scores, lse[..., None])
        reported = lse if self.options.get("lse_counts_sink", True) else keys_lse
        return Block((tokens, heads), q, k, v, scale, dots, scores, weights, product(weights, v), reported)
