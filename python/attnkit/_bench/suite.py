"""Every case, and the choice among them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from .._types import Layout
from . import (
    attention,
    block_lists,
    caches,
    cliffs,
    depth,
    index,
    preprocess,
    selection,
    sparse_attention,
    sparse_inputs,
)
from .case import Case
from .pages import STORAGE

FAMILIES: tuple[Any, ...] = (
    attention,
    selection,
    sparse_attention,
    block_lists,
    caches,
    index,
    sparse_inputs,
    preprocess,
    depth,
    cliffs,
)

_WORDS = {
    "dtype": ("bfloat16", "float16", "float32"),
    "storage": STORAGE,
    "window_storage": ("", *STORAGE),
    "layout": tuple(layout.name.lower() for layout in Layout),
    "weights": ("float", "int8", "fp8"),
}
_MAY_BE_ZERO = (
    "page_size",
    "value_width",
    "window",
    "top_k",
    "top_rows",
    "listed",
    "shared",
    "q_rank",
    "rotary",
    "pairs",
)


class UsageError(Exception):
    """The command line asks for something that does not exist."""


def all_cases(device_type: str) -> list[Case]:
    return [case for family in FAMILIES for case in family.cases(device_type)]


def all_checks(device_type: str) -> list[Case]:
    return [case for family in FAMILIES for case in family.checks(device_type)]


def select(cases: list[Case], patterns: Sequence[str]) -> list[Case]:
    """The cases whose names match a shell pattern, or all if there is none."""
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            names = ", ".join(dict.fromkeys(case.name for case in cases))
            raise UsageError(f"no case matches {pattern!r}; there are {names}")
    return [case for case in cases if not patterns or any(fnmatchcase(case.name, pattern) for pattern in patterns)]


def full_shape(case: Case) -> dict[str, Any]:
    """All that a user may change about a case, with the values that it has."""
    parameters = inspect.signature(case.build).parameters.values()
    return {p.name: p.default for p in parameters if isinstance(p.default, int | float | str)} | dict(case.shape)


def format_shape(shape: Mapping[str, Any]) -> str:
    """As `--shape` takes it."""
    values = [",".join(map(str, value)) if isinstance(value, tuple | list) else value for value in shape.values()]
    return " ".join(f"{name}={value}" for name, value in zip(shape, values, strict=True))


def _parse(name: str, text: str, like: Any) -> Any:
    if isinstance(like, bool):
        if text.lower() not in ("true", "false"):
            raise UsageError(f"{name} is {text!r}, expected true or false")
        return text.lower() == "true"
    if isinstance(like, str):
        if text not in _WORDS[name]:
            raise UsageError(f"{name} is {text!r}, expected one of {', '.join(_WORDS[name])}")
        return text
    try:
        numbers = tuple((float if isinstance(like, float) else int)(part) for part in text.split(","))
    except ValueError:
        raise UsageError(f"{name} is {text!r}, expected a number") from None
    if len(numbers) > 1 and name != "keys":
        raise UsageError(f"{name} is {text}, expected one number")
    least = 0 if name in _MAY_BE_ZERO else 1
    bits = 20 if name in ("requests", "sequences") else 30  # the host makes lists that long before any array
    if not least <= min(numbers) <= max(numbers) < 2**bits:
        raise UsageError(f"{name} is {text}, expected {least} or more, and below 2^{bits}")
    return numbers if len(numbers) > 1 else numbers[0]


def reshape(case: Case, settings: Sequence[str]) -> Case:
    """The case with `name=value` settings applied, to its baseline too."""
    known, shape = full_shape(case), dict(case.shape)
    for name, _, text in (setting.partition("=") for setting in settings):
        if name not in known:
            raise UsageError(f"{case.name} has no {name!r}; its shape is {format_shape(known)}")
        shape[name] = _parse(name, text, known[name])
    return replace(case, shape=shape, baseline=case.baseline and reshape(case.baseline, settings))
