// Moving rows between plain tensors and caches.
#pragma once

#include "attnkit/cache_rows.h"
#include "core/backend.h"
#include "core/cache_format.h"

namespace attnkit {

// Rows as a caller holds them: one or two tensors [token, head, channel] laid end to end.
struct PlainRows {
  View first;
  View second;
  int first_width = 0;

  ATTNKIT_INLINE DType dtype(int c) const { return c < first_width ? first.dtype : second.dtype; }
  ATTNKIT_INLINE const char* at(int token, int head, int c) const {
    return c < first_width ? first.at(token, head, c) : second.at(token, head, c - first_width);
  }
  ATTNKIT_INLINE float load(int token, int head, int c) const { return load_float(at(token, head, c), dtype(c)); }
};

// The slot of each token and head. One that the cache lacks (CacheRows::slot) is skipped, or reads as zeros.
struct SlotList {
  View slots;  // [token, head]
  int tokens = 0;
  int heads = 0;
};

// A channel whose type is that of its part's codes is copied bit for bit. Any other is a float. A part that picks its
// own scales gets only floats.
struct CacheWriteProblem : SlotList {
  struct Target {
    PlainRows rows;
    CacheRows cache;
  };
  Target targets[2];  // with the same pages and page size
  int target_count = 1;
};

struct CacheReadProblem : SlotList {
  CacheRows cache;
  View out;  // [token, head, channel]: floats
};

CallInfo run(const CpuCall& call, const CacheWriteProblem& problem);
CallInfo run(const CudaCall& call, const CacheWriteProblem& problem);
CallInfo run(const CpuCall& call, const CacheReadProblem& problem);
CallInfo run(const CudaCall& call, const CacheReadProblem& problem);

}  // namespace attnkit
