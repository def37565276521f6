// How the indexer's work is shared out. Neighbouring queries of a request form groups, which load each key once. When
// groups are few, their keys are cut into pieces. Selection is exact, so neither shows in the result.
#pragma once

#include "cpu/index/kernel.h"

namespace attnkit::cpu {

class IndexDivision {
 public:
  IndexDivision(const IndexProblem& problem, int threads);

  int64_t groups() const { return int64_t{chunks_.count()} * parts_; }
  int group_queries() const { return chunks_.size * part_lists_; }  // at most
  int pieces() const { return pieces_; }                            // at most, for one group

  // Each piece must fill its own lists before it can pass over keys, so there are no more than balance needs.
  void fit_to_lengths();

  // Calls visit(query) for each of a group's.
  template <class Visitor>
  void for_each_query(int64_t group, Visitor visit) const {
    const auto [request, chunk] = chunks_[static_cast<int>(group / parts_)];
    const int first_list = static_cast<int>(group % parts_) * part_lists_;
    const int end = min_of((chunk + 1) * chunks_.size, problem_.queries.span(request).owned);
    for (int token = chunk * chunks_.size; token < end; ++token) {
      IndexQuery query = problem_.query(request, token, first_list);
      for (; query.list < min_of(first_list + part_lists_, problem_.lists_per_token()); ++query.list) visit(query);
    }
  }

  int pieces_of(int64_t group) const;
  static Range piece(Range entries, int index, int pieces);

 private:
  int keys_of(int64_t group) const;

  const IndexProblem& problem_;
  int threads_;
  int part_lists_;  // a token with more lists than a group takes is cut into parts
  int parts_;
  TokenChunks chunks_;
  int least_piece_;  // in keys
  int pieces_ = 1;
};

}  // namespace attnkit::cpu
