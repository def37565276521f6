"""An MLA layer's weights: as they are held, or packed. docs/preprocess.md gives the arithmetic of each type."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from typing import Any, Self

from ._arrays import dtype_of, empty, is_on_gpu, last_extent, no_gradients, shape_of
from ._dispatch import run
from ._types import ArgumentError, Array, Context, Pairing

__all__ = ["MlaWeights", "Projection", "WeightLayout", "pack_projection"]

_QUANTISED = ("int8", "float8_e4m3fn")


class WeightLayout(Enum):
    """How a matrix of N rows, one per output, and K columns is stored. A matrix per head has a leading axis H."""

    PLAIN = 0
    """[N, K], with any strides."""
    NZ = 1
    """[ceil(K / C), N, C]: strips of C columns, C a power of two."""
    TILED = 2
    """[N, K], contiguous, in the order that `pack_projection` gives: the CPU's fastest. N % 16 = K % 4 = 0."""


@dataclass(frozen=True, eq=False)
class Projection:
    """A linear map, read in place. A bare array stands for a plain one with no scale or bias.

    int8 weights need a `scale` [N]: float32, or int64 with the float32's bits in its low half. float8 weights need one
    for each block, float32 [ceil(N / 128), ceil(K / 128)] or [N, ceil(K / 128)]. `bias` [N] is added to the result. If
    it is int32, it joins the integer sum instead, and the input's scale must be fixed.
    """

    weight: Array
    _: KW_ONLY
    layout: WeightLayout = WeightLayout.PLAIN
    scale: Array | None = None
    bias: Array | None = None


def as_projection(given: Projection | Array) -> Projection:
    return given if isinstance(given, Projection) else Projection(given)


def heads_and_rows(given: Projection | Array) -> tuple[int, int]:
    """Of a matrix per head; zeros for what is none, which the native call then refuses by name."""
    shape = shape_of(as_projection(given).weight)
    return (shape[0], shape[-2]) if len(shape) > 2 else (0, 0)


def pack_projection(source: Projection | Array, out: Projection | Array, *, context: Context | None = None) -> None:
    """Copies a matrix, or one per head, into the layout (plain or tiled) and type of `out`.

    Another float type gets the real values. int8 from any other type is quantised row by row, and fills `out.scale`.
    Within one type the codes are copied, so the source's scale and bias still apply.
    """
    with no_gradients():
        run("pack_projection", {"source": source, "out": out, "context": context})


