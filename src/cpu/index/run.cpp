// A query's keys stream past a shortlist, so no row of scores is ever stored. When queries are few, their keys are cut
// into pieces whose shortlists are then joined. Selection is exact, so the cuts do not show in the result.
#include <algorithm>

#include "cpu/index/kernel.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"

namespace attnkit {
namespace {

using namespace cpu;  // NOLINT(google-build-using-namespace)

constexpr int kLeastPiece = 32 * kIndexTile;
constexpr int kPiecesPerThread = 64;  // in all, which bounds the workspace
constexpr int kSpareLanes = 16;

struct Division {
  int keep = 0;         // the most keys that a query lists
  int least_piece = 0;  // in keys
  int pieces = 1;       // the most for one query

  Division(const IndexProblem& problem, int threads)
      : keep(min_of(problem.topk, problem.keys.capacity)), least_piece(max_of(kLeastPiece, keep)) {
    if (threads == 1 || problem.rows() == 0) return;
    const int wanted = min_of(kPiecesPerThread * threads / problem.rows(), 4 * threads);
    pieces = max_of(min_of(wanted, problem.keys.capacity / least_piece), 1);
  }

  // Each piece must fill a list of its own before it can pass over keys, so there are no more than balance needs.
  void fit_to_lengths(const IndexProblem& problem, int threads) {
    int64_t keys = 0;
    for (int row = 0; pieces > 1 && row < problem.rows(); ++row) keys += problem.query(row).visible.size();
    least_piece = static_cast<int>(clamp_to<int64_t>(keys / (int64_t{8} * threads), least_piece, kMaxLength));
  }

  int pieces_of(const IndexQuery& query) const { return clamp_to(query.visible.size() / least_piece, 1, pieces); }

  Range piece(const IndexQuery& query, int index) const {
    const auto cut = [&](int64_t i) { return static_cast<int>(query.visible.size() * i / pieces_of(query)); };
    return {query.visible.begin + cut(index), query.visible.begin + cut(index + 1)};
  }
};

void append(Shortlist& list, const Shortlist& more) {
  std::copy_n(more.ranks, more.count, list.ranks + list.count);
  std::copy_n(more.positions, more.count, list.positions + list.count);
  list.count += more.count;
}

void store_list(const IndexProblem& problem, const IndexQuery& query, const Shortlist& list) {
  for (int i = 0; i < list.count; ++i) problem.store(query, i, list.positions[i], score_of(list.ranks[i]));
  for (int i = list.count; i < problem.topk; ++i) problem.store_padding(query, i);
}

}  // namespace

CallInfo run(const CpuCall& call, const IndexProblem& problem) {
  const KernelSet set = kernel_set(call);
  const int threads = thread_count(call);
  Division division(problem, threads);
  const int keep = division.keep;
  const int room = static_cast<int>(min_of<int64_t>(2 * int64_t{keep} + 512, problem.keys.capacity + kIndexTile));
  const int64_t items = int64_t{problem.rows()} * division.pieces;
  const size_t padded_heads = round_up(problem.heads, kIndexHeadBlock);

  WorkspaceLayout layout;
  const auto q = layout.add<float>(padded_heads * round_up(problem.width, kIndexChannelBlock), threads);
  const auto weights = layout.add<float>(padded_heads, threads);
  const auto keys = layout.add<float>(size_t{kIndexTile} * kStagedKeyPitch, threads);
  const auto ranks = layout.add<uint32_t>(room + kSpareLanes, threads);
  const auto positions = layout.add<int32_t>(room + kSpareLanes, threads);
  const auto piece_ranks = layout.add<uint32_t>(keep, division.pieces > 1 ? items : 0);
  const auto piece_positions = layout.add<int32_t>(keep, division.pieces > 1 ? items : 0);
  const auto piece_counts = layout.add<int>(division.pieces > 1 ? items : 0);
  const CallInfo info{kernel_name<"index">(set), layout.bytes()};
  if (call.context.stage != Stage::kRun || problem.topk == 0) return info;

  const Workspace workspace(call, layout);
  division.fit_to_lengths(problem, threads);
  const auto own_list = [&](int worker) {
    return Shortlist{workspace.get(ranks, worker), workspace.get(positions, worker), room};
  };
  const auto piece_list = [&](int64_t item, int count) {
    return Shortlist{workspace.get(piece_ranks, item), workspace.get(piece_positions, item), keep, count};
  };

  const auto shortlist = ATTNKIT_KERNEL(set, shortlist_keys);
  std::atomic<bool> any_cut = false;
  parallel_for(call, threads, items, [&](int64_t item, int worker) {
    const IndexQuery query = problem.query(static_cast<int>(item / division.pieces));
    const int piece = static_cast<int>(item % division.pieces);
    if (piece >= division.pieces_of(query)) return;
    if (!problem.needs_scores(query)) {
      for (int entry = 0; entry < problem.topk; ++entry) problem.store_unranked(query, entry);
      return;
    }
    Shortlist list = own_list(worker);
    const IndexScratch scratch{workspace.get(q, worker), workspace.get(weights, worker), workspace.get(keys, worker)};
    shortlist(problem, query, division.piece(query, piece), scratch, list);
    if (division.pieces_of(query) == 1) return store_list(problem, query, list);
    Shortlist kept = piece_list(item, 0);
    append(kept, list);
    workspace.get(piece_counts)[item] = kept.count;
    any_cut.store(true, std::memory_order_relaxed);
  });

  const auto prune = ATTNKIT_KERNEL(set, prune_shortlist);
  parallel_for(call, threads, any_cut ? problem.rows() : 0, [&](int64_t row, int worker) {
    const IndexQuery query = problem.query(static_cast<int>(row));
    if (division.pieces_of(query) == 1) return;
    Shortlist list = own_list(worker);
    for (int piece = 0; piece < division.pieces_of(query); ++piece) {
      const int64_t item = row * division.pieces + piece;
      append(list, piece_list(item, workspace.get(piece_counts)[item]));
      prune(list, keep);
    }
    store_list(problem, query, list);
  });
  return info;
}

}  // namespace attnkit
