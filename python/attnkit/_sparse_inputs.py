"""The operators that feed `sparse_mla_attention`. docs/sparse-mla.md shows them together in a layer."""

from ._arrays import Result
from ._dispatch import run
from ._types import Array, Compressor, Context, KeyStream, Pairing

__all__ = ["compress_kv", "hadamard", "rope"]


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    pairing: Pairing = Pairing.ADJACENT,
    leading: bool = False,
    inverse: bool = False,
    out: Array | None = None,
    context: Context | None = None,
) -> Array:
    """Turns pairs of the last R channels of x [Q, H, D] or [Q, D], or of the first R if `leading`.

    `cos` and `sin` are tables [rows, R / 2], of which `positions` [Q] picks each token's row; without positions they
    are [Q, R / 2]. Q is [T] or [B, S], and there an axis of size 1 broadcasts. `out` may be x.
    """
    if out is None:
        out = Result(x)
    arguments = {
        "x": x,
        "cos": cos,
        "sin": sin,
        "out": out,
        "positions": positions,
        "pairing": pairing,
        "leading": leading,
        "inverse": inverse,
        "context": context,
    }
    return run("rope", arguments)["out"]


def hadamard(x: Array, *, out: Array | None = None, context: Context | None = None) -> Array:
    """The orthonormal Hadamard transform of the last axis, whose size is a power of two. `out` may be x."""
    if out is None:
        out = Result(x)
    return run("hadamard", {"x": x, "out": out, "context": context})["out"]


def compress_kv(
    values: Array,
    gates: Array,
    compressor: Compressor,
    state: Array,
    stream: KeyStream,
    *,
    cu_seqlens_q: Array | None = None,
    q_lens: Array | None = None,
    state_slots: Array | None = None,
    state_table: Array | None = None,
    latents: Array | None = None,
    context: Context | None = None,
) -> None:
    """Pools, normalises, turns and stores a row of `stream` for each group of tokens that this call completes.

    `values` and `gates` are [Q, C], where C is D, or 2 * D if groups overlap. The stream's `kv_lens` and `residual`
    count these tokens too. `latents` [Q, D] gets each row, unturned, at its group's last token, and zeros elsewhere.

    `state` [slots, S, 2 * C] keeps each request's last S tokens, at `[state_slots[b], position % S]`. S is at least the
    number of tokens that a row pools, plus the most draft tokens that may be rejected, less one. With `state_table`
    [B, pages] it is pages of any size S, and keeps a token at `[state_table[b, position // S], position % S]`, unless
    that page is negative.
    """
    tokens = {"values": values, "gates": gates, "cu_seqlens_q": cu_seqlens_q, "q_lens": q_lens, "latents": latents}
    kept = {"state": state, "state_slots": state_slots, "state_table": state_table, "stream": stream}
    run("compress_kv", {**tokens, **kept, "compressor": compressor, "context": context})
