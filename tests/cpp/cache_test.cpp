#include <attnkit/cache_rows.h>

#include <cmath>

#include "support.h"

namespace attnkit::test {
namespace {

constexpr int kPages = 3, kPageSize = 5, kTokens = 4;

// Writes rows, one of them to the last slot and one to none, and reads them back to within |x| * relative + absolute.
void expect_round_trip(const Cache& cache, int heads, int width, double relative, double absolute,
                       const Context& context) {
  const Array slots = Array::ints({kPages * kPageSize - 1, 0, -1, 6});
  const Array rows = Array::random(DType::kBFloat16, {kTokens, heads, width});
  const Array out(DType::kFloat32, {kTokens, heads, width});
  write_kv(rows, {}, cache, {}, slots, context);
  read_cache(cache, slots, out, context);
  for (int64_t i = 0; i < out.elements(); ++i) {
    const double expected = slots.get(i / heads / width) < 0 ? 0 : rows.get(i);
    ASSERT_NEAR(out.get(i), expected, std::abs(expected) * relative + absolute) << "element " << i;
  }
}

ATTNKIT_ON_EVERY_KERNEL_SET(Caches);

TEST_P(Caches, FloatsComeBackExactlyAndOtherSlotsStay) {
  for (const DType type : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    const Array data(type, {kPages, kPageSize, 2, 37});
    expect_round_trip(data, 2, 37, 0, 0, context());
    int written = 0;
    for (int64_t i = 0; i < data.elements(); ++i) written += !std::isnan(data.get(i));
    EXPECT_EQ(written, (kTokens - 1) * 2 * 37) << name_of(type);
  }
}

TEST_P(Caches, CodesComeBackWithinHalfAStep) {
  const Array scales(DType::kFloat32, {kPages, kPageSize, 2});
  const Array int8(DType::kInt8, {kPages, 2, kPageSize, 37}), fp8(DType::kFloat8E4M3, {kPages, 2, 3, kPageSize, 16});
  Cache cache(int8);
  cache.scale = scales;
  cache.layout = Layout::kBNSD;
  expect_round_trip(cache, 2, 37, 0, 1. / 127, context());
  cache.data = fp8;
  cache.layout = Layout::kNZ;
  expect_round_trip(cache, 2, 48, 0x1p-4, 0, context());
}

TEST_P(Caches, PackedRowsComeBackWithinHalfAStep) {
  for (const auto& [format, width, bytes] :
       {std::tuple{Format::kFp8V32, 576, 656}, {Format::kFp8V4, 512, 584}, {Format::kFp8Indexer, 128, 132}}) {
    const Array data(DType::kUInt8, {kPages, kPageSize, 1, bytes});
    Cache cache(data);
    cache.format = format;
    expect_round_trip(cache, 1, width, 0x1p-4, 0, context());
  }
}

}  // namespace
}  // namespace attnkit::test
