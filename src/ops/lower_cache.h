#pragma once

#include "attnkit/cache.h"
#include "core/cache_format.h"
#include "ops/call.h"

namespace attnkit {

enum class Access : uint8_t { kRead, kWrite };

struct CacheUse {
  bool ragged = false;  // the cache is [rows, G, D], and becomes a single page
  int heads = 0;        // if not 0, this many KV heads address the cache separately, so it may hold just one
};

// Checks a cache and turns its layout and format into strides.
CacheRows lower_cache(Call& call, Name name, const Cache& cache, Access access, const CacheUse& use = {});

}  // namespace attnkit
