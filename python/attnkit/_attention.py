"""The attention operators. docs/attention.md gives the formulas, and include/attnkit/attention.h the same contract."""

from typing import Any, TypedDict, Unpack

from ._arrays import Result, WeightedValues, allows, cache_width, check_count, last_extent, shape_of
from ._dispatch import run
from ._types import ArgumentError, Array, Cache, Context, KeyStream, MaskRows


class _CommonOptions(TypedDict, total=False):
    cu_seqlens_q: Array | None
    q_lens: Array | None
    q_rope: Array | None
    scale: float | None
    sinks: Array | None
    out: Array | None
    lse: Array | None
    return_lse: bool
    plan: Array | None
    batch_invariant: bool
    mask_in_plan: bool
    context: Context | None


class AttentionOptions(_CommonOptions, total=False):
    """The keywords of `paged_attention`, `attention` and `mla_attention`. Q stands for the token axes of q.

    cu_seqlens_q     [B + 1]: the rows of a packed q that each request owns; one each by default
    q_lens           [B]: how many of its rows each request uses
    q_positions      [Q]: by default, a request's queries are its last keys' positions
    kv_starts        [B]: keys before this position are hidden
    key_ranges       [Q, 2]: each query's first and last key
    indices          [Q, K], or [Q, G, K] for each KV head: a query sees only keys of the blocks that it lists
    index_lens       [Q] or [Q, G]: how many entries of each list count
    block_size       block b is the keys from b * block_size on; 1 by default
    q_rope           [Q, H, Dr]: the queries' last channels, if they are held apart
    scale            1 / sqrt(Dk) by default
    causal, window   a query at p sees keys p - left to p + right; -1 is unbounded; causal makes right 0
    softcap          c > 0 maps a scaled score x to c * tanh(x / c)
    request_scale    [B] or [B, H]: multiplies the scale
    q_scale          [H] or [Q, H]: the scale of an int8 q
    out_scale        [H]: multiplies the output
    alibi_slopes     [H] or [B, H]
    mask, mask_rows  [rows, S] or [rows, M, S], added to the scores; -inf or False hides a key
    cycle_mask_heads head h takes the mask's head h % M, as in ggml, and not h // (H / M)
    mask_scale       [H]: multiplies the mask's terms
    quantise_q       CPU: round q to `Format.Q8_0` first, as llama.cpp does beside such keys
    slot_bias        [N, P]: added to a slot's dot product, before the scale
    sinks            [H]: a logit per head that joins the softmax without a value
    out, lse         arrays to fill; out may be float32
    return_lse       return (out, lse), with lse float32 [Q, H] in natural units
    plan             from `make_plan`
    mask_in_plan     CPU: the plan holds which keys the mask shows; set it both when you plan and when you run
    batch_invariant  CUDA: make a request's bits independent of the rest of the batch
    context          a `Context`
    """

    q_positions: Array | None
    kv_starts: Array | None
    causal: bool
    window: tuple[int, int]
    softcap: float
    request_scale: Array | None
    q_scale: Array | None
    out_scale: Array | None
    alibi_slopes: Array | None
    mask: Array | None
    mask_rows: MaskRows
    slot_bias: Array | None
    key_ranges: Array | None
    mask_scale: Array | None
    cycle_mask_heads: bool
    quantise_q: bool
    indices: Array | None
    index_lens: Array | None
    block_size: int


class SparseMlaOptions(_CommonOptions, total=False):
    """The keywords of `sparse_mla_attention`: those that it shares with `AttentionOptions`, and

    lse_counts_sink  if False, the sink still scales the output, but the LSE leaves it out
    max_scores       float32 [Q, H] to fill with each row's largest scaled score
    """

    lse_counts_sink: bool
    max_scores: Array | None


