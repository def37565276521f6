#pragma once

#include "attnkit/rope.h"
#include "core/backend.h"
#include "core/view.h"

namespace attnkit {

constexpr int kMaxHadamardWidth = 1024;

struct RowIndex {
  int batch = 0;
  int token = 0;
  int head = 0;
};

// Each row of x becomes the same row of out.
struct RowMap {
  View x;    // [batch, token, head, channel]
  View out;  // likewise
  int tokens = 1;
  int heads = 1;
  int width = 0;
  int count = 0;  // of rows

  ATTNKIT_INLINE bool in_place() const { return x.data == out.data; }
  ATTNKIT_INLINE RowIndex index(int row) const { return {row / heads / tokens, row / heads % tokens, row % heads}; }
};

struct RopeProblem {
  RowMap rows;
  View cos;  // [batch, token, table row, pair]
  View sin;
  View positions;  // [batch, token]
  int table_rows = 1;
  int pairs = 0;
  int first = 0;  // rotary channel
  Pairing pairing = Pairing::kAdjacent;
  float sin_sign = 1;

  ATTNKIT_INLINE int table_row(RowIndex at) const {
    return positions ? positions.clamped(0, table_rows - 1, at.batch, at.token) : 0;
  }
};

struct HadamardProblem {
  RowMap rows;
};

CallInfo run(const CpuCall& call, const RopeProblem& problem);
CallInfo run(const CudaCall& call, const RopeProblem& problem);
CallInfo run(const CpuCall& call, const HadamardProblem& problem);
CallInfo run(const CudaCall& call, const HadamardProblem& problem);

}  // namespace attnkit
