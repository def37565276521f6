// Which rows of q belong to a request, and which cache rows each of them selects. Every value read from memory is
// clamped or skipped here, so a back end that asks these functions stays in bounds whatever the caller stored.
#pragma once

#include "core/cache_format.h"

namespace attnkit {

// The limit on requests, tokens, lengths, positions, windows and index lists. Two such numbers add up within an int.
constexpr int kMaxLength = (1 << 30) - 1;

struct Range {
  int begin = 0;
  int end = 0;

  ATTNKIT_INLINE int size() const { return end - begin; }
  ATTNKIT_INLINE bool contains(int64_t i) const { return begin <= i && i < end; }
  friend bool operator==(Range, Range) = default;
};

ATTNKIT_INLINE Range intersect(Range a, Range b) {
  const int begin = max_of(a.begin, b.begin);
  return {begin, max_of(min_of(a.end, b.end), begin)};
}

// The least range that holds both.
ATTNKIT_INLINE Range hull(Range a, Range b) {
  return b.size() == 0 ? a : a.size() == 0 ? b : Range{min_of(a.begin, b.begin), max_of(a.end, b.end)};
}

// A request's tokens. Views of per-token data have the axes [request, token, ...], and its token i is
// at(request, first + i), whether they are packed (no request stride) or batched (first is 0).
struct TokenSpan {
  int first = 0;
  int used = 0;
  int owned = 0;  // tokens from `used` to here are padding
};

struct Tokens {
  View offsets;  // [request + 1], if packed
  View lens;     // [request]
  int requests = 0;
  int extent = 0;  // of the token axis: all tokens if packed, else one request's

  ATTNKIT_INLINE int64_t total() const { return offsets ? extent : int64_t{requests} * extent; }

  ATTNKIT_INLINE TokenSpan span(int request) const {
    // Whatever the offsets, every row is someone's to write: the first request starts at 0, and the last owns the rest.
    const int first = offsets && request > 0 ? offsets.clamped(0, extent, request) : 0;
    const int rows = offsets ? offsets.clamped(first, extent, request + 1) - first : extent;
    return {first, lens ? lens.clamped(0, rows, request) : rows, request == requests - 1 ? extent - first : rows};
  }
};

enum class Addressing : uint8_t {
  kPaged,     // through the table
  kDense,     // request b is page b
  kRagged,    // one page, cut by offsets
  kPhysical,  // indices name slots
};

// The keys of one request and KV head.
struct KeySpan {
  int request = 0;
  int kv_head = 0;
  int base = 0;    // ragged: the row of position 0
  int start = 0;   // earlier positions are hidden
  int length = 0;  // positions
  int tokens = 0;  // that those positions cover
};

// What one query selects from a stream. Entries are positions or, if the stream has lists, they count off the keys of
// the query's listed blocks.
struct Selection {
  int position = 0;  // the query's own
  Range visible;
  Range entries;
};

// Terms to add to scores. One of -inf, or false, hides its key.
struct Mask {
  View terms;  // [request, token or position, plane, key]
  int width = 0;
  int positions = 0;  // its rows, if the query's position picks one
  int planes = 1;
  int plane_heads = 1;  // adjacent heads that share a plane

  ATTNKIT_INLINE explicit operator bool() const { return static_cast<bool>(terms); }
  ATTNKIT_INLINE int plane_of(int head) const { return planes == 1 ? 0 : head / plane_heads % planes; }

  // The planes that some heads use, which count on from the last to the first.
  ATTNKIT_INLINE Range planes_of(Range heads) const {
    const int first = plane_of(heads.begin);
    const int end = first + (heads.end - 1) / plane_heads - heads.begin / plane_heads + 1;
    return {first, min_of(end, first + planes)};
  }

  ATTNKIT_INLINE int64_t plane_offset(int plane) const {
    return (plane < planes ? plane : plane - planes) * terms.stride[2];
  }

  ATTNKIT_INLINE const char* row(int request, int token, int position, int head = 0) const {
    return terms.at(request, positions ? clamp_to(position, 0, positions - 1) : token, plane_of(head));
  }

  ATTNKIT_INLINE float term(const char* row, int key) const {
    if (key >= width) return -kInfinity;
    const char* at = row + key * terms.stride[3];
    return terms.dtype == DType::kBool ? (*at ? 0.F : -kInfinity) : load_float(at, terms.dtype);
  }

  // Whether any of some planes shows a key. `row` is of plane 0.
  ATTNKIT_INLINE bool shows(const char* row, Range among, int key) const {
    for (int plane = among.begin; plane < among.end; ++plane) {
      if (term(row + plane_offset(plane), key) != -kInfinity) return true;
    }
    return false;
  }
};

struct Stream {
  CacheRows keys;
  RowPart values;  // if its width is 0, a value is the first channels of the key

