"""Each operator's error against float64, beside PyTorch's on the same inputs. It prints docs/internals/errors.md.

    python benchmarks/accuracy.py [--device cuda] [--no-model]

A case states its formula once in PyTorch. That runs in float64 for the exact result, and in the inputs' type for
PyTorch's. The exit status is 1 if an error is more than twice PyTorch's.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import attnkit
from attnkit import Cache, Compressor, Context, Format, IndexMode, KeyStream, MlaWeights

MODEL = "openai-community/gpt2"
PAGE = 64
LIMIT = 2


@dataclass
class Case:
    name: str
    ours: Callable[..., Tensor]  # takes context=
    formula: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]  # the formula's


class Inputs:
    """Made on the host, so that every device gets the same ones."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, mean: float = 0, deviation: float = 1) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * deviation + mean).to(self.device, self.dtype)

    def matrix(self, *shape: int) -> Tensor:
        return self.normal(*shape, deviation=shape[-1] ** -0.5)

    def angles(self, *shape: int) -> tuple[Tensor, Tensor]:
        angle = self.normal(*shape, deviation=3).float()
        return angle.cos().to(self.dtype), angle.sin().to(self.dtype)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator).to(self.device)


def sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Over [B, S, H, D]. A lone query's heads become rows, which spares PyTorch a copy of the keys for each."""
    batch, tokens, heads, width = q.shape
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if tokens > 1:
        out = functional.scaled_dot_product_attention(q.transpose(1, 2), k, v, enable_gqa=True, **options)
        return out.transpose(1, 2)
    rows = q.reshape(batch, k.shape[1], -1, width)
    return functional.scaled_dot_product_attention(rows, k, v, **options).reshape(batch, 1, heads, -1)


def latent_sdpa(q: Tensor, rows: Tensor) -> Tensor:
    return sdpa(q, rows, rows, scale=192**-0.5)[..., :512]


def paging(rows: Tensor) -> tuple[Tensor, Tensor]:
    batch, length = rows.shape[:2]
    table = torch.arange(batch * length // PAGE, device=rows.device).view(batch, -1)
    return table, torch.full((batch,), length, device=rows.device)


def cached(rows: Tensor, storage: torch.dtype | Format | None) -> tuple[Cache, Tensor]:
    """A paged cache of rows [B, S, G, D], and the float32 values that it then holds."""
    pages = rows.reshape(-1, PAGE, *rows.shape[2:])
    if storage is None:
        return Cache(pages), rows
    if isinstance(storage, Format):
        row_bytes = 656 if storage is Format.FP8_V32 else 584
        cache = Cache(pages.new_zeros((*pages.shape[:3], row_bytes), dtype=torch.uint8), format=storage)
    else:
        cache = Cache(torch.empty_like(pages, dtype=storage), scale=pages.new_empty(pages.shape[:3], dtype=torch.float))
    slots = torch.arange(len(pages) * PAGE, device=rows.device)
    attnkit.write_kv(rows.flatten(0, 1), None, cache, None, slots)
    return cache, attnkit.read_cache(cache, slots).view(rows.shape)


def decode(name: str, q: Tensor, k: Tensor, v: Tensor, storage: torch.dtype | None = None) -> Case:
    """Each token of q is a step of its own, on all the keys."""
    (k_cache, k), (v_cache, v) = cached(k, storage), cached(v, storage)

    def ours(context: Context) -> Tensor:
        keys = (k_cache, v_cache, *paging(k))
        return torch.cat([attnkit.paged_attention(step, *keys, context=context) for step in q.split(1, 1)], 1)

    return Case(name, ours, lambda q, k, v: torch.cat([sdpa(step, k, v) for step in q.split(1, 1)], 1), (q, k, v))


def prefill(name: str, q: Tensor, k: Tensor, v: Tensor) -> Case:
    return Case(name, partial(attnkit.attention, q, k, v, causal=True), partial(sdpa, is_causal=True), (q, k, v))


def sparse(name: str, draw: Inputs, width: int, storage: Format | None) -> Case:
    cache, rows = cached(draw.normal(1, 4096, 1, width), storage)
    q, indices = draw.normal(2, 1, 64, width), draw.shuffled(4096).view(2, 1, 2048)
    stream = KeyStream(cache, indices=indices, index_mode=IndexMode.PHYSICAL)
    ours = partial(attnkit.sparse_mla_attention, q, stream, scale=192**-0.5)
    return Case(name, ours, latent_sdpa, (q, rows[0, indices[:, 0]]))


def attention_cases(draw: Inputs) -> Iterator[Case]:
    q, k, v = draw.normal(4, 1, 32, 128), draw.normal(4, 1024, 8, 128), draw.normal(4, 1024, 8, 128)
    yield decode("decode, 1024 keys", q, k, v)
    yield decode("decode, int8 cache", q, k, v, torch.int8)
    yield decode("decode, float8 cache", q, k, v, torch.float8_e4m3fn)
    k, v = draw.normal(1, 65536, 1, 128, deviation=0.1), draw.normal(1, 65536, 1, 128, mean=1)
    yield decode("decode, 65536 keys of like weight", q[:1], k, v)
    yield prefill("prefill, 1024 tokens", *(draw.normal(1, 1024, heads, 128) for heads in (8, 2, 2)))

    q, rows = draw.normal(2, 1, 128, 576), draw.normal(2, 1024, 1, 576)
    ours = partial(attnkit.mla_attention, q, cached(rows, None)[0], *paging(rows), scale=192**-0.5)
    yield Case("MLA decode, 1024 keys", ours, latent_sdpa, (q, rows))
    yield sparse("sparse MLA, top 2048", draw, 576, None)
    yield sparse("sparse MLA, `FP8_V32`", draw, 576, Format.FP8_V32)
    yield sparse("sparse MLA, `FP8_V4`", draw, 512, Format.FP8_V4)


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, 1e-6)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def row_cases(draw: Inputs) -> Iterator[Case]:
    outs, lses = draw.normal(4, 64, 16, 128), draw.normal(4, 64, 16).float()

    def merge(outs: Tensor) -> Tensor:
        weights = lses.to(torch.promote_types(outs.dtype, torch.float32)).softmax(0)
        return (weights[..., None] * outs).sum(0).to(outs.dtype)

    yield Case("`merge_attention`", partial(attnkit.merge_attention, outs, lses), merge, (outs,))

    x, (cos, sin) = draw.normal(64, 16, 128), draw.angles(64, 64)
    ours = partial(attnkit.rope, x, cos, sin, pairing=attnkit.Pairing.HALVES)
    yield Case("`rope`", ours, rotate, (x, cos[:, None], sin[:, None]))

    signs = x.new_ones(1, 1)
    while len(signs) < 128:
        signs = torch.kron(signs, x.new_tensor([[1, 1], [1, -1]]))
    yield Case("`hadamard`", partial(attnkit.hadamard, x), lambda x, signs: x @ signs * 128**-0.5, (x, signs))


