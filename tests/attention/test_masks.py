"""Masks and ranges that leave holes among the keys. What no query of a request sees is NaN, or has no page."""

import math

import pytest
import torch
from attention_cases import SINKS, Case, Recipe, for_each, gqa, mla, same_bits, sparse
from helpers import BF16, FP16, FP32, INT8, ints, poisoned, randn, refused

import attnkit
from attnkit import Format, MaskRows

KEYS = 700


def pattern(name, tokens):
    """[tokens, KEYS]: what the last `tokens` of a sequence see."""
    key, token = torch.arange(KEYS), torch.arange(tokens)[:, None]
    behind = KEYS - tokens + token - key
    return {
        "band": lambda: (behind >= 0) & (behind < 130),
        "sinks-and-band": lambda: (behind >= 0) & ((behind < 70) | (key < 4)),
        "ring": lambda: (token + 40 - key) % KEYS < 200,
        "sequences-in-runs": lambda: key // 96 % 4 == token % 3,
        "sequences-in-turns": lambda: key % 4 == token * 3 // tokens,
        "one-hole": lambda: (key != 333).expand(tokens, -1),
        "one-key": lambda: key == 63 + token % 3,
        "rare": lambda: torch.rand(tokens, KEYS) < 0.01,
        "nothing": lambda: torch.zeros(tokens, KEYS, dtype=torch.bool),
    }[name]()


def as_terms(shown, dtype=FP16):
    return torch.zeros(shown.shape, dtype=dtype).masked_fill(~shown, -math.inf)


def masked(name, tokens, builder=gqa, dtype_of_mask=None, **options):
    shown = pattern(name, tokens)
    return builder([KEYS], [tokens], mask=shown if dtype_of_mask is None else as_terms(shown, dtype_of_mask), **options)


NAMES = ["band", "sinks-and-band", "ring", "sequences-in-runs", "sequences-in-turns", "one-hole", "one-key", "rare"]


def patterns():
    for name in (*NAMES, "nothing"):
        small = name in ("ring", "sequences-in-turns")
        yield f"{name}-decode", Recipe(masked, name, 1, sinks=SINKS, emulated=small)
        yield f"{name}-draft", Recipe(masked, name, 4, dtype_of_mask=FP16, page_size=5, emulated=small)
        yield f"{name}-prefill", Recipe(masked, name, 150, dtype_of_mask=FP32, width=128, sample=40)
        yield f"{name}-one-head", Recipe(masked, name, 150, dtype_of_mask=BF16, heads=1, kv_heads=1, addressing="dense")
        yield f"{name}-mla", Recipe(masked, name, 3, mla, heads=40, cache={"dtype": Format.FP8_V32})
        yield f"{name}-int8", Recipe(masked, name, 2, cache={"dtype": INT8, "scale": "token"}, softcap=3.0)


@for_each(dict(patterns()))
def test_pattern(recipe, backend):
    recipe.build().check(backend)


@pytest.mark.emulated
@pytest.mark.parametrize("mask", [torch.tensor([[True, False]]), torch.tensor([[0, -math.inf]])], ids=["bool", "float"])
def test_a_hidden_row_of_nan(mask, backend):
    rows = randn(1, 2, 1, 64)
    rows[0, 1] = math.nan
    out, *_ = Case(attnkit.attention, {"q": randn(1, 1, 64), "k": rows, "v": rows, "mask": mask}, 64, BF16).run(backend)
    assert torch.equal(out[0], rows[0, 0])


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.emulated), 3, 70])
@pytest.mark.parametrize("planes", [4, 8])
def test_each_kv_head_has_holes_of_its_own(tokens, planes, backend):
    shown = torch.arange(300) // 50 % 5 == torch.arange(planes)[:, None] * 4 // planes
    gqa([300], [tokens], heads=8, kv_heads=4, mask=shown[None], mask_rows=MaskRows.REQUEST).check(backend)


@pytest.mark.emulated
def test_only_minus_infinity_hides(backend):
    """A finite term leaves a key visible, however low, and a NaN term is no way to say anything."""
    mask = torch.full((3, 100), -math.inf)
    mask[0, 70], mask[1, :2], mask[2, 70] = -1e4, -0.0, 0
    case = gqa([100], [3], mask=mask)
    assert case.check(backend).out[0].any()
    mask[2, 0] = math.nan
    assert case.run(backend).out.isnan().all(-1).all(-1).tolist() == [False, False, True]


def spans(tokens, *images):
    """Causal, but each image's tokens see all of that image."""
    last = torch.arange(tokens)
    for first, end in images:
        last[first:end] = end - 1
    return torch.stack([torch.zeros_like(last), last], -1)


