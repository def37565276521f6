"""Attention by other libraries, each given its data as it likes it best. Results are [B, tokens, H, Dv], like ours."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from .._types import Array
from .case import Peer
from .device import to_torch
from .machine import Run
from .pages import Pages

Contiguous: TypeAlias = Callable[[], tuple[Any, Any, Any]]
"""Makes q [B, tokens, H, D], and k and v [B, G, S, D]."""
Selected: TypeAlias = Callable[[], list[tuple[Pages, Array]]]
"""Makes each stream's rows, and the slots [B, tokens, K] that the queries select."""

_PREFILL_TOKENS = 128  # for each product, so that the scores stay in cache and most hidden keys are skipped
_GATHERED_TOKENS = 16
_FLASH_MLA_HEADS = 64  # its sparse kernels take multiples of this


def _fold(q: Any, kv_heads: int) -> Any:
    """[B, G, tokens * group, D]: the heads of a group become queries, so that they share each key."""
    return q.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3).contiguous()


def _unfold(out: Any, tokens: int) -> Any:
    return out.unflatten(2, (tokens, -1)).transpose(1, 2).flatten(2, 3)


def _causal_mask(q: Any, keys: int, tokens: int, group: int) -> Any:
    """To add to the scores of folded queries."""
    return q.new_full((tokens, keys), -float("inf")).triu(keys - tokens + 1).repeat_interleave(group, dim=0)


def _sdpa(contiguous: Contiguous, fold: bool) -> Run:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = contiguous()
    tokens, group, keys, value_width = q.shape[1], q.shape[2] // k.shape[1], k.shape[2], v.shape[-1]
    if not q.is_cuda and value_width < k.shape[-1]:  # the fused CPU kernel takes only one width
        v = k if v.data_ptr() == k.data_ptr() else torch.nn.functional.pad(v, (0, k.shape[-1] - value_width))
    options: dict[str, Any] = {"enable_gqa": group > 1 and not fold, "is_causal": tokens == keys and not fold}
    if tokens > 1 and not options["is_causal"]:
        options["attn_mask"] = _causal_mask(q, keys, tokens, group if fold else 1)
    q = _fold(q, k.shape[1]) if fold else q.transpose(1, 2).contiguous()

    def run() -> Any:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)

    def run_and_shape() -> Any:
        out = (sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(run) if q.is_cuda else run)()[..., :value_width]
        return _unfold(out, tokens) if fold else out.transpose(1, 2)

    return run_and_shape


