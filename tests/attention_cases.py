"""Builds attention calls, runs them and checks them against the reference.

Every case is hostile: pages are shuffled, and whatever no query selects is NaN, or -1 in a table. So are padded
queries, the outputs and the workspace before the call, and those last two lie between guards.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import BF16, FP32, INT8, bits, empty_cache, ints, offsets, poisoned, shuffled_table, to_device

import attnkit
from attnkit import Format, IndexMode, KeyStream
from attnkit.reference._attention import PROBLEMS
from attnkit.reference._tolerance import expect

GUARD = 64  # elements on each side


class Sizes(NamedTuple):
    """An option that is a function gets these, and returns the option's value."""

    requests: int
    tokens: tuple[int, ...]
    heads: int
    keys: int
    slots: tuple[int, int]


class Result(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    max_scores: torch.Tensor | None = None


def _needs_the_cpu(argument):
    if isinstance(argument, KeyStream):
        return argument.mask is not None or getattr(argument.cache, "format", None) in (Format.Q8_0, Format.Q4_0)
    return argument is not None and argument.dtype == FP32


@dataclasses.dataclass
class Case:
    operator: object
    arguments: dict  # on the host
    value_width: int
    out_dtype: torch.dtype
    only_tokens: list | None = None

    def but(self, **changes):
        return dataclasses.replace(self, arguments=self.arguments | changes)

    def on(self, backend, **context):
        """The arguments on the back end's device, with its context."""
        if backend.is_cuda and any(
            map(_needs_the_cpu, [self.arguments["q"], *map(self.arguments.get, ("kv", "extra"))])
        ):
            pytest.skip("float32 queries, a stream's mask and ggml's formats are for the CPU only")
        return to_device(self.arguments, backend.device) | {"context": backend.context(**context)}

    def run(self, backend, **context):
        arguments, buffers = self.on(backend, **context), {}

        def guarded(name, shape, dtype):
            buffers[name] = poisoned([math.prod(shape) + 2 * GUARD], dtype, backend.device)
            return buffers[name][GUARD:-GUARD].view(shape)

        rows = arguments["q"].shape[:-1]
        outputs = {"out": guarded("out", (*rows, self.value_width), self.out_dtype), "lse": guarded("lse", rows, FP32)}
        if self.operator is attnkit.sparse_mla_attention:
            outputs["max_scores"] = guarded("max_scores", rows, FP32)
        size = attnkit.describe(self.operator, **arguments, **outputs).workspace_bytes
        arguments["context"] = backend.context(workspace=guarded("workspace", [size], torch.uint8), **context)
        self.operator(**arguments, **outputs)
        for name, buffer in buffers.items():
            assert (bits(torch.cat([buffer[:GUARD], buffer[-GUARD:]])) == -1).all(), f"wrote outside {name}"
        return Result(**{name: output.cpu() for name, output in outputs.items()})

    @functools.cached_property
    def expected(self):
        out = torch.empty(self.value_width, dtype=self.out_dtype)  # only its width and type count
        return expect(self.operator, **self.arguments, out=out, only_tokens=self.only_tokens)

    def check(self, backend, **context):
        result = self.run(backend, **context)
        try:
            self.expected.check(*result)
        except AssertionError as error:
            raise AssertionError(f"{attnkit.describe(self.operator, **self.on(backend)).kernel}: {error}") from None
        return result


def same_bits(a, b):
    return all(torch.equal(bits(x), bits(y)) for x, y in zip(a, b, strict=True) if x is not None)


def _queries(requests, q_lens, form, heads, width, dtype, int8, rope):
    """Forms: "packed"; "padded", which is packed with spare rows after each request and at the end; "batched"."""
    arguments, used = {}, q_lens or [1] * requests
    if form == "batched":
        valid = torch.arange(max(used)) < ints(used)[:, None]
    else:
        owned = [length + (form == "padded") for length in used]
        valid = torch.cat([torch.arange(rows) < length for rows, length in zip(owned, used, strict=True)])
        if q_lens or form == "padded":
            arguments["cu_seqlens_q"] = offsets(owned)
        if form == "padded":
            valid = torch.cat([valid, torch.zeros(2, dtype=torch.bool)])
    if not valid.all():
        arguments["q_lens"] = ints(used)
    q = 2 * torch.randn(*valid.shape, heads, width)  # a peaked softmax, in which a single key shows
    q[~valid] = math.nan
    main = q[..., : width - rope]
    arguments["q"] = (20 * main).nan_to_num().clamp(-128, 127).to(INT8) if int8 else main.contiguous().to(dtype)
    if int8:
        arguments["q_scale"] = 0.03 + 0.03 * torch.rand(*(valid.shape if int8 == "token" else ()), heads)
    if rope:
        arguments["q_rope"] = q[..., -rope:].contiguous().to(dtype)
    return arguments


def _addresses(kv_lens, addressing, page_size):
    """The arguments that find each request's keys, and the [pages, page_size] of a cache for them."""
    if addressing == "paged":
        lengths = ints(kv_lens)  # [B], or [B, G] for a table per head
        table, pages = shuffled_table(lengths.flatten().tolist(), page_size)
        return {"page_table": table.unflatten(0, lengths.shape), "kv_lens": lengths}, (pages, page_size)
    if addressing == "dense":
        lengths = {"kv_lens": ints(kv_lens)} if min(kv_lens) < max(kv_lens) else {}
        return lengths, (len(kv_lens), max(kv_lens))
    spare = 3 if addressing == "ragged_padded" else 0
    starts = offsets([length + spare for length in kv_lens])
    return {"cu_seqlens_kv": starts} | ({"kv_lens": ints(kv_lens)} if spare else {}), (1, int(starts[-1]))


def _cache(slots, heads, width, dtype, addressing, options):
    cache = empty_cache(*slots, heads, width, **{"dtype": dtype, "rope_dtype": dtype} | (options or {}))
    if not addressing.startswith("ragged"):
        return cache
    return dataclasses.replace(cache, data=cache.data[0], rope=None if cache.rope is None else cache.rope[0])


def _finish(operator, arguments, value_width, out_dtype, sample):
    """Fills the rows that some query selects, and frees the pages that hold none."""
    problem = PROBLEMS[operator.__name__](**arguments, out=torch.empty(value_width))
    for stream in problem.streams:
        selected = [[np.empty(0, int)] for _ in range(stream.kv_heads)]
        for request, tokens, from_end in problem.batches():
            for head, slots in enumerate(selected):
                slots.append(stream.select(request, head, tokens, from_end).slots)
        selected = [np.unique(np.concatenate(slots)) for slots in selected]
        for rows in filter(None, (stream.keys, problem.values)):
            for head, slots in enumerate(selected):
                rows.write(slots, head, torch.randn(len(slots), rows.width).numpy())
        slots = torch.from_numpy(np.concatenate(selected))
        if (table := stream.given.page_table) is not None:
            table[~torch.isin(table, slots // stream.keys.page_size)] = -1
        if (bias := arguments.get("slot_bias")) is not None:
            bias.view(-1)[~torch.isin(torch.arange(bias.numel()), slots)] = math.nan
    spread = None if sample is None else np.linspace(0, problem.tokens - 1, sample).astype(int)
    return Case(operator, arguments, value_width, out_dtype, spread)


def _resolve(options, sizes):
    return {name: option(sizes) if callable(option) else option for name, option in options.items()}


def gqa(
    kv_lens,
    queries=None,
    *,
    heads=6,
    kv_heads=2,
    width=64,
    value_width=None,
    dtype=BF16,
    out_dtype=None,
    addressing="paged",
    page_size=16,
    form="packed",
    int8_q=False,
    rope=0,
    cache=None,
    v_cache=None,
    cache_heads=None,
    latent=False,
    sample=None,
    **options,
):
    """A call of paged_attention, or of attention if the keys are "dense", "ragged" or "ragged_padded".

    `queries` has each request's number of tokens. `cache` and `v_cache` are options of `empty_cache`. `rope` channels
    of q are held apart. `int8_q` is "head" or "token", for its scales. `sample` checks only so many tokens.
    """
    value_width = value_width or width
    arguments = _queries(len(kv_lens), queries, form, heads, width, dtype, int8_q, rope)
    addresses, slots = _addresses(kv_lens, addressing, page_size)
    sizes = Sizes(len(kv_lens), tuple(arguments["q"].shape[:-2]), heads, int(ints(kv_lens).max()), slots)
    keys = _cache(slots, cache_heads or kv_heads, width, dtype, addressing, cache)
    if latent:
        operator, caches = attnkit.mla_attention, {"cache": keys, "value_width": value_width}
    else:
        v_cache = (cache or {}) | {"rope": 0} if v_cache is None else v_cache
        values = _cache(slots, cache_heads or kv_heads, value_width, dtype, addressing, v_cache)
        operator, caches = attnkit.attention, {"k": keys, "v": values}
        if addressing == "paged":
            operator, caches = attnkit.paged_attention, {"k_cache": keys, "v_cache": values}
    arguments |= caches | addresses | _resolve(options, sizes)
    return _finish(operator, arguments, value_width, out_dtype or dtype, sample)


def mla(kv_lens, queries=None, **options):
    """A call of mla_attention. The options are those of `gqa`."""
    defaults = {"heads": 16, "kv_heads": 1, "width": 576, "value_width": 512, "page_size": 64, "scale": 0.05}
    return gqa(kv_lens, queries, latent=True, **defaults | options)


def _index_lists(owners, kv_lens, topk, invalid, table, slots):
    """Unsorted positions, then -1. A share `invalid` of the entries is replaced by repeats and by what is no row."""
    lists = torch.full((owners.numel(), topk), -1)
    for entries, request in zip(lists, owners.flatten().tolist(), strict=True):
        chosen = torch.randperm(kv_lens[request])[:topk]
        if table is not None:
            chosen = table[request, chosen // slots[1]] * slots[1] + chosen % slots[1]
        entries[: len(chosen)] = chosen
        if invalid and topk:
            end = kv_lens[request] if table is None else math.prod(slots)
            bad = torch.tensor([-1, -1, -7, end, end + 1, 2**31 - 1, -(2**31), entries[0]])
            entries[:] = torch.where(torch.rand(topk) < invalid, bad[torch.randint(len(bad), (topk,))], entries)
    return lists.unflatten(0, owners.shape).int()


def _key_stream(
    owners,
    heads,
    width,
    dtype,
    *,
    kv_lens,
    addressing="paged",
    page_size=64,
    cache=None,
    topk=None,
    invalid=0,
    **fields,
):
    addresses, slots = _addresses(kv_lens, addressing, page_size)
    fields = _resolve(fields, Sizes(len(kv_lens), tuple(owners.shape), heads, max(kv_lens), slots))
    if topk is not None:
        physical = fields.get("index_mode") is IndexMode.PHYSICAL
        table = addresses["page_table"] if physical else None
        fields["indices"] = _index_lists(owners, kv_lens, topk, invalid, table, slots)
        addresses = {} if physical else addresses
    return KeyStream(_cache(slots, 1, width, dtype, addressing, cache), **addresses, **fields)


def sparse(
    kv,
    extra=None,
    queries=None,
    *,
    heads=16,
    width=512,
    value_width=512,
    dtype=BF16,
    out_dtype=None,
    form="packed",
    rope=0,
    sample=None,
    **options,
):
    """A call of sparse_mla_attention. Each stream is a dict of `_key_stream`'s keywords and KeyStream's fields."""
    requests = len(kv["kv_lens"])
    arguments = _queries(requests, queries, form, heads, width, dtype, False, rope)
    tokens = arguments["q"].shape[:-2]
    if "cu_seqlens_q" in arguments:
        owners = torch.bucketize(torch.arange(tokens[0]), arguments["cu_seqlens_q"][1:-1], right=True)
    else:
        owners = torch.arange(requests).repeat_interleave(math.prod(tokens[1:])).view(tokens)
    for name, stream in {"kv": kv, "extra": extra}.items():
        arguments[name] = stream and _key_stream(owners, heads, width, dtype, **stream)
    options = {"scale": width**-0.5, "value_width": value_width} | options
    arguments |= _resolve(options, Sizes(requests, tuple(tokens), heads, 0, (0, 0)))
    return _finish(attnkit.sparse_mla_attention, arguments, value_width, out_dtype or dtype, sample)


def uniform(low, high, *axes, dtype=FP32):
    """An option of random values, integers if `dtype` is. An axis is a number, or a field of Sizes."""

    def make(sizes):
        extents = [getattr(sizes, axis) if isinstance(axis, str) else axis for axis in axes]
        values = torch.rand([int(extent) for group in extents for extent in np.atleast_1d(group)])
        values = low + (high - low) * values
        return values > 0 if dtype == torch.bool else (values if dtype.is_floating_point else values.floor()).to(dtype)

    return make


SINKS = uniform(-2, 7, "heads")


class Recipe:
    """A case that is built when a test needs it, and then serves all the kernel sets."""

    def __init__(self, builder, *args, emulated=False, **options):
        self.make = functools.partial(builder, *args, **options)
        self.emulated = emulated

    @functools.lru_cache(maxsize=1)  # noqa: B019  (recipes live as long as the module)
    def build(self):
        torch.manual_seed(0)
        return self.make()


def for_each(recipes):
    """Parametrises a test's `recipe` over a dict of them."""
    marks = {True: pytest.mark.emulated, False: ()}
    return pytest.mark.parametrize(
        "recipe", [pytest.param(r, id=name, marks=marks[r.emulated]) for name, r in recipes.items()]
    )
