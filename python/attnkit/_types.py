"""The enums, records and errors that operators share. Each mirrors the C++ type of the same name."""

import reprlib
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any, TypeAlias

from . import _native

Array: TypeAlias = Any
"""A torch tensor, a NumPy array (bfloat16 and float8 through ml_dtypes), or anything else that speaks DLPack."""


class ArgumentError(ValueError):
    """A call was refused, and nothing was written.

    `phrases` is the problem in pieces. Those at odd indices are the names of other arguments.
    """

    def __init__(self, operator_name: str, argument: str, problem: str, *rest: str) -> None:
        super().__init__(operator_name, argument, problem, *rest)
        self.operator_name = operator_name
        self.argument = argument
        self.phrases = (problem, *rest)
        self.problem = "".join(self.phrases)

    def __str__(self) -> str:
        return f"{self.operator_name}: {self.argument} {self.problem}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"  # which is what torch.compile shows

    def renamed(self, operator_name: str, names: Mapping[str, str]) -> "ArgumentError":
        """The same refusal by a wrapper, which has other `names` for some arguments."""
        phrases = [names.get(phrase, phrase) if index % 2 else phrase for index, phrase in enumerate(self.phrases)]
        return ArgumentError(operator_name, names.get(self.argument, self.argument), *phrases)


def spell(value: object) -> str:
    """A wrong value as a message gives it: as it was typed if that is short, and otherwise by its type."""
    if isinstance(value, int | float | str | tuple | list | None):
        return reprlib.repr(value)
    return f"of type {type(value).__name__}"


class DeviceError(RuntimeError):
    """The device or its driver failed."""


class Layout(Enum):
    """The axes of a cache of N pages of P slots, with G heads of D channels. G may be left out if it is 1."""

    BSND = 0
    """[N, P, G, D]"""
    BNSD = 1
    """[N, G, P, D]"""
    NZ = 2
    """[N, G, D / C, P, C]: strips of C channels, C a power of two."""


class Format(Enum):
    """How a row's bytes encode its channels."""

    PLAIN = 0
    """An element per channel: float32, float16, bfloat16, int8 or float8_e4m3fn."""
    FP8_V32 = 1
    """[N, P, 1, 656] bytes: DeepSeek-V3.2's 576 channels, as FlashMLA stores them."""
    FP8_V4 = 2
    """[N, P, 1, 584] bytes: DeepSeek-V4's 512 channels, as FlashMLA stores them."""
    FP8_INDEXER = 3
    """[N, P, 1, 132] bytes: 128 channels of indexer key, as DeepGEMM stores them."""
    Q8_0 = 4
    """[N, P, G, 34 * D / 32] bytes, or BNSD: ggml's blocks of 32 channels. CPU only."""
    Q4_0 = 5
    """[N, P, G, 18 * D / 32] bytes, likewise."""
    FP8_V41 = 6
    """[N, P, 1, 528] bytes: DeepSeek-V4.1's 512 channels of float8, each row followed by its scales."""
    FP8_V41_SPLIT = 7
    """[N, P, 1, 528] bytes: the same, but a page's scales follow all its codes."""
    FP4_V41 = 8
    """[N, P, 1, 288] bytes: DeepSeek-V4.1's 512 channels of E2M1, each row followed by its scales."""
    FP4_V41_SPLIT = 9
    """[N, P, 1, 288] bytes: the same, but a page's scales follow all its codes."""
    MXFP4_INDEXER = 10
    """[N, P, 1, 68] bytes: 128 channels of indexer key in E2M1; a page's scales follow all its codes."""

    def row_bytes(self, channels: int) -> int:
        """The last extent of a cache in this packed format, whose rows have so many channels."""
        return _native.row_bytes(self.value, channels)


class MaskRows(Enum):
    """What picks a query's row of the mask."""

    TOKEN = 0
    REQUEST = 1
    POSITION = 2


class IndexMode(Enum):
    """Whether an index is a position in the request's stream, or a slot of the cache."""

    LOGICAL = 0
    PHYSICAL = 1


