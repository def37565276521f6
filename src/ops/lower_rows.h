// Streams whose rows have one head, as the compressor writes them and the indexer reads them.
#pragma once

#include "ops/lower_selection.h"

namespace attnkit {

inline Stream lower_single_head(const Call& call, const KeyStream& given, const TokenAxes& axes) {
  call[given.page_table].rank(2, 2, "[requests, pages]");
  const Stream stream = lower_stream(call, given.cache, given, axes);
  if (stream.keys.heads != 1) call.fail(given.cache, "has ", stream.keys.heads, " KV heads, expected 1");
  return stream;
}

// Where a stream's rows are and how many, without what selects among them.
inline KeyStream rows_of(const KeyStream& given) {
  return {.cache = given.cache,
          .page_table = given.page_table,
          .kv_lens = given.kv_lens,
          .cu_seqlens_kv = given.cu_seqlens_kv,
          .ratio = given.ratio,
          .residual = given.residual};
}

}  // namespace attnkit
