"""vllm-ascend's `mla_preprocess`. Every matrix is read where it lies."""

from dataclasses import replace

from ... import _preprocess
from ..._arrays import is_traced, last_extent, shape_of, torch_of
from ..._mla_weights import MlaWeights, Projection, WeightLayout
from ..._types import Array, Cache, Context, Layout, Pairing
from .._translate import BadArgumentError, called_as, cast, check_shape, check_stream, check_type
from ._inputs import cache_data, mode, unless_empty

_CACHE_MODES = {"krope_ctkv": 1, "kvcache": 0, "int8_nzcache": 2, "nzcache": 3}
_QUANT_MODES = {"per_token_quant_symm": 1, "per_tensor_quant_asymm": 0, "per_token_quant_asymm": 2, "no_quant": 3}
_EPSILON = 1e-6
_NAMES = {
    "hidden": "hiddenState",
    "cache": "kv_cache",
    "cache.rope": "kv_cache_rope",
    "cache.scale": "ctkv_scale",
    "slots": "slotmapping",
    "out": "q_out0",
    "out_rope": "q_out1",
    "out_scale": "q_nope_scale",
    "q_latent": "inner_out",
}
_WEIGHT_NAMES = {
    "kv_down": "wdqkv",
    "kv_down.scale": "descale0",
    "kv_down.bias": "bias0",
    "q_down": "wdqkv",
    "q_up": "wuq",
    "q_up.scale": "descale1",
    "q_up.bias": "bias1",
    "k_up": "wuk",
    "input_norm": "gamma0",
    "input_norm_bias": "beta0",
    "q_norm": "gamma1",
    "q_norm_bias": "beta1",
    "kv_norm": "gamma2",
    "input_epsilon": "input_epsilon",
    "latent_epsilon": "latent_epsilon",
    "hidden_scale": "quant_scale0",
    "hidden_offset": "quant_offset0",
    "q_latent_scale": "quant_scale1",
    "q_latent_offset": "quant_offset1",
}


def _angles(table: Array | None) -> Array | None:
    """[T, Dr], which vllm-ascend also passes as [T, 1, 1, Dr]."""
    if table is not None and len(shape_of(table)) == 4 and shape_of(table)[1:3] == (1, 1):
        table = table[:, 0, 0]
    return unless_empty(table)


def _required(name: str, array: Array | None, switch: str) -> Array:
    if unless_empty(array) is None:
        raise BadArgumentError(name, f"is required with {switch}")
    return array


