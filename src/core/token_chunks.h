// Hands out a batch's tokens by number, for kernels whose launch cannot depend on the lengths in device memory.
#pragma once

#include "core/selection.h"

namespace attnkit {

// A request's tokens from index * size on. It may lie past the request's last token.
struct TokenChunk {
  int request = 0;
  int index = 0;
};

// Cuts every request into chunks of `size` tokens. Packed requests start anywhere, so each gets a spare one.
struct TokenChunks {
  Tokens tokens;
  int size = 1;

  ATTNKIT_INLINE int count() const {
    if (!tokens.offsets) return tokens.requests * ceil_div(tokens.extent, size);
    return tokens.extent / size + (size > 1 ? tokens.requests : 0);
  }

  ATTNKIT_INLINE TokenChunk operator[](int number) const {
    if (!tokens.offsets) {
      const int each = ceil_div(tokens.extent, size);
      return {number / each, number % each};
    }
    TokenChunk chunk{0, number};
    for (int end = tokens.requests; end - chunk.request > 1;) {
      const int middle = (chunk.request + end) / 2;
      const int first = tokens.offsets.clamped(0, tokens.extent, middle) / size + (size > 1 ? middle : 0);
      if (first <= number) {
        chunk = {middle, number - first};
      } else {
        end = middle;
      }
    }
    return chunk;
  }
};

}  // namespace attnkit
