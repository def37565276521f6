// The matrix engines, for the processors and emulators on which the Python tests do not run.
#include <attnkit/mla_layer.h>

#include <random>

#include "fuzz/trial.h"
#include "support.h"

namespace attnkit::test {
namespace {

constexpr int kTokens = 37, kHeads = 2, kRows = 80;

ATTNKIT_ON_EVERY_KERNEL_SET(Engines);

// Every exact sum is 0, so a result is nothing but its roundings, and shows the order of its additions.
struct CancellingProjection {
  explicit CancellingProjection(int columns, WeightLayout layout = WeightLayout::kPlain)
      : latents(DType::kBFloat16, {kTokens, kHeads, columns}),
        weights(DType::kBFloat16, {kHeads, kRows, columns}),
        stored(DType::kBFloat16, {kHeads, kRows, columns}),
        gains(DType::kBFloat16, {columns}) {
    std::mt19937 generator(columns);
    for (const Array* array : {&latents, &weights}) {
      auto* bits = static_cast<uint16_t*>(array->data);
      for (int64_t row = 0; row < array->elements(); row += columns) {
        for (int c = 0; c < columns / 2; ++c) {
          bits[row + c] = (generator() & 0x87FF) | 0x3800;
          bits[row + columns / 2 + c] = bits[row + c] ^ (array == &weights ? 0x8000 : 0);
        }
      }
    }
    layer.kv_norm = gains;
    layer.v_up = stored;
    layer.v_up.layout = layout;
    pack_projection(weights, layer.v_up);
  }

  std::string run(int tokens, const Context& context) const {
    const Array out(DType::kBFloat16, {tokens, kHeads, kRows});
    mla_project_values(Tensor(latents.data, latents.dtype, {tokens, kHeads, latents.size(2)}), layer, out, context);
    return out.bytes();
  }

  Array latents, weights, stored, gains;
  MlaWeights layer;
};

TEST_P(Engines, ATokenHasTheSameBitsInAnyBatch) {
  for (const int columns : {76, 160, 512}) {
    const CancellingProjection plain(columns), tiled(columns, WeightLayout::kTiled);
    const std::string all = plain.run(kTokens, context());
    EXPECT_NE(all, std::string(all.size(), '\0')) << "the sums should round";
    for (const int tokens : {1, 3, 4, 17}) {
      SCOPED_TRACE(testing::Message() << tokens << " tokens of " << columns);
      EXPECT_TRUE(all.starts_with(plain.run(tokens, context())));
      EXPECT_TRUE(all.starts_with(tiled.run(tokens, context())));
    }
  }
}

#if defined(__x86_64__)
TEST_P(Engines, PutBackTheThreadsTileConfiguration) {
  if (GetParam() != "amx") GTEST_SKIP() << "only amx has tiles";
  using Configuration = std::array<uint8_t, 64>;
  Configuration own{1};
  own[16] = 32;  // bytes and rows of the first tile
  own[48] = 8;
  for (const Configuration& before : {own, Configuration{}}) {
    Configuration after;
    asm volatile("ldtilecfg %0" : : "m"(before) : "memory");
    CancellingProjection(512).run(kTokens, context());
    asm volatile("sttilecfg %0" : "=m"(after) : : "memory");
    EXPECT_EQ(after, before);
  }
}
#endif

// The other trials share their seeds among the sets.
TEST(EngineTrials, MatchTheReference) {
  constexpr int kTrials = 100;
  const std::string best = devices().front().kernel_sets.front();
  if (best != "amx" && best != "neon_mmla") GTEST_SKIP() << "this processor has no matrix instructions";
  fuzz::SerialExecutor executor;
  std::mt19937 generator;
  std::vector<uint8_t> bytes(300);
  for (const fuzz::Operator& op : fuzz::operators()) {
    const std::string_view name = op.name;
    if (!name.starts_with("mla_") && !name.ends_with("attention") && name != "index_topk") continue;
    for (int done = 0; done < kTrials;) {
      for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(generator());
      fuzz::Trial trial(bytes, executor, fuzz::Mistakes::kNone);
      if (trial.context().kernel_set != best) continue;
      try {
        op.fuzz(trial);
      } catch (const fuzz::Fault& fault) {
        ADD_FAILURE() << "trial " << done << ": " << name << " " << fault.what();
      }
      ++done;
    }
  }
}

}  // namespace
}  // namespace attnkit::test
