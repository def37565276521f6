// Caches in every layout and format: how to draw one, and what its bytes mean according to docs/caches.md.
#pragma once

#include <attnkit/cache.h>

#include "draw.h"

namespace attnkit::fuzz {

struct CacheShape {
  int pages = 0;
  int page_size = 0;
  int heads = 1;
  int width = 0;
  bool ragged = false;
  int served_heads = 0;  // if a cache of one head serves several
};

struct CacheKind {
  DType floats = DType::kNone;  // of what is not quantised
  DType codes = DType::kNone;   // any if left out
  int rope = -1;                // channels stored apart; any number if negative
  bool may_pack = true;
  bool may_scale_channels = true;
  bool one_part = false;
  bool written = false;
};

// Often the width of a packed format.
int draw_width(Draw& draw, int most);
Cache draw_cache(Draw& draw, const CacheShape& shape, const CacheKind& kind);
// Distinct slots, some of them negative: one for each place in `shape`.
Tensor draw_slots(Draw& draw, const Index& shape, const CacheShape& cache);

// Where a packed format keeps its groups of codes and their scales.
struct Packing {
  enum Scales : uint8_t { kAfterCodes, kAfterPage, kBeforeGroup };
  int channels;  // of codes; 0 for any whole groups
  int group;
  int code_bits;
  DType scale_type;  // kUInt8 for an exponent
  Scales scales;
  int rope = 0;
  int spare_bytes = 0;

  bool float4() const { return code_bits == 4 && scales != kBeforeGroup; }
  int64_t row_bytes(int64_t codes) const {
    return codes * code_bits / 8 + codes / group * size_of(scale_type) + 2 * rope + spare_bytes;
  }
};

// The 32 numbers as they read after a round trip through Format::kQ8_0.
Row through_q8_0(std::span<const Real> block);

class CacheModel {
 public:
  explicit CacheModel(const Cache& cache, bool ragged = false);

  int64_t page_size() const { return page_size_; }
  int64_t slots() const { return pages_ * page_size_; }
  int64_t heads() const { return heads_; }
  int64_t width() const { return code_width_ + rope_width_; }
  bool quantised() const { return size_of(cache_.data.dtype) == 1; }

  Row read(int64_t slot, int64_t head) const;

  struct Written {
    int64_t slot = 0;
    int64_t head = 0;
    Row row;
    int64_t codes_begin = 0;  // these channels are codes already
    int64_t codes_end = 0;
  };
  // All the rows of one call. A quotient may be off by `code_error` before it is rounded to a code.
  void expect(const std::vector<Written>& rows, double code_error = 0) const;

  // Gives a packed cache's scales and rotary channels values of a sensible size.
  void fill_packed(Draw& draw) const;

 private:
  bool packed() const { return cache_.format != Format::kPlain; }
  bool writer_scales() const { return packed() || (cache_.scale && cache_.scale.rank == 3); }
  bool ggml() const { return packed() && packing_.scales == Packing::kBeforeGroup; }
  int64_t group_width() const { return packed() ? packing_.group : code_width_; }
  Element in_layout(const Tensor& tensor, int64_t slot, int64_t head, int64_t c) const;
  Element in_page(int64_t slot, int64_t head, int64_t bytes, DType type) const;
  int64_t body_bytes() const;
  Element channel(int64_t slot, int64_t head, int64_t c) const;
  double code(int64_t slot, int64_t head, int64_t c) const;
  Element stored_scale(int64_t slot, int64_t head, int64_t c) const;
  double scale(int64_t slot, int64_t head, int64_t c) const;
  double offset(int64_t head, int64_t c) const;
  double expect_scale(const Written& written, int64_t first) const;
  void expect_float4_group(const Written& written, int64_t first) const;
  void expect_block(const Written& written, int64_t first) const;

  Cache cache_;
  Packing packing_{};
  int64_t pages_ = 0, page_size_ = 0, heads_ = 0, code_width_ = 0, rope_width_ = 0;
};

}  // namespace attnkit::fuzz