def _attend(name: str, q: Array, values: Cache | Array, width: int | None, arguments: dict[str, Any]) -> Any:
    if arguments.get("out") is None:
        arguments["out"] = WeightedValues(q, values, width, arguments.get("q_rope"))
    if not arguments.pop("return_lse", False):
        return run(name, arguments)["out"]
    if arguments.get("lse") is None:
        arguments["lse"] = Result(q, shape_of(q)[:-1], "float32")
    run(name, arguments)
    return arguments["out"], arguments["lse"]


def latent_width(name: str, q: Array, cache: Cache | Array, given: int | None, out: Array | None) -> int:
    if out is not None:
        if not allows(given, last_extent(out)):
            raise ArgumentError(name, "value_width", f"is {given}, but ", "out", f" has {last_extent(out)} channels")
        return last_extent(out)
    if given is not None:
        check_count(name, "value_width", given, 1)
        return given
    width = cache_width(cache)
    if width in (512, 576):
        return 512
    if isinstance(cache, Cache) and cache.rope is not None:
        return cache_width(Cache(cache.data, layout=cache.layout))
    if last_extent(q) == width > 0:
        raise ArgumentError(name, "value_width", f"is required for rows of {width} channels in one part")
    return last_extent(q)


def paged_attention(
    q: Array,
    k_cache: Cache | Array,
    v_cache: Cache | Array,
    page_table: Array,
    kv_lens: Array,
    **options: Unpack[AttentionOptions],
) -> Any:
    """Attention over paged caches [N, P, G, D]. Key j of request b is slot j % P of page `page_table[b, j // P]`.

    q is packed [T, H, Dk] or batched [B, Sq, H, Dk]. `kv_lens` [B] counts the queries' own tokens, so write the cache
    first. With `page_table` [B, G, pages], and `kv_lens` [B, G] if they differ, each KV head has its own pages.
    """
    arguments = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": page_table,
        "kv_lens": kv_lens,
        **options,
    }
    return _attend("paged_attention", q, v_cache, None, arguments)


def attention(
    q: Array,
    k: Cache | Array,
    v: Cache | Array,
    *,
    cu_seqlens_kv: Array | None = None,
    kv_lens: Array | None = None,
    **options: Unpack[AttentionOptions],
) -> Any:
    """Attention over dense keys [B, S, G, D] or, with `cu_seqlens_kv`, ragged keys [rows, G, D].

    `kv_lens` [B] says how many of its rows each request uses.
    """
    arguments = {"q": q, "k": k, "v": v, "cu_seqlens_kv": cu_seqlens_kv, "kv_lens": kv_lens, **options}
    return _attend("attention", q, v, None, arguments)


def mla_attention(
    q: Array,
    cache: Cache | Array,
    page_table: Array,
    kv_lens: Array,
    *,
    value_width: int | None = None,
    **options: Unpack[AttentionOptions],
) -> Any:
    """Multi-head latent attention: a cache row is the key, and its first `value_width` channels are the value.

    `scale` is required. `value_width` defaults to 512 for rows of 512 or 576 channels, and otherwise to the latent
    width if q or the cache holds its rotary part apart.
    """
    width = latent_width("mla_attention", q, cache, value_width, options.get("out"))
    arguments = {"q": q, "cache": cache, "page_table": page_table, "kv_lens": kv_lens, **options}
    return _attend("mla_attention", q, None, width, arguments)


def sparse_mla_attention(
    q: Array,
    kv: KeyStream,
    extra: KeyStream | None = None,
    *,
    value_width: int | None = None,
    **options: Unpack[SparseMlaOptions],
) -> Any:
    """One softmax over the rows that each query selects from `kv` and `extra`, as in DeepSeek-V3.2 and V4.

    `scale` is required, and `value_width` is as in `mla_attention`.
    """
    width = latent_width("sparse_mla_attention", q, getattr(kv, "cache", None), value_width, options.get("out"))
    return _attend("sparse_mla_attention", q, None, width, {"q": q, "kv": kv, "extra": extra, **options})
