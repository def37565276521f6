"""How far a correct attention kernel may be from the reference, element by element.

A kernel sums in float32. It may round these to the queries' type, and nothing else: the softmax weights, the decoded
values of an int8 or float8 cache, and an int8 query times its scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .._arrays import dtype_of
from .._types import Array
from ._arrays import Floats, Integers, to_floats, to_integers
from ._attention import PROBLEMS
from ._softmax import Block, Problem, product

_FLOAT32_STEPS = 2.0**-21  # eight roundings: what a dot product, a few scalings and an exponential come to


def roundoff(dtype: str) -> float:
    """The largest relative error of rounding a normal number to `dtype`."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def _underflow(dtype: str) -> float:
    """The largest absolute error in a tiny number. In float32's range, a factor of it may have been flushed to zero."""
    return 2.0**-25 if dtype == "float16" else 2.0**-110


def assert_within(name: str, actual: Array, expected: Floats, bound: Floats | float) -> None:
    """Raises AssertionError, naming the worst element, unless each is within its bound or equal (as infinities are)."""
    got = to_floats(actual)
    if got.shape != expected.shape:
        raise AssertionError(f"{name} has shape {got.shape}, expected {expected.shape}")
    with np.errstate(invalid="ignore", divide="ignore"):
        excess = np.where(got == expected, 0, np.nan_to_num(np.abs(got - expected) / bound, nan=np.inf))
    if (wrong := excess > 1).any():
        worst = tuple(int(i) for i in np.unravel_index(excess.argmax(), excess.shape))
        spans = ", ".join(f"{i.min()}..{i.max()}" for i in np.nonzero(np.atleast_1d(wrong)))
        raise AssertionError(
            f"{name}{list(worst)} is {got[worst]:.7g}, expected {expected[worst]:.7g} "
            f"+- {np.broadcast_to(bound, got.shape)[worst]:.2g}; {wrong.sum()} of {wrong.size} elements "
            f"{got.shape} are wrong, {np.isnan(got).sum()} of them NaN, within [{spans}]"
        )


@dataclass
class Expected:
    """The exact results [tokens, heads, ...] of a call, and the error that each element may have."""

    tokens: Integers
    out: Floats
    out_error: Floats  # before it is rounded to its own type
    lse: Floats
    lse_error: Floats
    max_scores: Floats
    max_scores_error: Floats

    def check(self, out: Array, lse: Array | None = None, max_scores: Array | None = None) -> None:
        """Raises AssertionError unless these are a correct kernel's results."""
        rounding = roundoff(dtype_of(out)) * (np.abs(self.out) + self.out_error) + _underflow(dtype_of(out))
        assert_within("out", self._rows(out, 2), self.out, self.out_error + rounding)
        if lse is not None:
            assert_within("lse", self._rows(lse, 1), self.lse, self.lse_error)
        if max_scores is not None:
            assert_within("max_scores", self._rows(max_scores, 1), self.max_scores, self.max_scores_error)

    def _rows(self, result: Array, inner_axes: int) -> Array:
        return result.reshape(-1, *result.shape[-inner_axes:])[self.tokens]


def _compute_type(problem: Problem) -> str:
    if problem.given_q.dtype != np.int8:
        return dtype_of(problem.given_q)
    if "q_rope" in problem.options:
        return dtype_of(problem.q_rope)
    return "float16" if dtype_of(problem.options.get("out")) == "float16" else "bfloat16"


def _errors(problem: Problem, block: Block) -> tuple[Floats, Floats, Floats]:
    """Bounds for out, the LSE and the largest score. Score errors d[j] move out by sum p[j] d[j] (v[j] - out)."""
    dtype = _compute_type(problem)
    unit, p, v, out = roundoff(dtype), block.weights, np.abs(block.v), np.abs(block.out)
    seen = np.isfinite(block.scores)
    magnitude = np.abs(block.scale) * product(np.abs(block.q), np.abs(block.k).T)
    score_error = _FLOAT32_STEPS * (1 + problem.softcap + magnitude + np.abs(np.where(seen, block.scores, 0)))

    # Errors that may all lean one way: those of the scores, of the weights' rounding and of a long float32 sum.
    weight_error = p * (score_error + unit + _FLOAT32_STEPS * (2 + len(v) ** 0.5 / 4))
    weight_error += _underflow(dtype) * seen * p.max(axis=-1, keepdims=True, initial=0)
    lse_error = weight_error.sum(axis=-1)
    out_error = product(weight_error, v) + lse_error[..., None] * out
    quantised_keys = any(stream.keys.quantised for stream in problem.streams)
    if quantised_keys if problem.values is None else problem.values.quantised:
        out_error += unit * product(p, v) + _underflow(dtype)

    # The roundings of a dot product's operands are independent, so they add in squares; 3 units is 7 deviations.
    # Their worst case is larger by the root of the width, and would pass a kernel that dropped a key.
    if operands := quantised_keys + (problem.given_q.dtype == np.int8):
        spread = 3 * np.sqrt(operands * product(block.q**2, block.k.T**2)) + operands * np.abs(block.dots)
        rounded = unit * np.abs(block.scale) * spread
        squares = (p * rounded) ** 2
        total = np.sqrt(squares.sum(axis=-1))
        out_error += np.sqrt(product(squares, v**2)) + total[..., None] * out
        lse_error += (p * rounded).sum(axis=-1)
        score_error += rounded

    largest_error = (score_error * seen).max(axis=-1, initial=0)
    if not problem.options.get("lse_counts_sink", True):  # the sink no longer dilutes the keys' errors
        lse_error /= np.maximum(p.sum(axis=-1), 1e-300)
        lse_error += largest_error * (p.sum(axis=-1) == 0) + unit
    lse_error += _FLOAT32_STEPS * (1 + np.abs(np.where(np.isfinite(block.lse), block.lse, 0)))
    return out_error, lse_error, largest_error


def expect(operator: Callable[..., Any], /, *args: Any, only_tokens: Array | None = None, **kwargs: Any) -> Expected:
    """What the attention call `operator(*args, **kwargs)` must give.

    `only_tokens` limits the work, and the check, to some of the query tokens, numbered through q's token axes.
    """
    problem = PROBLEMS[operator.__name__](*args, **kwargs)
    tokens = np.arange(problem.tokens) if only_tokens is None else np.unique(to_integers(only_tokens))
    rows = (len(tokens), problem.heads)
    out, out_error = np.zeros((2, *rows, problem.value_width))
    lse, max_scores = np.full((2, *rows), -np.inf)
    lse_error, max_scores_error = np.zeros((2, *rows))
    for block in problem.blocks(tokens):
        at = (np.searchsorted(tokens, block.at[0]), block.at[1])
        out[at], lse[at], max_scores[at] = block.out, block.lse, block.scores.max(axis=-1, initial=-np.inf)
        out_error[at], lse_error[at], max_scores_error[at] = _errors(problem, block)
    factor = problem.out_scale[:, None]
    return Expected(tokens, out * factor, out_error * np.abs(factor), lse, lse_error, max_scores, max_scores_error)
