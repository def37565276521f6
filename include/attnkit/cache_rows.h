// Writing rows into a cache, and reading them back. Slot s is slot s % P of page s / P. Slots are int32 or int64:
// [T], or [T, G] if each KV head has slots of its own, in a cache of one head or of G. Plain rows are [T, G, D], or
// [T, D] for one head, with up to kMaxRowWidth channels.
//
// A writer skips negative slots and changes no other byte. What a slot holds after one call names it twice is
// unspecified. Rows of the cache's own type are copied bit for bit, int8 and float8 codes included. Other rows are
// float32, float16 or bfloat16, and become x / scale - offset, rounded to nearest even and saturated to the codes'
// range. Per-token scales and those of the packed formats are chosen by the writer, so those caches take only floats.
#pragma once

#include "attnkit/cache.h"
#include "attnkit/context.h"

namespace attnkit {

constexpr int kMaxRowWidth = 4096;

/// Stores token t of k and v at slots[t]. `v` and `v_cache` may both be left out.
CallInfo write_kv(const Tensor& k, const Tensor& v, const Cache& k_cache, const Cache& v_cache, const Tensor& slots,
                  const Context& context = {});

/// Stores the channels of `latent`, then those of `rope`, as one row. `rope` may be left out if `latent` holds it all,
/// and the cache may divide the row elsewhere or not at all.
CallInfo write_mla(const Tensor& latent, const Tensor& rope, const Cache& cache, const Tensor& slots,
                   const Context& context = {});

/// Decodes the rows at `slots` into `out`, which is float32, float16 or bfloat16. A negative slot gives zeros.
CallInfo read_cache(const Cache& cache, const Tensor& slots, const Tensor& out, const Context& context = {});

}  // namespace attnkit
