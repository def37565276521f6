// Workers take pieces of groups as they become free. A group's pieces are the leaves of a tree, and whoever finishes
// the last child of a node joins their shortlists, so no worker waits and no step is serial.
#include <algorithm>
#include <memory>
#include <span>
#include <utility>

#include "cpu/index/division.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"

namespace attnkit {
namespace {

using namespace cpu;  // NOLINT(google-build-using-namespace)

constexpr int kOutputs = IndexProblem::kOutputs;
constexpr int kChildren = 8;

// Room for numbered lists of one output.
class ListStore {
 public:
  ListStore() = default;
  ListStore(WorkspaceLayout& layout, int keep, int room, int64_t lists)
      : keep_(keep),
        room_(room),
        ranks_(layout.add<uint32_t>(room + kSpareLanes, lists)),
        blocks_(layout.add<int32_t>(room + kSpareLanes, lists)) {}

  Shortlist list(const Workspace& workspace, int64_t number, int count = 0) const {
    return {workspace.get(ranks_, number), workspace.get(blocks_, number), count, keep_, room_};
  }

 private:
  int keep_ = 0;
  int room_ = 0;
  Region<uint32_t> ranks_;
  Region<int32_t> blocks_;
};

struct Scratch {
  WorkspaceLayout layout;
  Region<PackedHead> heads;  // this and the next three are each worker's
  Region<float> staging;
  Region<int32_t> searched_blocks;
  ListStore own[kOutputs];            // [worker, member]
  ListStore finished[kOutputs];       // [group, piece, member], if there are pieces
  Region<int> counts;                 // of those, by output
  Region<std::atomic<int>> arrivals;  // [group, the first piece of a node's second child]

  Scratch(const IndexProblem& problem, const IndexDivision& division, int threads) {
    const int64_t members = division.group_queries();
    const int64_t piece_lists = division.pieces() > 1 ? division.groups() * division.pieces() * members : 0;
    heads = layout.add<PackedHead>(members * problem.heads_per_list() + kSpareHeads, threads);
    staging = layout.add<float>(kIndexStaging, threads);
    searched_blocks = layout.add<int32_t>(problem.keys.topk, threads);
    for (int i = 0; i < kOutputs; ++i) {
      const IndexOutput& to = problem.outputs[i];
      const int most = to.blocks_of({0, problem.most_keys()}).size();
      const int keep = min_of(to.topk, most);
      const auto room = static_cast<int>(min_of<int64_t>(2 * int64_t{keep} + 512, most + kIndexTile));
      own[i] = {layout, keep, room, to.topk > 0 ? threads * members : 0};
      finished[i] = {layout, keep, keep, to.topk > 0 ? piece_lists : 0};
    }
    counts = layout.add<int>(piece_lists * kOutputs);
    arrivals = layout.add<std::atomic<int>>(piece_lists / members);
  }
};

// A list may hold anything in any order, but ties and the result go by position.
SearchedKeys sort_listed_blocks(const Stream& keys, const IndexQuery& query, int32_t* blocks) {
  const Range seen = blocks_of(query.visible, keys.block_size);
  int32_t* end = blocks;
  for (int place = 0; place < query.places; ++place) {
    const int64_t block = keys.listed(query.keys, query.token, place);
    if (seen.contains(block)) *end++ = static_cast<int32_t>(block);
  }
  if (!std::is_sorted(blocks, end)) std::sort(blocks, end);
  const auto count = static_cast<int>(std::unique(blocks, end) - blocks);
  return SearchedKeys::in_blocks(blocks, count, keys.block_size, query.visible);
}

// Where the newest blocks begin that have a key to show.
int first_kept_position(const IndexProblem& problem, const IndexQuery& query) {
  const IndexOutput& to = problem.outputs[0];
  const Mask& mask = problem.keys.mask;
  const char* row = mask ? mask.row(query.keys.request, query.token, 0) : nullptr;
  int first = query.visible.end;
  for (int block = 0; block < to.newest && first > query.visible.begin; ++block) {
    while (row && first > query.visible.begin + 1 && mask.term(row, first - 1) == -kInfinity) --first;
    first = (first - 1) / to.block_size * to.block_size;
  }
  return first;
}

void store_list(const IndexProblem& problem, const IndexOutput& to, const IndexQuery& query, const Shortlist& list) {
  for (int i = 0; i < list.count; ++i) problem.store(to, query, i, list.blocks[i], score_of(list.ranks[i]));
  for (int i = list.count; i < to.topk; ++i) problem.store_padding(to, query, i);
}

void store_unranked(const IndexProblem& problem, const IndexQuery& query) {
  for (const IndexOutput& to : problem.outputs) {
    const Range blocks = to.blocks_of(query.visible);
    for (int entry = 0; entry < to.topk; ++entry) problem.store_unranked(to, query, entry, blocks);
  }
}

bool is_ranked(const IndexProblem& problem, const IndexQuery& query) {
  return query.visible.size() > 0 && problem.needs_scores(query);
}

class Indexer {
 public:
  Indexer(const IndexProblem& problem, KernelSet set, const IndexDivision& division, const Scratch& scratch,
          const Workspace& workspace)
      : problem_(problem), set_(set), division_(division), scratch_(scratch), workspace_(workspace) {
    if (division.pieces() > 1) std::uninitialized_value_construct_n(workspace.get(scratch.arrivals), items());
  }

