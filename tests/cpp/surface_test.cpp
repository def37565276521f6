// Pins the public C++ names, signatures, enumerators and order of fields, so that a break shows. A struct may gain a
// field at its end, and an enum an enumerator.
#include <attnkit/attnkit.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <type_traits>

namespace attnkit {
namespace {

using T = const Tensor&;
using C = const Cache&;
using K = const KeyStream&;
using W = const MlaWeights&;
using Parts = std::span<const Tensor>;

template <class... Arguments>
constexpr bool takes(std::type_identity_t<CallInfo (*)(Arguments..., const Context&)>) {
  return true;
}

static_assert(takes<T, C, C, T, T, T, const AttentionOptions&>(paged_attention));
static_assert(takes<T, C, C, const KeyLengths&, T, const AttentionOptions&>(attention));
static_assert(takes<T, C, T, T, T, const AttentionOptions&>(mla_attention));
static_assert(takes<T, K, K, T, const SparseMlaOptions&>(sparse_mla_attention));
static_assert(takes<Parts, Parts, T, T>(merge_attention));
static_assert(takes<T, T, C, C, T>(write_kv));
static_assert(takes<T, T, C, T>(write_mla));
static_assert(takes<C, T, T>(read_cache));
static_assert(takes<T, T, T, T, const RopeOptions&>(rope));
static_assert(takes<T, T>(hadamard));
static_assert(takes<T, T, const Compressor&, T, K, const CompressOptions&>(compress_kv));
static_assert(takes<T, T, K, T, const IndexOptions&>(index_topk));
static_assert(takes<const Projection&, const Projection&>(pack_projection));
static_assert(takes<T, W, T, T, C, T, T, const MlaPreprocessOptions&>(mla_preprocess));
static_assert(takes<T, W, T>(mla_project_values));
static_assert(takes<C, T, W, T, T>(mla_expand));
static_assert(takes<T, T, T, const UnpadOptions&>(unpad));
static_assert(takes<T, T, T>(repad));
static_assert(takes<T, T, T>(last_tokens));
static_assert(takes<T, T, T, T, T, T>(la_preprocess));

static_assert(std::is_same_v<decltype(devices), std::vector<DeviceInfo>()>);
static_assert(std::is_same_v<decltype(name_of), const char*(DType)> && size_of(DType::kBFloat16) == 2);
static_assert(std::is_same_v<decltype(&Executor::threads), int (Executor::*)() const>);
static_assert(std::is_same_v<decltype(&Executor::run), void (Executor::*)(int, const std::function<void(int)>&)>);
static_assert(std::is_base_of_v<std::invalid_argument, ArgumentError>);
static_assert(std::is_base_of_v<std::runtime_error, DeviceError>);
static_assert(requires(const ArgumentError& error) { error.operator_name() + error.argument() + error.problem(); });
static_assert(std::is_constructible_v<Tensor, void*, DType, Tensor::Extents, Device>);
static_assert(std::is_constructible_v<Tensor, const void*, DType, Tensor::Extents>);
static_assert(requires(T tensor) { tensor.strided({1}).size(0) + tensor.elements(); });
static_assert(std::is_convertible_v<Tensor, Cache> && std::is_convertible_v<Tensor, Projection>);
static_assert(Tensor::kMaxRank >= 6 && kMaxRowWidth >= 4096 && kMaxMergeParts >= 64);

template <class... Enumerators>
constexpr bool count_from_zero(Enumerators... enumerators) {
  int next = 0;
  return ((static_cast<int>(enumerators) == next++) && ...);
}

static_assert(count_from_zero(DType::kNone, DType::kBool, DType::kInt8, DType::kUInt8, DType::kInt16, DType::kUInt16,
                              DType::kInt32, DType::kUInt32, DType::kInt64, DType::kUInt64, DType::kFloat8E4M3,
                              DType::kFloat8E5M2, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64));
static_assert(count_from_zero(DeviceType::kCpu, DeviceType::kCuda));
static_assert(count_from_zero(Stage::kRun, Stage::kDescribe, Stage::kPlan));
static_assert(count_from_zero(Layout::kBSND, Layout::kBNSD, Layout::kNZ));
static_assert(count_from_zero(Format::kPlain, Format::kFp8V32, Format::kFp8V4, Format::kFp8Indexer, Format::kQ8_0,
                              Format::kQ4_0, Format::kFp8V41, Format::kFp8V41Split, Format::kFp4V41,
                              Format::kFp4V41Split, Format::kMxfp4Indexer));
static_assert(count_from_zero(MaskRows::kToken, MaskRows::kRequest, MaskRows::kPosition));
static_assert(count_from_zero(IndexMode::kLogical, IndexMode::kPhysical));
static_assert(count_from_zero(Pairing::kAdjacent, Pairing::kHalves));
static_assert(count_from_zero(WeightLayout::kPlain, WeightLayout::kNZ, WeightLayout::kTiled));

template <class... Fields>
std::vector<const void*> addresses(const Fields&... fields) {
  return {&fields...};
}

template <class Struct>
void expect_order(std::vector<const void*> (*fields_of)(const Struct&)) {
  const Struct instance{};
  const std::vector<const void*> fields = fields_of(instance);
  EXPECT_TRUE(std::is_sorted(fields.begin(), fields.end(), std::less<>())) << typeid(Struct).name();
}

// Designated initialisers must follow it.
TEST(PublicSurface, KeepsTheOrderOfFields) {
  expect_order<Device>([](auto& s) { return addresses(s.type, s.index); });
  expect_order<Tensor>(
      [](auto& s) { return addresses(s.data, s.dtype, s.device, s.read_only, s.rank, s.shape, s.strides); });
  expect_order<Context>([](auto& s) {
    return addresses(s.stage, s.stream, s.executor, s.threads, s.workspace, s.allocate, s.kernel_set, s.check_values);
  });
  expect_order<CallInfo>([](auto& s) { return addresses(s.kernel, s.workspace_bytes, s.plan_size); });
  expect_order<DeviceInfo>([](auto& s) { return addresses(s.device, s.name, s.kernel_sets); });
  expect_order<Cache>([](auto& s) { return addresses(s.data, s.layout, s.format, s.scale, s.offset, s.rope); });
  expect_order<Window>([](auto& s) { return addresses(s.left, s.right); });
  expect_order<KeyLengths>([](auto& s) { return addresses(s.cu_seqlens_kv, s.kv_lens); });
  expect_order<AttentionOptions>([](auto& s) {
    return addresses(s.cu_seqlens_q, s.q_lens, s.q_positions, s.kv_starts, s.q_rope, s.scale, s.causal, s.window,
                     s.softcap, s.request_scale, s.q_scale, s.out_scale, s.alibi_slopes, s.mask, s.mask_rows,
                     s.slot_bias, s.sinks, s.lse, s.plan, s.batch_invariant);
  });
  expect_order<KeyStream>([](auto& s) {
    return addresses(s.cache, s.page_table, s.kv_lens, s.cu_seqlens_kv, s.indices, s.index_lens, s.index_mode, s.causal,
                     s.window, s.ratio, s.residual, s.q_positions);
  });
  expect_order<SparseMlaOptions>([](auto& s) {
    return addresses(s.cu_seqlens_q, s.q_lens, s.q_rope, s.scale, s.sinks, s.lse, s.lse_counts_sink, s.max_scores,
                     s.plan, s.batch_invariant);
  });
  expect_order<RopeOptions>([](auto& s) { return addresses(s.positions, s.pairing, s.leading, s.inverse); });
  expect_order<Compressor>([](auto& s) {
    return addresses(s.position_bias, s.gain, s.cos, s.sin, s.epsilon, s.hadamard, s.pairing, s.leading);
  });
  expect_order<CompressOptions>(
      [](auto& s) { return addresses(s.cu_seqlens_q, s.q_lens, s.state_slots, s.state_table, s.latents); });
  expect_order<IndexOptions>([](auto& s) {
    return addresses(s.cu_seqlens_q, s.q_lens, s.scores, s.slots_in, s.block_size, s.newest_blocks, s.rows);
  });
  expect_order<Projection>([](auto& s) { return addresses(s.weight, s.layout, s.scale, s.bias); });
  expect_order<MlaWeights>([](auto& s) {
    return addresses(s.kv_down, s.q_down, s.q_up, s.k_up, s.v_up, s.input_norm, s.input_norm_bias, s.q_norm,
                     s.q_norm_bias, s.kv_norm, s.input_epsilon, s.latent_epsilon, s.hidden_scale, s.hidden_offset,
                     s.q_latent_scale, s.q_latent_offset, s.pairing);
  });
  expect_order<MlaPreprocessOptions>([](auto& s) { return addresses(s.out_rope, s.out_scale, s.q_latent); });
  expect_order<UnpadOptions>([](auto& s) { return addresses(s.cu_seqlens, s.padding_offsets); });
}

}  // namespace
}  // namespace attnkit