def sparse_input_cases(draw: Inputs) -> Iterator[Case]:
    values, gates, bias, gain = draw.normal(1, 2048, 512), draw.normal(1, 2048, 512), *draw.normal(129, 512).split(128)

    def compress(context: Context) -> Tensor:
        rows, state = values.new_empty(1, 16, 1, 512), values.new_empty(1, 128, 1024)
        stream = KeyStream(rows, kv_lens=torch.tensor([16], device=draw.device), ratio=128)
        attnkit.compress_kv(values, gates, Compressor(bias, gain[0]), state, stream, context=context)
        return rows.view(16, 512)

    def pool(*inputs: Tensor) -> Tensor:
        values, gates, bias, gain = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in inputs)
        weights = (gates.view(16, 128, 512) + bias).softmax(1)
        return rms_norm((weights * values.view(16, 128, 512)).sum(1), gain[0]).to(inputs[0].dtype)

    yield Case("`compress_kv`", compress, pool, (values, gates, bias, gain))

    q, weights, keys = draw.normal(1, 8, 64, 128), draw.normal(1, 8, 64), draw.normal(1, 2048, 1, 128)

    def scores(context: Context) -> Tensor:
        return attnkit.index_topk(q, weights, KeyStream(keys), 2048, return_scores=True, context=context)[1]

    def score(*inputs: Tensor) -> Tensor:
        q, weights, keys = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in inputs)
        return ((q @ keys[0, :, 0].T).relu() * weights[..., None]).sum(2)

    yield Case("`index_topk` scores", scores, score, (q, weights, keys))


