"""One rank's tests of attnkit.distributed; test_distributed.py starts them. Every rank builds the same whole call."""

import math
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from attention_cases import SINKS, gqa, mla, sparse, uniform
from helpers import BF16, FP8, INT8, ints, offsets, poisoned, randn, refused, shuffled_table, to_device
from test_attention import OPTIONS
from test_sparse_attention import LENGTHS, STREAMS

import attnkit
from attnkit import Cache, Compressor, Format, IndexMode, KeyStream, Layout, distributed
from attnkit.reference._tolerance import expect


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    yield
    dist.destroy_process_group()


class Ranks:
    def __init__(self, backend, group):
        self.backend, self.group = backend, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.device = torch.device("cuda", torch.cuda.current_device()) if backend.kind == "cuda" else backend.device

    def shard(self, table):
        """Deals the pages out at random. Of four ranks, the first gets none."""
        return table.where(torch.randint(self.size // 4, self.size, table.shape) == self.rank, -1)

    def sharded(self, arguments):
        def own(table, mask):
            return self.shard(table if mask is None else table.clamp(min=0))  # page 0 holds NaN

        def stream(value):
            return (
                replace(value, page_table=own(value.page_table, value.mask)) if isinstance(value, KeyStream) else value
            )

        paging = (
            {"page_table": own(arguments["page_table"], arguments.get("mask"))} if "page_table" in arguments else {}
        )
        return {name: stream(value) for name, value in arguments.items()} | paging

    def call(self, operator, *args, **kwargs):
        args, kwargs = to_device((args, kwargs), self.device)
        return operator(*args, **kwargs, group=self.group, context=self.backend.context(check_values=True))

    def gather(self, tensor):
        parts = [torch.empty_like(tensor, device="cpu") for _ in range(self.size)]
        dist.all_gather(parts, tensor.cpu().contiguous())
        return parts

    def check(self, case):
        operator = getattr(distributed, case.operator.__name__)
        out, lse = self.call(operator, **self.sharded(case.arguments), return_lse=True)
        assert all(torch.equal(other, out.cpu()) for other in self.gather(out))
        case.expected.check(out.cpu(), lse.cpu())

    def check_split(self, case):
        arguments = self.sharded(case.arguments)
        for name in arguments.keys() & {"q", "q_rope", "q_scale", "out_scale", "request_scale", "sinks"}:
            arguments[name] = arguments[name].chunk(self.size, -2 if name in ("q", "q_rope") else -1)[self.rank]
        operator = getattr(distributed, case.operator.__name__)
        out, lse = self.call(operator, **arguments, return_lse=True, split_heads=True)
        case.expected.check(torch.cat(self.gather(out), -2), torch.cat(self.gather(lse), -1))


@pytest.fixture(scope="module")
def group(request, process_group):
    """NCCL wants a GPU for each rank. With fewer, gloo carries the CUDA tensors."""
    if request.config.getoption("--device") == "cuda" and torch.cuda.device_count() >= dist.get_world_size():
        torch.cuda.set_device(dist.get_rank())
        return dist.new_group(backend="nccl")
    return None


@pytest.fixture
def ranks(best_backend, group):
    return Ranks(best_backend, group)


UNPAGED = ("dense", "ragged")
PAGED = {
    name: {option: value for option, value in options.items() if option != "alibi_slopes"}
    for name, options in OPTIONS.items()
    if not name.startswith((*UNPAGED, "alibi", "fp32"))
} | {
    "batched-window": {"form": "batched", "window": (9, 1), "rope": 16, "mask": uniform(-2, 2, "tokens", "keys")},
    "padded-window": {"form": "padded", "window": (9, 0), "sinks": SINKS},
    "nz-int8": {"cache": {"dtype": INT8, "scale": "token", "layout": Layout.NZ}, "causal": True},
    "bnsd": {"cache": {"layout": Layout.BNSD}, "causal": True, "page_size": 5},
    "int8-q": {"int8_q": "token", "cache": {"dtype": INT8, "scale": "head"}, "window": (30, 0)},
    "blocks": {"indices": uniform(-2, 30, "tokens", 9, dtype=torch.int32), "block_size": 6, "causal": True},
    "blocks-by-head": {
        "indices": uniform(-2, 5, "tokens", 2, 3, dtype=torch.int64),
        "index_lens": uniform(0, 4, "tokens", 2, dtype=torch.int32),
        "block_size": 40,
        "mask": uniform(-2, 2, "tokens", "keys"),
    },
}


@pytest.mark.parametrize("name", PAGED)
def test_paged(name, ranks):
    ranks.check(gqa([150, 0, 37], [19, 1, 3], **PAGED[name]))


@pytest.mark.parametrize("queries", [None, [2, 2, 0]], ids=["decode", "two-tokens"])
def test_mla(queries, ranks):
    ranks.check(mla([300, 1, 70], queries, causal=True, sinks=SINKS, cache={"dtype": Format.FP8_V32}))


@pytest.mark.parametrize("name", [name for name in STREAMS if not any(x in name for x in (*UNPAGED, "physical"))])
def test_sparse(name, ranks):
    window = {"kv_lens": [40, 5, 0], "window": (9, 0), "page_size": 4}
    ranks.check(sparse(window, LENGTHS | STREAMS[name], [3, 1, 2], heads=4, sinks=SINKS))


def test_each_rank_names_its_own_slots(ranks):
    case = sparse(LENGTHS | {"topk": 30, "index_mode": IndexMode.PHYSICAL}, heads=4)
    own = replace(case.arguments["kv"], indices=ranks.shard(case.arguments["kv"].indices))
    case.expected.check(ranks.call(distributed.sparse_mla_attention, **case.arguments | {"kv": own}).cpu())


def test_split_heads(ranks):
    scales = {"request_scale": uniform(0.5, 2, "requests", "heads"), "out_scale": uniform(0.5, 2, "heads")}
    int8 = {"int8_q": "head", "cache": {"dtype": INT8, "scale": "head"}}
    ranks.check_split(gqa([150, 0, 37], [5, 1, 3], heads=12, kv_heads=3, causal=True, sinks=SINKS, **scales, **int8))
    ranks.check_split(mla([300, 1, 70], [2, 2, 2], form="batched", rope=64, causal=True))
    ranks.check_split(sparse(LENGTHS | {"window": (9, 0)}, LENGTHS | {"topk": 20}, heads=8, sinks=SINKS))


def test_empty_batches_tables_and_caches(ranks):
    cache, sinks = randn(0, 16, 2, 64), torch.randn(4)
    for batch in (0, 2):
        call = (randn(batch, 4, 64), cache, cache, ints([]).view(batch, 0), ints([0] * batch))
        out, lse = ranks.call(distributed.paged_attention, *call, sinks=sinks, causal=True, return_lse=True)
        assert out.shape == (batch, 4, 64) and not out.any() and (lse.cpu() == sinks).all()


@pytest.mark.parametrize("top_k", [0, 1, 24, 200])
@pytest.mark.parametrize("kind", ["distinct", "ties", "not-finite", "window", "mask", "listed"])
def test_the_indexer_picks_what_one_machine_does(kind, top_k, ranks):
    lens = [150, 0, 37]
    table, pages = shuffled_table(lens, 8)
    q, weights, rows = randn(6, 4, 32), torch.randn(6, 4), randn(pages, 8, 1, 32)
    if kind == "ties":
        q, weights, rows = (tensor.round().clamp(-1, 1) for tensor in (q, weights, rows))
    if kind == "not-finite":
        rows[:, 1], rows[:, 2, :, 0] = math.nan, math.inf
    keys = KeyStream(rows, table, ints(lens), causal=True, ratio=2, residual=ints([1, 0, 0]))
    if kind == "window":
        keys = replace(keys, ratio=1, residual=None, window=(60, 0))
    if kind == "listed":
        keys = replace(keys, indices=torch.randint(-1, 30, (6, 20)), block_size=5)
    if kind == "mask" and not ranks.backend.is_cuda:
        keys = replace(keys, mask=torch.randn(6, 150).where(torch.rand(6, 150) < 0.5, -math.inf))
    options = {"cu_seqlens_q": offsets([3, 1, 2]), "q_lens": ints([3, 1, 1]), "return_scores": True}
    expected = attnkit.index_topk(
        *to_device((q, weights, keys, top_k), ranks.device), **to_device(options, ranks.device)
    )
    own = replace(keys, page_table=ranks.shard(table))
    actual = ranks.call(distributed.index_topk, q, weights, own, top_k, **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_rank_compresses_into_its_own_pages_and_a_spare_one(ranks):
    """The recipe of docs/distributed.md. Each rank's cache has room for its pages alone."""
    tokens, page_size = 93, 4
    held = torch.arange(6) % ranks.size == ranks.rank
    table = (held.cumsum(0) - 1).where(held, -1)[None]
    compressor = Compressor(torch.randn(4, 128), torch.randn(128))
    values, gates, q = randn(1, tokens, 128), randn(1, tokens, 128), randn(1, tokens, 3, 128)

    def compressed(table, pages):
        cache = Cache(poisoned((pages, page_size, 1, 128), FP8), scale=0.02)
        stream = KeyStream(cache, table, ints([tokens // 4]), causal=True, ratio=4, residual=ints([tokens % 4]))
        call = to_device((values, gates, compressor, torch.zeros(1, 4, 256), stream), ranks.device)
        attnkit.compress_kv(*call)
        return call[-1]

    whole, spare = compressed(torch.arange(6)[None], 6), int(held.sum())
    own = replace(compressed(table.where(held, spare), spare + 1), page_table=table)
    options = {"scale": 0.1, "value_width": 128}
    actual = ranks.call(distributed.sparse_mla_attention, q, own, **options)
    expect(attnkit.sparse_mla_attention, q, whole, **options).check(actual.cpu())


def test_only_queries_and_results_travel(ranks, monkeypatch):
    """Whatever the context's length."""
    sent = []
    monkeypatch.setattr(dist, "all_gather", _counting(dist.all_gather, sent))
    monkeypatch.setattr(dist, "all_to_all_single", _counting(dist.all_to_all_single, sent))
    for length in (10, 2000):
        arguments = ranks.sharded(gqa([length], heads=8).arguments)
        ranks.call(distributed.paged_attention, **arguments | {"q": arguments["q"][:, :2]}, split_heads=True)
    queries, results = 2 * 64 * BF16.itemsize, ranks.size * 4 * (2 * (64 + 1) + 2)
    assert sent == [queries, results] * 2


def _counting(collective, sent):
    def counted(received, own, *args, **kwargs):
        sent.append(own.nbytes)
        return collective(received, own, *args, **kwargs)

    return counted


def test_what_every_rank_refuses(ranks):
    whole = gqa([150, 0, 37], heads=4).arguments
    own = ranks.sharded(whole)
    table = own["page_table"]
    refusals = [
        ("page_table", "between them", {"page_table": table.where(torch.arange(table.shape[1]) != 2, -1)}),
        ("page_table", "too narrow", {"kv_lens": ints([150, 0, 999])}),
        ("page_table", r"\[requests, pages\]", {"page_table": table[:, None].expand(-1, 2, -1)}),
        ("alibi_slopes", "as mask", {"alibi_slopes": torch.rand(4)}),
        ("plan", "own keys", {"plan": ints([0] * 99)}),
        ("sinks", "heads", {"sinks": torch.rand(5)}),
        ("q", "requires grad", {"q": own["q"].clone().requires_grad_(), "split_heads": True}),
        ("mask", "differs between heads", {"mask": torch.rand(3, 4, 150), "split_heads": True}),
    ]
    if ranks.size > 1:
        refusals.append(("page_table", "each page must be on one rank", {"page_table": whole["page_table"]}))
    for argument, problem, changes in refusals:
        with refused(argument, f"distributed.paged_attention: .*{problem}"):
            ranks.call(distributed.paged_attention, **own | changes)

    keys = KeyStream(randn(20, 16, 1, 64), table, own["kv_lens"])
    for argument, changes in {
        "keys.kv_lens": {"kv_lens": ints([150, -1, 3])},
        "keys.page_table": {"page_table": torch.full_like(table, -1)},
    }.items():
        with refused(argument):
            ranks.call(distributed.index_topk, own["q"], torch.rand(3, 4), replace(keys, **changes), 5)
    with refused("weights"):
        ranks.call(distributed.index_topk, own["q"], None, keys, 5)
