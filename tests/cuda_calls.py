"""A small call of every operator, outputs included. Steps 0 to 2 of one call differ in values but not in shapes."""

import dataclasses

import torch
from helpers import BF16, FP8, FP16, FP32, INT8, PACKED_BYTES, ints, offsets, poisoned, randn

import attnkit
from attnkit import Cache, Compressor, Format, KeyStream, MlaWeights, Projection, reference

PAGES, PAGE_SIZE, TOKENS = 27, 16, 6
KV_LENS = ([140, 9, 70], [3, 144, 0], [33, 64, 129])
Q_LENS = ([1, 3, 2], [2, 4, 0], [1, 1, 1])


def tensors_in(value, path=""):
    """Every tensor, by the name that an error would give it."""
    if isinstance(value, torch.Tensor):
        return {path.removeprefix(".").removesuffix(".data"): value}
    if isinstance(value, list):
        items = {f"[{index}]": item for index, item in enumerate(value)}
    else:
        fields = value if isinstance(value, dict) else vars(value) if dataclasses.is_dataclass(value) else {}
        items = {f".{key}": item for key, item in fields.items()}
    return {name: tensor for key, item in items.items() for name, tensor in tensors_in(item, path + key).items()}


def _slots():
    return torch.cat([torch.randperm(PAGES * PAGE_SIZE)[: TOKENS - 1], torch.tensor([-1])])


def _pages(step):
    return {"page_table": torch.randperm(PAGES).int().view(3, -1), "kv_lens": ints(KV_LENS[step])}


def _rows(*shape):
    return randn(PAGES, PAGE_SIZE, *shape)


def _packed(format, width):
    cache = Cache(torch.zeros(PAGES, PAGE_SIZE, 1, PACKED_BYTES[format], dtype=torch.uint8), format=format)
    reference.write_mla(randn(PAGES * PAGE_SIZE, width), None, cache, torch.arange(PAGES * PAGE_SIZE))
    return cache


def _attention(step, heads, width, value_width):
    outputs = {"out": poisoned((TOKENS, heads, value_width), BF16), "lse": poisoned((TOKENS, heads), FP32)}
    return {"q": randn(TOKENS, heads, width), "cu_seqlens_q": offsets(Q_LENS[step]), "scale": 0.07} | outputs


def paged_attention(step):
    caches = {"k_cache": _rows(2, 64), "v_cache": _rows(2, 64)}
    return attnkit.paged_attention, _attention(step, 6, 64, 64) | caches | _pages(step) | {"causal": True}


def attention(step):
    keys = {"k": randn(230, 1, 128), "v": randn(230, 1, 128), "cu_seqlens_kv": offsets(KV_LENS[step])}
    return attnkit.attention, _attention(step, 3, 128, 128) | keys | {"causal": True}


def mla_attention(step):
    return attnkit.mla_attention, _attention(step, 4, 576, 512) | _pages(step) | {"cache": _rows(1, 576)}


def sparse_mla_attention(step):
    lists = {"indices": torch.randint(-1, 144, (TOKENS, 20)).int(), "index_lens": torch.randint(21, (TOKENS,)).int()}
    window = KeyStream(_packed(Format.FP8_V4, 512), **_pages(step), causal=True, window=(7, 0))
    chosen = KeyStream(_packed(Format.FP8_V4, 512), **_pages(step), **lists)
    return attnkit.sparse_mla_attention, _attention(step, 4, 512, 512) | {"kv": window, "extra": chosen}


def merge_attention(step):
    parts = {"outs": [randn(TOKENS, 3, 72) for _ in range(3)], "lses": [torch.randn(TOKENS, 3) for _ in range(3)]}
    return attnkit.merge_attention, parts | {"out": poisoned((TOKENS, 3, 72), BF16), "lse": poisoned((TOKENS, 3), FP32)}


def write_kv(step):
    v_cache = Cache(_rows(2, 64).to(INT8), scale=torch.rand(PAGES, PAGE_SIZE, 2))
    rows = {"k": randn(TOKENS, 2, 64), "v": randn(TOKENS, 2, 64)}
    return attnkit.write_kv, rows | {"k_cache": _rows(2, 64), "v_cache": v_cache, "slots": _slots()}


def write_mla(step):
    rows = {"latent": randn(TOKENS, 512), "rope": randn(TOKENS, 64)}
    return attnkit.write_mla, rows | {"cache": _packed(Format.FP8_V32, 576), "slots": _slots().int()}


def read_cache(step):
    cache = Cache(_rows(2, 64).to(FP8), scale=torch.rand(2), rope=_rows(2, 16))
    return attnkit.read_cache, {"cache": cache, "slots": _slots(), "out": poisoned((TOKENS, 2, 80), BF16)}


