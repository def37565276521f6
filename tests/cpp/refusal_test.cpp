// Overlapping views, numbers that no enum holds, and a heap that has run out.
#include <attnkit/attnkit.h>

#include <random>
#include <set>
#include <thread>

#include "support.h"

namespace attnkit::test {
namespace {

template <class Call>
std::string refused_argument(const Call& call) {
  try {
    call();
  } catch (const ArgumentError& error) {
    return error.argument();
  }
  return "nothing";
}

std::set<const char*> bytes_of(const Tensor& view) {
  std::set<const char*> bytes;
  const int size = size_of(view.dtype);
  for (int64_t i = 0; i < view.elements() * size; ++i) {
    const int64_t row = i / size / view.shape[1], column = i / size % view.shape[1];
    bytes.insert(static_cast<char*>(view.data) + (row * view.strides[0] + column * view.strides[1]) * size + i % size);
  }
  return bytes;
}

TEST(Overlap, IsRefusedExactlyIfTwoViewsShareAByte) {
  const Array pool = Array::random(DType::kFloat16, {1024});
  std::mt19937 generator;
  const auto below = [&](int count) { return static_cast<int>(generator() % count); };
  const auto view = [&] {
    const DType type = below(2) ? DType::kFloat32 : DType::kFloat16;
    const int step = 1 + below(3), pitch = 4 * step + below(9);
    return Tensor(static_cast<char*>(pool.data) + 1024 + size_of(type) * below(40), type, {3, 4})
        .strided({below(2) ? pitch : -pitch, below(2) ? step : -step});
  };
  int refusals = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const Tensor x = view(), out = view();
    if (x.data == out.data && x.dtype == out.dtype && x.strides == out.strides) continue;
    std::set<const char*> all = bytes_of(x);
    const size_t apart = all.size() + bytes_of(out).size();
    all.merge(bytes_of(out));
    ASSERT_EQ(refused_argument([&] { hadamard(x, out); }), all.size() < apart ? "out" : "nothing") << trial;
    refusals += all.size() < apart;
  }
  EXPECT_GT(refusals, 200);
  EXPECT_LT(refusals, 1800);
}

TEST(Overlap, InPlaceExcusesNoOtherInput) {
  const Array x = Array::random(DType::kFloat32, {2, 8}), sin = Array::random(DType::kFloat32, {2, 4});
  EXPECT_EQ(refused_argument([&] { rope(x, sin, sin, x); }), "nothing");
  EXPECT_EQ(refused_argument([&] { rope(x, Tensor(x.data, DType::kFloat32, {2, 4}), sin, x); }), "out");
}

TEST(Overlap, IsFoundInTheLastOfManyParts) {
  const Array part = Array::random(DType::kFloat32, {1, 1, 8}), lse = Array::random(DType::kFloat32, {1, 1});
  const Array out(DType::kFloat32, {1, 1, 8}), last = Array::random(DType::kFloat32, {1, 1, 8});
  std::vector<Tensor> outs(kMaxMergeParts, part), lses(kMaxMergeParts, lse);
  outs.back() = last;
  EXPECT_EQ(refused_argument([&] { merge_attention(outs, lses, out, {}, {.workspace = last}); }), "workspace");
}

TEST(BadCaches, AreNamed) {
  const Array slots = Array::ints({0}), out(DType::kFloat32, {1, 8}), scale = Array::random(DType::kFloat32, {2});
  const Array codes = Array::random(DType::kInt8, {1, 4, 1, 8});
  const auto refused = [&](const auto& spoil) {
    Cache cache(codes);
    spoil(cache);
    return refused_argument([&] { read_cache(cache, slots, out); });
  };
  EXPECT_EQ(refused([](Cache&) {}), "nothing");
  EXPECT_EQ(refused([](Cache& cache) { cache.layout = Layout{3}; }), "cache.layout");
  EXPECT_EQ(refused([](Cache& cache) { cache.format = Format{99}; }), "cache.format");
  const Tensor unaligned(static_cast<char*>(scale.data) + 1, DType::kFloat32, {});
  EXPECT_EQ(refused([&](Cache& cache) { cache.scale = unaligned; }), "cache.scale");
}

// On a new thread, which has no scratch memory left from an earlier call.
template <class Call>
void expect_out_of_memory(const Call& call, std::initializer_list<const Array*> written) {
  std::vector<std::string> before;
  for (const Array* array : written) before.push_back(array->bytes());
  bool raised = false;
  std::jthread([&] {
    refuse_allocations(true);
    try {
      call();
    } catch (const std::bad_alloc&) {
      raised = true;
    }
    refuse_allocations(false);
  }).join();
  EXPECT_TRUE(raised);
  for (size_t i = 0; i < before.size(); ++i) EXPECT_TRUE(written.begin()[i]->bytes() == before[i]) << i;
  call();
  for (size_t i = 0; i < before.size(); ++i) EXPECT_FALSE(written.begin()[i]->bytes() == before[i]) << i;
}

TEST(OutOfMemory, LeavesTheCompressorsCacheAndStateAsTheyWere) {
  constexpr DType kType = DType::kBFloat16;
  const Array values = Array::random(kType, {1, 5, 8}), lens = Array::ints({1}), residual = Array::ints({1});
  const Array bias = Array::random(kType, {4, 8}), gain = Array::random(kType, {8});
  const Array cache(kType, {1, 2, 1, 8}), state(kType, {1, 4, 16});
  const KeyStream stream{.cache = cache, .kv_lens = lens, .ratio = 4, .residual = residual};
  expect_out_of_memory([&] { compress_kv(values, values, {bias, gain}, state, stream); }, {&cache, &state});
}

TEST(OutOfMemory, LeavesTheLatentCacheAsItWas) {
  constexpr DType kType = DType::kBFloat16;
  const Array hidden = Array::random(kType, {1, 8}), matrix = Array::random(kType, {8, 8}), slots = Array::ints({1});
  const Array k_up = Array::random(kType, {1, 8, 8}), gain = Array::random(kType, {8});
  const Array cache(kType, {1, 2, 1, 8}), out(kType, {1, 1, 8});
  const MlaWeights weights{.kv_down = matrix, .q_up = matrix, .k_up = k_up, .kv_norm = gain};
  expect_out_of_memory([&] { mla_preprocess(hidden, weights, {}, {}, cache, slots, out); }, {&cache, &out});
}

}  // namespace
}  // namespace attnkit::test