def _widened(q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    """Without AVX-512, torch multiplies float32 ten times as fast as bfloat16. Values within keys stay there."""
    keys = k.float()
    return q.float(), keys, keys[..., : v.shape[-1]] if v.data_ptr() == k.data_ptr() else v.float()


def _bmm(q: Any, k: Any, v: Any) -> Run:
    import torch

    (requests, tokens, heads, width), kv_heads = q.shape, k.shape[1]
    blocks = [_fold(block * width**-0.5, kv_heads).flatten(0, 1) for block in q.split(_PREFILL_TOKENS, dim=1)]
    k, v, group = k.flatten(0, 1), v.flatten(0, 1), heads // kv_heads
    masks = [_causal_mask(q, block.shape[1] // group, block.shape[1] // group, group) for block in blocks]

    def run() -> Any:
        outs, seen = [], k.shape[1] - tokens
        for block, mask in zip(blocks, masks, strict=True):
            count = mask.shape[1]
            seen += count
            scores = torch.bmm(block, k[:, :seen].mT)
            if count > 1:
                scores[..., -count:] += mask
            outs.append(_unfold(torch.bmm(scores.softmax(-1), v[:, :seen]).unflatten(0, (requests, -1)), count))
        return torch.cat(outs, dim=1) if len(outs) > 1 else outs[0]

    return run


def dense(device_type: str, contiguous: Contiguous, tokens: int) -> dict[str, Peer]:
    short = tokens <= 16
    if device_type == "cpu":
        return {
            "torch/sdpa": lambda: _sdpa(contiguous, fold=short),
            "torch/bmm": lambda: _bmm(*contiguous()),
            "torch/float32": lambda: _bmm(*_widened(*contiguous())),
        }
    folded: dict[str, Peer] = {"cuDNN/folded": lambda: _sdpa(contiguous, fold=True)} if short else {}
    return {"cuDNN/grouped": lambda: _sdpa(contiguous, fold=False), **folded}


def _one_pool(selected: Selected) -> tuple[Any, Any]:
    """All streams' rows [slots, D] end to end, and the queries' indices [all tokens, K] into them."""
    import torch

    pools, lists, first = [], [], 0
    for pages, slots in selected():
        pools.append(pages.for_torch()[:, 0])
        lists.append(to_torch(slots).flatten(0, 1) + first)
        first += len(pools[-1])
    return torch.cat(pools), torch.cat(lists, dim=1)


def _gather_and_attend(q: Any, pool: Any, indices: Any, sinks: Any, value_width: int, fused: bool) -> Run:
    import torch

    flat, scale = q.flatten(0, 1), q.shape[-1] ** -0.5
    mask = None
    if sinks is not None and fused:  # the sink is one more row, which is cleared and whose score is a mask
        indices = torch.nn.functional.pad(indices, (0, 1))
        mask = torch.nn.functional.pad(sinks[:, None], (indices.shape[1] - 1, 0)).to(q.dtype)
    elif not fused:
        flat, sinks = flat * scale, None if sinks is None else sinks.to(q.dtype)[:, None]

    def attend(queries: Any, chosen: Any) -> Any:
        k = pool.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
        if fused:
            if mask is not None:
                k[:, -1] = 0
            out = torch.nn.functional.scaled_dot_product_attention(queries[:, None], k[:, None], k[:, None], mask)
            return out[:, 0, :, :value_width]
        scores = torch.bmm(queries, k.mT)
        if sinks is not None:
            scores = torch.cat([scores, sinks.expand(len(scores), -1, 1)], dim=-1)
        return torch.bmm(scores.softmax(-1)[..., : k.shape[1]], k[..., :value_width])

    parts = list(zip(flat.split(_GATHERED_TOKENS), indices.split(_GATHERED_TOKENS), strict=True))
    return lambda: torch.cat([attend(*part) for part in parts]).unflatten(0, q.shape[:2])


def _pad_heads(q: Array, sinks: Array | None) -> tuple[Any, Any]:
    from torch.nn.functional import pad

    extra = -q.shape[2] % _FLASH_MLA_HEADS
    return pad(to_torch(q), (0, 0, 0, extra)), None if sinks is None else pad(to_torch(sinks), (0, extra))


def flash_mla_dense(q: Array, rows: Pages, table: Array, lengths: Array, value_width: int) -> Run:
    import flash_mla

    cache = rows.for_torch().unflatten(0, (-1, rows.page_size))
    arguments = (to_torch(q), cache, to_torch(table), to_torch(lengths), value_width, *flash_mla.get_mla_metadata())
    return lambda: flash_mla.flash_mla_with_kvcache(*arguments, causal=q.shape[1] > 1)[0]


def _flash_mla_decode(q: Array, selected: Selected, sinks: Array | None, value_width: int) -> Run:
    import flash_mla

    padded, sinks = _pad_heads(q, sinks)
    (cache, indices), *extra = [(to_torch(pages.cache.data), to_torch(slots)) for pages, slots in selected()]
    options = {"is_fp8_kvcache": True, "indices": indices, "attn_sink": sinks}
    if extra:
        options["extra_k_cache"], options["extra_indices_in_kvcache"] = extra[0]
    arguments = (padded, cache, None, None, value_width, *flash_mla.get_mla_metadata())
    return lambda: flash_mla.flash_mla_with_kvcache(*arguments, **options)[0][:, :, : q.shape[2]]


def _flash_mla_prefill(q: Array, selected: Selected, sinks: Array | None, value_width: int) -> Run:
    import flash_mla

    padded, sinks = _pad_heads(q, sinks)
    pool, indices = _one_pool(selected)
    arguments = (padded.flatten(0, 1), pool[:, None], indices[:, None], q.shape[-1] ** -0.5, value_width, sinks)
    return lambda: flash_mla.flash_mla_sparse_fwd(*arguments)[0][:, : q.shape[2]].unflatten(0, q.shape[:2])


def sparse(
    device_type: str, q: Array, selected: Selected, sinks: Array | None, value_width: int, packed: bool
) -> dict[str, Peer]:
    if device_type == "cuda":
        return {
            "FlashMLA": lambda: (_flash_mla_decode if packed else _flash_mla_prefill)(q, selected, sinks, value_width)
        }
    pooled = functools.cache(lambda: _one_pool(selected))

    def prepare(fused: bool, widen: bool = False) -> Run:
        queries, (pool, indices) = to_torch(q), pooled()
        if widen:
            queries, pool = queries.float(), pool.float()
        given = None if sinks is None else to_torch(sinks)
        return _gather_and_attend(queries, pool, indices, given, value_width, fused)

    return {
        "torch/sdpa": lambda: prepare(fused=True),
        "torch/bmm": lambda: prepare(fused=False),
        "torch/float32": lambda: prepare(fused=False, widen=True),
    }