  Addressing addressing = Addressing::kPaged;
  View table;        // [request, kv_head, entry]
  View offsets;      // [request + 1]
  View lens;         // [request, kv_head]
  View starts;       // [request]
  int capacity = 0;  // the most positions that a request can address

  int left = -1;   // the window; -1 is unbounded
  int right = -1;  // 0 if causal
  int ratio = 1;   // tokens per position
  View residual;   // [request]
  View positions;  // [request, token]
  View ranges;     // [request, token, first or last]
  Mask mask;

  View indices;        // [request, token, place, kv_head]
  View index_lens;     // [request, token, kv_head]
  int topk = 0;        // places in a list
  int block_size = 1;  // index b names this many positions, from b * block_size on

  // The most keys that a list names. It is at most kMaxLength.
  ATTNKIT_INLINE int listed_keys() const { return topk * block_size; }

  // Whether KV heads may differ in which rows they select, the mask aside.
  ATTNKIT_INLINE bool selects_by_head() const {
    return (table.stride[1] | lens.stride[1] | indices.stride[3] | index_lens.stride[2]) != 0;
  }

  // Whether a row that none of some queries sees may lie between rows that they do, other than by an index list.
  ATTNKIT_INLINE bool has_holes() const { return !indices && (mask || ranges || (positions && left >= 0)); }

  ATTNKIT_INLINE KeySpan span(int request, int kv_head) const {
    KeySpan keys_of{request, kv_head};
    int room = capacity;
    if (offsets) {
      keys_of.base = offsets.clamped(0, capacity, request);
      room = offsets.clamped(keys_of.base, capacity, request + 1) - keys_of.base;
    }
    keys_of.length = lens ? lens.clamped(0, room, request, kv_head) : room;
    keys_of.start = starts ? starts.clamped(0, keys_of.length, request) : 0;
    const int64_t tokens = int64_t{keys_of.length} * ratio + (residual ? residual.clamped(0, ratio - 1, request) : 0);
    keys_of.tokens = static_cast<int>(min_of<int64_t>(tokens, kMaxLength));
    return keys_of;
  }

  // For the request's query i, which must be one that it uses.
  ATTNKIT_INLINE Selection select(const KeySpan& span, const TokenSpan& queries, int i) const {
    const int token = queries.first + i;
    const int position =
        positions ? positions.clamped(-kMaxLength, kMaxLength, span.request, token) : span.tokens - queries.used + i;
    int end = span.length;
    if (right >= 0) {
      const int tokens_seen = max_of(position + right + 1, 0);
      end = min_of(ratio == 1 ? tokens_seen : tokens_seen / ratio, end);
    }
    int begin = left < 0 ? span.start : max_of(position - left, span.start);
    if (ranges) {
      begin = max_of(begin, static_cast<int>(clamp_to<int64_t>(ranges.integer(span.request, token, 0), 0, end)));
      end = static_cast<int>(clamp_to<int64_t>(ranges.integer(span.request, token, 1), -1, end - 1)) + 1;
    }
    const Range visible{min_of(begin, end), end};
    if (!indices) return {position, visible, visible};
    const int places = index_lens ? index_lens.clamped(0, topk, span.request, token, span.kv_head) : topk;
    return {position, visible, {0, places * block_size}};
  }

  // The element at a place in a token's list.
  ATTNKIT_INLINE int64_t listed(const KeySpan& span, int token, int place) const {
    return indices.integer(span.request, token, place, span.kv_head);
  }

  // The first position of a block, which is out of every range if the index is.
  ATTNKIT_INLINE int64_t block_start(int64_t index) const {
    return clamp_to<int64_t>(index, -1, kMaxLength) * block_size;
  }

  // The positions of a block that a query sees.
  ATTNKIT_INLINE Range block_keys(int64_t index, Range visible) const {
    const auto within = [&](int64_t key) {
      return static_cast<int>(clamp_to<int64_t>(key, visible.begin, visible.end));
    };
    return {within(block_start(index)), within(block_start(index) + block_size)};
  }

  // Where a position below span.length lives. No slot if its table entry is not a page of the cache.
  ATTNKIT_INLINE Slot locate(const KeySpan& span, int position) const {
    if (addressing == Addressing::kDense) return {span.request, position};
    if (addressing == Addressing::kRagged) return {0, span.base + position};
    const auto size = static_cast<unsigned>(keys.page_size);
    const int entry = size == 1 ? position : static_cast<int>(static_cast<unsigned>(position) / size);
    const int64_t page = table.integer(span.request, span.kv_head, entry);
    if (page < 0 || page >= keys.pages) return {};
    return {static_cast<int>(page), position - entry * keys.page_size};
  }

  // The slot that an element of a list of single keys names, or no slot if it is to be skipped.
  ATTNKIT_INLINE Slot follow(const KeySpan& span, Range visible, int64_t index) const {
    if (addressing == Addressing::kPhysical) return keys.slot(index);
    return visible.contains(index) ? locate(span, static_cast<int>(index)) : Slot{};
  }
};

}  // namespace attnkit
