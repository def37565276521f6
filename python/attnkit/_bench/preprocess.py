"""The cases of the operators on either side of MLA, and of those that pad and unpad."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .. import reference
from .._mla_weights import MlaWeights, Projection, as_projection
from .._preprocess import la_preprocess, last_tokens, mla_expand, mla_preprocess, mla_project_values, repad, unpad
from .._types import Array, Pairing
from .case import Call, Case, Peer, Workload, row_error
from .device import Device, to_host, to_torch
from .machine import Run
from .pages import tolerance

_PAGE_SIZE = 64
_CODE_SPREAD = 40
_REQUANTISED_TOLERANCE = 0.02  # one rounding more or less in a latent can move all of its int8 codes
_ELEMENTS = {"int8": "int8", "fp8": "float8_e4m3fn"}
_INT_MM_ROWS = 32  # on a GPU, torch._int_mm refuses fewer than 17


def _projection(device: Device, rows: int, columns: int, weights: str, dtype: str) -> Projection:
    if weights == "float":
        return Projection(device.normal((rows, columns), dtype, columns**-0.5))
    scales = (rows,) if weights == "int8" else (rows, -(-columns // 128))
    scale = device.rng.uniform(0.8, 1.2, scales) / (_CODE_SPREAD * columns**0.5)
    return Projection(
        device.normal((rows, columns), _ELEMENTS[weights], _CODE_SPREAD), scale=device.put(scale, "float32")
    )


def _gain(device: Device, width: int, dtype: str) -> Array:
    return device.put(device.rng.uniform(0.5, 1.5, width), dtype)


def _ends(count: int) -> list[int]:
    return sorted({0, count // 2, count - 1})


def _sampled(array: Array, tokens: list[int]) -> Any:
    return np.stack([to_host(array[token]) for token in tokens])


def _some_heads(weights: MlaWeights, heads: list[int]) -> MlaWeights:
    """Plain weights with only these heads, so that the reference is quick."""
    q_up, k_up = as_projection(weights.q_up), weights.k_up
    count = len(as_projection(k_up).weight)
    scale = q_up.scale

    def rows(array: Array) -> Any:
        chosen = _sampled(array.reshape(count, -1, *array.shape[1:]), heads)
        return chosen.reshape(-1, *array.shape[1:])

    return replace(
        weights,
        q_up=Projection(rows(q_up.weight), scale=None if scale is None else rows(scale)),
        k_up=_sampled(k_up, heads),
    )


def _in_each_type(device: Device, dtype: str, prepare: Callable[[str], Run]) -> dict[str, Peer]:
    """Some processors multiply float32 far faster than anything narrower."""
    types = (dtype, "float32") if device.type == "cpu" else (dtype,)
    return {f"torch/{name}": functools.partial(prepare, name) for name in types}


def _torch_linear(projection: Projection, variant: str) -> Callable[[Any], Any]:
    import torch

    weight = to_torch(projection.weight)
    if weight.dtype == torch.int8 and variant == "float32":
        weight = weight * to_torch(projection.scale)[:, None]
    if weight.dtype == torch.int8:
        scale = to_torch(projection.scale)
        columns = weight.T.contiguous() if variant == "column-major" else weight.T

        def integer(x: Any) -> Any:
            step = x.abs().amax(-1, keepdim=True).float() / 127
            codes = (x / step).round().to(torch.int8)
            if x.is_cuda and len(x) < _INT_MM_ROWS:
                codes = torch.nn.functional.pad(codes, (0, 0, 0, _INT_MM_ROWS - len(x)))
            return torch._int_mm(codes, columns)[: len(x)] * scale * step

        return integer
    if variant == "prepacked":
        operators = torch.ops.mkldnn
        packed = operators._reorder_linear_weight(weight)
        return lambda x: operators._linear_pointwise(x.to(weight.dtype), packed, None, "none", [], "")
    weight = weight.float() if variant == "float32" else weight
    return lambda x: torch.nn.functional.linear(x.to(weight.dtype), weight)


def _preprocess_peers(device: Device, weights: MlaWeights, arrays: tuple[Array, ...]) -> dict[str, Peer]:
    """As in engines, the down projections are one matrix, and the queries' two parts stay apart."""

    def prepare(variant: str) -> Run:
        import torch

        hidden, cos, sin, cache, slots = map(to_torch, arrays)
        parts = [as_projection(weights.kv_down), as_projection(weights.q_down)]
        stacked = [np.concatenate([to_host(getattr(part, name)) for part in parts]) for name in names]
        down = _torch_linear(
            Projection(**{name: device.put(a) for name, a in zip(names, stacked, strict=True)}), variant
        )
        up = _torch_linear(as_projection(weights.q_up), variant)
        k_up, q_gain, kv_gain = map(to_torch, (weights.k_up, weights.q_norm, weights.kv_norm))
        k_up = k_up.float() if variant == "float32" else k_up
        (heads, plain, rank), rotary, rows = k_up.shape, cos.shape[1], cache.view(-1, cache.shape[-1])

        def norm(x: Any, gain: Any) -> Any:
            return torch.nn.functional.rms_norm(x, gain.shape, gain, 1e-6)

        def rotate(x: Any) -> Any:
            low, high = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

        def layer() -> Any:
            latent, key, query = down(hidden).to(hidden.dtype).split([rank, rotary, len(q_gain)], -1)
            rows[slots] = torch.cat([norm(latent, kv_gain), rotate(key[:, None])[:, 0]], -1)
            q = up(norm(query, q_gain)).to(k_up.dtype).view(-1, heads, plain + rotary)
            return torch.bmm(q[..., :plain].transpose(0, 1), k_up), rotate(q[..., plain:])

        chosen = torch.compile(layer, dynamic=False) if hidden.is_cuda else layer

        def run() -> None:
            chosen()

        return run

    element = as_projection(weights.q_up).weight.dtype.name
    names = ("weight", "scale") if element == "int8" else ("weight",)
    if weights.q_down is None or element == "float8_e4m3fn":
        return {}
    if device.type == "cuda":
        return {"torch.compile": lambda: prepare("plain")}
    variants = ("plain", "column-major" if element == "int8" else "prepacked", "float32")
    return {f"torch/{variant}": functools.partial(prepare, variant) for variant in variants}


