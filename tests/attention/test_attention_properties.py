"""Calls whose every choice is drawn together. A test's id is its seed, and a failure prints what was drawn.

ATTNKIT_TEST_DRAWS sets the number of draws, for a longer search.
"""

import os
import random

import torch
from attention_cases import SINKS, Recipe, for_each, gqa, sparse, uniform
from helpers import BF16, FP8, FP16, FP32, INT8, ints

from attnkit import Format, IndexMode, Layout, MaskRows

DRAWS = int(os.environ.get("ATTNKIT_TEST_DRAWS", "100"))
EMULATED_DRAWS = 10


def in_runs(make_mask, length):
    """Hides some more keys, in runs that neighbouring rows share."""

    def make(sizes):
        mask = make_mask(sizes)
        hidden = torch.rand(mask.shape[-1] // length + 1).repeat_interleave(length)[: mask.shape[-1]] < 0.4
        return mask.masked_fill(hidden, False if mask.dtype == torch.bool else -torch.inf)

    return make


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.small = seed < EMULATED_DRAWS

    def one_of(self, *choices):
        return self.choice(choices)

    def some_of(self, chance, **options):
        return {name: option for name, option in options.items() if self.random() < chance}

    def lengths(self, requests):
        most = self.one_of(20, 70) if self.small else self.one_of(20, 70, 200, 200, 1200)
        return [self.one_of(0, 1, most, *[self.randint(0, most)] * 5) for _ in range(requests)]

    def queries(self, requests, heads):
        most = self.one_of(1, 1, 4, max((40 if self.small else 400) // heads, 2))
        counts = [self.randint(1, most)] + [self.randint(0, most) for _ in range(requests - 1)]
        return {"queries": counts if most > 1 else None, "form": self.one_of("packed", "packed", "padded", "batched")}

    def types(self):
        dtype = self.one_of(BF16, BF16, FP16) if self.small else self.one_of(BF16, BF16, BF16, FP16, FP16, FP32)
        return {"dtype": dtype, "out_dtype": self.one_of(dtype, dtype, FP32)}

    def addressing(self):
        return self.one_of("paged", "paged", "paged", "dense", "ragged", "ragged_padded")

    def page_size(self):
        return self.one_of(1, 2, 7, 16, 16, 53, 64, 64, 128, 256)

    def window(self):
        return self.one_of(-1, 0, 15, self.randint(0, 150)), self.one_of(-1, 0, 0, self.randint(0, 9))

    def cache(self, addressing, codes=None):
        options = {} if addressing.startswith("ragged") else {"layout": self.one_of(Layout.BSND, *Layout)}
        if codes := codes or self.one_of(None, None, INT8, FP8):
            scale = self.one_of("tensor", "head", "channel", "token")
            options |= {"dtype": codes, "scale": scale, "offset": scale != "token" and self.random() < 0.25}
        return options

    def mask(self, form, heads):
        rows = self.one_of(*MaskRows)
        axes = {MaskRows.TOKEN: ["tokens"], MaskRows.REQUEST: ["requests"], MaskRows.POSITION: [1200]}[rows]
        if self.random() < 0.2:
            axes = [1, 1] if rows is MaskRows.TOKEN and form == "batched" else [1]
        if axes != [1200]:
            axes += self.one_of([], [1], ["heads"], [self.choice([n for n in range(1, heads + 1) if heads % n == 0])])
        dtype = self.one_of(torch.bool, BF16, FP16, FP32)
        mask = in_runs(uniform(-2, 4, *axes, "keys", dtype=dtype), self.one_of(1, 5, 70, 300))
        options = self.some_of(0.3, mask_scale=uniform(-1, 2, "heads"), cycle_mask_heads=True)
        return options | {"mask": mask, "mask_rows": rows}


def drawn_attention(seed):
    draw = Draw(seed)
    requests, kv_heads, group = draw.randint(1, 4), draw.one_of(1, 1, 2, 3), draw.one_of(1, 2, 3, 4, 5, 7, 8, 16, 20)
    latent = draw.random() < 0.25
    addressing = "paged" if latent else draw.addressing()
    usual = [(576, 512), (512, 512), (192, 128)] if latent else [(64, 64), (128, 128), (192, 128), (256, 256)]
    width, value_width = draw.one_of(
        *usual, *[(step * draw.randint(2, 36), step * draw.randint(1, 36)) for step in (1, 8, 16)]
    )
    kv_lens = draw.lengths(requests)
    call = {"heads": kv_heads * group, "kv_heads": kv_heads, "width": width, "latent": latent, "addressing": addressing}
    call |= {"value_width": min(value_width, width) if latent else value_width, "page_size": draw.page_size()}
    call |= draw.types() | draw.queries(requests, group) | {"scale": draw.uniform(0.5, 1.5) / width**0.5}
    if addressing == "paged" and draw.random() < 0.15:
        kv_lens = [[draw.randint(0, length) for _ in range(kv_heads)] for length in kv_lens]
        call["cache_heads"] = draw.one_of(1, kv_heads)

    int8_q, rope = draw.random() < 0.12, draw.one_of(0, 0, 0, min(64, width // 2))
    call["cache"] = draw.cache(addressing, INT8 if int8_q else None) | {"rope": draw.one_of(rope, 0)}
    call["v_cache"] = draw.one_of(None, None, draw.cache(addressing))
    call["rope"] = draw.one_of(rope, 0)
    if int8_q:
        call["int8_q"], call["rope"] = draw.one_of("head", "token"), call["cache"]["rope"]
        call["out_dtype"] = call["dtype"] = draw.one_of(BF16, FP16)
    if call.get("cache_heads", kv_heads) != kv_heads:  # fixed scales would be per KV head, not per head of the cache
        for cache in filter(None, (call["cache"], call["v_cache"])):
            cache |= {"scale": "token", "offset": False} if "scale" in cache else {}

    call |= draw.some_of(0.4, causal=True, window=draw.window())
    call |= draw.some_of(
        0.15,
        softcap=draw.uniform(1, 30),
        sinks=SINKS,
        alibi_slopes=uniform(0, 0.2, *draw.one_of(["heads"], ["requests", "heads"])),
        request_scale=uniform(0.5, 1.5, *draw.one_of(["requests"], ["requests", "heads"])),
        out_scale=uniform(-2, 2, "heads"),
        slot_bias=uniform(-9, 9, "slots"),
        kv_starts=uniform(0, 40, "requests", dtype=torch.int32),
        q_positions=uniform(0, 100, "tokens", dtype=torch.int64),
        key_ranges=uniform(-30, 200, "tokens", 2, dtype=torch.int32),
        batch_invariant=True,
    )
    if draw.random() < 0.3:
        call |= draw.mask(call["form"], call["heads"])
        if call["mask_rows"] is MaskRows.POSITION:  # a query at a negative position has no row, so it must see no key
            call["causal"] = True
    print(kv_lens, call)
    return gqa(kv_lens, **call)


def drawn_stream(draw, requests, width):
    stream = {"kv_lens": draw.lengths(requests), "addressing": draw.addressing(), "page_size": draw.page_size()}
    packed = {"dtype": Format.FP8_V4 if width == 512 else Format.FP8_V32}
    stream["cache"] = draw.one_of(None, None, packed, packed, draw.cache(stream["addressing"]))
    if (ratio := draw.one_of(1, 1, 1, 2, 4, 128)) > 1:
        stream |= {"ratio": ratio} | draw.some_of(0.8, residual=ints([draw.randrange(ratio) for _ in range(requests)]))
    else:
        stream |= draw.some_of(0.5, window=draw.window())
    stream |= draw.some_of(0.6, causal=True) | draw.some_of(
        0.1, q_positions=uniform(-2, 99, "tokens", dtype=torch.int32)
    )
    by_position = draw.some_of(0.15, key_ranges=uniform(-30, 200, "tokens", 2, dtype=torch.int32))
    if not draw.small:
        by_position |= draw.some_of(0.15, mask=in_runs(uniform(-2, 2, "tokens", "keys"), 40))
    if draw.random() < 0.6:
        topk = draw.one_of(1, 31, 64) if draw.small else draw.one_of(1, 64, 128, 512, draw.randint(0, 300))
        stream |= {"topk": topk, "invalid": draw.one_of(0, 0.1, 0.9)}
        stream |= draw.some_of(0.3, index_lens=uniform(-2, topk + 9, "tokens", dtype=torch.int32))
        stream |= draw.some_of(0.3 if stream["addressing"] == "paged" else 0, index_mode=IndexMode.PHYSICAL)
    return stream if "index_mode" in stream else stream | by_position


def drawn_sparse(seed):
    draw = Draw(seed)
    requests, width = draw.randint(1, 3), draw.one_of(512, 576)
    heads = draw.one_of(1, 8, 20) if draw.small else draw.one_of(1, 8, 16, 32, 64, 64, 128, draw.randint(1, 130))
    streams = [drawn_stream(draw, requests, width) for _ in range(draw.randint(1, 2))]
    call = {"heads": heads, "width": width} | draw.types() | draw.queries(requests, max(heads, 16))
    call |= draw.some_of(0.5, sinks=SINKS) | draw.some_of(0.15, lse_counts_sink=False, rope=64, batch_invariant=True)
    print(streams, call)
    return sparse(*streams, **call)


def seeds(builder, count):
    return for_each({str(seed): Recipe(builder, seed, emulated=seed < EMULATED_DRAWS) for seed in range(count)})


@seeds(drawn_attention, 2 * DRAWS)
def test_attention(recipe, backend):
    recipe.build().check(backend)


@seeds(drawn_sparse, DRAWS)
def test_sparse_mla_attention(recipe, backend):
    recipe.build().check(backend)