def layer_cases(draw: Inputs) -> Iterator[Case]:
    hidden, (cos, sin) = draw.normal(32, 2048), draw.angles(32, 32)
    matrices = draw.matrix(576, 2048), draw.matrix(768, 2048), draw.matrix(16 * 192, 768), draw.matrix(16, 128, 512)
    norms, v_up = (draw.normal(768, mean=1, deviation=0.1), draw.normal(512, mean=1)), draw.matrix(16, 128, 512)
    fields = dict(zip(("kv_down", "q_down", "q_up", "k_up", "q_norm", "kv_norm"), matrices + norms, strict=True))
    weights = MlaWeights(**fields, v_up=v_up, pairing=attnkit.Pairing.HALVES).pack()
    slots = torch.arange(32, device=draw.device)

    def preprocess(context: Context) -> Tensor:
        cache, tables = hidden.new_empty(1, 32, 1, 576), (cos.repeat(1, 2), sin.repeat(1, 2))
        return torch.cat([attnkit.mla_preprocess(hidden, weights, *tables, cache, slots, context=context), cache[0]], 1)

    def project(x: Tensor, cos: Tensor, sin: Tensor, *layer: Tensor) -> Tensor:
        kv_down, q_down, q_up, k_up, q_norm, kv_norm = layer
        kv, q = (x @ kv_down.T)[:, None], (rms_norm(x @ q_down.T, q_norm) @ q_up.T).view(32, 16, 192)
        latents = torch.cat([torch.einsum("thd,hdl->thl", q[..., :128], k_up), rms_norm(kv[..., :512], kv_norm)], 1)
        return torch.cat([latents, rotate(torch.cat([q[..., 128:], kv[..., 512:]], 1), cos, sin)], 2)

    yield Case("`mla_preprocess`", preprocess, project, (hidden, cos[:, None], sin[:, None], *matrices, *norms))

    latents, rows = draw.normal(32, 16, 512), draw.normal(1, 32, 1, 576)
    ours = partial(attnkit.mla_project_values, latents, weights)
    yield Case("`mla_project_values`", ours, partial(torch.einsum, "thl,hvl->thv"), (latents, v_up))

    def expand(context: Context) -> Tensor:
        k, v = attnkit.mla_expand(rows, slots, weights, context=context)
        return torch.cat([k[..., :128], v], 2)

    both = torch.cat([matrices[3], v_up], 1)
    yield Case("`mla_expand`", expand, partial(torch.einsum, "tl,hvl->thv"), (rows[0, :, 0, :512], both))


def model_activations() -> tuple[Tensor, ...]:
    """q, k and v [layers, 512, 12, 64] of GPT-2 as it reads this project's licence."""
    from transformers import AutoModel, AutoTokenizer

    model, seen = AutoModel.from_pretrained(MODEL), []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda module, inputs, result: seen.append(result))
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    model(**AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True, max_length=512))
    return torch.cat(seen).view(len(seen), 512, 3, 12, 64).unbind(2)


def all_cases(draw: Inputs, activations: tuple[Tensor, ...]) -> Iterator[Case]:
    if activations:
        q, k, v = (x.to(draw.device, draw.dtype) for x in activations)
        yield prefill("GPT-2, prefill", q, k, v)
        yield decode("GPT-2, decode", q[:, -32:], k, v)
        yield decode("GPT-2, decode, float8 cache", q[:, -32:], k, v, torch.float8_e4m3fn)
    for group in (attention_cases, row_cases, sparse_input_cases, layer_cases):
        yield from group(draw)


def errors(result: Tensor, exact: Tensor) -> Tensor:
    """The root mean square and the largest, both relative to the root mean square of the exact result."""
    wrong = (result.double() - exact).nan_to_num(torch.inf)
    return torch.stack([wrong.square().mean().sqrt(), wrong.abs().max()]).cpu() / exact.square().mean().sqrt().item()


def report(case: Case, dtype: torch.dtype, kernel_sets: tuple[str, ...]) -> float:
    """Prints a row for the worst kernel set, and returns its error as a multiple of PyTorch's."""
    exact = case.formula(*(x.double() for x in case.inputs))
    theirs = errors(case.formula(*(x.to(dtype) for x in case.inputs)), exact)
    ours = torch.stack([errors(case.ours(context=Context(kernel_set=name)), exact) for name in kernel_sets]).amax(0)
    cells = [f"{a:.1e} | {b:.1e} | {a / b:.2f}" for a, b in zip(ours.tolist(), theirs.tolist(), strict=True)]
    print(f"| {case.name} | {' | '.join(cells)} |", flush=True)
    return (ours / theirs).max().item()


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--no-model", action="store_true", help=f"leave out the cases that download {MODEL}")
    arguments = parser.parse_args()
    device = next((found for found in attnkit.devices() if found.device.startswith(arguments.device)), None)
    if device is None:
        parser.error("this build of attnkit finds no GPU")
    activations = () if arguments.no_model else model_activations()

    print(f"{device.name}; kernel sets {', '.join(device.kernel_sets)}; PyTorch {torch.__version__}")
    worst = 0.0
    for dtype in (torch.bfloat16, torch.float16, torch.float32)[: 3 if device.device == "cpu" else 2]:
        print(f"\n## {str(dtype).removeprefix('torch.')}\n")
        print("| Case | RMS error | PyTorch's | Ratio | Largest error | PyTorch's | Ratio |\n|---|" + "---:|" * 6)
        for case in all_cases(Inputs(device.device, dtype), activations):
            worst = max(worst, report(case, dtype, device.kernel_sets))
    print(f"\nThe highest ratio is {worst:.2f}.")
    return 0 if worst <= LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
