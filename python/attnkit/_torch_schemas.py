"""The operators' arguments, as torch's schemas spell them.

A schema knows no records, so each field of one becomes an argument: `k_cache.scale` is `k_cache_scale`, and the main
array keeps the record's name.
"""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields
from enum import Enum, IntFlag
from typing import Any

import torch

from . import _mla_weights, _native, _types
from ._types import ArgumentError, spell


class Trait(IntFlag):
    """As in src/ops/fields.h."""

    WRITTEN = 1
    OPTIONAL = 2
    MAIN = 4
    SCALE = 8
    KEYWORD = 64


_PUBLIC_TYPES = vars(_types) | vars(_mla_weights)


@dataclass(frozen=True)
class Plain:
    """An argument that a schema can hold as it is. `path` is its name in Python."""

    name: str
    path: str
    type: str
    written: bool = False

    def leaves(self) -> Iterator["Plain"]:
        yield self

    def flatten(self, value: Any, flat: dict[str, Any]) -> None:
        flat[self.name] = value

    def rebuild(self, flat: dict[str, Any]) -> Any:
        return flat.get(self.name)


@dataclass(frozen=True, kw_only=True)
class Choice(Plain):
    """A member of an enum, by name."""

    enum: Any

    def flatten(self, value: Any, flat: dict[str, Any]) -> None:
        if not isinstance(value, self.enum):
            raise _wrong_type(self.path, value, self.enum)
        flat[self.name] = value.name

    def rebuild(self, flat: dict[str, Any]) -> Any:
        if (member := flat.get(self.name)) is not None and member not in self.enum.__members__:
            problem = f"is {member!r}, expected one of {list(self.enum.__members__)}"
            raise ArgumentError("torch.ops.attnkit", self.name, problem)
        return member and self.enum[member]


@dataclass(frozen=True)
class Scale(Plain):
    """A tensor, or a number in an argument of its own."""

    def leaves(self) -> Iterator[Plain]:
        yield self
        yield Plain(f"{self.name}_value", self.path, "float")

    def flatten(self, value: Any, flat: dict[str, Any]) -> None:
        is_array = isinstance(value, torch.Tensor) or hasattr(value, "__dlpack__")
        flat[self.name if is_array else f"{self.name}_value"] = value

    def rebuild(self, flat: dict[str, Any]) -> Any:
        return flat.get(self.name, flat.get(f"{self.name}_value"))


@dataclass(frozen=True)
class Record:
    name: str
    path: str
    kind: type
    parts: dict[str, "Plain | Record"]
    main: "Plain | Record | None"

    def leaves(self) -> Iterator[Plain]:
        for part in self.parts.values():
            yield from part.leaves()

    def flatten(self, value: Any, flat: dict[str, Any]) -> None:
        if isinstance(value, self.kind):
            for field, part in self.parts.items():
                if (given := getattr(value, field)) is not None:
                    part.flatten(given, flat)
        elif isinstance(self.main, Plain):  # a bare array stands for a plain one
            flat[self.name] = value
        else:
            raise _wrong_type(self.path, value, self.kind)

    def rebuild(self, flat: dict[str, Any]) -> Any:
        if self.main and self.name not in flat:
            return None
        required = [field.name for field in fields(self.kind) if field.default is MISSING]
        return self.kind(**dict.fromkeys(required) | rebuild(self.parts, flat))


def _wrong_type(path: str, value: Any, expected: type) -> ArgumentError:
    return ArgumentError("torch.ops.attnkit", path, f"is {spell(value)}, expected an attnkit.{expected.__name__}")


def rebuild(parts: dict[str, Plain | Record], flat: dict[str, Any]) -> dict[str, Any]:
    """Arguments or fields from the flat arguments that were given. None of those may be None."""
    return {name: value for name, part in parts.items() if (value := part.rebuild(flat)) is not None}


def _part(name: str, path: str, kind: str, traits: int, detail: Any) -> Plain | Record:
    written = bool(traits & Trait.WRITTEN)
    if kind not in _PUBLIC_TYPES:
        return (Scale if traits & Trait.SCALE else Plain)(name, path, kind, written)
    if issubclass(public := _PUBLIC_TYPES[kind], Enum):
        return Choice(name, path, "str", enum=public)
    parts, main = {}, None
    for field, inner, own, more in detail:
        is_main = own & Trait.MAIN
        names = name if is_main else f"{name}_{field}", path if is_main and inner == "Tensor" else f"{path}.{field}"
        parts[field] = _part(*names, inner, own if written else own & ~int(Trait.WRITTEN), more)
        main = parts[field] if is_main else main
    return Record(name, path, public, parts, main)


class Signature:
    """One operator's arguments. `operands` are the positional ones, and say whether each may be None."""

    def __init__(self, table: list[tuple[str, str, int, Any]]) -> None:
        parts = {field[0]: _part(field[0], *field) for field in table}
        self.operands = {
            name: bool(traits & Trait.OPTIONAL)
            for name, _, traits, _ in table
            if not traits & Trait.KEYWORD and getattr(parts[name], "main", True)
        }
        self.parts = {name: parts[name] for name in self.operands} | parts
        self.leaves = {leaf.name: leaf for part in self.parts.values() for leaf in part.leaves()}

    def schema(self, plans: bool = False) -> str:
        """The schema of the operator, or of the one that only `plans` it, which writes nothing."""
        positional, keywords = [], []
        for leaf in self.leaves.values():
            spelling = f"{leaf.type}({leaf.name}!)" if leaf.written and not plans else leaf.type
            if leaf.name in self.operands:
                positional.append(f"{spelling}{'?' * self.operands[leaf.name]} {leaf.name}")
            else:
                keywords.append(f"{spelling}? {leaf.name}=None")
        return f"({', '.join([*positional, '*', *keywords])}) -> {'Tensor' if plans else '()'}"


SIGNATURES = {name: Signature(table) for name, table in _native.tables.items()}
