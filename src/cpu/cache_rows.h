// One row of any cache, to and from floats.
#pragma once

#include "core/cache_format.h"

namespace attnkit::cpu {

// Quantises the cache.width() floats of `row` and stores them, with their scales if the format has its own.
void store_row(const CacheRows& cache, Slot slot, int head, const float* row);

// The same for one part of a row.
void store_part(const RowPart& part, Slot slot, int head, const float* row);

}  // namespace attnkit::cpu
