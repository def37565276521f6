"""Lists of blocks, in GQA and MLA. What no query of a request sees is NaN, or has no page."""

import pytest
import torch
from attention_cases import SINKS, Recipe, for_each, gqa, mla, same_bits, sparse, uniform
from helpers import FP16, FP32, INT8, ints, poisoned, refused

import attnkit
from attnkit import Format, IndexMode, MaskRows


def lists(top_k, block_size, heads=(), differing=1.0, invalid=0.0, dtype=torch.int32):
    """Options for unsorted lists. A share `differing` of a token's entries is its own, and `invalid` is no block."""

    def indices(sizes):
        shape, blocks = (*sizes.tokens, *heads, top_k), -(-sizes.keys // block_size)
        drawn = torch.where(torch.rand(shape) < differing, *(torch.randint(blocks, s) for s in (shape, shape[-1:])))
        largest = torch.iinfo(dtype).max
        bad = torch.tensor([-1, -2, blocks, largest, -largest - 1, largest // 2 + 1, min(largest, 2**32)])
        return torch.where(torch.rand(shape) < invalid, bad[torch.randint(len(bad), shape)], drawn).to(dtype)

    return {"indices": indices, "block_size": block_size}


def repeated_blocks(sizes):
    """Each token lists some blocks once, some twice and some three times."""
    return torch.randint(100, (*sizes.tokens, 4))[..., [0, 1, 2, 1, 3, 2, 2]]


def shapes():
    for size, top_k in ((1, 90), (3, 40), (4, 33), (16, 9), (128, 3), (1000, 2)):
        small = size in (1, 3, 128)
        for name, heads in (("all-heads", ()), ("each-head", (2,))):
            own, alike = lists(top_k, size, heads, invalid=0.1), lists(top_k, size, heads, differing=0.1, invalid=0.02)
            yield f"{size}-{name}-decode", Recipe(gqa, [700, 1, 333], causal=True, sinks=SINKS, emulated=small, **own)
            yield f"{size}-{name}-prefill", Recipe(gqa, [2000, 40], [30, 40], heads=24, causal=True, sample=30, **own)
            yield f"{size}-{name}-joined", Recipe(gqa, [700, 50], [37, 50], causal=True, page_size=5, **alike)


ALIKE = lists(20, 8, differing=0.1, invalid=0.05)
BY_HEAD = lists(20, 8, (2,), differing=0.1, invalid=0.05, dtype=torch.int64)
SHOWN = {"mask": uniform(-1, 2, "tokens", "keys", dtype=torch.bool)}
OPTIONS = {
    "a-token-for-each-row": Recipe(gqa, [300], [150], heads=2, causal=True, **BY_HEAD),
    "few-rows-joined": Recipe(gqa, [300, 200], [3, 2], heads=4, causal=True, form="batched", emulated=True, **BY_HEAD),
    "heads-in-two-blocks": Recipe(gqa, [300], [3], heads=144, causal=True, **BY_HEAD),
    "lists-too-long-to-join": Recipe(gqa, [900], [20], causal=True, **lists(400, 2, differing=0.01)),
    "split-among-threads": Recipe(gqa, [9000], [2], causal=True, **lists(150, 37, differing=0.1)),
    "convoy": Recipe(gqa, [4000, 700], [300, 64], heads=24, causal=True, sample=50, **lists(3, 100, (2,), invalid=0.2)),
    "convoy-of-few-rows": Recipe(
        gqa, [1200], [150], window=(900, 9), alibi_slopes=uniform(0, 0.1, "heads"), sinks=SINKS, **lists(3, 65)
    ),
    "convoy-of-repeats": Recipe(gqa, [6400], [100], heads=32, causal=True, block_size=64, indices=repeated_blocks),
    "convoy-int8": Recipe(
        gqa, [3000], [70], heads=40, int8_q="token", cache={"dtype": INT8, "scale": "head"}, **lists(2, 64)
    ),
    "one-list-with-a-head-axis": Recipe(gqa, [300], [5], **lists(20, 8, (1,))),
    "no-entries": Recipe(gqa, [300], [5], sinks=SINKS, emulated=True, **lists(0, 8)),
    "lens": Recipe(gqa, [300], [9], index_lens=uniform(-2, 23, "tokens", dtype=torch.int32), **BY_HEAD),
    "lens-by-head": Recipe(
        gqa, [300], [3], index_lens=uniform(-2, 23, "tokens", 2, dtype=torch.int64), emulated=True, **BY_HEAD
    ),
    "window-and-starts": Recipe(gqa, [300, 200], [9, 4], window=(90, 3), kv_starts=ints([220, 0]), **ALIKE),
    "ranges": Recipe(gqa, [300], [9], key_ranges=uniform(0, 300, "tokens", 2, dtype=torch.int32), **ALIKE),
    "alibi": Recipe(gqa, [300], [3], alibi_slopes=uniform(0, 0.1, "heads"), softcap=5.0, emulated=True, **BY_HEAD),
    "mask": Recipe(gqa, [300], [3], emulated=True, **SHOWN, **ALIKE),
    "mask-and-single-keys": Recipe(gqa, [300], [2], emulated=True, **SHOWN, **lists(70, 1, invalid=0.1)),
    "mask-by-head": Recipe(gqa, [300], [9], mask=uniform(-3, 1, "tokens", "heads", "keys", dtype=torch.bool), **ALIKE),
    "mask-by-position": Recipe(
        gqa, [300], [9], causal=True, mask=uniform(-2, 2, "keys", "keys"), mask_rows=MaskRows.POSITION, **ALIKE
    ),
    "dense": Recipe(gqa, [300, 200], [9, 2], addressing="dense", dtype=FP32, causal=True, **BY_HEAD),
    "ragged": Recipe(gqa, [300, 200], [2, 2], addressing="ragged", dtype=FP16, form="padded", emulated=True, **ALIKE),
    "tables-by-head": Recipe(gqa, [[300, 100], [7, 200]], [4, 2], cache_heads=1, causal=True, **BY_HEAD),
    "int8": Recipe(gqa, [300], [9], cache={"dtype": INT8, "scale": "token"}, **BY_HEAD),
    "qwen": Recipe(gqa, [3000], [7], heads=24, width=256, causal=True, **lists(513, 4, differing=0.1)),
    "mla": Recipe(mla, [300, 90], [2, 1], heads=20, causal=True, emulated=True, **ALIKE),
    "mla-fp8": Recipe(mla, [300], [5], cache={"dtype": Format.FP8_V32}, causal=True, **ALIKE),
    "sparse-mla": Recipe(sparse, {"kv_lens": [300], "causal": True, "ratio": 4, **ALIKE}, None, [9]),
    "two-streams": Recipe(
        sparse, {"kv_lens": [90], **lists(4, 5)}, {"kv_lens": [300], "causal": True, **ALIKE}, [2], emulated=True
    ),
}


@for_each(dict(shapes()) | OPTIONS)
def test_lists(recipe, backend):
    recipe.build().check(backend)


@pytest.mark.emulated
def test_a_block_listed_twice_counts_twice(backend):
    once = gqa([40], [3], indices=ints([[2, -1]] * 3), block_size=8)
    twice = once.but(indices=ints([[2, 2], [2, -1], [2, 2]])).check(backend)
    torch.testing.assert_close((twice.lse - once.check(backend).lse).exp(), ints([[2], [1], [2]], FP32).expand(3, 6))


def test_strided_lists(backend):
    case = gqa([300], [9], causal=True, **BY_HEAD)
    spread = torch.zeros(40, 2, 9, dtype=torch.int32).permute(2, 1, 0)[..., ::2]
    spread[:] = case.arguments["indices"].clamp(-1, 2**31 - 1)
    assert same_bits(case.but(indices=spread).run(backend), case.run(backend))


@pytest.mark.parametrize("listing", [lists(100, 16, (2,), differing=0.1), lists(4, 64)], ids=["joined", "convoy"])
def test_bits_depend_on_neither_threads_nor_the_batch_nor_a_plan(listing, backend):
    case = gqa([3000, 300], [70, 9], heads=24, causal=True, batch_invariant=True, **listing)
    whole, given = case.run(backend, threads=1), case.arguments
    assert all(same_bits(case.run(backend, threads=threads), whole) for threads in (2, 7))
    plan = attnkit.make_plan(case.operator, **case.but(indices=given["indices"] * 0).on(backend))
    assert same_bits(case.but(plan=plan).run(backend), whole)
    first = {
        name: given[name][:count] for name, count in (("q", 70), ("indices", 70), ("page_table", 1), ("kv_lens", 1))
    }
    assert same_bits(case.but(**first, cu_seqlens_q=ints([0, 70])).run(backend)[:2], [x[:70] for x in whole[:2]])


REFUSALS = {
    "no-list": ("block_size", "needs indices", {"indices": None}),
    "lens-without-a-list": ("index_lens", "needs indices", {"indices": None, "index_lens": ints([1, 1, 1])}),
    "empty-blocks": ("block_size", "expected at least 1", {"block_size": 0}),
    "other-tokens": ("indices", "shape", {"indices": ints([[0]])}),
    "other-tokens-by-head": ("indices", "shape", {"indices": ints([[[0], [0]]])}),
    "query-heads": ("indices", "kv_heads", {"indices": torch.zeros(3, 6, 1, dtype=torch.int32)}),
    "floats": ("indices", "type", {"indices": torch.zeros(3, 1)}),
    "lens-of-query-heads": ("index_lens", "kv_heads", {"index_lens": torch.zeros(3, 6, dtype=torch.int32)}),
    "too-many-keys": ("indices", "the limit is", {"indices": ints(0).expand(3, 2**28)}),
    "a-missing-page": ("page_table", "names page -1", {"indices": ints([[[0], [2]]] * 3)}),
}


@pytest.mark.emulated
@pytest.mark.parametrize("name", REFUSALS)
def test_refusal(name, best_backend):
    argument, words, changes = REFUSALS[name]
    case = gqa([64], [3], indices=ints([[[0], [1]]] * 3), block_size=12).but(**changes)
    case.arguments["page_table"][0, 2:] = -1
    out = poisoned((3, 6, 64), FP32, best_backend.device)
    with refused(argument, words, untouched=[out]):
        case.operator(**case.on(best_backend, check_values=True), out=out)


def test_physical_indices_name_no_blocks(best_backend):
    case = sparse({"kv_lens": [90], "topk": 4, "index_mode": IndexMode.PHYSICAL, "block_size": 2})
    with refused("kv.block_size", "physical"):
        case.run(best_backend)
