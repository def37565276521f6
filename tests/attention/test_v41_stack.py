"""examples/v41_stack.py against the model's formulas in float64, for a prompt in two chunks and then some steps."""

import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from attnkit import Cache, Format, reference

example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples" / "v41_stack.py"))

STEPS = [41, 23] + 11 * [1]
TOKENS = sum(STEPS)
PLAIN = 3 * (Format.PLAIN,)
CONFIG = example.Config(
    **{"heads": 4, "head_group": 2, "index_heads": 16, "window": 5, "top_k": 6, "top_blocks": 3, "block_size": 4},
    **{"ratios": (0, 2, 2, 2, 1, 1, 1, 1), "writers": (1, 3, 4), "choosers": (1, 3, 4, 6, 7), "block_chooser": 4},
)


def normed(x, gain=1):
    return gain * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-20)


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def turned(x, positions, compressed):
    """x is [tokens, heads, channels]."""
    m = np.arange(32)
    rates = (160000.0 if compressed else 10000.0) ** (-m / 32)
    if compressed:
        rates *= 1 - 15 / 16 * ((m - 15) / (25 - 15)).clip(0, 1)  # YaRN's ramp runs from pair 15 to pair 25
    pairs = x[..., -64:].copy().view(complex) * np.exp(1j * positions[:, None, None] * rates)
    return np.concatenate([x[..., :-64], pairs.view(float)], axis=-1)


def stored(x, format):
    if format is Format.PLAIN:
        return x
    rows = x.reshape(-1, x.shape[-1])
    cache = Cache(np.zeros((1, len(rows), 1, format.row_bytes(x.shape[-1])), np.uint8), format=format)
    reference.write_mla(rows.astype(np.float32), None, cache, np.arange(len(rows)))
    return reference.read_cache(cache, np.arange(len(rows))).reshape(x.shape)


def best(scores, count):
    """A mask of each row's best, which leaves out -inf."""
    return (np.argsort(-scores, kind="stable").argsort() < count) & (scores > -np.inf)


def exact_layers(x, weights, formats):
    """Each layer's input and output for one request, with dense masks."""
    c, t = CONFIG, np.arange(TOKENS)
    for number, (ratio, given) in enumerate(zip(c.ratios, weights, strict=True)):
        w, h = {name: tensor.double().numpy() for name, tensor in given.items()}, normed(x)
        turn = functools.partial(turned, compressed=ratio > 0)
        latent = normed(h @ w["q_a"].T, w["q_gain"])
        q = turn((latent @ w["q_b"].T).reshape(TOKENS, -1, 512), t)
        k = stored(turn(normed(h @ w["kv"].T, w["kv_gain"])[:, None], t), formats[0])[:, 0]
        shown = (t <= t[:, None]) & (t > t[:, None] - c.window)
        if number in c.writers:
            j = np.arange(TOKENS // ratio)
            a, g = ((h @ w[name].T)[: len(j) * ratio].reshape(len(j), ratio, 512) for name in ("values", "gates"))
            pooled = normed((softmax(g, 1) * a).sum(1, keepdims=True), w["row_gain"])
            rows = stored(turn(pooled, j * ratio), formats[1])[:, 0]
            keys = stored(turn(normed(pooled @ w["key"].T, w["key_gain"]), j * ratio), formats[2])[:, 0]
            searched = j < (t[:, None] + 1) // ratio
        if number in c.choosers:
            u = stored(turn((latent @ w["index_q"].T).reshape(TOKENS, -1, 128), t), formats[2])
            scores = np.einsum("tg,tgj->tj", h @ w["index_weights"].T, np.maximum(u @ keys.T, 0))
            scores[~searched] = -np.inf
            chosen = best(scores, c.top_k)
            if number == c.block_chooser:
                blocks = np.maximum.reduceat(scores, j[:: c.block_size], axis=1)
                blocks[t, t // c.block_size] = np.inf
                searched &= best(blocks, c.top_blocks)[:, j // c.block_size]
        if ratio:
            k, shown = np.vstack([k, rows]), np.hstack([shown, chosen])
        logits = np.where(shown[:, None], q @ k.T / np.sqrt(512), -np.inf)
        sinks = np.broadcast_to(w["sinks"][:, None], (TOKENS, c.heads, 1))
        heads = turn(softmax(np.concatenate([logits, sinks], -1), -1)[..., :-1] @ k, -t)
        out = (
            np.einsum("tgc,grc->tgr", heads.reshape(TOKENS, len(w["o_a"]), -1), w["o_a"]).reshape(TOKENS, -1)
            @ w["o_b"].T
        )
        yield x, out
        x = x + out


def problem(formats):
    """The example's stack, and the exact inputs and outputs as [layer, request, token, channel]."""
    torch.manual_seed(0)
    weights = [example.random_weights(CONFIG, layer) for layer in range(len(CONFIG.ratios))]
    exact = np.array([list(exact_layers(x, weights, formats)) for x in torch.randn(2, TOKENS, 64).double().numpy()])
    return example.Stack(CONFIG, weights, 2, TOKENS, formats), *torch.from_numpy(exact).permute(2, 1, 0, 3, 4)


def errors(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def test_the_whole_stack_with_plain_caches():
    stack, inputs, outputs = problem(PLAIN)
    actual = torch.cat([stack(step) for step in inputs[0].float().split(STEPS, dim=1)], dim=1)
    assert errors(actual, inputs[-1] + outputs[-1]).max() < 2e-5


def test_each_layer_with_the_models_own_formats():
    """Layers get exact inputs, since a code that rounds the other way would spread through all those above it."""
    stack, inputs, outputs = problem(example.QUANTISED)
    steps = []
    for step, tokens in zip(inputs.float().split(STEPS, dim=2), np.cumsum(STEPS).tolist(), strict=True):
        shared = example.Shared()
        steps.append(
            torch.stack([layer(example.norm(x), tokens, shared) for layer, x in zip(stack.layers, step, strict=True)])
        )
    found = errors(torch.cat(steps, dim=2), outputs).flatten(1)
    assert found.median(dim=1).values.max() < 2e-5
    assert found.max() < 0.03  # one such code of a row; a wrong row costs ten times this


def test_it_runs(capsys):
    example.main()
    assert "104 tokens" in capsys.readouterr().out
