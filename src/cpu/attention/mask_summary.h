// A mask as two bits for each key: whether it is visible, and whether its term is 0. A call makes this once for all
// heads, or takes it from a plan, and then need not look at the mask again wherever it shows or hides a whole tile.
#pragma once

#include "core/attention_problem.h"
#include "cpu/runtime/dispatch.h"

namespace attnkit::cpu {

constexpr int kWordKeys = 64;

struct KeyWord {
  uint64_t visible = 0;  // to some head
  uint64_t plain = 0;    // to every head, with a term of 0
};

// Of the kWordKeys keys from `first` on, those in a range.
ATTNKIT_INLINE uint64_t bits_of(Range keys, int first) {
  const auto below = [](int n) { return n >= kWordKeys ? ~uint64_t{0} : (uint64_t{1} << max_of(n, 0)) - 1; };
  return below(keys.end - first) & ~below(keys.begin - first);
}

// One row of a mask, for the query heads of a KV head. A plan is aligned only to 4 bytes, so words are copied.
class SummaryRow {
 public:
  struct Header {
    Range scanned;
    Range extent;  // from its first visible key to its last; only the words that hold these are set
  };
  static constexpr int kHeaderSize = sizeof(Header) / sizeof(int32_t);
  static constexpr int kWordSize = sizeof(KeyWord) / sizeof(int32_t);

  ATTNKIT_INLINE explicit SummaryRow(int32_t* data = nullptr) : data_(data) {}
  ATTNKIT_INLINE explicit operator bool() const { return data_ != nullptr; }

  ATTNKIT_INLINE SummaryRow later(int64_t elements) const { return SummaryRow(data_ + elements); }
  ATTNKIT_INLINE Header& header() const { return *reinterpret_cast<Header*>(data_); }
  ATTNKIT_INLINE KeyWord word(int index) const {
    KeyWord word;
    memcpy(&word, place(index), sizeof word);
    return word;
  }
  ATTNKIT_INLINE void set(int index, KeyWord word) const { memcpy(place(index), &word, sizeof word); }

 private:
  ATTNKIT_INLINE void* place(int index) const { return data_ + kHeaderSize + int64_t{index} * kWordSize; }

  int32_t* data_;
};

// All the rows of one stream's mask. There is one for each token, or for each request if its tokens share one.
class MaskSummary {
 public:
  MaskSummary() = default;
  MaskSummary(const AttentionProblem& problem, int stream);

  // In int32 elements; 0 if the stream needs no summary.
  int64_t size() const { return rows_ * planes_ * row_size_; }
  void place(int32_t* memory) { data_ = memory; }

  void make(const CpuCall& call) const;
  // Whether a summary that was made earlier is sound, covers this call's ranges, and agrees with the mask for each
  // request's last token, or with check_values for all. `spare` has room for a row.
  bool fits(const CpuCall& call, int32_t* spare) const;
  uint64_t checksum() const;

  int64_t row_size() const { return row_size_; }
  bool has_planes() const { return planes_ > 1; }
  SummaryRow row(int request, int token, int kv_head) const;

 private:
  // Calls visit(request, tokens, i, plane) for the token i that stands for each row from `begin` to `end`.
  template <class Visit>
  void for_rows(int64_t begin, int64_t end, const Visit& visit) const;
  Range needed(int request, const TokenSpan& tokens, int i, int plane) const;
  void summarise(KernelSet set, int request, const TokenSpan& tokens, int i, int plane, SummaryRow to) const;

  const AttentionProblem* problem_ = nullptr;
  const Stream* stream_ = nullptr;
  int32_t* data_ = nullptr;
  int64_t rows_ = 0;
  int64_t row_size_ = 0;
  int planes_ = 1;
  int keys_ = 0;
  bool by_token_ = false;
};

// Summarises `keys` of some planes of a row of the mask. `terms` is of plane 0.
template <KernelSet>
void summarise_row(const Mask& mask, const char* terms, Range planes, Range keys, SummaryRow to);

}  // namespace attnkit::cpu
