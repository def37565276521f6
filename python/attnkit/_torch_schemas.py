"""The operators' arguments, as torch's schemas spell them.

A schema knows no records, so each field of one becomes an argument: `k_cache.scale` is `k_cache_scale`, and the main
array keeps the record's name. Below, "!" marks what a call writes, and "?" an operand that may be None.
"""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from typing import Any

from ._mla_weights import MlaWeights, Projection, WeightLayout
from ._types import ArgumentError, Cache, Compressor, Context, Format, IndexMode, KeyStream, Layout, MaskRows, Pairing

_QUERIES = "Tensor cu_seqlens_q, Tensor q_lens"
_SOFTMAX = f"{_QUERIES}, Tensor q_rope, float scale, Tensor sinks, Tensor! lse, Tensor plan, bool batch_invariant"
_ATTENTION = f"""{_SOFTMAX}, Tensor q_positions, Tensor kv_starts, bool causal, SymInt[] window, float softcap,
    Tensor request_scale, Tensor q_scale, Tensor out_scale, Tensor alibi_slopes, Tensor mask, MaskRows mask_rows,
    Tensor slot_bias"""
_PAGES = "Tensor page_table, Tensor kv_lens"

# Operands, which are positional, then options.
_OPERATORS = {
    "paged_attention": (f"Tensor q, Cache k_cache, Cache v_cache, {_PAGES}, Tensor! out", _ATTENTION),
    "attention": ("Tensor q, Cache k, Cache v, Tensor! out", f"Tensor cu_seqlens_kv, Tensor kv_lens, {_ATTENTION}"),
    "mla_attention": (f"Tensor q, Cache cache, {_PAGES}, Tensor! out", _ATTENTION),
    "sparse_mla_attention": (
        "Tensor q, KeyStream kv, KeyStream? extra, Tensor! out",
        f"{_SOFTMAX}, bool lse_counts_sink, Tensor! max_scores",
    ),
    "merge_attention": ("Tensor[] outs, Tensor[] lses, Tensor! out", "Tensor! lse"),
    "write_kv": ("Tensor k, Tensor? v, Cache! k_cache, Cache!? v_cache, Tensor slots", ""),
    "write_mla": ("Tensor latent, Tensor? rope, Cache! cache, Tensor slots", ""),
    "read_cache": ("Cache cache, Tensor slots, Tensor! out", ""),
    "rope": (
        "Tensor x, Tensor cos, Tensor sin, Tensor! out",
        "Tensor positions, Pairing pairing, bool leading, bool inverse",
    ),
    "hadamard": ("Tensor x, Tensor! out", ""),
    "compress_kv": (
        "Tensor values, Tensor gates, Tensor! state, KeyStream! stream",
        f"Compressor compressor, {_QUERIES}, Tensor state_slots",
    ),
    "index_topk": (
        "Tensor q, Tensor weights, KeyStream keys, Tensor! out",
        f"{_QUERIES}, Tensor! scores, KeyStream slots_in",
    ),
    "pack_projection": ("Projection source, Projection! out", ""),
    "mla_preprocess": (
        "Tensor hidden, Tensor? cos, Tensor? sin, Cache! cache, Tensor slots, Tensor! out",
        "MlaWeights weights, Tensor! out_rope, Tensor out_scale, Tensor! q_latent",
    ),
    "mla_project_values": ("Tensor latents, Tensor! out", "MlaWeights weights"),
    "mla_expand": ("Cache cache, Tensor slots, Tensor! k, Tensor! v", "MlaWeights weights"),
    "unpad": ("Tensor padded, Tensor lens, Tensor! out", "Tensor! cu_seqlens, Tensor! padding_offsets"),
    "repad": ("Tensor packed, Tensor lens, Tensor! out", ""),
    "last_tokens": ("Tensor packed, Tensor lens, Tensor! out", ""),
    "la_preprocess": ("Tensor q, Tensor k, Tensor v, Tensor! out_q, Tensor! out_k, Tensor! out_v", ""),
}

