"""Ascend's SparseFlashMla and its planner. Both check the same rules, which are stricter than the native call's."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._arrays import dtype_of, empty, is_traced, shape_of, torch_of
from ..._attention import sparse_mla_attention
from ..._calls import make_plan
from ..._types import Array, Context, IndexMode, KeyStream
from .._translate import (
    BadArgumentError,
    arange,
    called_as,
    check_device,
    check_shape,
    check_stream,
    check_type,
    checks_values,
    full,
    integer,
    integer_within,
    library,
    owners,
)
from ._inputs import check_choice, unless_empty

_NO_MASK, _CAUSAL, _BAND = 0, 3, 4  # mask modes
_PHYSICAL = 2  # topk_value_mode
_PAGED = "PA_BBND"
_MAX_HEADS, _MAX_RATIO, _MAX_PAGE_SIZE, _MAX_LENGTH = 128, 128, 1024, 2**30 - 1
_KEY_WIDTHS, _VALUE_WIDTH = (512, 576), 512
_STREAM_NAMES = {
    "cache": "{}_kv",
    "page_table": "{}_block_table",
    "kv_lens": "seqused_{}_kv",
    "cu_seqlens_kv": "cu_seqlens_{}_kv",
    "indices": "{}_sparse_indices",
    "index_lens": "{}_topk_length",
    "residual": "{}_residual_kv",
}
_NAMES = {"q_lens": "seqused_q", "scale": "softmax_scale", "plan": "metadata"} | {
    f"{native}.{field}": name.format(side)
    for native, side in (("kv", "ori"), ("extra", "cmp"))
    for field, name in _STREAM_NAMES.items()
}


def _number(name: str, given: int | None, default: int) -> int:
    return default if given is None else integer(name, given)


def _unless_placeholder(array: Array | None) -> Array | None:
    """For streams, tables and index lists, which mean something when they are empty but have all their axes."""
    return None if shape_of(array) == (0,) else array


def _check_int32(name: str, array: Array | None, meaning: str, *extents: int | None) -> None:
    if array is not None:
        check_shape(name, array, meaning, *extents)
        check_type(name, array, "int32")


def _check_given(name: str, array: Array | None, needed: bool, when: str) -> None:
    if needed != (array is not None):
        raise BadArgumentError(name, f"is required {when}" if needed else f"is only used {when}")


def _check_offsets_end(name: str, offsets: Array | None, rows: int, context: Context | None) -> None:
    if offsets is not None and checks_values(offsets, context) and (end := int(offsets[-1])) != rows:
        raise BadArgumentError(name, f"ends at {end}, but there are {rows} rows")


@dataclass(frozen=True, kw_only=True)
class _Side:
    """What both calls are told about the `ori` or the `cmp` stream."""

    name: str
    offsets: Array | None
    used: Array | None
    topk_length: Array | None
    mask_mode: int
    window: tuple[int, int]
    ratio: int
    residual: Array | None

    @staticmethod
    def of(
        name: str,
        lengths: tuple[Array | None, Array | None, Array | None],
        mask_mode: int | None,
        window: tuple[int | None, int | None] = (None, None),
        ratio: int | None = None,
        residual: Array | None = None,
    ) -> "_Side":
        """Checks the modes, and reads None and empty tensors as left out."""
        mask_mode = _number(f"{name}_mask_mode", mask_mode, _NO_MASK)
        check_choice(f"{name}_mask_mode", mask_mode, _NO_MASK, _CAUSAL, _BAND if name == "ori" else _CAUSAL)
        left, right = _number("ori_win_left", window[0], -1), _number("ori_win_right", window[1], -1)
        for side_name, side in (("ori_win_left", left), ("ori_win_right", right)):
            if integer_within(side_name, side, -1, 2**63 - 1) != -1 and mask_mode != _BAND:
                raise BadArgumentError(side_name, f"is {side}, but a window needs ori_mask_mode 4")
        return _Side(
            name=name,
            offsets=unless_empty(lengths[0]),
            used=unless_empty(lengths[1]),
            topk_length=unless_empty(lengths[2]),
            mask_mode=mask_mode,
            window=(left, right),
            ratio=integer_within("cmp_ratio", _number("cmp_ratio", ratio, 1), 1, _MAX_RATIO),
            residual=unless_empty(residual),
        )

    def argument(self, field: str) -> str:
        return _STREAM_NAMES[field].format(self.name)

    def check_absent(self, **others: Array | None) -> None:
        own = {"cu_seqlens_kv": self.offsets, "kv_lens": self.used, "index_lens": self.topk_length}
        for field, array in (others | own | {"residual": self.residual}).items():
            _check_given(self.argument(field), array, False, "with cmp_kv")
        for name, value, default in (("cmp_ratio", self.ratio, 1), ("cmp_mask_mode", self.mask_mode, _NO_MASK)):
            if value != default:
                raise BadArgumentError(name, f"is {value}, but must be {default} without cmp_kv")

    def check_tensors(self, batch: int | None, tokens: tuple[int | None, ...], indexed: bool) -> None:
        _check_int32(self.argument("cu_seqlens_kv"), self.offsets, "[batch + 1]", None if batch is None else batch + 1)
        _check_int32(self.argument("kv_lens"), self.used, "[batch]", batch)
        _check_int32(self.argument("residual"), self.residual, "[batch]", batch)
        _check_int32(self.argument("index_lens"), self.topk_length, "[tokens, kv_heads]", *tokens, 1)
        if not indexed:
            _check_given(self.argument("index_lens"), self.topk_length, False, f"with {self.argument('indices')}")

    @property
    def needs_residual(self) -> bool:
        return self.mask_mode == _CAUSAL and self.ratio > 1

    def needs_lengths(self, indexed: bool) -> bool:
        return not (indexed and self.mask_mode == _NO_MASK)

    def stream(self, rows: Array, indices: Array | None, physical: bool = False, **addressing: Array) -> KeyStream:
        lengths = None if self.topk_length is None else self.topk_length[..., 0]
        if physical and indices is not None:
            return KeyStream(rows, indices=indices, index_lens=lengths, index_mode=IndexMode.PHYSICAL)
        return KeyStream(
            rows,
            indices=indices,
            index_lens=lengths,
            causal=self.mask_mode == _CAUSAL,
            window=self.window,
            ratio=self.ratio,
            residual=self.residual if self.needs_residual else None,
            **addressing,
        )


def _check_layouts(layout_q: str, layout_kv: str) -> None:
    check_choice("layout_q", layout_q, "BSND", "TND")
    check_choice("layout_kv", layout_kv, layout_q, _PAGED)


def _lower_stream(
    side: _Side, q: Array, batch: int, layout: str, physical: bool, rows: Array, indices: Array, table: Array
) -> KeyStream:
    *tokens, _, width = shape_of(q)
    indices, table = _unless_placeholder(indices), _unless_placeholder(table)
    name, indexed, paged = side.argument("cache"), indices is not None, layout == _PAGED
    if layout == "TND":
        check_shape(name, rows, "[rows, kv_heads, channels]", None, 1, width)
    elif not paged:
        check_shape(name, rows, "[batch, rows, kv_heads, channels]", batch, None, 1, width)
    elif (
        not 1
        <= check_shape(name, rows, "[pages, page_size, kv_heads, channels]", None, None, 1, width)[1]
        <= _MAX_PAGE_SIZE
    ):
        raise BadArgumentError(name, f"has pages of {rows.shape[1]} rows, expected 1 to {_MAX_PAGE_SIZE}")
    check_type(name, rows, dtype_of(q))
    side.check_tensors(batch, tuple(tokens), indexed)
    _check_int32(side.argument("indices"), indices, "[tokens, kv_heads, topk]", *tokens, 1, None)
    if indexed and indices.shape[-1] == 0:
        raise BadArgumentError(side.argument("indices"), "has lists of 0 entries, expected 1 or more")
    _check_int32(side.argument("page_table"), table, "[batch, pages]", batch, None)
    _check_given(side.argument("cu_seqlens_kv"), side.offsets, layout == "TND", "with layout_kv TND")
    if not (physical and indexed):
        _check_given(side.argument("page_table"), table, paged, f"with layout_kv {_PAGED}")
    if paged and side.needs_lengths(indexed) and batch > 0:
        _check_given(side.argument("kv_lens"), side.used, True, f"with layout_kv {_PAGED}")
    if side.needs_residual and batch > 0:
        _check_given("cmp_residual_kv", side.residual, True, "with cmp_mask_mode 3 and a cmp_ratio above 1")
    lists = indices[..., 0, :] if indexed else None
    return side.stream(rows, lists, physical, page_table=table, kv_lens=side.used, cu_seqlens_kv=side.offsets)


def _zero_padded_rows(lse: Array, offsets: Array | None, used: Array) -> Array:
    if offsets is None:
        padded = arange(used, lse.shape[1]) >= used[:, None]
    else:
        requests, places = owners(offsets, len(lse))
        padded = places >= used[requests]
    return library(lse).where(padded[..., None], 0, lse)


def sparse_flash_mla(
    q: Array,
    *,
    ori_kv: Array | None = None,
    cmp_kv: Array | None = None,
    ori_sparse_indices: Array | None = None,
    cmp_sparse_indices: Array | None = None,
    ori_block_table: Array | None = None,
    cmp_block_table: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_ori_kv: Array | None = None,
    cu_seqlens_cmp_kv: Array | None = None,
    seqused_q: Array | None = None,
    seqused_ori_kv: Array | None = None,
    seqused_cmp_kv: Array | None = None,
    cmp_residual_kv: Array | None = None,
    ori_topk_length: Array | None = None,
    cmp_topk_length: Array | None = None,
    sinks: Array | None = None,
    metadata: Array | None = None,
    softmax_scale: float = 1.0,
    cmp_ratio: int = 1,
    ori_mask_mode: int = 0,
    cmp_mask_mode: int = 0,
    ori_win_left: int = -1,
    ori_win_right: int = -1,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    topk_value_mode: int = 1,
    return_softmax_lse: bool = False,
    context: Context | None = None,
) -> tuple[Array, Array]:
    """One softmax over the rows that each query selects from `ori_kv` and `cmp_kv`: `(attn_out, softmax_lse)`.

    layout_q         "BSND": q is [B, Sq, H, D]. "TND": q is [T, H, D], with `cu_seqlens_q`. D is 512 or 576
    layout_kv        the same, or "PA_BBND": pages [N, P, 1, D], with block tables and `seqused_*_kv`
    *_mask_mode      0 all rows; 3 causal; 4, for ori, the band from `ori_win_left` before to `ori_win_right` after
    topk_value_mode  indices are 1 positions in the request's stream, or 2 slots of the cache

    The scale defaults to 1. The LSE, [B, 1, Sq, H] or [1, T, H], includes the sink and is 0 for padded rows. Without
    `return_softmax_lse` it is a 0-d placeholder.
    """
    with called_as("sparse_flash_mla", _NAMES):
        _check_layouts(layout_q, layout_kv)
        topk_value_mode = integer("topk_value_mode", topk_value_mode)
        check_choice("topk_value_mode", topk_value_mode, 1, _PHYSICAL if layout_kv == _PAGED else 1)
        window = ori_win_left, ori_win_right
        ori = _Side.of("ori", (cu_seqlens_ori_kv, seqused_ori_kv, ori_topk_length), ori_mask_mode, window)
        cmp_lengths = cu_seqlens_cmp_kv, seqused_cmp_kv, cmp_topk_length
        cmp = _Side.of("cmp", cmp_lengths, cmp_mask_mode, ratio=cmp_ratio, residual=cmp_residual_kv)
        cu_seqlens_q, seqused_q = unless_empty(cu_seqlens_q), unless_empty(seqused_q)
        sinks, metadata, cmp_kv = unless_empty(sinks), unless_empty(metadata), _unless_placeholder(cmp_kv)
        packed = layout_q == "TND"
        if packed:
            shape = check_shape("q", q, "[tokens, heads, channels]", None, None, None)
        else:
            shape = check_shape("q", q, "[batch, tokens, heads, channels]", None, None, None, None)
        check_stream(q, context)
        check_type("q", q, "float16", "bfloat16")
        if not 1 <= shape[-2] <= _MAX_HEADS or shape[-1] not in _KEY_WIDTHS:
            raise BadArgumentError("q", f"has shape {list(shape)}, expected 1 to 128 heads of 512 or 576 channels")
        _check_given("cu_seqlens_q", cu_seqlens_q, packed, "with layout_q TND")
        _check_int32("cu_seqlens_q", cu_seqlens_q, "[batch + 1]", None)
        batch = shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
        _check_int32("seqused_q", seqused_q, "[batch]", batch)
        _check_int32("metadata", metadata, "[size]", None)
        if sinks is not None:
            check_type("sinks", sinks, "float32")

        common = (q, batch, layout_kv, topk_value_mode == _PHYSICAL)
        kv, extra = _lower_stream(ori, *common, ori_kv, ori_sparse_indices, ori_block_table), None
        if cmp_kv is None:
            cmp.check_absent(indices=unless_empty(cmp_sparse_indices), page_table=unless_empty(cmp_block_table))
        else:
            extra = _lower_stream(cmp, *common, cmp_kv, cmp_sparse_indices, cmp_block_table)
            _check_offsets_end("cu_seqlens_cmp_kv", cmp.offsets, len(cmp_kv), context)
        _check_offsets_end("cu_seqlens_ori_kv", ori.offsets, shape_of(ori_kv)[0], context)
        _check_offsets_end("cu_seqlens_q", cu_seqlens_q, shape[0], context)
        for name, lengths in (("cu_seqlens_q", cu_seqlens_q), ("seqused_q", seqused_q)):
            if lengths is not None and return_softmax_lse and seqused_q is not None:
                check_device(name, lengths, "q", q)

        lse: Array = empty("", q, shape[:-1], "float32") if return_softmax_lse else None
        out = sparse_mla_attention(
            q,
            kv,
            extra,
            cu_seqlens_q=cu_seqlens_q,
            q_lens=seqused_q,
            value_width=_VALUE_WIDTH,
            scale=softmax_scale,
            sinks=sinks,
            lse=lse,
            plan=metadata,
            context=context,
        )
    if not return_softmax_lse:
        return out, full(q, (), 0, "float32")
    if seqused_q is not None:
        lse = _zero_padded_rows(lse, cu_seqlens_q, seqused_q)
    return out, lse[None] if packed else lse[:, None]


def _size(name: str, given: int | None) -> int:
    return integer_within(name, _number(name, given, 0), 0, _MAX_LENGTH)


def _stand_in(like: Array, dtype: str, *shape: int) -> Array:
    """An array of any shape in one element of memory. Planning reads only lengths."""
    element = empty("", like, (1,), dtype)
    if torch_of(element):
        return element.expand(shape)
    return np.lib.stride_tricks.as_strided(element, shape, (0,) * len(shape))


def _stand_in_stream(
    side: _Side, q: Array, batch: int, layout: str, max_seqlen: int | None, topk: int | None
) -> KeyStream | None:
    """A stream that plans like the real one, or None if the caller has not said enough about it."""
    *tokens, _, width = shape_of(q)
    indices = _stand_in(q, "int32", *tokens, topk) if topk else None
    lengths = side.used
    if lengths is None and side.offsets is not None:
        lengths = side.offsets[1:] - side.offsets[:-1]
    if side.needs_residual and side.residual is None:
        return None
    if lengths is None and layout == "BSND" and max_seqlen:
        return side.stream(_stand_in(q, "bfloat16", batch, max_seqlen, 1, width), indices)
    if lengths is None and (layout != _PAGED or side.needs_lengths(bool(topk))):
        return None
    pages = _stand_in(q, "bfloat16", 1, _MAX_PAGE_SIZE, 1, width)
    table = _stand_in(q, "int32", batch, _MAX_LENGTH // _MAX_PAGE_SIZE + 1)
    return side.stream(pages, indices, page_table=table, kv_lens=lengths)


def _packed_tokens(
    offsets: Array, sides: list[_Side], max_seqlen_q: int | None, indexed: bool, context: Context | None
) -> int | None:
    """The rows of a TND q, as far as a plan depends on them. No scalar argument gives them."""
    for side in sides:
        if side.topk_length is not None:
            return len(side.topk_length)
    if checks_values(offsets, context):
        return max(int(offsets[-1]), 0)
    # Where no two tokens share a block of work, an upper bound plans like the true number.
    return (len(offsets) - 1) * max_seqlen_q if max_seqlen_q and (indexed or max_seqlen_q == 1) else None


def sparse_flash_mla_metadata(
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    *,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_ori_kv: Array | None = None,
    cu_seqlens_cmp_kv: Array | None = None,
    seqused_q: Array | None = None,
    seqused_ori_kv: Array | None = None,
    seqused_cmp_kv: Array | None = None,
    cmp_residual_kv: Array | None = None,
    ori_topk_length: Array | None = None,
    cmp_topk_length: Array | None = None,
    batch_size: int | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_ori_kv: int | None = None,
    max_seqlen_cmp_kv: int | None = None,
    ori_topk: int | None = None,
    cmp_topk: int | None = None,
    cmp_ratio: int | None = 1,
    ori_mask_mode: int | None = 0,
    cmp_mask_mode: int | None = 0,
    ori_win_left: int | None = -1,
    ori_win_right: int | None = -1,
    layout_q: str | None = "BSND",
    layout_kv: str | None = "BSND",
    has_ori_kv: bool | None = True,
    has_cmp_kv: bool | None = True,
    context: Context | None = None,
) -> Array:
    """An int32 plan for the `sparse_flash_mla` calls that have these lengths, modes and shapes, on the lengths' device.

    `*_topk` is the width of the index lists, or 0 for none. Under BSND the maxima are the tensors' extents. None
    means an argument's default.

    The plan has a format and size of its own. If the arguments leave the work open it is empty, and a call that is
    given it plans for itself. That happens when lengths or maxima are left out, and on a GPU for TND queries with no
    index lists and a `max_seqlen_q` other than 1.
    """
    with called_as("sparse_flash_mla_metadata", _NAMES):
        num_heads_q = integer_within("num_heads_q", num_heads_q, 1, _MAX_HEADS)
        check_choice("num_heads_kv", integer("num_heads_kv", num_heads_kv), 1)
        check_choice("head_dim", head_dim := integer("head_dim", head_dim), *_KEY_WIDTHS)
        check_choice("has_ori_kv", has_ori_kv is None or has_ori_kv, True)
        layout_q, layout_kv = "BSND" if layout_q is None else layout_q, "BSND" if layout_kv is None else layout_kv
        _check_layouts(layout_q, layout_kv)
        batch_size, max_seqlen_q = _size("batch_size", batch_size), _size("max_seqlen_q", max_seqlen_q)
        window = ori_win_left, ori_win_right
        ori = _Side.of("ori", (cu_seqlens_ori_kv, seqused_ori_kv, ori_topk_length), ori_mask_mode, window)
        cmp_lengths = cu_seqlens_cmp_kv, seqused_cmp_kv, cmp_topk_length
        cmp = _Side.of("cmp", cmp_lengths, cmp_mask_mode, ratio=cmp_ratio, residual=cmp_residual_kv)
        cu_seqlens_q, seqused_q = unless_empty(cu_seqlens_q), unless_empty(seqused_q)
        streams = [
            (ori, _size("max_seqlen_ori_kv", max_seqlen_ori_kv), _size("ori_topk", ori_topk)),
            (cmp, _size("max_seqlen_cmp_kv", max_seqlen_cmp_kv), _size("cmp_topk", cmp_topk)),
        ]
        if not (has_cmp_kv is None or has_cmp_kv):
            cmp.check_absent()
            streams = streams[:1]
        sides, packed = [side for side, _, _ in streams], layout_q == "TND"

        offsets = [a for a in (cu_seqlens_q, ori.offsets, cmp.offsets) if a is not None]
        lengths = [a for a in (seqused_q, ori.used, cmp.used, cmp.residual) if a is not None]
        lists = [a for a in (ori.topk_length, cmp.topk_length) if a is not None]
        counts = [len(a) - 1 for a in offsets if shape_of(a)] + [len(a) for a in lengths if shape_of(a)]
        batch = batch_size or (counts[0] if counts else None)
        _check_int32("cu_seqlens_q", cu_seqlens_q, "[batch + 1]", None if batch is None else batch + 1)
        _check_int32("seqused_q", seqused_q, "[batch]", batch)
        if not packed:
            _check_given("cu_seqlens_q", cu_seqlens_q, False, "with layout_q TND")
        for side, _, topk in streams:
            side.check_tensors(batch, (None,) if packed else (batch, max_seqlen_q or None), bool(topk))
            if layout_kv != "TND":
                _check_given(side.argument("cu_seqlens_kv"), side.offsets, False, "with layout_kv TND")

        like = next(iter(offsets + lengths + lists), None)
        if like is None:
            arrays: Any = sys.modules.get("torch") or np
            return arrays.empty(0, dtype=arrays.int32)
        check_stream(like, context)
        tokens: tuple[int | None, ...] = (None,) if packed else (batch, max_seqlen_q or None)
        if cu_seqlens_q is not None:
            indexed = any(topk for _, _, topk in streams)
            tokens = (_packed_tokens(cu_seqlens_q, sides, max_seqlen_q, indexed, context),)
        known = [extent for extent in tokens if extent is not None]
        if batch is None or len(known) < len(tokens) or is_traced(like):
            return empty("", like, (0,), "int32")
        q = _stand_in(like, "bfloat16", *known, num_heads_q, head_dim)
        stand_ins = [_stand_in_stream(side, q, batch, layout_kv, longest, topk) for side, longest, topk in streams]
        if None in stand_ins:
            return empty("", like, (0,), "int32")
        out = _stand_in(like, "bfloat16", *known, num_heads_q, _VALUE_WIDTH)
        options = {"cu_seqlens_q": cu_seqlens_q, "q_lens": seqused_q, "scale": 1.0, "out": out, "context": context}
        return make_plan(sparse_mla_attention, q, *stand_ins, **options)