def _projection(name: str, index: int, weight: Array, rows: int, quant: int, descale: Array, bias: Array) -> Projection:
    """A matrix of `rows` rows, plain or NZ, with what `quant` uses of its descale and bias."""
    layout = WeightLayout.PLAIN
    if len(shape_of(weight)) == 4:
        check_shape(name, weight, "[1, strips, padded rows, strip_width]", 1, None, -(-rows // 16) * 16, None)
        weight, layout = weight[0, :, :rows], WeightLayout.NZ
    else:
        check_shape(name, weight, "[rows, columns]", rows, None)
    if quant == _QUANT_MODES["no_quant"]:
        check_type(name, weight, "float16", "bfloat16", "float32")
        return Projection(weight, layout=layout)
    check_type(name, weight, "int8")
    check_shape(f"descale{index}", _required(f"descale{index}", descale, "int8 weights"), "[rows]", rows)
    bias = unless_empty(bias) if quant == _QUANT_MODES["per_tensor_quant_asymm"] else None
    if bias is not None:
        check_shape(f"bias{index}", bias, "[rows]", rows)
        check_type(f"bias{index}", bias, "int32")
    return Projection(weight, layout=layout, scale=descale, bias=bias)


def _rows(whole: Projection, rows: slice) -> Projection:
    scale, bias = (None if vector is None else vector[rows] for vector in (whole.scale, whole.bias))
    return replace(whole, weight=whole.weight[..., rows, :], scale=scale, bias=bias)


def _cache(cache_mode: int, data: Array, rope: Array, scale: Array, rank: int, rotary: int) -> Cache:
    if cache_mode == _CACHE_MODES["kvcache"]:
        check_type("kv_cache", data, "float16", "bfloat16", "float32")
        return Cache(cache_data("kv_cache", data, Layout.BSND, 1, rank + rotary))
    layout = Layout.BSND if cache_mode == _CACHE_MODES["krope_ctkv"] else Layout.NZ
    data = cache_data("kv_cache", data, layout, 1, rank)
    rope = cache_data("kv_cache_rope", rope, layout, 1, rotary)
    if cache_mode != _CACHE_MODES["int8_nzcache"]:
        check_type("kv_cache", data, "float16", "bfloat16", "float32")
        return Cache(data, layout=layout, rope=rope)
    check_type("kv_cache", data, "int8")
    check_shape("ctkv_scale", _required("ctkv_scale", scale, "cache_mode int8_nzcache"), "[1]", 1)
    return Cache(data, layout=layout, rope=rope, scale=cast(scale, "float32"))


def _address(array: Array) -> int:
    return int(array.data_ptr() if torch_of(array) else array.ctypes.data)


def _check_same(name: str, out: Array, cache_name: str, cache: Array) -> None:
    if out is cache or unless_empty(out) is None or is_traced(out):
        return
    if shape_of(out) != shape_of(cache) or _address(out) != _address(cache):
        raise BadArgumentError(name, f"must be the same tensor as {cache_name}, which is written in place")


def mla_preprocess(
    hiddenState: Array,
    wdqkv: Array | MlaWeights,
    descale0: Array | None,
    gamma1: Array | None,
    beta1: Array | None,
    wuq: Array | None,
    descale1: Array | None,
    gamma2: Array | None,
    cos: Array | None,
    sin: Array | None,
    wuk: Array | None,
    kv_cache: Array,
    kv_cache_rope: Array | None,
    slotmapping: Array,
    quant_scale0: Array | None = None,
    quant_offset0: Array | None = None,
    bias0: Array | None = None,
    quant_scale1: Array | None = None,
    quant_offset1: Array | None = None,
    bias1: Array | None = None,
    ctkv_scale: Array | None = None,
    q_nope_scale: Array | None = None,
    cache_mode: str | int | None = None,
    quant_mode: str | int | None = None,
    enable_inner_out: bool | None = None,
    q_out0: Array | None = None,
    kv_cache_out0: Array | None = None,
    q_out1: Array | None = None,
    kv_cache_out1: Array | None = None,
    inner_out: Array | None = None,
    *,
    gamma0: Array | None = None,
    beta0: Array | None = None,
    input_epsilon: float = _EPSILON,
    latent_epsilon: float = _EPSILON,
    context: Context | None = None,
) -> tuple[Array, Array, Array, Array, Array]:
    """Fills and returns (q_out0, kv_cache_out0, q_out1, kv_cache_out1, inner_out).

    The matrices are plain or NZ. Without a query latent, `wuq` and `gamma1` are None and `wdqkv` ends with the query's
    rows. `wdqkv` may instead be an `attnkit.MlaWeights`, which then stands for all weights and for `quant_mode`.
    """
    packed = isinstance(wdqkv, MlaWeights)
    names = {f"weights.{ours}": f"wdqkv.{ours}" if packed else theirs for ours, theirs in _WEIGHT_NAMES.items()}
    with called_as("mla_preprocess", _NAMES | names):
        check_stream(hiddenState, context)
        caching, quant = mode("cache_mode", cache_mode, _CACHE_MODES), mode("quant_mode", quant_mode, _QUANT_MODES)
        if quant == _QUANT_MODES["per_token_quant_asymm"]:
            raise BadArgumentError("quant_mode", "is per_token_quant_asymm, which Ascend names but does not define")
        (rank,) = check_shape("gamma2", wdqkv.kv_norm if packed else gamma2, "[kv_rank]", None)
        together = caching == _CACHE_MODES["kvcache"]
        channels = check_shape("q_out0", q_out0, "[tokens, heads, channels]", None, None, None)[2]
        if not together:
            rotary = check_shape("q_out1", q_out1, "[tokens, heads, rotary]", None, None, None)[2]
        elif (rotary := channels - rank) < 0:
            raise BadArgumentError("q_out0", f"has {channels} channels, but gamma2 has {rank}")
        elif channels < last_extent(kv_cache):
            problem = (
                f"has {channels} channels, but in cache_mode kvcache it holds whole rows of {last_extent(kv_cache)}"
            )
            raise BadArgumentError("q_out0", problem)

        if packed:
            beside = {"descale0": descale0, "gamma0": gamma0, "beta0": beta0, "gamma1": gamma1, "beta1": beta1}
            beside |= {"wuq": wuq, "descale1": descale1, "gamma2": gamma2, "wuk": wuk, "bias0": bias0, "bias1": bias1}
            beside |= {"quant_scale0": quant_scale0, "quant_offset0": quant_offset0}
            beside |= {"quant_scale1": quant_scale1, "quant_offset1": quant_offset1}
            for name, given in beside.items():
                if unless_empty(given) is not None:
                    raise BadArgumentError(name, "has no use beside an MlaWeights, which holds all the weights")
            for name, epsilon in (("input_epsilon", input_epsilon), ("latent_epsilon", latent_epsilon)):
                if epsilon not in (_EPSILON, getattr(wdqkv, name)):
                    raise BadArgumentError(name, f"is {epsilon}, but the MlaWeights has {getattr(wdqkv, name)}")
            weights = wdqkv
        else:
            strips = len(shape_of(wuk)) == 4
            heads, *_, plain, _ = check_shape("wuk", wuk, "[heads, plain, kv_rank]", *[None] * (4 if strips else 3))
            kv_rows, q_rows = rank + rotary, heads * (plain + rotary)
            q_rank = 0 if unless_empty(wuq) is None else check_shape("gamma1", gamma1, "[q_rank]", None)[0]
            down = _projection("wdqkv", 0, wdqkv, kv_rows + (q_rank or q_rows), quant, descale0, bias0)
            query = _rows(down, slice(kv_rows, None))
            fixed = {}
            if quant == _QUANT_MODES["per_tensor_quant_asymm"]:
                switch = "quant_mode per_tensor_quant_asymm"
                fixed = {"hidden_scale": _required("quant_scale0", quant_scale0, switch)}
                fixed["hidden_offset"] = unless_empty(quant_offset0)
                if q_rank:
                    fixed["q_latent_scale"] = _required("quant_scale1", quant_scale1, switch)
                    fixed["q_latent_offset"] = unless_empty(quant_offset1)
            if not q_rank and unless_empty(gamma1) is not None:
                raise BadArgumentError("wuq", "is required beside gamma1")
            weights = MlaWeights(
                kv_down=_rows(down, slice(kv_rows)),
                q_down=query if q_rank else None,
                q_up=_projection("wuq", 1, wuq, q_rows, quant, descale1, bias1) if q_rank else query,
                k_up=Projection(wuk, layout=WeightLayout.NZ if strips else WeightLayout.PLAIN),
                input_norm=unless_empty(gamma0),
                input_norm_bias=unless_empty(beta0),
                q_norm=unless_empty(gamma1),
                q_norm_bias=unless_empty(beta1),
                kv_norm=gamma2,
                input_epsilon=input_epsilon,
                latent_epsilon=latent_epsilon,
                pairing=Pairing.HALVES,
                **fixed,
            )

        cache = _cache(caching, kv_cache, kv_cache_rope, ctkv_scale, rank, rotary)
        _check_same("kv_cache_out0", kv_cache_out0, "kv_cache", kv_cache)
        if not together:
            _check_same("kv_cache_out1", kv_cache_out1, "kv_cache_rope", kv_cache_rope)
        if enable_inner_out and inner_out is None:
            raise BadArgumentError("inner_out", "is required with enable_inner_out")
        quantised = caching == _CACHE_MODES["int8_nzcache"]
        _preprocess.mla_preprocess(
            hiddenState,
            weights,
            _angles(cos),
            _angles(sin),
            cache,
            slotmapping,
            out=q_out0,
            out_rope=None if together else q_out1,
            out_scale=_required("q_nope_scale", q_nope_scale, "cache_mode int8_nzcache") if quantised else None,
            q_latent=inner_out if enable_inner_out else None,
            context=context,
        )
    return q_out0, kv_cache, q_out1, kv_cache_out1 if together else kv_cache_rope, inner_out
