// The operators of attnkit/padding.h, as back ends see them.
#pragma once

#include "core/backend.h"
#include "core/view.h"

namespace attnkit {

// A token's elements, as runs of bytes that are adjacent in both the source and the result.
struct RowRuns {
  static constexpr int kMaxAxes = Tensor::kMaxRank - 1;

  struct Offsets {
    int64_t from = 0;
    int64_t to = 0;
  };

  int64_t bytes = 0;  // in a run
  int64_t count = 1;
  int axes = 0;  // those that are left outside a run, innermost first
  int64_t extents[kMaxAxes] = {};
  Offsets strides[kMaxAxes] = {};

  ATTNKIT_INLINE Offsets offsets(int64_t run) const {
    Offsets sum;
    for (int axis = 0; axis < axes; run /= extents[axis++]) {
      sum.from += run % extents[axis] * strides[axis].from;
      sum.to += run % extents[axis] * strides[axis].to;
    }
    return sum;
  }
};

// Every row of the result is a copy of one row of the source, or zeros.
struct PaddingProblem {
  enum class Kind : uint8_t { kUnpad, kRepad, kLastTokens };

  struct Move {
    const char* from;  // null for zeros
    char* to;
    int64_t padding_offset = 0;
  };

  Kind kind = Kind::kUnpad;
  int sequences = 0;
  int max_length = 0;
  int packed_rows = 0;
  View lens;
  View source, out;  // [sequence, place] if padded, else [row]
  RowRuns runs;
  View cu_seqlens, padding_offsets;

  ATTNKIT_INLINE int length(int sequence) const { return lens.clamped(0, max_length, sequence); }
  ATTNKIT_INLINE int64_t moved_rows() const {
    if (runs.count == 0 && !padding_offsets) return 0;
    if (kind == Kind::kUnpad) return packed_rows;
    return kind == Kind::kRepad ? int64_t{sequences} * max_length : sequences;
  }

  // `starts` holds the running total of length(), from 0.
  ATTNKIT_INLINE Move move(const int64_t* starts, int64_t row) const {
    if (kind == Kind::kUnpad) {
      if (row >= starts[sequences]) return {nullptr, out.at(row)};
      int sequence = 0;
      for (int end = sequences; end - sequence > 1;) {
        const int middle = sequence + (end - sequence) / 2;
        if (starts[middle] <= row) {
          sequence = middle;
        } else {
          end = middle;
        }
      }
      return {source.at(sequence, row - starts[sequence]), out.at(row),
              int64_t{sequence} * max_length - starts[sequence]};
    }
    const bool last = kind == Kind::kLastTokens;
    const int64_t sequence = last ? row : row / max_length;
    const int64_t place = last ? 0 : row - sequence * max_length;
    const int64_t from = last ? starts[sequence + 1] - 1 : starts[sequence] + place;
    const bool present = from >= starts[sequence] && from < starts[sequence + 1] && from < packed_rows;
    return {present ? source.at(from) : nullptr, out.at(sequence, place)};
  }
};

struct LaPreprocessProblem {
  struct Part {
    View source, out;  // [batch, token, head, channel]
    int batch = 0;
    int tokens = 0;
    int padded_tokens = 0;
    int heads = 0;
    int width = 0;
  };

  Part parts[3];
};

CallInfo run(const CpuCall& call, const PaddingProblem& problem);
CallInfo run(const CudaCall& call, const PaddingProblem& problem);
CallInfo run(const CpuCall& call, const LaPreprocessProblem& problem);
CallInfo run(const CudaCall& call, const LaPreprocessProblem& problem);

}  // namespace attnkit
