"""What the tests of attnkit.compat share. Their references restate each library's formulas, and use none of attnkit."""

import contextlib
import math

import pytest
import torch
from helpers import FP16, poisoned, to_device


def some_emulated(cases, every):
    """Parameters of which the slow emulator runs only every so many."""
    marks = [pytest.mark.emulated]
    return [pytest.param(case, marks=marks if i % every == 0 else []) for i, case in enumerate(cases)]


def softmax_average(scores, values, sink=None):
    """(out, lse) for float64 scores [..., keys] and values [keys, D]. An empty row gives 0 and the sink, or -inf."""
    lse = scores.logsumexp(-1)
    if sink is not None:
        lse = lse.logaddexp(sink.double())
    weights = (scores - lse[..., None]).exp().where(scores > -math.inf, 0)
    return weights @ values.double(), lse


def assert_close(actual, expected, dtype=None):
    """ATB's bar, without the doubling that it allows for long rows: 2^-8 or 2^-7 of max(1, |expected|)."""
    assert actual.shape == expected.shape
    bar = (2**-8 if (dtype or actual.dtype) == FP16 else 2**-7) * expected.abs().clamp(min=1)
    actual = actual.cpu().double()
    wrong = ~(((actual - expected).abs() <= bar) & expected.isfinite() | (actual == expected))
    assert not wrong.any(), f"{wrong.nonzero()[0].tolist()}: {actual[wrong][0]} is not {expected[wrong][0]}"


@contextlib.contextmanager
def without_waiting(backend):
    """On a GPU, any torch operation in the block that waits for it raises."""
    if backend.kind == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if backend.kind == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def call(backend, function, *args, check_values=False, **kwargs):
    args, kwargs = to_device((args, kwargs), backend.device)
    with contextlib.nullcontext() if check_values else without_waiting(backend):
        return function(*args, **kwargs, context=backend.context(check_values=check_values))


def paged(rows, table, pages, page_size):
    """A poisoned BSND cache that holds each request's rows [length, G, D] where the table says."""
    cache = poisoned((pages, page_size, *rows[0].shape[1:]), rows[0].dtype)
    for entries, own in zip(table.long(), rows, strict=True):
        positions = torch.arange(len(own))
        cache[entries[positions // page_size], positions % page_size] = own
    return cache


def atb_layout(cache, layout):
    """A BSND cache's elements, each moved to the offset that ATB gives it in another layout."""
    pages, size, heads, width = cache.shape
    n, p, g, d = torch.meshgrid(*map(torch.arange, cache.shape), indexing="ij")
    strip, x = 32 // cache.itemsize, g * width + d
    shape, offsets = {
        "BSND": (cache.shape, ((n * size + p) * heads + g) * width + d),
        "BNSD": ((pages, heads, size, width), ((n * heads + g) * size + p) * width + d),
        "NZ": (
            (pages, heads * width // strip, size, strip),
            ((n * (heads * width // strip) + x // strip) * size + p) * strip + x % strip,
        ),
    }[layout]
    moved = torch.empty(cache.numel(), dtype=cache.dtype)
    moved[offsets] = cache
    return moved.reshape(shape)


def one_request(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """out [Sq, H, Dv] and lse [H, Sq], which is +inf for an empty row."""
    queries, heads, width = q.shape
    k, v = (x.double().repeat_interleave(heads // k.shape[1], 1).transpose(0, 1) for x in (k, v))
    scores = q.double().transpose(0, 1) @ k.mT * (softmax_scale or width**-0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(k.shape[1]) - (torch.arange(queries) + k.shape[1] - queries)[:, None]
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = (ahead > right) & (right >= 0) | (-ahead > left) & (left >= 0)
    out, lse = softmax_average(scores.masked_fill(hidden, -math.inf), v)
    return out.transpose(0, 1), lse.abs().where(lse.isinf(), lse)


def rotated(x, cos, sin, positions, interleaved):
    half = cos.shape[1]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    a, b, c, s = x[..., first].double(), x[..., second].double(), cos[positions, None], sin[positions, None]
    result = x.clone()
    result[..., first], result[..., second] = a * c - b * s, a * s + b * c
    return result