CHUNKS = torch.stack([torch.arange(300) // 70 * 70, torch.arange(300)], -1)
FAR_APART = ints([[0, 9], [600, 699], [300, 299], [-(2**40), 3], [2**40, 2**41], [690, 2**62]], torch.int64)


@for_each(
    {
        "images": Recipe(gqa, [300], [300], key_ranges=spans(300, (5, 90), (200, 300)), sample=60),
        "images-in-a-window": Recipe(gqa, [300], [300], key_ranges=spans(300, (5, 90)), window=(40, -1), sample=60),
        "chunks": Recipe(gqa, [300], [300], key_ranges=CHUNKS, width=128, sample=60),
        "far-apart": Recipe(gqa, [700], [6], key_ranges=FAR_APART, emulated=True),
        "far-apart-mla": Recipe(mla, [700], [6], key_ranges=FAR_APART, heads=64),
        "far-apart-split": Recipe(gqa, [7000], [6], key_ranges=10 * FAR_APART.clamp(-1, 10**6), kv_heads=1),
    }
)
def test_ranges(recipe, backend):
    recipe.build().check(backend)


def test_a_draft_tree_in_a_windowed_layer(backend):
    """The recipe of docs/engines.md: each node gives what its own branch would give as a plain sequence."""
    parents, length, window = [-1, 0, 0, 1, 2, 2], 40, 8
    branches = []
    for node, parent in enumerate(parents):
        branches.append([*(branches[parent] if parent >= 0 else range(length)), length + node])
    mask = torch.zeros(6, length + 6, dtype=torch.bool)
    for row, branch in zip(mask, branches, strict=True):
        row[branch] = True
    ranges = ints([[len(branch) - window, branch[-1]] for branch in branches])
    q, k, v = randn(1, 6, 2, 64), *randn(2, 1, length + 6, 1, 64)
    tree = Case(attnkit.attention, {"q": q, "k": k, "v": v, "mask": mask[None], "key_ranges": ranges[None]}, 64, BF16)
    out, *_ = tree.run(backend)
    for node, branch in enumerate(branches):
        plain = {"q": q[:, node], "k": k[:, branch], "v": v[:, branch], "window": (window - 1, 0)}
        Case(attnkit.attention, plain, 64, BF16).expected.check(out[:, node])


@pytest.mark.parametrize("tokens", [1, 4, 40])
@pytest.mark.parametrize("name", ["ring", "sequences-in-runs", "rare"])
def test_bits_depend_on_neither_the_batch_nor_the_threads(name, tokens, backend):
    mask = torch.cat([pattern(name, tokens).repeat(1, 5), torch.rand(3 * tokens, 5 * KEYS) < 0.5])
    case = gqa([5 * KEYS, 90, 5 * KEYS, 1], [tokens] * 4, form="batched", mask=mask.unflatten(0, (4, -1)), sample=1)
    case = case.but(batch_invariant=True)
    first = case.but(**{name: case.arguments[name][:1] for name in ("q", "page_table", "kv_lens", "mask")})
    alone = first.run(backend, threads=1)
    for call, threads in ((first, 2), (first, 7), (case, 1), (case, 64)):
        assert same_bits(alone[:2], [x[:1] for x in call.run(backend, threads=threads)[:2]]), threads


def two_masked_streams():
    streams = [{"kv_lens": [KEYS], "mask": pattern(name, 3)} for name in ("ring", "rare")]
    return sparse(*streams, [3], width=64, value_width=64)


@for_each(
    {
        "decode": Recipe(masked, "ring", 1, emulated=True),
        "prefill": Recipe(masked, "sequences-in-runs", 70, dtype_of_mask=FP16, sample=9),
        "two-streams": Recipe(two_masked_streams),
    }
)
def test_a_plan_that_holds_the_mask_gives_the_same_bits(recipe, backend):
    case = recipe.build().but(mask_in_plan=True)
    plan = attnkit.make_plan(case.operator, **case.on(backend))
    assert same_bits(recipe.build().check(backend), case.but(plan=plan).run(backend))


def test_a_plan_is_tied_to_a_mask_only_if_it_holds_it(best_backend):
    if best_backend.is_cuda:
        pytest.skip("a CUDA plan holds no mask")
    case, out = masked("band", 5, addressing="dense"), poisoned((5, 6, 64), BF16)
    mask = case.arguments["mask"]
    other_last, other_first = (mask.index_fill(0, ints([token], torch.int64), False) for token in (4, 0))
    plain = attnkit.make_plan(case.operator, **case.arguments)
    case.but(plan=plain, mask=other_last).check(best_backend)

    arguments = case.arguments | {"mask_in_plan": True, "out": out}
    plan = attnkit.make_plan(case.operator, **arguments)
    spoilt = plan.clone()
    spoilt[len(plain) + 4 + 4 * 9] ^= 1  # in the first token's word for keys 576 to 639
    for problem, changes in [
        ("needs", {"plan": plain}),
        ("kind of mask", {"mask_in_plan": False}),
        ("another mask", {"mask": other_last}),
        ("another mask", {"mask": other_first, "context": attnkit.Context(check_values=True)}),
        ("other ranges", {"key_ranges": ints([[0, 600]])}),
        ("was changed", {"plan": spoilt}),
    ]:
        with refused("plan", problem, untouched=[out]):
            case.operator(**arguments | {"plan": plan} | changes)


def test_a_page_that_the_mask_shows_must_exist(best_backend):
    case = masked("one-key", 3)
    case.arguments["mask"][1, 200] = True
    with refused("page_table", "names page -1 in column 12"):
        case.operator(**case.on(best_backend, check_values=True))


@pytest.mark.emulated
@pytest.mark.parametrize("listed", [False, True])
def test_a_kv_head_whose_planes_wrap_round_reads_no_others_keys(listed, backend):
    """Heads 2 and 3 take planes 2 and 0, so the key that only plane 1 shows is hidden from their KV head."""
    q, k, v = randn(1, 1, 6, 64), randn(1, 20, 3, 64), randn(1, 20, 3, 64)
    mask = torch.ones(1, 1, 3, 20, dtype=torch.bool)
    mask[:, :, [0, 2], 7] = False
    lists = {"indices": ints([[[3, 7, 11]]])} if listed else {}
    case = Case(attnkit.attention, {"q": q, "k": k, "v": v, "mask": mask, "cycle_mask_heads": True, **lists}, 64, BF16)
    clean = case.check(backend)
    v[0, 7, 1] = math.nan
    assert same_bits(case.run(backend), clean)
