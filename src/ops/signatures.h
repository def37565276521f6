// The one table of every operator's arguments: their names, kinds and defaults, and which of them a call writes. The
// checks that hold for any tensor, the names in errors, the Python binding and torch's schemas all walk it. The order
// is that of the schemas. signatures.cpp has the structs' fields.
#pragma once

#include <tuple>

#include "attnkit/attnkit.h"
#include "ops/fields.h"

namespace attnkit {

Fields fields_of(const Context& context);
Fields fields_of(const Cache& cache);
Fields fields_of(const KeyStream& stream);
Fields fields_of(const KeyLengths& lengths);
Fields fields_of(const AttentionOptions& options);
Fields fields_of(const SparseMlaOptions& options);
Fields fields_of(const RopeOptions& options);
Fields fields_of(const Compressor& compressor);
Fields fields_of(const CompressOptions& options);
Fields fields_of(const IndexOptions& options);
Fields fields_of(const Projection& projection);
Fields fields_of(const MlaWeights& weights);
Fields fields_of(const MlaPreprocessOptions& options);
Fields fields_of(const UnpadOptions& options);

namespace signatures {

constexpr Parameter written(const char* name, const char* may_be = nullptr) { return {name, kWritten, may_be}; }
constexpr Parameter optional(Parameter given) { return {given.name, given.traits | kOptional, given.may_be}; }
constexpr Parameter kOut = written("out");
constexpr Parameter kOptions = optional(written(nullptr));

// clang-format off
constexpr Signature kPagedAttention{"paged_attention", paged_attention,
    "q", "k_cache", "v_cache", "page_table", "kv_lens", kOut, kOptions};
constexpr Signature kAttention{"attention", attention,
    "q", "k", "v", kOptions, kOut, kOptions};
constexpr Signature kMlaAttention{"mla_attention", mla_attention,
    "q", "cache", "page_table", "kv_lens", kOut, kOptions};
constexpr Signature kSparseMlaAttention{"sparse_mla_attention", sparse_mla_attention,
    "q", "kv", optional("extra"), kOut, kOptions};
constexpr Signature kMergeAttention{"merge_attention", merge_attention,
    "outs", "lses", written("out", "outs"), Parameter("lse", kWritten | kOptional | kKeyword, "lses")};

constexpr Signature kWriteKv{"write_kv", write_kv,
    "k", optional("v"), written("k_cache"), optional(written("v_cache")), "slots"};
constexpr Signature kWriteMla{"write_mla", write_mla,
    "latent", optional("rope"), written("cache"), "slots"};
constexpr Signature kReadCache{"read_cache", read_cache,
    "cache", "slots", kOut};
constexpr Signature kRope{"rope", rope,
    "x", "cos", "sin", written("out", "x"), kOptions};
constexpr Signature kHadamard{"hadamard", hadamard,
    "x", written("out", "x")};

constexpr Signature kCompressKv{"compress_kv", compress_kv,
    "values", "gates", "compressor", written("state"), written("stream"), kOptions};
constexpr Signature kIndexTopk{"index_topk", index_topk,
    "q", optional("weights"), "keys", kOut, kOptions};

constexpr Signature kPackProjection{"pack_projection", pack_projection,
    "source", kOut};
constexpr Signature kMlaPreprocess{"mla_preprocess", mla_preprocess,
    "hidden", "weights", optional("cos"), optional("sin"), written("cache"), "slots", kOut, kOptions};
constexpr Signature kMlaProjectValues{"mla_project_values", mla_project_values,
    "latents", "weights", kOut};
constexpr Signature kMlaExpand{"mla_expand", mla_expand,
    "cache", "slots", "weights", written("k"), written("v")};

constexpr Signature kUnpad{"unpad", unpad,
    "padded", "lens", kOut, kOptions};
constexpr Signature kRepad{"repad", repad,
    "packed", "lens", kOut};
constexpr Signature kLastTokens{"last_tokens", last_tokens,
    "packed", "lens", kOut};
constexpr Signature kLaPreprocess{"la_preprocess", la_preprocess,
    "q", "k", "v", written("out_q"), written("out_k"), written("out_v")};

constexpr std::tuple kAll{
    kPagedAttention, kAttention, kMlaAttention, kSparseMlaAttention, kMergeAttention,
    kWriteKv, kWriteMla, kReadCache, kRope, kHadamard,
    kCompressKv, kIndexTopk,
    kPackProjection, kMlaPreprocess, kMlaProjectValues, kMlaExpand,
    kUnpad, kRepad, kLastTokens, kLaPreprocess};
// clang-format on

}  // namespace signatures
}  // namespace attnkit