  void rank_pieces(std::atomic<int64_t>& next, int worker) const {
    IndexGroup group{.heads = workspace_.get(scratch_.heads, worker),
                     .staging = workspace_.get(scratch_.staging, worker)};
    int64_t gathered = -1;
    for (int64_t item = 0; (item = next.fetch_add(1, std::memory_order_relaxed)) < items();) {
      // The last tokens of a prompt see the most, so they go first.
      const int64_t number = division_.groups() - 1 - item / division_.pieces();
      const int piece = static_cast<int>(item % division_.pieces());
      const int pieces = division_.pieces_of(number);
      if (piece >= pieces) continue;
      if (piece == 0) store_unranked_queries(number);
      if (std::exchange(gathered, number) != number) gather(number, worker, group);
      rank(group, IndexDivision::piece(group.searched.entries, piece, pieces), worker);
      if (climb(group, number, piece, pieces, worker)) store(group);
    }
  }

  int64_t items() const { return division_.groups() * division_.pieces(); }

 private:
  Shortlist own_list(int output, int worker, int member) const {
    if (problem_.outputs[output].topk == 0) return {};
    return scratch_.own[output].list(workspace_, int64_t{worker} * division_.group_queries() + member);
  }
  int64_t piece_list(int64_t group, int piece, int member) const {
    return (group * division_.pieces() + piece) * division_.group_queries() + member;
  }
  int& piece_count(int64_t list, int output) const { return workspace_.get(scratch_.counts)[list * kOutputs + output]; }

  void store_unranked_queries(int64_t number) const {
    division_.for_each_query(number, [&](const IndexQuery& query) {
      if (is_ranked(problem_, query)) return;
      if (query.visible.size() > 0) return store_unranked(problem_, query);
      for (const IndexOutput& to : problem_.outputs) store_list(problem_, to, query, {});
    });
  }

  // The members are those of the group's queries that need scores.
  void gather(int64_t number, int worker, IndexGroup& group) const {
    group.size = 0;
    group.searched = {};
    division_.for_each_query(number, [&](const IndexQuery& query) {
      if (!is_ranked(problem_, query)) return;
      group.members[group.size++] = {query, first_kept_position(problem_, query)};
      group.searched.entries = hull(group.searched.entries, query.visible);
    });
    if (group.size == 0) return;
    if (problem_.keys.indices) {
      int32_t* blocks = workspace_.get(scratch_.searched_blocks, worker);
      group.searched = sort_listed_blocks(problem_.keys, group.members[0].query, blocks);
    }
    ATTNKIT_KERNEL(set_, pack_queries)(problem_, group);
  }

  void clear_lists(IndexGroup& group, int worker) const {
    for (int member = 0; member < group.size; ++member) {
      for (int i = 0; i < kOutputs; ++i) group.members[member].lists[i] = own_list(i, worker, member);
    }
  }

