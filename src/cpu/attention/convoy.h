// A prompt's tokens may list large blocks that their neighbours do not, so that joining their lists would waste
// products. Many such tokens then go through the cache together, block by block. Those that list a block make up query
// rows for it, and each adds straight to a result of its own. A token's bits do not depend on its company.
#pragma once

#include "core/attention_problem.h"

namespace attnkit::cpu {

class Convoy {
 public:
  // The fewest tokens that are likely to meet at a block. 0 if the request is better off without convoys.
  static int least_tokens(const AttentionProblem& problem, int request);
  static int most_tokens(const AttentionProblem& problem);
  static size_t floats(const AttentionProblem& problem);

  // For the request's tokens `which`.
  Convoy(const AttentionProblem& problem, const KeySpan& span, const TokenSpan& tokens, Range which, float* memory);

  // What a token sees of a block.
  struct Leg {
    Range keys;
    int token;  // from the convoy's first
    int position;
    int repeat = 0;  // how often the token has listed the block before
  };
  // Legs of different tokens that start at one key, and whose rows fit a block of queries.
  struct Party {
    const Leg* legs = nullptr;
    int count = 0;
    Range keys;    // that any sees
    Range common;  // that all see
  };
  // One without legs when none is left.
  Party next();

  // Each token's own memory. Its queries are rows of operands, in the order of their runs.
  float* partial(int token) const { return memory_ + token * token_floats_; }
  float* queries(int token) const { return partial(token) + partial_floats_; }
  int64_t partial_bytes() const { return partial_floats_ * int64_t{sizeof(float)}; }

 private:
  float* memory_;
  int64_t partial_floats_;
  int64_t token_floats_;
  int most_legs_;
  Leg* next_;
  Leg* end_;
};

}  // namespace attnkit::cpu
