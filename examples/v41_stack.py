"""The attention layers of DeepSeek-V4.1 on attnkit's operators, with random weights.

Every layer has a window of its own. A few write compressed rows and index keys, which the layers above them share, and
a few more choose among those rows. One of them also keeps the best blocks, and those after it search only there.

Run it for a prompt and some steps through 40 narrow layers. All requests here have one length, and pages of their own.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit import Cache, Compressor, Format, KeyStream

WIDTH, INDEX_WIDTH, PAIRS, EPSILON, PAGE_SIZE = 512, 128, 32, 1e-20, 64
QUANTISED = (Format.FP8_V41, Format.FP4_V41, Format.MXFP4_INDEXER)  # the window, compressed rows and index keys


@dataclass(frozen=True)
class Config:
    """The model's own, but for the sizes of the projections."""

    hidden: int = 64
    rank: int = 32
    heads: int = 64
    head_group: int = 8  # that share the first projection of the output
    index_heads: int = 32
    window: int = 128
    top_k: int = 512
    top_blocks: int = 2048
    block_size: int = 8
    ratios: tuple[int, ...] = 2 * (0,) + 18 * (2,) + 20 * (1,)  # tokens in a compressed row; 0 for a window alone
    writers: tuple[int, ...] = (2, 8, 14, 20)
    choosers: tuple[int, ...] = (2, 8, 14, 20, 24, 28, 32, 36)
    block_chooser: int = 20


def random_weights(config: Config, layer: int) -> dict[str, Tensor]:
    """Matrices are [outputs, inputs]."""
    c, groups = config, config.heads // config.head_group
    matrices: dict[str, tuple[int, ...]] = {
        **{"q_a": (c.rank, c.hidden), "q_b": (c.heads * WIDTH, c.rank), "kv": (WIDTH, c.hidden)},
        **{"o_a": (groups, c.rank, c.head_group * WIDTH), "o_b": (c.hidden, groups * c.rank)},
    }
    gains = {"q_gain": c.rank, "kv_gain": WIDTH}
    if layer in c.writers:
        matrices |= {"values": (WIDTH, c.hidden), "gates": (WIDTH, c.hidden), "key": (INDEX_WIDTH, WIDTH)}
        gains |= {"row_gain": WIDTH, "key_gain": INDEX_WIDTH}
    if layer in c.choosers:
        matrices |= {"index_q": (c.index_heads * INDEX_WIDTH, c.rank), "index_weights": (c.index_heads, c.hidden)}
    weights = {name: torch.randn(shape) / shape[-1] ** 0.5 for name, shape in matrices.items()}
    return weights | {name: 0.5 + torch.rand(size) for name, size in gains.items()} | {"sinks": torch.randn(c.heads)}


def frequencies(compressed: bool) -> Tensor:
    """Layers with compressed rows have another base, and YaRN's factor of 16 over 65536 positions."""
    pairs = torch.arange(PAIRS, dtype=torch.float64)
    if not compressed:
        return torch.pow(10000, -pairs / PAIRS)
    low, high = PAIRS * (65536 / (2 * torch.pi * torch.tensor([32, 1]))).log() / torch.tensor(160000).log()
    slowed = ((pairs - low.floor()) / (high.ceil() - low.floor())).clamp(0, 1)
    return torch.pow(160000, -pairs / PAIRS) * (1 - slowed + slowed / 16)


def norm(x: Tensor, gain: Tensor | None = None) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], gain, EPSILON)


