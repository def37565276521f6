// The keys that any of some queries sees, where those may have holes between them. Only these are loaded, and they are
// counted off in order, so that tiles and segments are full and a hidden row is never read.
#pragma once

#include "cpu/attention/mask_summary.h"

namespace attnkit::cpu {

class SeenKeys {
 public:
  static constexpr int kMostTokens = 64;

  ATTNKIT_INLINE SeenKeys() {}  // NOLINT(modernize-use-equals-default)

  // For the request's tokens `which`. All of `kv_heads` must see the same keys.
  void set(const Stream& stream, const MaskSummary& summary, int request, const TokenSpan& tokens, Range which,
           Range kv_heads);

  int count() const { return count_; }

  // Writes the positions of the keys with the given ranks, which must not be below those of the last call. Returns
  // whether every query sees them all, with no term to add.
  bool take(Range ranks, int* positions);

  // Whether they are the same keys as another's.
  bool matches(const SeenKeys& other) const;

 private:
  struct Query {
    Range keys;
    SummaryRow first_head;
  };

  KeyWord word(int index) const;

  union {
    Query queries_[kMostTokens];  // left to set(), which most calls never need
  };
  int query_count_;
  int planes_;
  int64_t plane_pitch_;
  Range words_;
  int count_;
  int next_word_;  // where take() goes on, and the rank of that word's first key
  int next_rank_;
};

}  // namespace attnkit::cpu