def rope(step):
    angles = {"cos": torch.randn(50, 16), "sin": torch.randn(50, 16), "positions": torch.randint(50, (TOKENS,))}
    return attnkit.rope, {"x": randn(TOKENS, 3, 64), "out": poisoned((TOKENS, 3, 64), BF16)} | angles


def hadamard(step):
    return attnkit.hadamard, {"x": randn(TOKENS, 3, 128), "out": poisoned((TOKENS, 3, 128), BF16)}


def _compressed(step, cache):
    pages = _pages(step)
    pages["kv_lens"] = pages["kv_lens"].clamp(min=1)
    return KeyStream(cache, **pages, causal=True, ratio=4, residual=ints([0, 1, step]))


def compress_kv(step):
    return attnkit.compress_kv, {
        "values": randn(TOKENS, 128),
        "gates": randn(TOKENS, 128),
        "compressor": Compressor(torch.randn(4, 128), torch.randn(128), torch.randn(600, 16), torch.randn(600, 16)),
        "state": torch.randn(5, 8, 256),
        "stream": _compressed(step, _packed(Format.FP8_INDEXER, 128)),
        "cu_seqlens_q": offsets(Q_LENS[step]),
        "state_slots": torch.randperm(5)[:3],
    }


def index_topk(step):
    return attnkit.index_topk, {
        "q": randn(TOKENS, 8, 128),
        "weights": torch.randn(TOKENS, 8),
        "keys": _compressed(step, _packed(Format.FP8_INDEXER, 128)),
        "cu_seqlens_q": offsets(Q_LENS[step]),
        "slots_in": KeyStream(_rows(1, 8), **_pages(step) | {"kv_lens": ints([144] * 3)}),
        "out": poisoned((TOKENS, 20), torch.int32),
    }


def _layer():
    """2 heads, 128 hidden channels, latents of 64, and heads of 32 plain, 16 rotary and 32 value channels."""
    q_up = Projection((20 * torch.randn(96, 64)).to(INT8), scale=0.01 * torch.rand(96))
    matrices = {"kv_down": randn(80, 128), "q_down": randn(64, 128), "k_up": randn(2, 32, 64), "v_up": randn(2, 32, 64)}
    return MlaWeights(**matrices, q_up=q_up, q_norm=randn(64), kv_norm=randn(64))


def mla_preprocess(step):
    inputs = {"hidden": randn(TOKENS, 128), "weights": _layer(), "cos": randn(TOKENS, 16), "sin": randn(TOKENS, 16)}
    outputs = {"cache": _rows(1, 80), "slots": _slots(), "out": poisoned((TOKENS, 2, 80), BF16)}
    return attnkit.mla_preprocess, inputs | outputs


def mla_project_values(step):
    out = poisoned((TOKENS, 2, 32), BF16)
    return attnkit.mla_project_values, {"latents": randn(TOKENS, 2, 64), "weights": _layer(), "out": out}


def mla_expand(step):
    outputs = {"k": poisoned((TOKENS, 2, 48), BF16), "v": poisoned((TOKENS, 2, 32), BF16)}
    return attnkit.mla_expand, {"cache": _rows(1, 80), "slots": _slots(), "weights": _layer()} | outputs


def unpad(step):
    outputs = {"cu_seqlens": poisoned([4], torch.int32), "padding_offsets": poisoned([TOKENS], torch.int32)}
    inputs = {"padded": randn(3, 4, 40), "lens": ints(Q_LENS[step])}
    return attnkit.unpad, inputs | outputs | {"out": poisoned((TOKENS, 40), BF16)}


def repad(step):
    return attnkit.repad, {"packed": randn(TOKENS, 40), "lens": ints(Q_LENS[step]), "out": poisoned((3, 4, 40), BF16)}


def last_tokens(step):
    out = poisoned((3, 40), BF16)
    return attnkit.last_tokens, {"packed": randn(TOKENS, 40), "lens": ints(Q_LENS[step]), "out": out}


def la_preprocess(step):
    outputs = {f"out_{name}": poisoned((1, 2, 8, 32), FP16) for name in "qkv"}
    return attnkit.la_preprocess, {name: randn(1, TOKENS, 2, 32) for name in "qkv"} | outputs | {"align": 8}


PLANNED = {call.__name__: call for call in (paged_attention, attention, mla_attention, sparse_mla_attention)}
CALLS = PLANNED | {
    call.__name__: call
    for family in (
        (merge_attention, write_kv, write_mla, read_cache),
        (rope, hadamard, compress_kv, index_topk),
        (mla_preprocess, mla_project_values, mla_expand, unpad, repad, last_tokens, la_preprocess),
    )
    for call in family
}
