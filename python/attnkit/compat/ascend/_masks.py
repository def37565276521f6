"""ATB's mask shapes, as the `mask` and `mask_rows` of a native call."""

from ..._arrays import is_among, shape_of
from ..._types import Array, MaskRows
from .._translate import BadArgumentError, check_shape, check_type, full, library
from ._inputs import Sequences

NONE, NORM, ALIBI, SPEC, MASK_FREE, NORM_COMPRESS = range(6)
_TILE = 16


def _is_tiled(mask: Array) -> bool:
    """NZ masks are [k, S / 16, rows, 16]. The only other masks of rank 4 have one row."""
    shape = shape_of(mask)
    return len(shape) == 4 and shape[3] == _TILE and shape[2] > 1


def _untile(mask: Array) -> Array:
    """A copy of an NZ mask as [k, rows, S]."""
    count, strips, rows, _ = mask.shape
    return mask.swapaxes(1, 2).reshape(count, rows, strips * _TILE)


def _refuse(mask: Array, expected: str) -> BadArgumentError:
    return BadArgumentError("mask", f"has shape {list(shape_of(mask))}, expected {expected}")


def spec_mask(mask: Array, q: Array, sequences: Sequences) -> Array:
    """A mask with exactly one row for each row of q."""
    if _is_tiled(mask) and len(mask) == 1:
        mask = _untile(mask[:, :, : len(q)])[0]
    rows, columns = check_shape("mask", mask, "[tokens, keys]", None, None)
    check_type("mask", mask, "float16", "bfloat16", "float32")
    if rows >= len(q):
        return mask[: len(q)]
    # Spare rows of q need no mask. Lengths on a GPU do not tell the host how many there are, and go unchecked.
    if sequences.rows is not None and rows < sequences.rows:
        raise BadArgumentError("mask", f"has {rows} rows, but there are {sequences.rows} queries")
    return library(mask).concatenate([mask, full(mask, (len(q) - rows, columns), 0)])


def _norm_mask(mask: Array, batch: int, multi_token: bool) -> tuple[Array, MaskRows]:
    if _is_tiled(mask):
        if multi_token and len(mask) == 1:
            return _untile(mask)[0], MaskRows.POSITION
        mask = _untile(mask[:, :, :1])
    match shape_of(mask):
        case (1, _):
            return mask, MaskRows.REQUEST
        case (count, 1, _) if is_among(count, 1, batch):
            return mask, MaskRows.REQUEST
        case (rows, columns) if rows == columns:
            return mask, MaskRows.POSITION
    raise _refuse(mask, f"[1, keys], [{batch}, 1, keys] or [keys, keys] for a norm mask")


def _alibi_mask(mask: Array, batch: int, heads: int) -> Array:
    if _is_tiled(mask) and is_among(len(mask), heads, batch * heads):
        first_rows = _untile(mask[:, :, :1])
        return first_rows.reshape(len(mask) // heads, heads, first_rows.shape[2])
    match shape_of(mask):
        case (count, 1, _) if count == heads:
            return mask[None, :, 0]
        case (count, mask_heads, 1, _) if is_among(count, 1, batch) and is_among(mask_heads, 1, heads):
            return mask[:, :, 0]
    raise _refuse(mask, f"[{heads}, 1, keys], [{batch}, {heads}, 1, keys] or [{batch}, 1, 1, keys] for an alibi mask")


def mask_options(mask_type: int, mask: Array, q: Array, sequences: Sequences, multi_token: bool) -> dict[str, Array]:
    if mask_type == NONE:
        return {}
    if mask_type in (MASK_FREE, NORM_COMPRESS):
        return {"causal": True}
    if mask_type == SPEC:
        return {"mask": spec_mask(mask, q, sequences)}
    check_type("mask", mask, "float16", "bfloat16", "float32")
    batch = len(sequences.kv_lens)
    if mask_type == ALIBI:
        return {"mask": _alibi_mask(mask, batch, q.shape[1]), "mask_rows": MaskRows.REQUEST}
    mask, rows = _norm_mask(mask, batch, multi_token)
    return {"mask": mask, "mask_rows": rows}
