#pragma once

#include "attnkit/cache.h"
#include "core/cache_format.h"
#include "ops/call.h"

namespace attnkit {

struct CacheUse {
  bool ragged = false;  // the cache is [rows, G, D], and becomes a single page
  int heads = 0;        // if not 0, this many KV heads address the cache separately, so it may hold just one
};

// Checks a cache and turns its layout and format into strides.
CacheRows lower_cache(const Call& call, const Cache& cache, const CacheUse& use = {});

// Keys and values must have the same pages, slots and heads.
void check_same_slots(const Argument& given, const CacheRows& rows, const Argument& other, const CacheRows& other_rows);

// `slots` is [token, head]. A negative one is allowed.
void check_slot_values(Call& call, const Tensor& slots, int tokens, int heads, const CacheRows& cache);

}  // namespace attnkit