class Pairing(Enum):
    """Which two of the R rotary channels make pair m."""

    ADJACENT = 0
    """2m and 2m + 1: DeepSeek, GPT-J, FlashAttention's "interleaved"."""
    HALVES = 1
    """m and m + R / 2: Llama, GPT-NeoX, DeepSeek-V3.2's indexer."""


@dataclass(frozen=True, eq=False)
class Cache:
    """Keys or values, with what it takes to decode them. A bare array stands for a plain BSND cache.

    An int8 or float8 element means `(element + offset) * scale`. The scale is a number, or float32 of shape [G] (per
    head), [G, D] (per channel) or [N, P, G] (per token, filled in by the writers). `offset` is [G, D]. `rope` holds a
    row's last channels if they are stored apart, unquantised and in the same layout.
    """

    data: Array
    _: KW_ONLY
    layout: Layout = Layout.BSND
    format: Format = Format.PLAIN
    scale: Array | float | None = None
    offset: Array | None = None
    rope: Array | None = None


@dataclass(frozen=True, eq=False)
class KeyStream:
    """Rows for `sparse_mla_attention`, and which of them each query selects.

    The rows are paged if there is a `page_table`, ragged [rows, 1, D] if there is a `cu_seqlens_kv`, and otherwise
    dense [B, S, 1, D]. A row stands for `ratio` tokens, so the stream covers `kv_lens * ratio + residual` tokens, of
    which the request's queries are the last unless `q_positions` says otherwise.

    A query selects all that `causal`, `window`, `key_ranges` [Q, 2] and `mask` [Q, S] let it see or, with `indices`
    [Q, K], those of its first `index_lens` entries. Entry b names the `block_size` rows from `b * block_size` on.
    Rows that do not exist or are not visible are skipped.
    """

    cache: Cache | Array
    page_table: Array | None = None
    kv_lens: Array | None = None
    _: KW_ONLY
    cu_seqlens_kv: Array | None = None
    indices: Array | None = None
    index_lens: Array | None = None
    index_mode: IndexMode = IndexMode.LOGICAL
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    ratio: int = 1
    residual: Array | None = None
    q_positions: Array | None = None
    key_ranges: Array | None = None
    mask: Array | None = None
    block_size: int = 1


@dataclass(frozen=True, eq=False)
class Compressor:
    """A layer's constants for `compress_kv`, whose rows have D channels and stand for r tokens each.

    `position_bias` [r, C] is added to the gates. `gain` [D] and `epsilon` are the RMS norm's, and without a gain there
    is no norm. `cos` and `sin` [positions, R / 2] turn R channels, which `pairing` and `leading` choose as in `rope`.
    With `hadamard`, a row is transformed before it is stored.
    """

    position_bias: Array | None = None
    gain: Array | None = None
    cos: Array | None = None
    sin: Array | None = None
    _: KW_ONLY
    epsilon: float = 1e-6
    hadamard: bool = False
    pairing: Pairing = Pairing.ADJACENT
    leading: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Context:
    """Where and with what resources an operator runs."""

    stream: int | None = None
    """CUDA: a cudaStream_t. The default is torch's current stream for torch tensors, else the default stream."""
    threads: int = 0
    """CPU: the most threads to use. 0 is OpenMP's number, which `torch.set_num_threads` sets too."""
    workspace: Array | None = None
    """Contiguous scratch memory of at least `describe(...).workspace_bytes`, so that the call allocates none."""
    kernel_set: str | None = None
    """One of the device's `kernel_sets`. The default is the best."""
    check_values: bool = False
    """CUDA: check lengths, tables, slots and indices on the host, as the CPU always does. This synchronises."""


@dataclass(frozen=True)
class CallInfo:
    kernel: str
    workspace_bytes: int
    plan_size: int
    declined: str = ""
    """Why a faster kernel or path did not take the call, if one did not."""


@dataclass(frozen=True)
class DeviceInfo:
    device: str
    """`cpu` or `cuda:<index>`."""
    name: str
    kernel_sets: tuple[str, ...]
    """Those that it can run, best first."""
