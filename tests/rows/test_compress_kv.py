import dataclasses

import numpy as np
import pytest
import torch
from helpers import (
    BF16,
    FP8,
    FP16,
    FP32,
    INT8,
    bits,
    empty_cache,
    ints,
    offsets,
    poisoned,
    randn,
    refused,
    shuffled_table,
    slots_of,
    to_device,
)

import attnkit
from attnkit import Compressor, Format, KeyStream, Layout, Pairing, reference
from attnkit.reference._arrays import to_floats
from attnkit.reference._sparse_inputs import finished_rows, pooled_rows
from attnkit.reference._tolerance import assert_within

pytestmark = pytest.mark.emulated
PAGE = 3


class Requests:
    """Some requests' tokens, and a poisoned cache and state to feed them into."""

    def __init__(
        self,
        backend,
        lengths,
        width=48,
        ratio=4,
        groups=2,
        pairs=8,
        dtype=BF16,
        spare=0,
        state=FP32,
        state_page=0,
        **options,
    ):
        torch.manual_seed(1)
        self.backend, self.ratio, self.width, self.lengths = backend, ratio, width, lengths
        channels, angles = groups * width, torch.rand(max(lengths) + 1, pairs) * 7
        self.tokens = [randn(length, 2 * channels, dtype=dtype) * 2 for length in lengths]
        rotation = (angles.cos(), angles.sin()) if pairs else ()
        compressor = Compressor(
            torch.randn(ratio, channels), randn(width), *rotation, epsilon=0.01, hadamard=options.pop("hadamard", False)
        )
        compressor = dataclasses.replace(compressor, **options.pop("compressor", {}))
        table, pages = shuffled_table([length // ratio for length in lengths], PAGE)
        cache = empty_cache(pages, PAGE, 1, width, options.pop("cache", FP32), **options)
        ring = poisoned((len(lengths) + 1, groups * ratio + spare, 2 * channels), state)
        slots, state_table = ints(range(len(lengths), 0, -1)), None
        if state_page:
            slots, (state_table, pages) = None, shuffled_table(lengths, state_page)
            ring = poisoned((pages, state_page, 2 * channels), state)
        self.compressor, self.table, self.cache, self.state, self.slots, self.state_table = to_device(
            (compressor, table, cache, ring, slots, state_table), backend.device
        )

    def arguments(self, starts, ends, tokens=None):
        fresh = torch.cat([t[a:b] for t, a, b in zip(tokens or self.tokens, starts, ends, strict=True)])
        stream = KeyStream(
            self.cache, self.table, ints(ends) // self.ratio, ratio=self.ratio, residual=ints(ends) % self.ratio
        )
        values, gates = fresh.to(self.backend.device).chunk(2, dim=1)
        arguments = {"values": values, "gates": gates, "compressor": self.compressor, "state": self.state}
        counts = offsets(np.subtract(ends, starts).tolist())
        arguments |= {
            "stream": stream,
            "cu_seqlens_q": counts,
            "state_slots": self.slots,
            "state_table": self.state_table,
        }
        return to_device(arguments, self.backend.device)

    def feed(self, starts, ends, tokens=None, **context):
        attnkit.compress_kv(**self.arguments(starts, ends, tokens), context=self.backend.context(**context))
        return self

    def prefill(self, **context):
        return self.feed([0] * len(self.lengths), self.lengths, **context)

    def row_slots(self):
        return slots_of(self.table.cpu(), [length // self.ratio for length in self.lengths], PAGE)

    def rows(self):
        return reference.read_cache(self.cache, self.row_slots())[:, 0]

    def pooled(self):
        return [pooled_rows(*np.hsplit(to_floats(t), 2), self.compressor, self.ratio, self.width) for t in self.tokens]

    def expected(self):
        return np.vstack([finished_rows(x, self.compressor, self.ratio * np.arange(len(x))) for x in self.pooled()])

    def check(self, relative=0.0, absolute=0.0):
        expected = self.expected()
        assert_within("rows", self.rows(), expected, relative * np.abs(expected) + absolute + 1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        {"width": 512, "pairs": 32},
        {"width": 128, "pairs": 32, "hadamard": True, "dtype": FP32},
        {"width": 37, "pairs": 5, "ratio": 2, "dtype": FP16},
        {"width": 1, "pairs": 0, "ratio": 1, "groups": 1},
        {"width": 1024, "ratio": 11, "groups": 1, "hadamard": True},
        {"width": 8, "pairs": 4, "ratio": 7, "hadamard": True},
        {"compressor": {"gain": None}},
        {"compressor": {"position_bias": None, "leading": True}, "ratio": 2},
        {"compressor": {"pairing": Pairing.HALVES}, "width": 37, "pairs": 11},
        {"compressor": {"pairing": Pairing.HALVES, "leading": True}, "width": 128, "pairs": 32, "groups": 1},
    ],
    ids=str,
)
def test_prefill_matches_the_reference(backend, layer):
    Requests(backend, [23, 0, 3, 12], **layer).prefill().check()


def test_equal_gates_and_no_constants_give_the_mean(backend):
    values, cache = randn(1, 7, 5, dtype=FP32), poisoned((1, 2, 5), FP32)
    stream = KeyStream(cache, kv_lens=ints([2]), ratio=3, residual=ints([1]))
    args = values, torch.zeros(()).expand(1, 7, 5), Compressor(), torch.empty(1, 3, 10), stream
    args = to_device(args, backend.device)
    attnkit.compress_kv(*args, context=backend.context())
    torch.testing.assert_close(args[-1].cache.cpu(), values[:, :6].unflatten(1, (2, 3)).mean(2))


@pytest.mark.parametrize(("dtype", "step", "relative"), [(FP32, 1, 0), (BF16, 2, 2**-8)])
def test_latents_are_the_unturned_rows_at_their_last_tokens_and_zero_elsewhere(backend, dtype, step, relative):
    requests = Requests(backend, [47, 9, 12, 8], width=32, hadamard=True).feed([0] * 4, [2, 9, 5, 0])
    requests.slots[3] = -1
    arguments = requests.arguments([2, 9, 5, 0], [47, 9, 12, 8])
    for name in ("values", "gates"):  # tokens that are nobody's
        arguments[name] = torch.cat([arguments[name], poisoned((37, 64), BF16, backend.device)])
    latents = poisoned((97, 32 * step), dtype, backend.device)[:, ::step]
    pooled, expected = requests.pooled(), np.zeros((97, 32))
    expected[1:45:4], expected[[47, 51]] = pooled[0], pooled[2][1:]
    np.testing.assert_allclose(reference.compress_kv(**arguments, return_latents=True)[1], expected)

    attnkit.compress_kv(**arguments, latents=latents, context=backend.context())

    assert_within("latents", latents, expected, (relative * np.abs(expected) + 1e-5) * (expected != 0))


@pytest.mark.parametrize(("groups", "size"), [(2, 1), (2, 4), (1, 3), (2, 16)])
def test_a_paged_state_gives_the_rings_bits_and_may_drop_old_pages(backend, groups, size):
    lengths = [41, 18, 14]
    paged, done = Requests(backend, lengths, groups=groups, state_page=size), np.zeros(3, int)
    for steps in [(2, 0, 7), (1, 1, 1), (35, 6, 0), (1, 9, 5), (2, 2, 1)]:
        for row, position in zip(paged.state_table, done, strict=True):
            row[: max(position // 4 + 1 - groups, 0) * 4 // size] = -1
        paged.feed(done.tolist(), (done := done + steps).tolist(), check_values=True)
    assert torch.equal(bits(paged.cache.data), bits(Requests(backend, lengths, groups=groups).prefill().cache.data))
    assert paged.state[0].isnan().all(), "page 0 is nobody's"


def test_a_paged_state_keeps_every_token_that_has_a_page_so_that_prefixes_can_be_shared(backend):
    requests = Requests(backend, [40, 30], state_page=4)
    unused = requests.state_table[0, 0].item()
    requests.state_table[0, 0], requests.tokens[1][:12] = -1, requests.tokens[0][:12]
    requests.feed([0, 0], [40, 0])
    assert torch.equal(
        requests.state[requests.state_table[0, 1:10]].flatten(0, 1).cpu(), requests.tokens[0][4:].float()
    )
    assert requests.state[unused].isnan().all()
    requests.state_table[1, :3], requests.table[1, 0] = requests.state_table[0, :3], requests.table[0, 0]
    np.testing.assert_allclose(
        reference.compress_kv(**requests.arguments([40, 12], [40, 30])), requests.expected()[13:]
    )
    requests.feed([40, 12], [40, 30]).check()


BAD_TABLES = [[[1, 2]], [[-1, 2, 3]], [[1, -1, 3]], [[1, 2, 5]], [[2**31 - 1, 2, 3]]]


@pytest.mark.parametrize(
    ("argument", "change"),
    [
        *(("state_table", {"state_table": ints(table)}) for table in BAD_TABLES),
        ("state_table", {"state_table": ints([1, 2, 3])}),
        ("state_table", {"state_slots": ints([0])}),
        ("state", {"state": torch.zeros(5, 0, 192)}),
    ],
)
def test_refuses_a_bad_state_table(best_backend, argument, change):
    requests = Requests(best_backend, [9], state_page=4)
    arguments = requests.arguments([6], [9]) | to_device(change, best_backend.device)
    with refused(argument, untouched=[requests.state, requests.cache.data]):
        attnkit.compress_kv(**arguments, context=best_backend.context(check_values=True))


@pytest.mark.parametrize("table", BAD_TABLES)
def test_cuda_stays_in_bounds_on_a_bad_state_table(best_backend, table):
    if not best_backend.is_cuda:
        pytest.skip("the CPU refuses it")
    requests = Requests(best_backend, [9], state_page=4)
    attnkit.compress_kv(**requests.arguments([6], [9]) | {"state_table": ints(table).to(best_backend.device)})
    assert requests.state[0].isnan().all(), "page 0 is nobody's"


def test_groups_of_128_tokens(backend):
    requests = Requests(backend, [300, 128], width=64, ratio=128, groups=1)
    requests.feed([0, 0], [255, 5]).feed([255, 5], [256, 127]).feed([256, 127], [300, 128]).check()


@pytest.mark.parametrize(
    ("layer", "relative", "absolute"),
    [
        ({"cache": BF16, "layout": Layout.NZ}, 2**-8, 0),
        ({"cache": Format.FP8_V4, "width": 512, "pairs": 32}, 2**-4, 1e-4),
        ({"cache": Format.FP8_INDEXER, "width": 128, "hadamard": True}, 2**-4, 1e-4),
        ({"cache": Format.FP8_V41, "width": 512, "pairs": 32}, 2**-4, 1e-4),
        ({"cache": Format.FP4_V41_SPLIT, "width": 512, "pairs": 32}, 2**-2, 0.7),
        ({"cache": Format.MXFP4_INDEXER, "width": 128}, 2**-2, 1),
        ({"cache": FP8, "scale": "token", "rope": 16}, 2**-4, 1e-4),
        ({"cache": INT8, "scale": "token"}, 0, 0.04),
    ],
    ids=str,
)
def test_each_cache_format_gets_the_bytes_that_its_writer_would_give(backend, layer, relative, absolute):
    requests = Requests(backend, [17, 8], **layer).prefill()
    requests.check(relative, absolute)
    plain = Requests(backend, [17, 8], **{k: v for k, v in layer.items() if k in ("width", "pairs", "hadamard")})
    written = Requests(backend, [17, 8], **layer).cache
    reference.write_mla(plain.prefill().rows(), None, written, requests.row_slots())
    assert torch.equal(bits(requests.cache.data), bits(written.data))


@pytest.mark.parametrize(("groups", "state"), [(2, FP32), (1, BF16)])
@pytest.mark.parametrize("steps", [(1, 1, 1), (3, 0, 7), (13, 5, 9), (1, 40, 2)])
def test_rows_do_not_depend_on_how_tokens_are_cut(backend, steps, groups, state):
    lengths = [21, 18, 14]
    whole = Requests(backend, lengths, groups=groups).prefill(threads=1)
    cut = Requests(backend, lengths, groups=groups, state=state)
    done, turn = np.zeros(3, int), 0
    while (done < lengths).any():
        ends = np.minimum(done + np.roll(steps, turn), lengths)
        cut.feed(done.tolist(), ends.tolist(), threads=1 + turn % 7)
        done, turn = ends, turn + 1
    assert torch.equal(bits(cut.cache.data), bits(whole.cache.data))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("accepted", [8, 9, 10, 11])
def test_rejected_draft_tokens_leave_no_trace(backend, groups, accepted):
    drafts = 5
    requests = Requests(backend, [24], groups=groups, spare=drafts - 1)
    wrong = requests.tokens[0].clone()
    wrong[accepted:] = torch.nan
    requests.feed([0], [accepted - 1]).feed([accepted - 1], [accepted + drafts], [wrong]).feed([accepted], [24])
    assert torch.equal(bits(requests.cache.data), bits(Requests(backend, [24], groups=groups).prefill().cache.data))


def test_a_fork_copies_a_slot_and_shares_pages(backend):
    requests = Requests(backend, [30, 26])
    shared = 4 * PAGE + 3
    requests.tokens[1][:shared] = requests.tokens[0][:shared]
    requests.feed([0, 0], [shared, 0])
    requests.state[requests.slots[1]] = requests.state[requests.slots[0]]
    requests.table[1, 0] = requests.table[0, 0]
    requests.feed([shared, shared], [30, 26]).check()


def test_batched_tokens_with_padding_and_a_dense_cache(backend):
    requests = Requests(backend, [12, 12, 12]).feed([0, 0, 0], [3, 6, 0])
    fresh = torch.stack([tokens[start : start + 6] for tokens, start in zip(requests.tokens, [3, 6, 0], strict=True)])
    fresh[0, 5:] = torch.nan
    cache = torch.zeros(3, 4, 48)
    stream = KeyStream(cache, kv_lens=ints([2, 3, 1]), ratio=4, residual=ints([0, 0, 2]))
    args = to_device((*fresh.chunk(2, dim=2), requests.compressor, requests.state, stream), backend.device)
    options = to_device({"q_lens": ints([5, 6, 6]), "state_slots": ints([3, 2, -1], torch.int64)}, backend.device)
    expected = np.zeros(cache.shape)
    expected[[0, 0, 1, 1], [0, 1, 1, 2]] = reference.compress_kv(*args, **options)
    np.testing.assert_allclose(expected[0, :2], requests.expected()[:2])
    attnkit.compress_kv(*args, **options, context=backend.context())
    assert_within("cache", args[-1].cache, expected, 1e-5)
    assert requests.state[:2].isnan().all()


def test_extreme_gates_and_an_all_zero_row(backend):
    requests = Requests(backend, [16], width=128, dtype=FP32, cache=Format.FP8_INDEXER)
    values, gates = requests.tokens[0].chunk(2, dim=1)
    values[:4] = 0
    gates[4:8], gates[8:11], gates[13] = -torch.inf, -1e30, 1e30
    requests.prefill().check(2**-4, 1e-4)
    assert not requests.rows()[0].any()


def test_65536_requests_of_one_token(backend):
    if backend.kind == "emulator":
        pytest.skip("too large to emulate")
    count = 65536
    values, cache = randn(count, 4), torch.zeros(count, 1, 4)
    stream = KeyStream(cache, kv_lens=torch.ones(count, dtype=torch.int32))
    compressor = Compressor(torch.zeros(1, 4), torch.ones(4))
    args = to_device((values, values, compressor, torch.zeros(2 * count, 1, 8), stream), backend.device)
    attnkit.compress_kv(*args, state_slots=2 * torch.randperm(count).to(backend.device), context=backend.context())
    assert_within(
        "rows", args[-1].cache[:, 0], pooled_rows(to_floats(values), to_floats(values), compressor, 1, 4), 1e-5
    )


def test_a_cuda_graph_follows_the_lengths(best_backend):
    if best_backend.kind != "cuda":
        pytest.skip("needs a GPU")
    requests = Requests(best_backend, [14, 13]).feed([0, 0], [2, 1])
    held, graph = requests.arguments([2, 1], [3, 2]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        attnkit.compress_kv(**held)
    for step in range(12):
        new = requests.arguments([2 + step, 1 + step], [3 + step, 2 + step])
        for name in ("values", "gates"):
            held[name].copy_(new[name])
        held["stream"].kv_lens.copy_(new["stream"].kv_lens)
        held["stream"].residual.copy_(new["stream"].residual)
        graph.replay()
    requests.check()


def changed(arguments, change):
    for name, value in change.items():
        owner, _, field = name.partition(".")
        arguments[owner] = dataclasses.replace(arguments[owner], **{field: value}) if field else value
    return arguments


BAD_VALUES = [
    ("state_slots", {"state_slots": ints([0, 3])}),
    ("stream.kv_lens", {"stream.kv_lens": ints([2, 0])}),
    ("stream.kv_lens", {"stream.kv_lens": ints([2, -7])}),
    ("stream.page_table", {"stream.kv_lens": ints([2, 2**28])}),
    ("stream.page_table", {"stream.page_table": ints([[1], [-1]])}),
    ("stream.page_table", {"stream.page_table": ints([[1], [2**31 - 1]])}),
    ("stream.residual", {"stream.residual": ints([1, 4])}),
    ("compressor.cos", {"compressor.cos": torch.ones(4, 8), "compressor.sin": torch.ones(4, 8)}),
    ("cu_seqlens_q", {"cu_seqlens_q": ints([0, 9, 2**31 - 1])}),
    ("cu_seqlens_q", {"cu_seqlens_q": ints([0, -5, 3])}),
]


@pytest.mark.parametrize(
    ("argument", "change"),
    [
        *BAD_VALUES,
        ("state_slots", {"state_slots": ints([1, 1])}),
        ("state", {"state": torch.zeros(3, 7, 192)}),
        ("state", {"state": torch.zeros(3, 8, 96)}),
        ("state", {"state": torch.zeros(3, 8, 192, dtype=FP16)}),
        ("state", {"state": torch.zeros(1, 8, 192), "state_slots": None}),
        ("values", {"values": randn(14, 64), "gates": randn(14, 64)}),
        ("gates", {"gates": randn(14, 96, dtype=FP32)}),
        ("latents", {"latents": torch.zeros(14, 96)}),
        ("latents", {"latents": torch.zeros(14, 48, dtype=INT8)}),
        ("compressor.pairing", {"compressor.pairing": "halves"}),
        ("compressor", {"compressor": None}),
        ("compressor.position_bias", {"compressor.position_bias": torch.zeros(3, 96)}),
        ("compressor.gain", {"compressor.gain": torch.zeros(96)}),
        ("compressor.sin", {"compressor.sin": None}),
        ("compressor.epsilon", {"compressor.epsilon": 0.0}),
        ("compressor.hadamard", {"compressor.hadamard": True}),
        ("stream.kv_lens", {"stream.kv_lens": None}),
        ("stream.q_positions", {"stream.q_positions": ints(range(14))}),
        ("stream.cache", {"stream.cache": torch.zeros(4, PAGE, 2, 48)}),
        ("stream.cache", {"stream.cache": torch.zeros(1, PAGE, 48).expand(4, -1, -1)}),
    ],
)
def test_refuses(best_backend, argument, change):
    requests = Requests(best_backend, [9, 5])
    arguments = changed(requests.arguments([0, 0], [9, 5]), to_device(change, best_backend.device))
    with refused(argument, untouched=[requests.state, requests.cache.data]):
        attnkit.compress_kv(**arguments, context=best_backend.context(check_values=True))


@pytest.mark.parametrize("change", [change for _, change in BAD_VALUES])
def test_cuda_stays_in_bounds_on_bad_values(best_backend, change):
    if not best_backend.is_cuda:
        pytest.skip("the CPU refuses them")
    requests = Requests(best_backend, [9, 5])
    attnkit.compress_kv(**changed(requests.arguments([0, 0], [9, 5]), to_device(change, best_backend.device)))
    assert requests.cache.data[0].isnan().all(), "page 0 is nobody's"
    requests.prefill().check()
