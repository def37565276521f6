#include "cpu/attention/convoy.h"

#include <algorithm>
#include <tuple>

#include "cpu/attention/schedule.h"

namespace attnkit::cpu {
namespace {

constexpr int kLeastBlock = 64;  // gathering rows and merging results cost about as much as 16 keys
constexpr int kLeastRows = 48;   // that should meet at a block, on average
constexpr int kMostTokens = 256;
constexpr int64_t kMostFloats = 1 << 20;

int64_t token_floats_of(const AttentionProblem& problem) {
  return partial_floats(problem.group(), problem.value_width) +
         int64_t{problem.group()} * round_up(problem.key_width, kRunWidth);
}

bool may_form(const AttentionProblem& problem, int tokens) {
  const Stream& stream = problem.streams[0];
  return stream.block_size >= kLeastBlock && !stream.mask && tokens_may_share(problem) && tokens >= kManyRowBlocks &&
         stream.topk > 0 && segment_count(stream.block_size, tokens) == 1;
}

}  // namespace

int Convoy::least_tokens(const AttentionProblem& problem, int request) {
  const int tokens = problem.queries.span(request).used;
  if (!may_form(problem, tokens)) return 0;
  const Stream& stream = problem.streams[0];
  const int64_t blocks = stream.span(request, 0).length / stream.block_size + 1;
  const int64_t least = ceil_div(kLeastRows * blocks, int64_t{stream.topk} * problem.group());
  return least <= min_of(tokens, most_tokens(problem)) ? static_cast<int>(least) : 0;
}

int Convoy::most_tokens(const AttentionProblem& problem) {
  return static_cast<int>(min_of<int64_t>(kMostFloats / token_floats_of(problem), kMostTokens));
}

size_t Convoy::floats(const AttentionProblem& problem) {
  if (!may_form(problem, problem.queries.extent)) return 0;
  return most_tokens(problem) * (token_floats_of(problem) + problem.streams[0].topk * sizeof(Leg) / sizeof(float));
}

Convoy::Convoy(const AttentionProblem& problem, const KeySpan& span, const TokenSpan& tokens, Range which,
               float* memory)
    : memory_(memory),
      partial_floats_(partial_floats(problem.group(), problem.value_width)),
      token_floats_(token_floats_of(problem)),
      most_legs_(kBlockRows / problem.group()),
      next_(reinterpret_cast<Leg*>(partial(which.size()))),
      end_(next_) {
  const Stream& stream = problem.streams[0];
  for (int i = which.begin; i < which.end; ++i) {
    const auto [position, visible, entries] = stream.select(span, tokens, i);
    for (int place = 0; place < entries.size() / stream.block_size; ++place) {
      const Range keys = stream.block_keys(stream.listed(span, tokens.first + i, place), visible);
      if (keys.size() > 0) *end_++ = {keys, i - which.begin, position};
    }
  }
  const auto in_order = [](const Leg& a, const Leg& b) {
    return std::tuple(a.keys.begin, a.repeat, a.token) < std::tuple(b.keys.begin, b.repeat, b.token);
  };
  std::sort(next_, end_, in_order);
  for (Leg* leg = next_ + 1; leg < end_; ++leg) {
    if (leg->keys.begin == leg[-1].keys.begin && leg->token == leg[-1].token) leg->repeat = leg[-1].repeat + 1;
  }
  if (!std::is_sorted(next_, end_, in_order)) std::sort(next_, end_, in_order);
}

// The legs that start at a key are cut into parties of about equal size.
Convoy::Party Convoy::next() {
  if (next_ == end_) return {};
  const auto start = [](const Leg& leg) { return std::pair(leg.keys.begin, leg.repeat); };
  const auto alike = static_cast<int>(std::ranges::upper_bound(next_, end_, start(*next_), {}, start) - next_);
  Party party{next_, ceil_div(alike, ceil_div(alike, most_legs_)), next_->keys, next_->keys};
  for (const Leg* last = next_ + party.count; next_ < last; ++next_) {
    party.keys = hull(party.keys, next_->keys);
    party.common = intersect(party.common, next_->keys);
  }
  return party;
}

}  // namespace attnkit::cpu
