"""Random MLA layers, and the comparison of mla_preprocess with its reference."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from helpers import BF16, FP8, FP16, FP32, INT8, poisoned, randn, to_device

import attnkit
from attnkit import MlaWeights, Pairing, Projection, WeightLayout, reference
from attnkit.reference._arrays import to_floats
from attnkit.reference._tolerance import roundoff


@dataclass(frozen=True)
class Dims:
    hidden: int
    heads: int
    q_rank: int
    kv_rank: int
    plain: int
    rotary: int
    value: int


SMALL = Dims(320, 3, 160, 96, 32, 16, 48)
ODD = Dims(141, 3, 37, 27, 13, 6, 11)
LATENT_576 = Dims(64, 2, 32, 512, 16, 64, 16)
MODELS = {
    "deepseek-v3": Dims(7168, 128, 1536, 512, 128, 64, 128),
    "kimi-k2": Dims(7168, 64, 1536, 512, 128, 64, 128),
    "deepseek-v2-lite": Dims(2048, 16, 0, 512, 128, 64, 128),
    "glm-4.7-flash": Dims(2048, 20, 768, 512, 192, 64, 256),
    "glm-5": Dims(6144, 64, 2048, 512, 192, 64, 256),
    "minicpm3": Dims(2560, 40, 768, 256, 64, 32, 64),
}
KINDS = ("float", "per-token", "per-tensor", "fp8")
INPUT_SCALE, INPUT_OFFSET = 0.03125 * 1.25, -7  # exact in every float type


def to_nz(matrix, strip=None, rows_multiple=1):
    """[..., N, K] to [..., K / C, N, C], padded with zeros."""
    strip = strip or 32 // matrix.element_size()
    codes = matrix.view(INT8) if matrix.dtype == FP8 else matrix
    padded = torch.nn.functional.pad(codes, (0, -matrix.shape[-1] % strip, 0, -matrix.shape[-2] % rows_multiple))
    return padded.unflatten(-1, (-1, strip)).transpose(-3, -2).contiguous().view(matrix.dtype)


def projection(rows, columns, kind, dtype, bias=False):
    """Its results are about standard normal if its inputs are."""
    real_bias = randn(rows, dtype=dtype) if bias else None
    if kind == "float":
        return Projection((torch.randn(rows, columns) / columns**0.5).to(dtype), bias=real_bias)
    if kind == "fp8":
        scale = (0.5 + torch.rand(-(-rows // 128), -(-columns // 128))) / (64 * columns**0.5)
        return Projection((torch.randn(rows, columns) * 64).to(FP8), scale=scale, bias=real_bias)
    codes = torch.randint(-128, 128, (rows, columns), dtype=INT8)
    scale = (0.5 + torch.rand(rows)) * (torch.randint(2, (rows,)) * 2 - 1) / (74 * columns**0.5)
    if kind == "per-token":
        return Projection(codes, scale=scale, bias=real_bias)
    return Projection(codes, scale=scale * INPUT_SCALE, bias=(-INPUT_OFFSET * codes.sum(1)).int())


def make_weights(dims, kind="float", dtype=BF16, *, bias=False, input_norm=False, pairing=Pairing.ADJACENT):
    def gain(width):
        return (0.5 + torch.rand(width)).to(dtype)

    def fixed(name):
        scale, offset = torch.tensor([INPUT_SCALE], dtype=dtype), torch.tensor([INPUT_OFFSET], dtype=INT8)
        return {f"{name}_scale": scale, f"{name}_offset": offset} if kind == "per-tensor" else {}

    kv_up = (torch.randn(dims.heads, dims.plain + dims.value, dims.kv_rank) / dims.kv_rank**0.5).to(dtype)
    fields = fixed("hidden")
    if dims.q_rank:
        fields |= fixed("q_latent") | {"q_down": projection(dims.q_rank, dims.hidden, kind, dtype, bias)}
        fields |= {"q_norm": gain(dims.q_rank), "q_norm_bias": gain(dims.q_rank) - 1 if bias else None}
    if input_norm:
        fields |= {"input_norm": gain(dims.hidden), "input_norm_bias": gain(dims.hidden) - 1, "input_epsilon": 0.1}
    return MlaWeights(
        kv_down=projection(dims.kv_rank + dims.rotary, dims.hidden, kind, dtype, bias),
        q_up=projection(dims.heads * (dims.plain + dims.rotary), dims.q_rank or dims.hidden, kind, dtype, bias),
        k_up=Projection(kv_up[:, : dims.plain]),
        v_up=Projection(kv_up[:, dims.plain :]),
        kv_norm=gain(dims.kv_rank),
        latent_epsilon=0.03,
        pairing=pairing,
        **fields,
    )


def map_projections(weights, change):
    return replace(weights, **{name: change(p) for name, p in vars(weights).items() if isinstance(p, Projection)})


def weights_on(weights, device):
    moved = map_projections(weights, lambda p: replace(p, **to_device(vars(p), device)))
    return replace(moved, **to_device(vars(moved), device))


def with_gaps(tensor):
    """The same values, every other element of poisoned memory."""
    spread = poisoned((*tensor.shape, 2), tensor.dtype)[..., 1]
    return spread.copy_(tensor)


def stored_as(weights, storage, device):
    """The same weights on a device, in another layout."""
    if storage == "nz":
        weights = map_projections(weights, lambda p: replace(p, weight=to_nz(p.weight), layout=WeightLayout.NZ))
    elif storage == "transposed":
        weights = map_projections(weights, lambda p: replace(p, weight=p.weight.mT.contiguous().mT))
    elif storage == "gaps":
        weights = map_projections(weights, lambda p: replace(p, weight=with_gaps(p.weight)))
    weights = weights_on(weights, device)
    return weights.pack() if storage == "packed" else weights


def tables(tokens, rotary, dtype):
    """Their halves differ, as no model's do, so that a kernel must read both."""
    angles = torch.rand(tokens, rotary) * 7
    return angles.cos().to(dtype), angles.sin().to(dtype)