class PagedRows:
    """A cache with a row for every `ratio` tokens."""

    def __init__(self, like: Tensor, requests: int, max_tokens: int, width: int, format: Format, ratio: int) -> None:
        pages, plain = requests * (max_tokens // ratio // PAGE_SIZE + 1), format is Format.PLAIN
        shape = (pages, PAGE_SIZE, 1, width if plain else format.row_bytes(width))
        self.cache = Cache(like.new_empty(shape, dtype=like.dtype if plain else torch.uint8), format=format)
        self.table, self.ratio = torch.randperm(pages, device=like.device).view(requests, -1), ratio

    def write(self, rows: Tensor, positions: Tensor) -> None:
        """Stores those of the tokens that end a group."""
        row = positions // self.ratio
        slots = (self.table[:, row // PAGE_SIZE] * PAGE_SIZE + row % PAGE_SIZE).where(
            (positions + 1) % self.ratio == 0, -1
        )
        attnkit.write_mla(rows.flatten(0, 1), None, self.cache, slots.flatten())

    def after(self, tokens: int) -> KeyStream:
        rows, rest = (self.table.new_full(self.table.shape[:1], count) for count in divmod(tokens, self.ratio))
        return KeyStream(self.cache, self.table, rows, causal=True, ratio=self.ratio, residual=rest)


@dataclass
class Shared:
    """What a layer of one call leaves for those above it."""

    rows: Any = None  # a KeyStream, which lists the chosen ones
    keys: Any = None  # likewise, and it may list the blocks to search


class Layer:
    def __init__(
        self, config: Config, number: int, weights: dict[str, Tensor], requests: int, angles: Tensor, formats: Any
    ) -> None:
        self.config, self.number, self.weights, self.ratio = config, number, weights, config.ratios[number]
        like, tokens = weights["kv"], len(angles)
        self.cos, self.sin = (table.float().to(like.device) for table in (angles.cos(), angles.sin()))
        self.recent = PagedRows(like, requests, tokens, WIDTH, formats[0], 1)
        if number in config.writers:
            self.rows = PagedRows(like, requests, tokens, WIDTH, formats[1], self.ratio)
            self.keys = PagedRows(like, requests, tokens, INDEX_WIDTH, formats[2], self.ratio)
            self.state = like.new_empty(requests, self.ratio, 2 * WIDTH)

    def turn(self, rows: Tensor, positions: Tensor, inverse: bool = False) -> Any:
        return attnkit.rope(rows, self.cos, self.sin, positions[None], inverse=inverse, out=rows)

    def compress(self, x: Tensor, positions: Tensor, tokens: int, shared: Shared) -> None:
        """An index key comes from its row before the rotation, and turns by its group's first position."""
        w = self.weights
        shared.rows, shared.keys = self.rows.after(tokens), self.keys.after(tokens)
        values = x @ w["values"].T
        gates = x @ w["gates"].T if self.ratio > 1 else values  # a group of one needs none
        compressor, latents = (
            Compressor(None, w["row_gain"], self.cos, self.sin, epsilon=EPSILON),
            torch.empty_like(values),
        )
        attnkit.compress_kv(values, gates, compressor, self.state, shared.rows, latents=latents)
        keys = norm(latents @ w["key"].T, w["key_gain"])
        self.keys.write(self.turn(keys, positions - positions % self.ratio), positions)

    def choose(self, x: Tensor, latent: Tensor, positions: Tensor, shared: Shared) -> None:
        c, w = self.config, self.weights
        q = self.turn((latent @ w["index_q"].T).unflatten(-1, (-1, INDEX_WIDTH)), positions)
        weights = x @ w["index_weights"].T  # the model's constant factor changes no order
        if self.number == c.block_chooser:
            options: dict[str, Any] = {"block_size": c.block_size, "top_rows": c.top_k}
            blocks, rows = attnkit.index_topk(q, weights, shared.keys, c.top_blocks, **options)
            shared.keys = replace(shared.keys, indices=blocks, block_size=c.block_size)
        else:
            rows = attnkit.index_topk(q, weights, shared.keys, c.top_k)
        shared.rows = replace(shared.rows, indices=rows)

    def __call__(self, x: Tensor, tokens: int, shared: Shared) -> Tensor:
        """x is [requests, new tokens, hidden size], and `tokens` counts those too."""
        c, w = self.config, self.weights
        positions = torch.arange(tokens - x.shape[1], tokens, device=x.device)
        latent = norm(x @ w["q_a"].T, w["q_gain"])
        q = self.turn((latent @ w["q_b"].T).unflatten(-1, (-1, WIDTH)), positions)
        self.recent.write(self.turn(norm(x @ w["kv"].T, w["kv_gain"]), positions), positions)
        if self.number in c.writers:
            self.compress(x, positions, tokens, shared)
        if self.number in c.choosers:
            self.choose(x, latent, positions, shared)

        window = replace(self.recent.after(tokens), window=(c.window - 1, 0))
        rows = shared.rows if self.ratio else None
        out = attnkit.sparse_mla_attention(q, window, rows, scale=WIDTH**-0.5, sinks=w["sinks"])
        groups = self.turn(out, positions, inverse=True).view(*x.shape[:2], -1, c.head_group * WIDTH)
        return torch.einsum("bsgc,grc->bsgr", groups, w["o_a"]).flatten(2) @ w["o_b"].T


class Stack:
    """The attention layers alone, joined by plain residual connections."""

    def __init__(
        self, config: Config, weights: list[dict[str, Tensor]], requests: int, max_tokens: int, formats: Any = QUANTISED
    ) -> None:
        angles = [torch.outer(torch.arange(max_tokens), frequencies(compressed)) for compressed in (False, True)]
        self.layers = [
            Layer(config, number, own, requests, angles[config.ratios[number] > 0], formats)
            for number, own in enumerate(weights)
        ]
        self.tokens = 0

    def __call__(self, x: Tensor) -> Tensor:
        """x is a prompt, a chunk of one, or a step of decoding."""
        self.tokens += x.shape[1]
        shared = Shared()
        for layer in self.layers:
            x = x + layer(norm(x), self.tokens, shared)
        return x


def main() -> None:
    torch.manual_seed(0)
    config = Config(heads=8, window=16, top_k=16, top_blocks=6)
    weights = [random_weights(config, layer) for layer in range(len(config.ratios))]
    x = torch.randn(1, 104, config.hidden)
    stack = Stack(config, weights, requests=1, max_tokens=104)
    for step in x.split([100, 1, 1, 1, 1], dim=1):
        out = stack(step)
        print(f"{stack.tokens} tokens: the last starts with {out[0, -1, :4].numpy().round(3)}")


if __name__ == "__main__":
    main()