def preprocess(
    device: Device,
    tokens: int = 1,
    weights: str = "float",
    packed: bool = True,
    dtype: str = "bfloat16",
    hidden: int = 7168,
    heads: int = 128,
    q_rank: int = 1536,
    kv_rank: int = 512,
    plain: int = 128,
    rotary: int = 64,
) -> Workload:
    width = kv_rank + rotary
    shapes = {"kv_down": (width, hidden), "q_up": (heads * (plain + rotary), q_rank or hidden)}
    if q_rank:
        shapes["q_down"] = (q_rank, hidden)
    projections: dict[str, Any] = {name: _projection(device, *shape, weights, dtype) for name, shape in shapes.items()}
    layer = MlaWeights(
        **projections,
        k_up=device.normal((heads, plain, kv_rank), dtype, plain**-0.5),
        q_norm=_gain(device, q_rank, dtype) if q_rank else None,
        kv_norm=_gain(device, kv_rank, dtype),
        pairing=Pairing.HALVES,
    )
    states, angles = device.normal((tokens, hidden), dtype), device.rng.uniform(0, 7, (tokens, rotary))
    cos, sin = device.put(np.cos(angles), dtype), device.put(np.sin(angles), dtype)
    cache = device.empty((tokens // _PAGE_SIZE + 1, _PAGE_SIZE, 1, width), dtype)
    slots = device.rng.permutation(len(cache) * _PAGE_SIZE)[:tokens]
    arrays = states, cos, sin, cache, device.put(slots)
    out = device.empty((tokens, heads, width), dtype)
    some, some_heads = _ends(tokens), _ends(heads)

    @functools.cache
    def expected() -> Any:
        x, *angles = (_sampled(array, some) for array in (states, cos, sin))
        return reference.mla_preprocess(x, _some_heads(layer, some_heads), angles[0], angles[1], None, None)

    def check(queries: Array, rows: Array) -> float:
        limit = _REQUANTISED_TOLERANCE if weights == "int8" else tolerance(dtype)
        keys = _sampled(rows.reshape(-1, width), slots[some].tolist())
        query_error = row_error(_sampled(queries, some)[:, some_heads], expected().out, limit)
        return max(query_error, row_error(keys, expected().keys, tolerance(dtype)))

    products = 2 * tokens * sum(rows * columns for rows, columns in shapes.values())
    return Workload(
        calls=[Call(mla_preprocess, states, layer.pack() if packed else layer, *arrays[1:], out=out)],
        outputs=[out, cache],
        check=check,
        bytes=sum(p.weight.nbytes for p in projections.values())
        + sum(a.nbytes for a in (as_projection(layer.k_up).weight, states, out)),
        flops=2 * tokens * heads * plain * kv_rank + (0 if weights == "int8" else products),
        int8_ops=products if weights == "int8" else 0,
        peers=_preprocess_peers(device, layer, arrays),
    )


def _up_weights(device: Device, heads: int, plain: int, value: int, kv_rank: int, dtype: str) -> MlaWeights:
    k_up, v_up = (device.normal((heads, rows, kv_rank), dtype, kv_rank**-0.5) for rows in (plain, value))
    return MlaWeights(kv_down=None, q_up=None, k_up=k_up, v_up=v_up, kv_norm=_gain(device, kv_rank, dtype))


def values(
    device: Device, tokens: int = 32, heads: int = 128, value: int = 128, kv_rank: int = 512, dtype: str = "bfloat16"
) -> Workload:
    layer = _up_weights(device, heads, 1, value, kv_rank, dtype)
    latents, out = device.normal((tokens, heads, kv_rank), dtype), device.empty((tokens, heads, value), dtype)
    expected = functools.cache(lambda: reference.mla_project_values(_sampled(latents, _ends(tokens)), layer))

    def peer(dtype: str) -> Run:
        import torch

        x, v_up = (to_torch(array).to(getattr(torch, dtype)) for array in (latents, layer.v_up))
        return lambda: (x.transpose(0, 1) @ v_up.mT).transpose(0, 1)

    return Workload(
        calls=[Call(mla_project_values, latents, layer.pack(), out=out)],
        outputs=[out],
        check=lambda result: row_error(_sampled(result, _ends(tokens)), expected(), tolerance(dtype)),
        bytes=sum(array.nbytes for array in (as_projection(layer.v_up).weight, latents, out)),
        flops=2 * out.size * kv_rank,
        peers=_in_each_type(device, dtype, peer),
    )


def expansion(
    device: Device,
    tokens: int = 2048,
    heads: int = 16,
    plain: int = 128,
    rotary: int = 64,
    value: int = 128,
    kv_rank: int = 512,
    dtype: str = "bfloat16",
) -> Workload:
    layer = _up_weights(device, heads, plain, value, kv_rank, dtype)
    cache = device.normal((tokens // _PAGE_SIZE + 1, _PAGE_SIZE, 1, kv_rank + rotary), dtype)
    slots = device.rng.permutation(len(cache) * _PAGE_SIZE)[:tokens]
    k, v = (device.empty((tokens, heads, width), dtype) for width in (plain + rotary, value))
    expected = functools.cache(lambda: reference.mla_expand(cache, slots[_ends(tokens)], layer))

    def check(*results: Array) -> float:
        pairs = zip(results, expected(), strict=True)
        return max(row_error(_sampled(result, _ends(tokens)), wanted, tolerance(dtype)) for result, wanted in pairs)

    def peer(dtype: str) -> Run:
        import torch

        rows, chosen = to_torch(cache).flatten(0, 2), to_torch(device.put(slots))
        kv_up = torch.cat([to_torch(layer.k_up), to_torch(layer.v_up)], 1).flatten(0, 1).to(getattr(torch, dtype))

        def run() -> Any:
            latent, key = rows[chosen].to(kv_up.dtype).split([kv_rank, rotary], -1)
            keys, values = (latent @ kv_up.T).view(tokens, heads, -1).split([plain, value], -1)
            return torch.cat([keys, key[:, None].expand(-1, heads, -1)], -1), values

        return run

    return Workload(
        calls=[Call(mla_expand, cache, device.put(slots), layer.pack(), k=k, v=v)],
        outputs=[k, v],
        check=check,
        bytes=k.nbytes
        + v.nbytes
        + (heads * (plain + value) * kv_rank + tokens * (kv_rank + rotary)) * k.dtype.itemsize,
        flops=2 * tokens * heads * (plain + value) * kv_rank,
        peers=_in_each_type(device, dtype, peer),
    )


def _mismatch(actual: Array, expected: Any) -> float:
    return 0 if to_host(actual).tobytes() == expected.tobytes() else np.inf


def laser(
    device: Device, tokens: int = 8190, heads: int = 40, width: int = 128, align: int = 256, dtype: str = "bfloat16"
) -> Workload:
    padded = -(-tokens // align) * align
    inputs = [device.normal((1, tokens, heads, width), dtype) for _ in "qkv"]
    outputs = [device.empty((1, heads, padded, width), "float16") for _ in "qkv"]

    def check(*results: Array) -> float:
        wanted = reference.la_preprocess(*(to_host(x)[:, :, -1:] for x in inputs), align=align)
        return max(_mismatch(result[:, -1:], last) for result, last in zip(results, wanted, strict=True))

    def peer() -> Run:
        sources, results = [to_torch(x) for x in inputs], [to_torch(x) for x in outputs]

        def run() -> Any:
            for source, result in zip(sources, results, strict=True):
                result[:, :, :tokens] = source.transpose(1, 2)
                result[:, :, tokens:] = 0
            return tuple(results)

        return run

    return Workload(
        calls=[Call(la_preprocess, *inputs, out_q=outputs[0], out_k=outputs[1], out_v=outputs[2])],
        outputs=outputs,
        check=check,
        bytes=sum(array.nbytes for array in inputs + outputs),
        copies=True,
        peers={"torch": peer},
    )


def unpadding(
    device: Device,
    sequences: int = 64,
    places: int = 512,
    width: int = 4096,
    dtype: str = "bfloat16",
    back: bool = False,
) -> Workload:
    """`back` adds repad and last_tokens."""
    lengths = device.rng.permutation(np.linspace(0, places, sequences).round().astype(np.int32))
    padded, lens = device.normal((sequences, places, width), dtype), device.put(lengths)
    out, starts = device.empty((int(lengths.sum()), width), dtype), lengths.cumsum() - lengths
    calls, outputs = [Call(unpad, padded, lens, out=out)], [out]
    if back:
        outputs += [device.empty(padded.shape, dtype), device.empty((sequences, width), dtype)]
        calls += [Call(repad, out, lens, out=outputs[1]), Call(last_tokens, out, lens, out=outputs[2])]

    def check(packed: Array, *others: Array) -> float:
        spans = [(b, int(starts[b]), int(lengths[b])) for b in _ends(sequences)]
        errors = [_mismatch(packed[start : start + count], to_host(padded[b, :count])) for b, start, count in spans]
        if others:
            errors.append(_mismatch(others[0], reference.repad(packed, lens, places)))
            errors.append(_mismatch(others[1], reference.last_tokens(packed, lens)))
        return max(errors)

    def peer() -> Run:
        import torch

        rows, result = to_torch(padded).flatten(0, 1), to_torch(out)
        chosen = to_torch(device.put(np.flatnonzero(np.arange(places) < lengths[:, None])))
        return lambda: torch.index_select(rows, 0, chosen, out=result)

    return Workload(
        calls=calls,
        outputs=outputs,
        check=check,
        bytes=2 * sum(array.nbytes for array in outputs),
        copies=True,
        peers={} if back else {"torch": peer},
    )


def cases(device_type: str) -> list[Case]:
    on_gpu = device_type == "cuda"
    return [
        *(
            Case(f"preprocess{suffix}-{tokens}", preprocess, {"tokens": tokens, "weights": weights})
            for suffix, weights in (("", "float"), ("-int8", "int8"), ("-fp8", "fp8"))
            for tokens in ((1, 32, 1024) if on_gpu else (1, 32))
        ),
        Case("project-values", values),
        Case("mla-expand", expansion, {"tokens": 8192 if on_gpu else 2048}),
        Case("la-preprocess", laser, {"tokens": 32760 if on_gpu else 8190}),
        Case("unpad", unpadding),
    ]


def checks(device_type: str) -> list[Case]:
    small = {"hidden": 336, "heads": 5, "q_rank": 176, "kv_rank": 80, "plain": 48, "rotary": 16}
    odd = {"hidden": 141, "heads": 3, "q_rank": 0, "kv_rank": 27, "plain": 13, "rotary": 6, "tokens": 7}
    return [
        *(
            Case(f"preprocess-{weights}-{dtype}-{tokens}", preprocess, small | shape)
            for weights in ("float", "int8", "fp8")
            for dtype in ("bfloat16", "float16")
            for tokens in (2, 139)
            for shape in [{"weights": weights, "dtype": dtype, "tokens": tokens}]
        ),
        Case("preprocess-in-place", preprocess, small | {"tokens": 35, "packed": False}),
        Case("preprocess-odd", preprocess, odd),
        Case("project-values", values, {"tokens": 35, "heads": 3, "value": 48, "kv_rank": 80}),
        Case("mla-expand", expansion, {"tokens": 139, "heads": 3, "plain": 40, "value": 48, "kv_rank": 80}),
        Case("la-preprocess", laser, {"tokens": 77, "heads": 3, "align": 32}),
        Case("la-preprocess-odd", laser, {"tokens": 77, "heads": 3, "width": 21}),
        Case("unpad", unpadding, {"sequences": 9, "places": 13, "width": 72, "back": True}),
    ]
