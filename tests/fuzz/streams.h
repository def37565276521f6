// Requests, their tokens and the rows that those select: how to draw them, and what they mean.
#pragma once

#include <attnkit/sparse_mla.h>

#include "caches.h"

namespace attnkit::fuzz {

struct Batch {
  Index token_axes;
  Tensor cu_seqlens_q, q_lens;
  std::vector<int64_t> used;  // each request's tokens
  int tokens = 0;             // padding included

  int requests() const { return static_cast<int>(used.size()); }
};

Batch draw_batch(Draw& draw, int most_tokens);

enum class Addressing : uint8_t { kPaged, kDense, kRagged };

// A stream without its cache, and the shape that the cache must have.
struct Paging {
  KeyStream stream;
  CacheShape cache;
};

Addressing draw_addressing(Draw& draw);
std::vector<int64_t> draw_lengths(Draw& draw, int requests, int most);
// With `table_heads`, each has its own pages, and perhaps fewer rows.
Paging draw_paging(Draw& draw, Addressing addressing, const std::vector<int64_t>& lengths, int table_heads = 0);
void draw_window(Draw& draw, const Batch& batch, int most_keys, KeyStream& stream);
void draw_lists(Draw& draw, const Batch& batch, int most_keys, int kv_heads, KeyStream& stream);
// Often with runs of hidden keys.
Tensor draw_mask(Draw& draw, const Index& shape);
void draw_ratio(Draw& draw, const Batch& batch, KeyStream& stream);

// What a mask adds to a score.
double mask_term(Element element);

struct Token {
  Index at;
  int64_t request = -1;  // negative for padding
  int64_t from_end = 0;  // -1 for the request's last

  explicit operator bool() const { return request >= 0; }
};

std::vector<Token> list_tokens(const Index& token_axes, const Tensor& cu_seqlens_q, const Tensor& q_lens);

class StreamModel {
 public:
  explicit StreamModel(const KeyStream& stream, const Tensor& kv_starts = {})
      : stream_(stream), starts_(kv_starts), cache_(stream.cache, static_cast<bool>(stream.cu_seqlens_kv)) {}

  const CacheModel& cache() const { return cache_; }
  int64_t kv_heads() const { return stream_.page_table.rank == 3 ? stream_.page_table.size(1) : cache_.heads(); }
  int64_t length(int64_t request, int64_t kv_head = 0) const;
  // The tokens that a request's rows and its residual stand for.
  int64_t covered(int64_t request, int64_t kv_head = 0) const;
  int64_t position(const Token& token, int64_t kv_head) const;
  int64_t slot(int64_t request, int64_t kv_head, int64_t position) const;

  struct Key {
    int64_t position;
    int64_t slot;
    double term = 0;
  };
  // `hidden` may rule out more positions, whose pages then need not exist.
  std::vector<Key> select(const Token& token, int64_t kv_head = 0,
                          const std::function<bool(int64_t)>& hidden = {}) const;

 private:
  // The rows below `count` that a token lists, or all of them.
  std::vector<int64_t> candidates(const Token& token, int64_t kv_head, int64_t count) const;

  KeyStream stream_;
  Tensor starts_;
  CacheModel cache_;
};

}  // namespace attnkit::fuzz
