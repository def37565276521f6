"""The indexer, which chooses the keys that sparse attention reads."""

from typing import Any

from ._arrays import Result, allows, check_count, last_extent, shape_of
from ._dispatch import run
from ._types import ArgumentError, Array, Context, KeyStream

__all__ = ["index_topk"]


def _lists(q: Array, weights: Array | None, names: tuple[str, str], count: int | None, given: Array | None) -> Any:
    """The array for an output that is asked for by its lists' length, by itself, or by both."""
    if count is None:
        return given
    check_count("index_topk", names[0], count, 0, 2**30 - 1)
    if given is None:
        return Result(q, (*shape_of(q)[: -1 if weights is None else -2], count), "int32")
    if not allows(count, last_extent(given)):
        problem = f"is {count}, but ", names[1], f" has {last_extent(given)} entries per list"
        raise ArgumentError("index_topk", names[0], *problem)
    return given


def index_topk(
    q: Array,
    weights: Array | None,
    keys: KeyStream,
    top_k: int | None = None,
    *,
    cu_seqlens_q: Array | None = None,
    q_lens: Array | None = None,
    block_size: int = 1,
    newest_blocks: int | None = None,
    top_rows: int | None = None,
    slots_in: KeyStream | None = None,
    out: Array | None = None,
    rows: Array | None = None,
    scores: Array | None = None,
    return_scores: bool = False,
    context: Context | None = None,
) -> Any:
    """The `top_k` visible positions j of `keys` with the highest `sum(weights[g] * relu(dot(q[g], keys[j])))`.

    q is [Q, G, D] and `weights` [Q, G]. The result is int32 [Q, top_k], in ascending order and then -1. Ties go to
    the lower position. Without weights it is [Q, G, top_k]: a list for each head, by plain dot products. If `keys` has
    indices, only the blocks that they list are searched. Beside MXFP4 keys, q is quantised as they were.

    With a `block_size`, the result lists blocks, ranked by their best position. The last `newest_blocks` visible ones
    (1 by default) are always among them. `top_rows` asks for that many best positions too.

    With `slots_in`, each position is replaced by its slot in that stream's cache. `out` may stand in for `top_k`, and
    `rows` for `top_rows`. With `return_scores` or rows, the result is a tuple: indices, float32 scores, rows.
    """
    if (out := _lists(q, weights, ("top_k", "out"), top_k, out)) is None:
        raise ArgumentError("index_topk", "top_k", "is required, unless ", "out", " is given")
    rows = _lists(q, weights, ("top_rows", "rows"), top_rows, rows)
    if return_scores and scores is None:
        scores = Result(q, shape_of(out), "float32")
    operands = {"q": q, "weights": weights, "keys": keys, "out": out, "scores": scores, "rows": rows}
    options = {"cu_seqlens_q": cu_seqlens_q, "q_lens": q_lens, "slots_in": slots_in, "context": context}
    done = run("index_topk", {**operands, **options, "block_size": block_size, "newest_blocks": newest_blocks})
    if not return_scores and rows is None:
        return done["out"]
    return done["out"], *([done["scores"]] if return_scores else []), *([] if rows is None else [done["rows"]])
