// The indexer is bound by arithmetic: a key's 256 bytes meet 64 heads. Each tile of keys is transposed into a panel,
// multiplied by all the heads of a group of queries, and offered to their shortlists. No row of scores is ever stored.
#include "cpu/index/kernel.h"

#include "cpu/index/float_scorer.h"
#include "cpu/index/mxfp4_scorer.h"
#include "cpu/index/selector.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Calls visit<Scorer>().
template <class Visitor>
void with_scorer(const IndexProblem& problem, Visitor visit) {
  if (problem.has_mxfp4_keys()) return visit.template operator()<Mxfp4Scorer>();
  if constexpr (kHasPairDot || kHasMatrixEngine) {
    const RowPart& keys = problem.keys.keys.main;
    const auto fits = [](DType type) { return type == DType::kBFloat16 || size_of(type) == 1; };
    if (fits(problem.q.dtype) && fits(keys.codes.dtype) && !keys.scales_among_codes()) {
      return visit.template operator()<FloatScorer<Operands::kPairs>>();
    }
  }
  visit.template operator()<FloatScorer<Operands::kFloats>>();
}

// Leaves each head's channels as floats.
void load_heads(const IndexProblem& problem, IndexGroup& group) {
  const View& q = problem.q;
  PackedHead* to = group.heads;
  for (int member = 0; member < group.size; ++member) {
    const IndexQuery& query = group.members[member].query;
    for (int head = query.list; head < query.list + problem.heads_per_list(); ++head, ++to) {
      load_floats(q.at(query.keys.request, query.token, head), q.dtype, q.stride[3], problem.width, to->words);
      to->weight = problem.weights ? problem.weights.real(query.keys.request, query.token, head) : 1;
      to->query = member;
    }
  }
}

template <class Scorer>
void shortlist(const IndexProblem& problem, IndexGroup& group, Range entries) {
  [[maybe_unused]] const MatrixEngine::Scope scope;
  Scorer scorer(problem, group);
  KeyWalk walk(problem.keys, group, entries);
  KeyTile tiles[2];
  alignas(64) TileScores scores;
  Selector selectors[kMostGroupQueries];
  for (int i = 0; i < group.size; ++i) selectors[i].start(problem, group.members[i]);
  walk.fill(tiles[0]);
  for (int turn = 0; tiles[turn].count > 0; turn ^= 1) {
    walk.fill(tiles[turn ^ 1]);
    scorer.score(tiles[turn], tiles[turn ^ 1], scores);
    for (int i = 0; i < group.size; ++i) selectors[i].take(tiles[turn], scores[i]);
  }
  for (int i = 0; i < group.size; ++i) selectors[i].finish();
}

}  // namespace
}  // namespace attnkit::cpu::ATTNKIT_ISA

namespace attnkit::cpu {

template <>
void pack_queries<ATTNKIT_ISA::kThisSet>(const IndexProblem& problem, IndexGroup& group) {
  ATTNKIT_ISA::load_heads(problem, group);
  ATTNKIT_ISA::with_scorer(problem, [&]<class Scorer>() { Scorer::pack(problem, group); });
}

template <>
void shortlist_keys<ATTNKIT_ISA::kThisSet>(const IndexProblem& problem, IndexGroup& group, Range entries) {
  ATTNKIT_ISA::with_scorer(problem, [&]<class Scorer>() { ATTNKIT_ISA::shortlist<Scorer>(problem, group, entries); });
}

template <>
void join_shortlists<ATTNKIT_ISA::kThisSet>(Shortlist& list, const Shortlist& later, bool last) {
  ATTNKIT_ISA::join(list, later);
  if (last) ATTNKIT_ISA::prune(list);
}

}  // namespace attnkit::cpu
