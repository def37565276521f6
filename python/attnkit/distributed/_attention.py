"""Sharded attention: gather the queries if need be, attend to this rank's pages, exchange the results and merge."""

import math
from collections.abc import Callable
from typing import Any, Unpack

import torch
import torch.distributed as dist

from .. import _attention as native
from .._arrays import cache_width, empty, result_type
from .._attention import AttentionOptions, SparseMlaOptions, latent_width
from .._caches import merge_attention
from .._calls import describe, make_plan
from .._types import Cache, Context, KeyStream, MaskRows
from ..compat._translate import BadArgumentError, called_as, check_device, check_shape, check_type, checks_values
from ._checks import check_owners, check_table, check_tensor
from ._collectives import Group, exchange, gather
from ._shard import SELECTION, Shard, Tokens, names_slots

_MOST_MERGED = 64
_REFUSED = {
    "plan": "cannot be given: each rank plans for its own keys",
    "alibi_slopes": "cannot be applied to a shard's keys, which are not evenly spaced: pass the bias as mask",
    "max_scores": "is not gathered from shards",
}

# A call's arguments for this rank's pages, and a tally of the selected rows for each table's name.
_Localise = Callable[[dict[str, Any], Tokens], tuple[dict[str, Any], dict[str, torch.Tensor]]]


def _localise_pages(arguments: dict[str, Any], tokens: Tokens) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    check_table("page_table", arguments["page_table"])
    selection = {name: arguments[name] for name in (*SELECTION, "mask") if name in arguments}
    cache = arguments.get("cache", arguments.get("k_cache"))
    stream = KeyStream(cache, arguments["page_table"], arguments["kv_lens"], **selection)
    local, tally = Shard(stream, tokens, arguments.get("kv_starts")).local_paged_call(arguments)
    return local, {"page_table": tally}


def _localise_streams(arguments: dict[str, Any], tokens: Tokens) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    local, tallies = dict(arguments), {}
    for name in ("kv", "extra"):
        if name in arguments and not names_slots(arguments[name]):
            check_table(f"{name}.page_table", arguments[name].page_table)
            local[name], tallies[f"{name}.page_table"] = Shard(arguments[name], tokens).local_stream()
    return local, tallies


def _gather_heads(arguments: dict[str, Any], group: Group) -> None:
    if "mask" in arguments:
        rows = arguments["q"].ndim - 2 if arguments.get("mask_rows", MaskRows.TOKEN) is MaskRows.TOKEN else 1
        if arguments["mask"].ndim > rows + 1 and arguments["mask"].shape[-2] > 1:
            raise BadArgumentError("mask", "differs between heads, which split_heads would have to send to every rank")
    for name in ("q", "q_rope", "q_scale", "out_scale", "mask_scale", "request_scale"):
        axis = -1 if name.endswith("_scale") else -2
        if name in arguments and (name != "request_scale" or arguments[name].ndim == 2):
            check_tensor(name, arguments[name], least_rank=-axis)
            arguments[name] = torch.cat(list(gather(arguments[name], group)), dim=axis)


def merge(outs: list[torch.Tensor], lses: list[torch.Tensor], context: Context | None, **results: Any) -> Any:
    """`merge_attention` of any number of parts."""
    while len(outs) > _MOST_MERGED:
        out, lse = merge_attention(outs[:_MOST_MERGED], lses[:_MOST_MERGED], return_lse=True, context=context)
        outs, lses = [out, *outs[_MOST_MERGED:]], [lse, *lses[_MOST_MERGED:]]
    return merge_attention(outs, lses, context=context, **results)