  // A worker takes a group's pieces in order, so what one piece had no room for cannot matter in the next.
  void rank(IndexGroup& group, Range entries, int worker) const {
    clear_lists(group, worker);
    const std::span members(group.members, group.size);
    for (IndexGroup::Member& member : members) {
      for (int i = 0; i < kOutputs; ++i) member.lists[i].least_rank = member.least_ranks[i];
    }
    const FloatMode mode(Subnormals::kFlushed);
    if (entries.size() > 0) ATTNKIT_KERNEL(set_, shortlist_keys)(problem_, group, entries);
    for (IndexGroup::Member& member : members) {
      for (int i = 0; i < kOutputs; ++i) member.least_ranks[i] = member.lists[i].least_rank;
    }
  }

  void store(const IndexGroup& group) const {
    for (const IndexGroup::Member& member : std::span(group.members, group.size)) {
      for (int i = 0; i < kOutputs; ++i) store_list(problem_, problem_.outputs[i], member.query, member.lists[i]);
    }
  }

  void save(const IndexGroup& group, int64_t number, int piece) const {
    for (int member = 0; member < group.size; ++member) {
      const int64_t at = piece_list(number, piece, member);
      for (int i = 0; i < kOutputs; ++i) {
        const Shortlist& list = group.members[member].lists[i];
        if ((piece_count(at, i) = list.count) == 0) continue;
        const Shortlist saved = scratch_.finished[i].list(workspace_, at);
        std::copy_n(list.ranks, list.count, saved.ranks);
        std::copy_n(list.blocks, list.count, saved.blocks);
      }
    }
  }

  void join(IndexGroup& group, int64_t number, int piece, bool last) const {
    for (int member = 0; member < group.size; ++member) {
      const int64_t at = piece_list(number, piece, member);
      for (int i = 0; i < kOutputs; ++i) {
        const Shortlist later = scratch_.finished[i].list(workspace_, at, piece_count(at, i));
        ATTNKIT_KERNEL(set_, join_shortlists)(group.members[member].lists[i], later, last);
      }
    }
  }

  // Takes a piece's lists up the tree for as long as it is the last to arrive. Returns whether it reached the root.
  bool climb(IndexGroup& group, int64_t number, int piece, int pieces, int worker) const {
    for (int child_pieces = 1; child_pieces < pieces; child_pieces *= kChildren) {
      const int first = piece - piece % (child_pieces * kChildren);
      const int children = min_of(ceil_div(pieces - first, child_pieces), kChildren);
      if (children == 1) continue;
      save(group, number, piece);
      std::atomic<int>& arrived = workspace_.get(scratch_.arrivals)[number * division_.pieces() + first + child_pieces];
      if (arrived.fetch_add(1, std::memory_order_acq_rel) + 1 < children) return false;
      clear_lists(group, worker);
      for (int child = 0; child < children; ++child)
        join(group, number, first + child * child_pieces, child + 1 == children);
      piece = first;
    }
    return true;
  }

  const IndexProblem& problem_;
  KernelSet set_;
  const IndexDivision& division_;
  const Scratch& scratch_;
  const Workspace& workspace_;
};

}  // namespace

CallInfo run(const CpuCall& call, const IndexProblem& problem) {
  const KernelSet set = kernel_set(call);
  const int threads = thread_count(call);
  IndexDivision division(problem, threads);
  const Scratch scratch(problem, division, threads);
  const CallInfo info{problem.has_mxfp4_keys() ? kernel_name<"index_mxfp4">(set) : kernel_name<"index">(set),
                      scratch.layout.bytes()};
  if (call.context.stage != Stage::kRun || !problem.has_entries()) return info;

  const Workspace workspace(call, scratch.layout);
  division.fit_to_lengths();
  const Indexer indexer(problem, set, division, scratch, workspace);
  std::atomic<int64_t> next = 0;
  run_workers(call, static_cast<int>(min_of<int64_t>(threads, indexer.items())),
              [&](int worker) { indexer.rank_pieces(next, worker); });
  return info;
}

}  // namespace attnkit
