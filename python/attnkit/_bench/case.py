"""What a family of operators gives `attnkit bench` and `attnkit verify`.

A family is a module that `suite.py` lists, with two functions of the device type ("cpu" or "cuda"): `cases` returns
the shapes to time, and `checks` small, awkward ones that reach every kernel. Both return a list of `Case`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from .._types import Array


class Call:
    """An operator and its arguments, outputs included. The runner adds a context, a workspace and any plan."""

    def __init__(self, operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs


Peer: TypeAlias = Callable[[], Callable[[], Any]]
"""Prepares another library's version of a workload, and returns the function to time.

That function returns its result, or a tuple like `Workload.outputs`, or None if `Workload.check` cannot judge it. A
peer imports what it needs while it prepares, and is left out if that is not installed.
"""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A case's inputs, in place on a device."""

    calls: Sequence[Call]
    """Run in order, many times over: running them again must give the same outputs."""
    outputs: Sequence[Array]
    """Contiguous arrays that the calls fill. The runner spoils them before each check."""
    check: Callable[..., float]
    """Takes the outputs, and returns their worst error as a multiple of its tolerance, or raises."""
    bytes: int = 0
    """The least that must be read and written."""
    flops: int = 0
    int8_ops: int = 0
    copies: bool = False
    """Holds `bytes` against the bandwidth of a copy, and not of reading."""
    peers: Mapping[str, Peer] = field(default_factory=dict)
    """By "library" or "library/variant". A library counts with its fastest variant."""
    stages: Mapping[str, Sequence[Call]] = field(default_factory=dict)
    """Parts of `calls` to time on their own as well."""


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[..., Workload]
    """`build(device, **shape)`. A user may override any of its keywords whose default is a number or a string."""
    shape: Mapping[str, Any] = field(default_factory=dict)
    quick: bool = False
    """Part of `attnkit bench --quick`."""
    baseline: "Case | None" = None
    """Another case of ours, timed in turn with this one in place of its peers."""


def row_error(actual: Any, expected: Any, tolerance: float) -> float:
    """The largest |actual - expected| / |expected| over the rows of the last axis, as a multiple of `tolerance`.

    Averages over many keys are small, so a bound on each element would let a lost tile pass. This does not.
    """
    expected = np.asarray(expected, np.float64)
    errors = np.linalg.norm(np.asarray(actual, np.float64).reshape(expected.shape) - expected, axis=-1)
    allowed = tolerance * np.linalg.norm(expected, axis=-1) + np.finfo(np.float32).tiny
    return float(np.nan_to_num(np.max(errors / allowed, initial=0), nan=np.inf, posinf=np.inf))
