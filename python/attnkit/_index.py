"""The indexer, which chooses the keys that sparse attention reads."""

from typing import Any

from ._arrays import Result, allows, check_count, last_extent, shape_of
from ._dispatch import run
from ._types import ArgumentError, Array, Context, KeyStream

__all__ = ["index_topk"]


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