def tolerance(dtype, requantised=False):
    """A few roundings. If a rounded latent is quantised, one rounding more or less can move all of its codes."""
    return 0.02 if requantised else {FP32: 3e-6, FP16: 2 * roundoff("float16"), BF16: 2 * roundoff("bfloat16")}[dtype]


def assert_rows(name, actual, expected, limit):
    """Each row of the last axis, relative to the larger of its own norm and the average one."""
    actual = actual if isinstance(actual, np.ndarray) else to_floats(actual)
    assert actual.shape == expected.shape, name
    if expected.size:
        norms = np.linalg.norm(expected, axis=-1)
        errors = np.linalg.norm(actual - expected, axis=-1) / np.maximum(norms, norms.mean() + 1e-30)
        worst = np.unravel_index(np.nan_to_num(errors, nan=np.inf).argmax(), errors.shape)
        assert errors[worst] <= limit, f"{name}{list(map(int, worst))} is off by {errors[worst]:.3g}, over {limit:.3g}"


class Layer:
    """Weights and tokens on the host, and the reference's results for them."""

    def __init__(self, dims, tokens, kind="float", dtype=BF16, **options):
        self.dims, self.tokens, self.dtype = dims, tokens, dtype
        self.weights = make_weights(dims, kind, dtype, **options)
        self.hidden = randn(tokens, dims.hidden, dtype=dtype)
        self.cos, self.sin = tables(tokens, dims.rotary, dtype)
        self.integer = kind in ("per-token", "per-tensor")
        self.requantised = self.integer and options.get("input_norm", False)
        self._expected = None

    def expected(self):
        if self._expected is None:
            self._expected = reference.mla_preprocess(self.hidden, self.weights, self.cos, self.sin, None, None)
        return self._expected

    def run(self, backend, storage="plain", tokens=slice(None), **context):
        """The queries, each token's cache row, and the query's latent."""
        hidden, cos, sin = to_device((self.hidden[tokens], self.cos[tokens], self.sin[tokens]), backend.device)
        dims, count = self.dims, len(hidden)
        width = dims.kv_rank + dims.rotary
        cache = poisoned((count // 4 + 1, 4, 1, width), self.dtype).to(backend.device)
        slots = torch.randperm(len(cache) * 4)[:count].to(backend.device)
        out = poisoned((count, dims.heads, width), self.dtype).to(backend.device)
        latent = poisoned((count, dims.q_rank), self.dtype).to(backend.device) if dims.q_rank else None
        weights = stored_as(self.weights, storage, backend.device)
        attnkit.mla_preprocess(
            hidden, weights, cos, sin, cache, slots, out=out, q_latent=latent, context=backend.context(**context)
        )
        return out, cache.flatten(0, 2)[slots], latent

    def check(self, backend, storage="plain"):
        out, keys, latent = self.run(backend, storage)
        expected, rank = self.expected(), self.dims.kv_rank
        first = tolerance(self.dtype, self.requantised)
        second = tolerance(self.dtype, self.requantised or (self.integer and latent is not None))
        assert_rows("keys", keys, expected.keys, first)
        if latent is not None:
            assert_rows("q_latent", latent, expected.q_latent, first)
        assert_rows("absorbed", out[..., :rank], expected.out[..., :rank], second)
        assert_rows("rotary", out[..., rank:], expected.out[..., rank:], second)
