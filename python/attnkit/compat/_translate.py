"""What the translators share: errors under the caller's names, and the little array arithmetic that they do.

The arithmetic sticks to what torch and NumPy spell alike, and only `to_numpy` waits for a GPU.
"""

import math
import operator
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._arrays import allows, current_stream, dtype_of, empty, is_traced, shape_of, torch_of
from .._types import ArgumentError, Array, Context


class BadArgumentError(ArgumentError):
    """Raised inside `called_as`, which fills in the operator."""

    def __init__(self, argument: str, problem: str, *rest: str) -> None:
        super().__init__("", argument, problem, *rest)


class RefusedError(ArgumentError, RuntimeError):
    """The originals raise RuntimeError, so that is what their callers catch."""


@contextmanager
def called_as(operator_name: str, names: Mapping[str, str]) -> Iterator[None]:
    """Reports argument errors as those of `operator_name`, with arguments renamed by `names`."""
    try:
        yield
    except ArgumentError as error:
        raise RefusedError(*error.renamed(operator_name, names).args) from None


def is_scalar(given: Any) -> bool:
    """torch 2.11 cannot trace a look for the shape of a symbolic size, so that is ruled out first."""
    return isinstance(given, int) or len(shape_of(given)) == 0


def integer(name: str, given: Any) -> int:
    """What torch takes for an `int` in a schema: also a NumPy integer, or an integer tensor of one element."""
    # A symbolic size must stay one, and operator.index would make it a constant of the graph.
    if isinstance(given, int) or type(given).__name__ == "SymInt":
        return typing.cast(int, given)
    try:
        return operator.index(given)
    except TypeError:
        raise BadArgumentError(name, f"is {given!r}, expected an integer") from None


def integer_within(name: str, given: Any, least: int, most: int) -> int:
    value = integer(name, given)
    if not least <= value <= most:
        raise BadArgumentError(name, f"is {value}, expected {least} to {most}")
    return value


def real(name: str, given: Any) -> float:
    """What torch takes for a `float` in a schema."""
    if isinstance(given, float):
        return given
    if isinstance(given, int) or (hasattr(given, "__float__") and math.prod(shape_of(given)) == 1):
        return float(given)
    raise BadArgumentError(name, f"is {given!r}, expected a number")


def refuse_dropout(dropout_p: float) -> None:
    if real("dropout_p", dropout_p) != 0:
        raise BadArgumentError("dropout_p", f"is {dropout_p}, but attnkit is for inference and has no dropout")


def check_stream(like: Array, context: Context | None) -> None:
    """A translation's own torch operations run on torch's stream, and would race with kernels on another."""
    stream = getattr(context, "stream", None)
    if stream is not None and not is_traced(like) and current_stream(like) not in (None, stream):
        raise BadArgumentError("context.stream", "is not torch's current stream: choose it with torch.cuda.stream")


def check_shape(name: str, array: Array, meaning: str, *extents: int | None) -> tuple[int, ...]:
    """The array's shape, which must match `extents`. None matches any extent."""
    if array is None:
        raise BadArgumentError(name, "is required")
    if not hasattr(array, "shape"):
        raise BadArgumentError(name, f"is a {type(array).__name__}, expected an array")
    shape = shape_of(array)
    if len(shape) != len(extents) or not all(allows(want, got) for want, got in zip(extents, shape, strict=True)):
        known = ", ".join("any" if extent is None else str(extent) for extent in extents)
        raise BadArgumentError(name, f"has shape {list(shape)}, expected {meaning} = [{known}]")
    return shape


def check_type(name: str, array: Array, *allowed: str) -> None:
    if dtype_of(array) not in allowed:
        raise BadArgumentError(name, f"has type {dtype_of(array)}, expected {' or '.join(allowed)}")


def check_integers(name: str, array: Array, meaning: str, *extents: int | None) -> tuple[int, ...]:
    shape = check_shape(name, array, meaning, *extents)
    check_type(name, array, "int32", "int64")
    return shape


def check_device(name: str, array: Array, like_name: str, like: Array) -> None:
    """For arrays that a translator computes with. The native calls check the rest."""
    here, there = (f"{each.device} (torch)" if torch_of(each) else "cpu (NumPy)" for each in (array, like))
    if here != there:
        raise BadArgumentError(name, f"is on {here}, but ", like_name, f" is on {there}")


def library(array: Array) -> Any:
    return torch_of(array) or np


def on_host(array: Array) -> bool:
    return not getattr(array, "is_cuda", False)


def checks_values(array: Array, context: Context | None) -> bool:
    """Whether the array's values are to be checked: as in the native calls, on a GPU only on request.

    A traced array has none. The native calls still check theirs when the graph runs.
    """
    if is_traced(array):
        return False
    return on_host(array) or (context is not None and context.check_values)


def to_numpy(array: Array) -> Any:
    """Waits for the GPU if the array is on one."""
    return array.cpu().numpy() if torch_of(array) else np.asarray(array)


def beside(like: Array, name: str, array: Array) -> Array:
    """`array` in the library and on the device of `like`."""
    if torch := torch_of(like):
        if on_host(array) and not (on_host(like) or is_traced(like)) and torch.cuda.is_current_stream_capturing():
            raise BadArgumentError(name, "is on the host, where a CUDA graph cannot follow it: hold it on the GPU")
        tensor = array if torch_of(array) else torch.tensor(array)
        return tensor.to(like.device, non_blocking=not on_host(like))
    return to_numpy(array)


def arange(like: Array, count: int) -> Array:
    return library(like).arange(count, device=like.device)


def full(like: Array, shape: Sequence[int], value: Any, dtype: str | None = None) -> Array:
    array = empty("", like, shape, dtype)
    if torch_of(array):
        return array.fill_(value)
    array.fill(value)
    return array


def cast(array: Array, dtype: str) -> Array:
    return array.to(getattr(torch, dtype)) if (torch := torch_of(array)) else array.astype(dtype, copy=False)


def offsets_ending_at(ends: Array) -> Array:
    return library(ends).concatenate([full(ends, (1,), 0), ends])


def owners(offsets: Array, tokens: int) -> tuple[Array, Array]:
    """For each packed token, its request and its place in it. Leftover tokens go to the last request."""
    rows = arange(offsets, tokens)
    requests = library(offsets).searchsorted(cast(offsets[1:-1], "int64"), rows, side="right")
    return requests, rows - offsets[requests]


def mark_empty_rows_positive(lse: Array) -> Array:
    """Most of the originals report +inf, not -inf, for a row that saw no key."""
    replacements: dict[str, Any] = {"nan": math.nan, "posinf": math.inf, "neginf": math.inf}
    return lse.nan_to_num_(**replacements) if torch_of(lse) else np.nan_to_num(lse, copy=False, **replacements)


def head_major_lse(q: Array) -> tuple[Array, Array]:
    """An LSE array [..., H, tokens], and the view of it that a native call fills."""
    *batch, tokens, heads, _ = shape_of(q)
    lse = empty("", q, (*batch, heads, tokens), "float32")
    return lse, lse.swapaxes(-1, -2)