def _packed(name: str, given: Projection | Array, dtype: str, columns: int | None, tiles: bool = True) -> Projection:
    source = as_projection(given)
    shape = shape_of(source.weight)
    if len(shape) < (3 if source.layout is WeightLayout.NZ else 2):
        raise ArgumentError("MlaWeights.pack", name, f"has shape {list(shape)}, expected a matrix")
    if source.layout is WeightLayout.NZ:
        shape = (*shape[:-3], shape[-2], columns or shape[-3] * shape[-1])
    keeps_codes = dtype == dtype_of(source.weight)
    tiles &= not is_on_gpu(source.weight) and shape[-2] % 16 == shape[-1] % 4 == 0
    out = Projection(
        empty("MlaWeights.pack", source.weight, shape, dtype),
        layout=WeightLayout.TILED if tiles else WeightLayout.PLAIN,
        scale=empty("", source.weight, shape[-2:-1], "float32") if dtype == "int8" and not keeps_codes else None,
    )
    try:
        pack_projection(source, out)
    except ArgumentError as error:
        raise error.renamed(
            "MlaWeights.pack", {f"source{field}": name + field for field in ("", ".scale", ".bias")}
        ) from None
    return replace(out, scale=source.scale if keeps_codes else out.scale, bias=source.bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class MlaWeights:
    """One layer's weights. They are read in place; `pack` makes the copy that runs fastest.

    A layer has E hidden channels, H heads, and latents of Rq (query) and L (key) channels. A head has Dn plain, Dr
    rotary and Dv value channels. `k_up` and `v_up` have the activations' type, and the other three may be quantised.
    """

    kv_down: Projection | Array
    """[L + Dr, E]"""
    q_down: Projection | Array | None = None
    """[Rq, E], or None if there is no query latent."""
    q_up: Projection | Array
    """[H * (Dn + Dr), Rq or E]"""
    k_up: Projection | Array
    """[H, Dn, L]"""
    v_up: Projection | Array | None = None
    """[H, Dv, L]. `mla_preprocess` does not need it."""

    input_norm: Array | None = None
    """[E]. The input is normalised only if this is given."""
    input_norm_bias: Array | None = None
    q_norm: Array | None = None
    """[Rq]"""
    q_norm_bias: Array | None = None
    kv_norm: Array
    """[L]"""
    input_epsilon: float = 1e-6
    latent_epsilon: float = 1e-6

    hidden_scale: Array | None = None
    """For int8 weights, a fixed scale of the hidden states: one float. Without it each token gets its own."""
    hidden_offset: Array | None = None
    """One int8, beside that scale."""
    q_latent_scale: Array | None = None
    """The same for the query's latent."""
    q_latent_offset: Array | None = None

    pairing: Pairing = Pairing.ADJACENT
    """How the weights' rotary rows pair up. Either way, queries and the cache hold a pair at i and i + Dr / 2."""

    def pack(self, *, dtype: Any = None, int8: bool = False, hidden_width: int | None = None) -> Self:
        """A copy of the five matrices, in the layout that their device reads fastest. The vectors are shared.

        `dtype` is the type of the activations, by default that of `k_up`; unquantised matrices are converted to it.
        `int8` quantises the three projections row by row. `hidden_width` is E, for NZ matrices that are padded.
        """
        name = dtype_of(as_projection(self.k_up).weight) if dtype is None else _type_name(dtype)

        def projection(field: str, columns: int | None) -> Projection | None:
            if (given := getattr(self, field)) is None:
                return None
            own = dtype_of(as_projection(given).weight)
            return _packed(field, given, "int8" if int8 else own if own in _QUANTISED else name, columns)

        rank = last_extent(self.kv_norm)
        return replace(
            self,
            kv_down=projection("kv_down", hidden_width),
            q_down=projection("q_down", hidden_width),
            q_up=projection("q_up", hidden_width if self.q_down is None else last_extent(self.q_norm)),
            # mla_preprocess sums over the rows of k_up, and for that the plain order is the fast one.
            k_up=_packed("k_up", self.k_up, name, rank, tiles=False),
            v_up=None if self.v_up is None else _packed("v_up", self.v_up, name, rank),
        )

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Array],
        *,
        heads: int,
        prefix: str = "",
        dtype: Any = None,
        int8: bool = False,
        **fields: Any,
    ) -> Self:
        """Packs a Hugging Face layer: the `state_dict()` of its attention, or a checkpoint's tensors under `prefix`.

        float8 projections, with their `weight_scale_inv`, stay float8. `dtype` and `int8` are as in `pack`, and `dtype`
        defaults to the type of `kv_b_proj`, or of the norms if that is float8. `fields` sets other fields: give
        `pairing=Pairing.HALVES` if the config's `rope_interleave` is false, and `input_norm` to fuse that norm.
        """

        def refuse(argument: str, problem: str) -> ArgumentError:
            return ArgumentError("MlaWeights.from_checkpoint", argument, problem)

        def tensor(name: str, rank: int) -> Array:
            if prefix + name not in tensors:
                raise refuse("tensors", f"has no {prefix + name!r}")
            if len(shape := shape_of(found := tensors[prefix + name])) != rank:
                raise refuse("tensors", f"has {prefix + name!r} of shape {list(shape)}, expected rank {rank}")
            return found

        def linear(module: str) -> Projection:
            weight = tensor(f"{module}.weight", 2)
            scale = tensor(f"{module}.weight_scale_inv", 2) if dtype_of(weight) in _QUANTISED else None
            return Projection(weight, scale=scale, bias=tensors.get(f"{prefix}{module}.bias"))

        has_latent = f"{prefix}q_proj.weight" not in tensors
        kv_down, kv_up = linear("kv_a_proj_with_mqa"), linear("kv_b_proj")
        q_up, kv_norm = linear("q_b_proj" if has_latent else "q_proj"), tensor("kv_a_layernorm.weight", 1)
        q_rows, kv_rows, rank = len(q_up.weight), len(kv_up.weight), len(kv_norm)
        plain = q_rows // max(heads, 1) - (len(kv_down.weight) - rank)
        if heads < 1 or q_rows % heads or kv_rows % heads or not 0 < plain < kv_rows // heads:
            raise refuse("heads", f"is {heads}, which does not fit {q_rows} query rows and {kv_rows} in kv_b_proj")
        if kv_up.bias is not None:
            raise refuse("tensors", "has a bias for kv_b_proj, which no MLA layer has")
        if kv_up.scale is not None:
            kv_up = _packed("kv_b_proj", kv_up, dtype_of(kv_norm) if dtype is None else _type_name(dtype), None, False)
        per_head = kv_up.weight.reshape(heads, kv_rows // heads, last_extent(kv_up.weight))
        found = {
            "kv_down": kv_down,
            "q_down": linear("q_a_proj") if has_latent else None,
            "q_up": q_up,
            "k_up": per_head[:, :plain],
            "v_up": per_head[:, plain:],
            "q_norm": tensor("q_a_layernorm.weight", 1) if has_latent else None,
            "q_norm_bias": tensors.get(f"{prefix}q_a_layernorm.bias"),
            "kv_norm": kv_norm,
        }
        return cls(**found | fields).pack(dtype=dtype, int8=int8)


def _type_name(dtype: Any) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in ("float32", "float16", "bfloat16"):
        raise ArgumentError("MlaWeights.pack", "dtype", f"is {name}, expected float32, float16 or bfloat16")
    return name
