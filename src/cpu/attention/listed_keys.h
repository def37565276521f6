// The keys that some queries' lists of blocks name. A block that several of them list is loaded and multiplied once,
// and each key says whose it is.
#pragma once

#include "core/attention_problem.h"

namespace attnkit::cpu {

class ListedKeys {
 public:
  static constexpr int kMostTokens = 64;

  ATTNKIT_INLINE ListedKeys() {}  // NOLINT(modernize-use-equals-default)

  // Whether the lists of the tokens in a block of `rows` query rows can be joined. Lists of single keys never are: that
  // would cost about as much as it saved.
  static bool can_join(const AttentionProblem& problem, int rows);

  // For the request's tokens `which`, which must be one unless can_join. All KV heads of a block select as `kv_head`
  // does.
  void set(const AttentionProblem& problem, int stream, int request, const TokenSpan& tokens, Range which, int kv_head);

  // The entries, of which some may be skipped.
  int count() const { return count_; }
  // What they would come to for several tokens, were their lists not joined.
  int64_t count_apart() const { return count_apart_; }

  struct Taken {
    int count = 0;
    bool by_all = true;  // whether every token sees each
  };
  // Writes the positions of those of some entries that a token sees. Bit i % 32 of owners[i / 32] is set for token i.
  Taken take(Range entries, int* positions, uint32_t* const (&owners)[2]) const;

 private:
  static constexpr int kCapacity = 4096;

  struct Query {
    Range visible;
    const char* terms;
  };

  void join(int token, int places);
  uint64_t those_who_see(uint64_t tokens, int key) const;

  const Stream* stream_;
  KeySpan span_;
  int first_token_;
  int query_count_;
  union {
    Query queries_[kMostTokens];  // left to set(), which most calls never need
  };
  Range common_;  // what every token's range holds
  Range planes_;
  int count_;
  int64_t count_apart_;

  // For several tokens: their blocks in the order of first mention, and a hash table of one more than their numbers.
  int joined_;
  int table_bits_;
  int blocks_[kCapacity];
  uint64_t owners_[kCapacity];
  uint16_t table_[2 * kCapacity];
};

}  // namespace attnkit::cpu
