#include "cpu/attention/seen_keys.h"

#include <bit>

namespace attnkit::cpu {

void SeenKeys::set(const Stream& stream, const MaskSummary& summary, int request, const TokenSpan& tokens, Range which,
                   Range kv_heads) {
  const KeySpan span = stream.span(request, kv_heads.begin);
  query_count_ = which.size();
  planes_ = summary.has_planes() ? kv_heads.size() : 1;
  plane_pitch_ = summary.row_size();
  Range all;
  for (int i = 0; i < query_count_; ++i) {
    const SummaryRow row = summary.row(request, tokens.first + which.begin + i, kv_heads.begin);
    const Range visible = stream.select(span, tokens, which.begin + i).visible;
    queries_[i] = {row ? intersect(visible, row.header().extent) : visible, row};
    all = hull(all, queries_[i].keys);
  }
  words_ = {all.begin / kWordKeys, ceil_div(all.end, kWordKeys)};
  next_word_ = words_.begin;
  next_rank_ = count_ = 0;
  for (int index = words_.begin; index < words_.end; ++index) count_ += std::popcount(word(index).visible);
}

KeyWord SeenKeys::word(int index) const {
  KeyWord all{0, ~uint64_t{0}};
  for (int i = 0; i < query_count_; ++i) {
    const auto& [keys, row] = queries_[i];
    const uint64_t in_range = bits_of(keys, index * kWordKeys);
    all.visible |= row && in_range != 0 ? row.word(index).visible & in_range : in_range;
    all.plain &= in_range;
    for (int plane = 0; row && all.plain != 0 && plane < planes_; ++plane) {
      all.plain &= row.later(plane * plane_pitch_).word(index).plain;
    }
  }
  return all;
}

bool SeenKeys::take(Range ranks, int* positions) {
  uint64_t with_terms = 0;
  for (; next_rank_ < ranks.end; ++next_word_) {
    const KeyWord keys = word(next_word_);
    int rank = next_rank_;
    const int end = rank + std::popcount(keys.visible);
    for (uint64_t rest = end > ranks.begin ? keys.visible : 0; rest != 0 && rank < ranks.end;
         rest &= rest - 1, ++rank) {
      if (rank < ranks.begin) continue;
      *positions++ = next_word_ * kWordKeys + std::countr_zero(rest);
      with_terms |= rest & -rest & ~keys.plain;
    }
    if (end > ranks.end) break;
    next_rank_ = end;
  }
  return with_terms == 0;
}

bool SeenKeys::matches(const SeenKeys& other) const {
  bool same = words_ == other.words_;
  for (int index = words_.begin; same && index < words_.end; ++index)
    same = word(index).visible == other.word(index).visible;
  return same;
}

}  // namespace attnkit::cpu