# Here "!" marks the fields that are written if the record is.
_RECORDS: dict[str, tuple[type, str]] = {
    "Cache": (Cache, "Tensor! data, Layout layout, Format format, Scale! scale, Tensor offset, Tensor! rope"),
    "KeyStream": (
        KeyStream,
        f"""Cache! cache, {_PAGES}, Tensor cu_seqlens_kv, Tensor indices, Tensor index_lens, IndexMode index_mode,
        bool causal, SymInt[] window, SymInt ratio, Tensor residual, Tensor q_positions""",
    ),
    "Compressor": (
        Compressor,
        "Tensor position_bias, Tensor gain, Tensor cos, Tensor sin, float epsilon, bool hadamard",
    ),
    "Projection": (Projection, "Tensor! weight, WeightLayout layout, Tensor! scale, Tensor bias"),
    "MlaWeights": (
        MlaWeights,
        """Projection kv_down, Projection q_down, Projection q_up, Projection k_up, Projection v_up, Tensor input_norm,
        Tensor input_norm_bias, Tensor q_norm, Tensor q_norm_bias, Tensor kv_norm, float input_epsilon,
        float latent_epsilon, Tensor hidden_scale, Tensor hidden_offset, Tensor q_latent_scale, Tensor q_latent_offset,
        Pairing pairing""",
    ),
    "Context": (Context, "int stream, int threads, Tensor! workspace, str kernel_set, bool check_values"),
}
_MAIN_FIELDS = {Cache: "data", KeyStream: "cache", Projection: "weight"}
_ENUMS: dict[str, type[Enum]] = {
    enum.__name__: enum for enum in (Format, IndexMode, Layout, MaskRows, Pairing, WeightLayout)
}


@dataclass(frozen=True)
class Plain:
    """An argument that a schema can hold as it is."""

    name: str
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
            raise ArgumentError("torch.ops.attnkit", self.name, f"is not an attnkit.{self.enum.__name__}")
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
        yield Plain(f"{self.name}_value", "float")

    def flatten(self, value: Any, flat: dict[str, Any]) -> None:
        flat[self.name if hasattr(value, "shape") else f"{self.name}_value"] = value

    def rebuild(self, flat: dict[str, Any]) -> Any:
        return flat.get(self.name, flat.get(f"{self.name}_value"))


@dataclass(frozen=True)
class Record:
    name: str
    kind: type
    parts: dict[str, "Plain | Record"]
    required: tuple[str, ...]

    def leaves(self) -> Iterator[Plain]:
        for part in self.parts.values():
            yield from part.leaves()

    def flatten(self, value: Any, flat: dict[str, Any]) -> None:
        if isinstance(value, self.kind):
            for field, part in self.parts.items():
                if (given := getattr(value, field)) is not None:
                    part.flatten(given, flat)
        elif self.kind in (Cache, Projection):  # a bare array stands for a plain one
            flat[self.name] = value
        else:
            raise ArgumentError("torch.ops.attnkit", self.name, f"is not an attnkit.{self.kind.__name__}")

    def rebuild(self, flat: dict[str, Any]) -> Any:
        if self.kind in _MAIN_FIELDS and self.name not in flat:
            return None
        return self.kind(**dict.fromkeys(self.required) | rebuild(self.parts, flat))


def rebuild(parts: dict[str, Plain | Record], flat: dict[str, Any]) -> dict[str, Any]:
    """Arguments or fields from the flat arguments that were given. None of those may be None."""
    return {name: value for name, part in parts.items() if (value := part.rebuild(flat)) is not None}


def _entries(declarations: str) -> list[list[str]]:
    return [declaration.split() for declaration in declarations.split(",") if declaration.strip()]


def _parse(spelling: str, name: str, may_write: bool = True) -> Plain | Record:
    base, written = spelling.rstrip("!?"), may_write and "!" in spelling
    if base in _ENUMS:
        return Choice(name, "str", enum=_ENUMS[base])
    if base == "Scale":
        return Scale(name, "Tensor", written)
    if base not in _RECORDS:
        return Plain(name, base, written)
    kind, declarations = _RECORDS[base]
    parts = {
        field: _parse(inner, name if field == _MAIN_FIELDS.get(kind) else f"{name}_{field}", written)
        for inner, field in _entries(declarations)
    }
    return Record(name, kind, parts, tuple(field.name for field in fields(kind) if field.default is MISSING))


class Signature:
    """One operator's arguments. `operands` are the positional ones, and say whether each may be None."""

    def __init__(self, operands: str, options: str) -> None:
        self.operands = {name: spelling.endswith("?") for spelling, name in _entries(operands)}
        entries = _entries(f"{operands}, {options}, Context! context")
        self.parts = {name: _parse(spelling, name) for spelling, name in entries}
        self.leaves = [leaf for part in self.parts.values() for leaf in part.leaves()]
        self.written = tuple(leaf.name for leaf in self.leaves if leaf.written)

    def schema(self, plans: bool = False) -> str:
        """The schema of the operator, or of the one that only `plans` it, which writes nothing."""
        positional, keywords = [], []
        for leaf in self.leaves:
            spelling = f"{leaf.type}({leaf.name}!)" if leaf.written and not plans else leaf.type
            if leaf.name in self.operands:
                positional.append(f"{spelling}{'?' * self.operands[leaf.name]} {leaf.name}")
            else:
                keywords.append(f"{spelling}? {leaf.name}=None")
        return f"({', '.join([*positional, '*', *keywords])}) -> {'Tensor' if plans else '()'}"


SIGNATURES = {name: Signature(*declarations) for name, declarations in _OPERATORS.items()}
