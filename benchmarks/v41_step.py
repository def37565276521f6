"""Times the attention side of DeepSeek-V4.1's 40 layers for one token on the CPU, stage by stage, beside torch.

Projections and norms are left out. attnkit reads the model's FP8, FP4 and MXFP4 caches through page tables. torch gets
contiguous bfloat16 caches, quantises nothing, and attends to the rows that attnkit chose.
"""

import argparse
import statistics
import time
from dataclasses import replace

import torch

import attnkit
from attnkit import Cache, Compressor, Format, KeyStream

HEADS, WIDTH, INDEX_HEADS, INDEX_WIDTH, PAGE_SIZE = 64, 512, 32, 128, 64
WINDOW, TOP_K, TOP_BLOCKS, BLOCK_SIZE = 128, 512, 2048, 8
LAYERS = 40
RATIOS = {2: 2, 8: 2, 14: 2, 20: 1}  # of the layers that write rows, each of which also searches all of its keys
BLOCK_CHOOSER, LISTED_CHOOSERS = 20, (24, 28, 32, 36)
DISTINCT_PAGES = 509


def randn(*shape):
    return torch.randn(shape).bfloat16()


def nearest(sources, layer):
    return sources[max(source for source in sources if source <= layer)]


class Rows:
    """Normal rows, in our format and decoded. Only those that a stage reads are decoded, so the rest take no memory."""

    def __init__(self, count, width, format, ratio=1):
        pages = -(-count // PAGE_SIZE)
        some = Cache(
            torch.empty(min(pages, DISTINCT_PAGES), PAGE_SIZE, 1, format.row_bytes(width), dtype=torch.uint8),
            format=format,
        )
        attnkit.write_mla(
            torch.randn(len(some.data) * PAGE_SIZE, width), None, some, torch.arange(len(some.data) * PAGE_SIZE)
        )
        cache = Cache(some.data[torch.arange(pages) % len(some.data)], format=format)
        self.stream = KeyStream(cache, torch.randperm(pages)[None], torch.tensor([count]), causal=True, ratio=ratio)
        self.decoded = torch.empty(count, width, dtype=torch.bfloat16)
        self.last_slot = self.slots(torch.tensor([count - 1]))

    def slots(self, positions):
        return self.stream.page_table[0, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def decode(self, positions=None):
        for part in (torch.arange(len(self.decoded)) if positions is None else positions).split(1 << 16):
            self.decoded[part] = attnkit.read_cache(self.stream.cache, self.slots(part))[:, 0].bfloat16()
        return self


def torch_scores(q, weights, keys):
    """In parts that stay in cache."""
    return torch.cat([weights @ (q[0] @ part.T).relu_() for part in keys.split(1 << 15)], dim=1)[0]


def torch_best(scores, count):
    return scores.topk(min(count, len(scores)), sorted=False).indices


class Step:
    """Each stage is a method, and has a twin for torch."""

    def __init__(self, context):
        self.windows = [Rows(WINDOW, WIDTH, Format.FP8_V41) for _ in range(LAYERS)]
        self.rows = {layer: Rows(context // r, WIDTH, Format.FP4_V41, r) for layer, r in RATIOS.items()}
        self.keys = {
            layer: Rows(context // r, INDEX_WIDTH, Format.MXFP4_INDEXER, r).decode() for layer, r in RATIOS.items()
        }
        self.index = {
            layer: (randn(1, INDEX_HEADS, INDEX_WIDTH), randn(1, INDEX_HEADS)) for layer in (*RATIOS, *LISTED_CHOOSERS)
        }
        self.q, self.sinks, self.row, self.state = (
            randn(1, HEADS, WIDTH),
            torch.randn(HEADS),
            randn(1, WIDTH),
            randn(1, 2, 2 * WIDTH),
        )
        self.compressor = Compressor(None, randn(WIDTH), *torch.rand(2, 1, 32).expand(2, context, 32))
        self.chosen, self.blocks = {}, None
        for stage in (self.store, self.search_all, self.search_listed):
            stage()
        for window in self.windows:
            window.decode()
        for layer, rows in self.chosen.items():
            nearest(self.rows, layer).decode(rows[0].long())

    def store(self):
        for window in self.windows:
            attnkit.write_mla(self.row, None, window.stream.cache, window.last_slot)
        for rows, keys in zip(self.rows.values(), self.keys.values(), strict=True):
            latents = torch.empty_like(self.row)
            attnkit.compress_kv(self.row, self.row, self.compressor, self.state, rows.stream, latents=latents)
            attnkit.write_mla(latents[:, :INDEX_WIDTH], None, keys.stream.cache, keys.last_slot)

    def torch_store(self):
        for window in self.windows:
            window.decoded[-1] = self.row[0]
        for rows, keys in zip(self.rows.values(), self.keys.values(), strict=True):
            values, gates = self.state[0, : rows.stream.ratio].float().chunk(2, dim=1)
            latent = torch.nn.functional.rms_norm((gates.softmax(0) * values).sum(0), (WIDTH,)) * self.compressor.gain
            keys.decoded[-1] = latent[:INDEX_WIDTH]
            torch.view_as_complex(latent[-64:].view(32, 2)).mul_(
                torch.complex(self.compressor.cos[-1], self.compressor.sin[-1])
            )
            rows.decoded[-1] = latent

    def search_all(self):
        for layer, keys in self.keys.items():
            if layer == BLOCK_CHOOSER:
                options = {"block_size": BLOCK_SIZE, "top_rows": TOP_K}
                self.blocks, self.chosen[layer] = attnkit.index_topk(
                    *self.index[layer], keys.stream, TOP_BLOCKS, **options
                )
            else:
                self.chosen[layer] = attnkit.index_topk(*self.index[layer], keys.stream, TOP_K)

    def torch_search_all(self):
        for layer, keys in self.keys.items():
            scores = torch_scores(*self.index[layer], keys.decoded)
            torch_best(scores, TOP_K)
            if layer == BLOCK_CHOOSER:
                torch_best(scores.view(-1, BLOCK_SIZE).amax(1), TOP_BLOCKS)

    def search_listed(self):
        listed = replace(self.keys[BLOCK_CHOOSER].stream, indices=self.blocks, block_size=BLOCK_SIZE)
        for layer in LISTED_CHOOSERS:
            self.chosen[layer] = attnkit.index_topk(*self.index[layer], listed, TOP_K)

    def torch_search_listed(self):
        blocks = self.keys[BLOCK_CHOOSER].decoded.view(-1, BLOCK_SIZE, INDEX_WIDTH)
        listed = blocks.index_select(0, self.blocks[0]).flatten(0, 1)
        for layer in LISTED_CHOOSERS:
            torch_best(torch_scores(*self.index[layer], listed), TOP_K)

    def attend(self):
        for layer, window in enumerate(self.windows):
            rows = None
            if layer >= min(RATIOS):
                rows = replace(nearest(self.rows, layer).stream, indices=nearest(self.chosen, layer))
            out = attnkit.sparse_mla_attention(self.q, window.stream, rows, scale=WIDTH**-0.5, sinks=self.sinks)
        return out[0]

    def torch_attend(self):
        q, sinks = self.q[0] * WIDTH**-0.5, self.sinks[:, None].bfloat16()
        for layer, window in enumerate(self.windows):
            k = window.decoded
            if layer >= min(RATIOS):
                k = torch.cat([k, nearest(self.rows, layer).decoded.index_select(0, nearest(self.chosen, layer)[0])])
            out = torch.cat([q @ k.T, sinks], dim=1).softmax(1)[:, :-1] @ k
        return out


STAGES = {
    "store": "Write 40 windows and 4 rows",
    "search_all": "Search all keys, 4 layers",
    "search_listed": "Search listed blocks, 4 layers",
    "attend": "Attend, 40 layers",
}


@torch.inference_mode()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--context", type=int, nargs="+", default=[1 << 17, 1 << 20])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    if any(context < TOP_BLOCKS * BLOCK_SIZE or context % BLOCK_SIZE for context in args.context):
        parser.error(f"a context must be a multiple of {BLOCK_SIZE}, and at least {TOP_BLOCKS * BLOCK_SIZE}")

    print("| Tokens | Stage | attnkit, ms | torch, ms | Speed |\n|---:|---|---:|---:|---:|")
    for context in args.context:
        torch.manual_seed(0)
        step = Step(context)
        ours, theirs = step.attend().float(), step.torch_attend().float()
        if not (ours - theirs).norm() < 0.03 * ours.norm():
            raise SystemExit("attnkit and torch disagree")
        times = {prefix + stage: [] for prefix in ("", "torch_") for stage in STAGES}
        for _ in range(args.rounds):
            for name, seconds in times.items():
                start = time.perf_counter()
                getattr(step, name)()
                seconds.append(time.perf_counter() - start)
        rows = {
            title: [1e3 * statistics.median(times[prefix + stage]) for prefix in ("", "torch_")]
            for stage, title in STAGES.items()
        }
        rows["All"] = [sum(column) for column in zip(*rows.values(), strict=True)]
        for title, (ours, theirs) in rows.items():
            print(f"| {context} | {title} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