def _attend(
    operator: Callable[..., Any], localise: _Localise, width: int, group: Group, split_heads: bool, **given: Any
) -> Any:
    arguments = {name: value for name, value in given.items() if value is not None}
    q, context = given["q"], given.get("context")
    results = {name: arguments.pop(name, None) for name in ("out", "lse", "return_lse")}
    with called_as(f"distributed.{operator.__name__}", {}):
        for name in _REFUSED.keys() & arguments.keys():
            raise BadArgumentError(name, _REFUSED[name])
        if not arguments.get("lse_counts_sink", True):
            raise BadArgumentError("lse_counts_sink", "cannot be False: shards merge by the whole LSE")
        check_tensor("q", q, least_rank=3)
        if (sinks := arguments.pop("sinks", None)) is not None:
            check_tensor("sinks", sinks)
            check_shape("sinks", sinks, "[heads]", q.shape[-2])
            check_type("sinks", sinks, "float32", "float16", "bfloat16")
            check_device("sinks", sinks, "q", q)
        if results["out"] is None:
            results["out"] = empty("", q, (*q.shape[:-1], width), result_type(q, given.get("q_rope")))
        if split_heads:
            _gather_heads(arguments, group)

        rows = arguments["q"].shape[:-1]
        out, lse = q.new_empty((*rows, width), dtype=torch.float32), q.new_empty(rows, dtype=torch.float32)
        arguments.update(out=out, lse=lse)
        # Planning checks every length of the whole call, but none of its pages.
        (make_plan if checks_values(q, context) else describe)(operator, **arguments)
        tokens = Tokens.of(q, arguments.get("cu_seqlens_q"), arguments.get("q_lens"))
        local, tallies = localise(arguments, tokens)
        operator(**local)

        shares = dist.get_world_size(group) if split_heads else 1
        out, lse = out.unflatten(-2, (shares, -1)).movedim(-3, 0), lse.unflatten(-1, (shares, -1)).movedim(-2, 0)
        counts = [tally[:1].int().expand(shares, *rows[:-1]) for tally in tallies.values()]
        out, lse, *counts = exchange([out, lse, *counts], group)
        if checks_values(q, context):
            for (name, tally), count in zip(tallies.items(), counts, strict=True):
                check_owners(name, tokens, count.sum(0), tally[1])

        outs, lses = list(out), list(lse)
        if sinks is None:
            return merge(outs, lses, context, **results)
        # The sink is a part of its own, so it counts once. A merge would take one of +inf for an empty part.
        sinks = sinks.float().where(tokens.used[..., None], -math.inf)
        finite = sinks.clamp(max=torch.finfo(sinks.dtype).max)
        merged = merge([*outs, torch.zeros_like(outs[0])], [*lses, finite], context, **results)
        if (lse := merged[1] if results["return_lse"] else results["lse"]) is not None:
            lse.clamp_(min=sinks)
        return merged


def paged_attention(
    q: torch.Tensor,
    k_cache: Cache | torch.Tensor,
    v_cache: Cache | torch.Tensor,
    page_table: torch.Tensor,
    kv_lens: torch.Tensor,
    *,
    group: Group = None,
    split_heads: bool = False,
    **options: Unpack[AttentionOptions],
) -> Any:
    """`attnkit.paged_attention` over pages that are spread across `group`.

    The caches are this rank's, and `page_table` is -1 where another rank holds the page. Lengths, positions and masks
    are those of the whole request. Every rank passes the same queries and gets the same result or, with `split_heads`,
    passes its equal share of the heads and gets theirs.
    """
    keys = {"k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens}
    width = cache_width(v_cache)
    return _attend(native.paged_attention, _localise_pages, width, group, split_heads, q=q, **keys, **options)


def mla_attention(
    q: torch.Tensor,
    cache: Cache | torch.Tensor,
    page_table: torch.Tensor,
    kv_lens: torch.Tensor,
    *,
    value_width: int | None = None,
    group: Group = None,
    split_heads: bool = False,
    **options: Unpack[AttentionOptions],
) -> Any:
    """`attnkit.mla_attention`, sharded as in `paged_attention`."""
    keys = {"cache": cache, "page_table": page_table, "kv_lens": kv_lens}
    width = latent_width("distributed.mla_attention", q, cache, value_width, options.get("out"))
    return _attend(native.mla_attention, _localise_pages, width, group, split_heads, q=q, **keys, **options)


def sparse_mla_attention(
    q: torch.Tensor,
    kv: KeyStream,
    extra: KeyStream | None = None,
    *,
    value_width: int | None = None,
    group: Group = None,
    split_heads: bool = False,
    **options: Unpack[SparseMlaOptions],
) -> Any:
    """`attnkit.sparse_mla_attention`, with each stream sharded as in `paged_attention`.

    Logical indices are positions in the whole stream, and the same on every rank. Physical ones are this rank's slots.
    """
    cache = getattr(kv, "cache", None)
    width = latent_width("distributed.sparse_mla_attention", q, cache, value_width, options.get("out"))
    streams = {"kv": kv, "extra": extra}
    return _attend(native.sparse_mla_attention, _localise_streams, width, group, split_heads, q=q, **streams, **options)
