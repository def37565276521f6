// An engine's attention loop in small: two requests share one paged cache, and each step adds a token to both.
#include <attnkit/attention.h>
#include <attnkit/cache_rows.h>
#include <attnkit/error.h>

#include <array>
#include <cmath>
#include <iostream>
#include <vector>

using attnkit::DType;
using attnkit::Tensor;

constexpr int kRequests = 2, kHeads = 8, kKvHeads = 2, kWidth = 64;
constexpr int kPages = 6, kPageSize = 16, kSteps = 40;

int main() try {
  // attnkit owns no memory: a Tensor is a view. Rows are float32 here, and the cache holds them as int8.
  std::vector<int8_t> k_codes(kPages * kPageSize * kKvHeads * kWidth), v_codes(k_codes.size());
  std::vector<float> k_scales(kPages * kPageSize * kKvHeads), v_scales(k_scales.size());
  attnkit::Cache k_cache(Tensor(k_codes.data(), DType::kInt8, {kPages, kPageSize, kKvHeads, kWidth}));
  attnkit::Cache v_cache(Tensor(v_codes.data(), DType::kInt8, {kPages, kPageSize, kKvHeads, kWidth}));
  k_cache.scale = Tensor(k_scales.data(), DType::kFloat32, {kPages, kPageSize, kKvHeads});
  v_cache.scale = Tensor(v_scales.data(), DType::kFloat32, {kPages, kPageSize, kKvHeads});

  const int32_t pages[kRequests][3] = {{4, 0, 3}, {1, 5, 2}};
  std::array<int32_t, kRequests> lengths{}, slots{};
  std::vector<float> q(kRequests * kHeads * kWidth), out(q.size());
  std::vector<float> k(kRequests * kKvHeads * kWidth), v(k.size());

  const auto attend = [&](const attnkit::Context& context) {
    return attnkit::paged_attention(Tensor(q.data(), DType::kFloat32, {kRequests, kHeads, kWidth}), k_cache, v_cache,
                                    Tensor(pages, DType::kInt32, {kRequests, 3}),
                                    Tensor(lengths.data(), DType::kInt32, {kRequests}),
                                    Tensor(out.data(), DType::kFloat32, {kRequests, kHeads, kWidth}), {}, context);
  };

  // The workspace depends on shapes alone. With it, the loop allocates nothing.
  const attnkit::CallInfo info = attend({.stage = attnkit::Stage::kDescribe});
  std::vector<uint8_t> workspace(info.workspace_bytes);
  const attnkit::Context context{.workspace = Tensor(workspace.data(), DType::kUInt8, {std::ssize(workspace)})};

  for (int step = 0; step < kSteps; ++step) {
    // A model's projections go here. With equal keys, attention gives the mean of the values.
    q.assign(q.size(), 1);
    k.assign(k.size(), 0.5F);
    v.assign(v.size(), static_cast<float>(step));
    for (int request = 0; request < kRequests; ++request) {
      slots[request] = pages[request][step / kPageSize] * kPageSize + step % kPageSize;
      lengths[request] = step + 1;
    }
    attnkit::write_kv(Tensor(k.data(), DType::kFloat32, {kRequests, kKvHeads, kWidth}),
                      Tensor(v.data(), DType::kFloat32, {kRequests, kKvHeads, kWidth}), k_cache, v_cache,
                      Tensor(slots.data(), DType::kInt32, {kRequests}), context);
    attend(context);
  }

  const float mean = (kSteps - 1) / 2.F;
  std::cout << info.kernel << " gave " << out.back() << ", and the mean of the values is " << mean << "\n";
  return std::abs(out.back() - mean) < 1e-3F ? 0 : 1;
} catch (const attnkit::ArgumentError& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
