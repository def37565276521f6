"""FlashAttention's options and results, in native terms."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._arrays import shape_of
from ..._sparse_inputs import rope
from ..._types import Array, Context, Pairing
from .._translate import BadArgumentError, head_major_lse, integer, mark_empty_rows_positive, real

BATCHED = "[batch, tokens, heads, channels]"
NAMES = {"scale": "softmax_scale", "window": "window_size", "page_table": "block_table"}


def _window(given: Any) -> tuple[int, int]:
    """A tuple, list or array of two integers, of which any negative one is unbounded."""
    if given is None:
        return -1, -1
    if ((len(given),) if isinstance(given, (tuple, list)) else shape_of(given)) != (2,):
        raise BadArgumentError("window_size", f"is {given!r}, expected two integers (left, right)")
    return max(integer("window_size", given[0]), -1), max(integer("window_size", given[1]), -1)


def score_options(
    softmax_scale: float | None, causal: bool, window_size: Any, softcap: float | None, alibi_slopes: Array | None
) -> dict[str, Any]:
    softcap = 0.0 if softcap is None else real("softcap", softcap)
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": _window(window_size),
        "softcap": 0.0 if softcap < 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def attend(operator: Callable[..., Array], q: Array, with_lse: bool) -> tuple[Array, Array]:
    if not with_lse:
        return operator(q), None
    lse, token_major = head_major_lse(q)
    return operator(q, lse=token_major), mark_empty_rows_positive(lse)


def rotation(cos: Array, sin: Array, interleaved: bool, context: Context | None) -> Callable[..., Array]:
    """`rope`, on a head's leading channels."""
    pairing = Pairing.ADJACENT if interleaved else Pairing.HALVES
    return partial(rope, cos=cos, sin=sin, pairing=pairing, leading=True, context=context)
