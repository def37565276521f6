"""The operators that feed `sparse_mla_attention`. docs/sparse-mla.md shows them together in a layer."""

from typing import Any

from ._arrays import Result, allows, check_count, last_extent, shape_of
from ._dispatch import run
from ._types import ArgumentError, Array, Compressor, Context, KeyStream, Pairing

__all__ = ["compress_kv", "hadamard", "index_topk", "rope"]


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    pairing: Pairing = Pairing.ADJACENT,
    leading: bool = False,
    inverse: bool = False,
    out: Array | None = None,
    context: Context | None = None,
) -> Array:
    """Turns pairs of the last R channels of x [Q, H, D] or [Q, D], or of the first R if `leading`.

    `cos` and `sin` are tables [rows, R / 2], of which `positions` [Q] picks each token's row; without positions they
    are [Q, R / 2]. Q is [T] or [B, S], and there an axis of size 1 broadcasts. `out` may be x.
    """
    if out is None:
        out = Result(x, shape_of(x))
    options = {"positions": positions, "pairing": pairing, "leading": leading, "inverse": inverse}
    return run("rope", {"x": x, "cos": cos, "sin": sin, "out": out, "context": context, **options})["out"]


def hadamard(x: Array, *, out: Array | None = None, context: Context | None = None) -> Array:
    """The orthonormal Hadamard transform of the last axis, whose size is a power of two. `out` may be x."""
    if out is None:
        out = Result(x, shape_of(x))
    return run("hadamard", {"x": x, "out": out, "context": context})["out"]


def compress_kv(
    values: Array,
    gates: Array,
    compressor: Compressor,
    state: Array,
    stream: KeyStream,
    *,
    cu_seqlens_q: Array | None = None,
    q_lens: Array | None = None,
    state_slots: Array | None = None,
    context: Context | None = None,
) -> None:
    """Pools, normalises, turns and stores a row of `stream` for each group of tokens that this call completes.

    `values` and `gates` are [Q, C], and the stream's `kv_lens` and `residual` count these tokens too. `state`
    [slots, S, 2 * C] keeps each request's last S tokens, at `[state_slots[b], position % S]`. S is at least the
    number of tokens that a row pools, plus the most draft tokens that may be rejected, less one.
    """
    options = {"cu_seqlens_q": cu_seqlens_q, "q_lens": q_lens, "state_slots": state_slots, "context": context}
    operands = {"values": values, "gates": gates, "compressor": compressor, "state": state, "stream": stream}
    run("compress_kv", operands | options)


def index_topk(
    q: Array,
    weights: Array,
    keys: KeyStream,
    top_k: int | None = None,
    *,
    cu_seqlens_q: Array | None = None,
    q_lens: Array | None = None,
    slots_in: KeyStream | None = None,
    out: Array | None = None,
    scores: Array | None = None,
    return_scores: bool = False,
    context: Context | None = None,
) -> Any:
    """The `top_k` visible positions j of `keys` with the highest `sum(weights[g] * relu(dot(q[g], keys[j])))`.

    q is [Q, G, D] and `weights` [Q, G]. The result is int32 [Q, top_k], in ascending order and then -1. Ties go to
    the lower position. With `slots_in`, each position is replaced by its slot in that stream's cache. With
    `return_scores`, the result is (indices, float32 scores). `out` may stand in for `top_k`.
    """
    if top_k is None and out is None:
        raise ArgumentError("index_topk", "top_k", "is required, unless ", "out", " is given")
    if top_k is not None:
        check_count("index_topk", "top_k", top_k, 0, 2**30 - 1)
    if out is None:
        out = Result(q, (*shape_of(q)[:-2], top_k or 0), "int32")
    elif not allows(top_k, last_extent(out)):
        raise ArgumentError(
            "index_topk", "top_k", f"is {top_k}, but ", "out", f" has {last_extent(out)} entries per list"
        )
    if return_scores and scores is None:
        scores = Result(q, shape_of(out), "float32")
    options = {"cu_seqlens_q": cu_seqlens_q, "q_lens": q_lens, "slots_in": slots_in, "context": context}
    done = run("index_topk", {"q": q, "weights": weights, "keys": keys, "out": out, "scores": scores, **options})
    return (done["out"], done["scores"]) if return_scores else done["out"]
