#include "cpu/index/division.h"

namespace attnkit::cpu {
namespace {

constexpr int kGroupHeads = 128;          // over which a key's transposition costs next to nothing
constexpr int kLeastPieceDots = 1 << 14;  // some 10 microseconds, which repay packing the heads
constexpr int kPiecesPerThread = 4;       // of one group
constexpr int kListsPerThread = 64;       // of all pieces, which bounds the workspace

// Tokens share a walk only if each sees a prefix of the same keys.
int group_tokens(const IndexProblem& problem) {
  const Stream& keys = problem.keys;
  if (keys.mask || keys.indices || keys.ranges || keys.left >= 0) return 1;
  const int most = min_of(kGroupHeads / problem.heads, kMostGroupQueries / problem.lists_per_token());
  const Tokens& tokens = problem.queries;
  return max_of(min_of(most, tokens.offsets ? tokens.extent - tokens.requests + 1 : tokens.extent), 1);
}

}  // namespace

IndexDivision::IndexDivision(const IndexProblem& problem, int threads)
    : problem_(problem),
      threads_(threads),
      part_lists_(min_of(problem.lists_per_token(), kMostGroupQueries)),
      parts_(ceil_div(problem.lists_per_token(), part_lists_)),
      chunks_{problem.queries, group_tokens(problem)},
      least_piece_(clamp_to(kLeastPieceDots / problem.heads, 4 * kIndexTile, 16 * kIndexTile)) {
  if (threads == 1 || problem.lists() == 0) return;
  const int64_t lists = groups() * group_queries();
  const int64_t wanted =
      min_of<int64_t>(kListsPerThread * int64_t{threads} / lists, kPiecesPerThread * int64_t{threads});
  pieces_ = static_cast<int>(max_of<int64_t>(min_of<int64_t>(wanted, problem.most_keys() / least_piece_), 1));
}

int IndexDivision::keys_of(int64_t group) const {
  int most = 0;
  for_each_query(group, [&](const IndexQuery& query) {
    const int keys = problem_.needs_scores(query) ? query.visible.size() : 0;
    most = max_of(most, problem_.keys.indices ? min_of(keys, query.places * problem_.keys.block_size) : keys);
  });
  return most;
}

void IndexDivision::fit_to_lengths() {
  int64_t keys = 0;
  for (int64_t group = 0; pieces_ > 1 && group < groups(); ++group) keys += keys_of(group);
  // Pieces beyond one for each thread only even out their speeds, so those must be long enough to pass over most keys.
  const int64_t listed = max_of(problem_.outputs[0].topk, problem_.outputs[1].topk);
  const int64_t wanted = max_of(keys / (int64_t{8} * threads_), min_of(keys / threads_, 16 * listed));
  least_piece_ = static_cast<int>(clamp_to<int64_t>(wanted, least_piece_, kMaxLength));
}

// A group that is a little shorter than the mean gets as many pieces as the rest.
int IndexDivision::pieces_of(int64_t group) const {
  const int pieces = pieces_ == 1 ? 1 : clamp_to((keys_of(group) + least_piece_ / 8) / least_piece_, 1, pieces_);
  return pieces > threads_ ? pieces - pieces % threads_ : pieces;
}

Range IndexDivision::piece(Range entries, int index, int pieces) {
  const int64_t tiles = ceil_div(entries.size(), kIndexTile);
  const auto cut = [&](int i) {
    return min_of(entries.begin + static_cast<int>(tiles * i / pieces) * kIndexTile, entries.end);
  };
  return {cut(index), cut(index + 1)};
}

}  // namespace attnkit::cpu
