"""Moves tokens between padded batches and the packed form of the `varlen` calls.

A mask may pick any places, so these index with the arrays' own library. The unpadding calls wait for a GPU, since the
mask decides their results' size. `attnkit.unpad` and `attnkit.repad` take lengths, and need not wait.
"""

from ..._arrays import shape_of
from ..._types import Array
from .._translate import (
    BadArgumentError,
    arange,
    called_as,
    cast,
    check_integers,
    check_shape,
    full,
    integer,
    library,
    offsets_ending_at,
)

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Array, indices: Array) -> Array:
    """The rows of `input` at `indices`."""
    with called_as("index_first_axis", {}):
        check_integers("indices", indices, "[tokens]", None)
    return input[indices]


def index_first_axis_residual(input: Array, indices: Array) -> tuple[Array, Array]:
    """Those rows, and `input` itself."""
    with called_as("index_first_axis_residual", {}):
        return index_first_axis(input, indices), input


def index_put_first_axis(values: Array, indices: Array, first_axis_dim: int) -> Array:
    """`first_axis_dim` rows: `values` at `indices`, and zeros elsewhere."""
    with called_as("index_put_first_axis", {}):
        if len(shape_of(values)) == 0:
            raise BadArgumentError("values", "has no axes, expected [tokens, ...]")
        check_integers("indices", indices, "[tokens]", len(values))
        rows = full(values, (integer("first_axis_dim", first_axis_dim), *values.shape[1:]), 0)
    rows[indices] = values
    return rows


def _check_mask(name: str, mask: Array, hidden_states: Array) -> None:
    if len(shape := shape_of(hidden_states)) < 2:
        raise BadArgumentError("hidden_states", f"has shape {list(shape)}, expected [batch, places, ...]")
    check_shape(name, mask, "[batch, places]", *shape[:2])


def _pack(hidden_states: Array, kept: Array, lengths: Array) -> tuple[Array, Array, Array, int]:
    rows, places = library(kept).where(kept)
    offsets = offsets_ending_at(cast(lengths.cumsum(0), "int32"))
    longest = int(lengths.max()) if len(lengths) > 0 else 0
    return hidden_states[rows, places], rows * kept.shape[1] + places, offsets, longest


def unpad_input(
    hidden_states: Array, attention_mask: Array, unused_mask: Array | None = None
) -> tuple[Array, Array, Array, int, Array]:
    """Packs the places of `hidden_states` [B, S, ...] where either mask [B, S] is not 0.

    Returns those rows, their indices among the B * S places, int32 offsets [B + 1], the greatest length, and how many
    places `attention_mask` alone picks in each sequence.
    """
    with called_as("unpad_input", {}):
        _check_mask("attention_mask", attention_mask, hidden_states)
        kept = used = attention_mask != 0
        if unused_mask is not None:
            _check_mask("unused_mask", unused_mask, hidden_states)
            kept = used | (unused_mask != 0)
    return *_pack(hidden_states, kept, kept.sum(1)), cast(used.sum(1), "int32")


def unpad_input_for_concatenated_sequences(
    hidden_states: Array, attention_mask_in_length: Array
) -> tuple[Array, Array, Array, int]:
    """For rows that hold several sequences end to end. Row b of the second array [B, S] lists their lengths, then 0s.

    Returns the first four results of `unpad_input`.
    """
    name, lengths = "attention_mask_in_length", attention_mask_in_length
    with called_as("unpad_input_for_concatenated_sequences", {}):
        _check_mask(name, lengths, hidden_states)
        places, totals = lengths.shape[1], lengths.sum(1)
        if (lengths < 0).any() or (totals > places).any():
            raise BadArgumentError(name, f"must hold lengths of 0 or more, and at most {places} tokens in each row")
    return _pack(hidden_states, arange(lengths, places) < totals[:, None], lengths[lengths != 0])


def pad_input(hidden_states: Array, indices: Array, batch: int, seqlen: int) -> Array:
    """The inverse of `unpad_input`: [batch, seqlen, ...], with zeros as padding."""
    with called_as("pad_input", {"values": "hidden_states"}):
        batch, seqlen = integer("batch", batch), integer("seqlen", seqlen)
        rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.reshape(batch, seqlen, *rows.shape[1:])
