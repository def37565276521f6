// One worker's part of an attention call. docs/internals/cpu-kernels.md explains the design.
#include "cpu/attention/kernel.h"

#include <new>

#include "cpu/attention/matrix.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// Listed blocks are mostly powers of two, which blocked::kTile would cut into short pieces.
constexpr int kConvoyTile = 64;

class Worker {
 public:
  Worker(const AttentionProblem& problem, Schedule& schedule, int index)
      : problem_(problem), schedule_(schedule), index_(index), loader_(problem), softmax_(problem, block_) {
    block_.suits_matrix = loader_.suits_matrix();
  }

  void run(const Task& task) {
    if (task.padding.size() > 0) return clear_padding(task);
    if (task.block.band.size() == 0) return;
    block_.set(problem_, schedule_, task.block);
    heads_ = task.block.kv_heads;
    if (task.convoy.size() > 0) return run_convoy(task);
    choose_tiles();
    second_stream_ = round_up(block_.entries[0].size(), tile_size_);
    segments_ = segment_count(int64_t{block_.entries[0].size()} + block_.entries[1].size(), task.block.row_blocks);

    const int parts = min_of(task.parts, segments_);
    if (task.part >= parts) return;
    const auto shared = [&](int part) { return partial_at(schedule_.shared_partial(task.first_partial + part)); };
    const Partial result = parts == 1 ? own_partial(0) : shared(task.part);
    reduce_segments({task.part * segments_ / parts, (task.part + 1) * segments_ / parts}, result);
    if (parts == 1) return result.store_results(problem_, block_, loader_.values(0));

    // Of two siblings, the later to finish merges them and goes on up the tree.
    for (int reach = 1; reach < parts; reach *= 2) {
      const int left = task.part / (2 * reach) * (2 * reach);
      if (!schedule_.arrives_second(task.first_partial + left + reach)) return;
      shared(left).merge(shared(left + reach));
    }
    shared(0).store_results(problem_, block_, loader_.values(0));
  }

 private:
  matrix::Products matrix() { return {problem_, block_, loader_, softmax_, queries_, scores_, staged_}; }
  bool on_matrix() const { return kHasMatrixEngine && block_.on_matrix; }
  const Runs& query_runs() const {
    if (block_.is_streamed) return loader_.streamed_queries();
    return on_matrix() ? loader_.matrix_queries() : loader_.blocked_queries();
  }

  Partial partial_at(float* memory) const { return {memory, block_.padded_rows(), problem_.value_width}; }
  Partial own_partial(int level) const { return partial_at(schedule_.own_partial(index_, level)); }

  // A place counts the block's entries through both streams. The second stream starts on a tile's boundary.
  int64_t segment_start(int segment) const {
    return ceil_div(second_stream_ + block_.entries[1].size(), tile_size_) * segment / segments_ * tile_size_;
  }

  void choose_tiles() {
    pairs_ = on_matrix() || (kHasPairDot && loader_.weighs_pairs());
    tile_size_ = block_.is_streamed ? streamed::kTile : pairs_ ? blocked::kPairTile : blocked::kTile;
    plan_sweep();
  }

  // Where a streamed block's keys and values are one run each, it reads every line once and in order. Prefetches then
  // need to lead by only as much as its heads take in a turn.
  void plan_sweep() {
    const Stream& stream = problem_.streams[0];
    sweep_keys_ = streamed::kTile;
    lead_ = kWholeTile;
    in_strands_ = streamed::kHasStrands && block_.is_streamed && block_.head_rows == 1 && !values_follow_keys(stream);
    if (in_strands_) {
      sweep_keys_ = streamed::kKeyGroup;
      return;
    }
    if (!block_.is_streamed || stream.values.width == 0 || problem_.stream_count > 1) return;
    for (const Runs* runs : {&loader_.streamed_keys(0), &loader_.streamed_values(0)}) {
      if (runs->count > 1 || !runs->runs[0].direct) return;
    }
    const int row_bytes =
        static_cast<int>(max_of(stream.keys.main.bytes(problem_.key_width), stream.values.bytes(problem_.value_width)));
    const bool apart = heads_lie_apart(stream.values);
    const int key_bytes = apart ? row_bytes : row_bytes * heads_.size();
    // The more slices read a byte, the more reloading their sums costs. With short vectors it matters more that the
    // later slices still find it in the first-level cache, and on Zen too if rows are listed or there are three.
    const bool stays_near = kLanes < 16 || (kForZen && (stream.indices || block_.slices_per_head == 3));
    const int slice_bytes = streamed::turn_bytes(stream.values.scales_among_codes());
    const int turn_bytes = (slice_bytes + slice_bytes / 8) * (stays_near ? 1 : block_.slices_per_head);
    const int group = block_.head_rows == 1                  ? streamed::kLoneKeys
                      : staged::suit(block_.slices_per_head) ? staged::kValueKeys
                                                             : streamed::kKeyGroup;
    if (!apart) sweep_keys_ = clamp_to(turn_bytes / key_bytes / group * group, group, streamed::kTile);
    lead_ = int64_t{sweep_keys_} * key_bytes;
    // The scores pass over such rows twice as fast as prefetches do.
    if (values_follow_keys(stream))
      lead_ += streamed::kTile * stream.values.bytes(problem_.value_width) * heads_.size();
  }

  // Whether the processor finds a tile's memory by itself. It needs about a page without a gap to get going.
  bool has_long_strands(const Stream& stream, const Tile& tile) const {
    const auto is_long = [&](const RowPart& part) {
      const int64_t bytes = part.bytes(part.width) * heads_.size();
      const bool whole_slots = bytes == part.codes.stride[1] && tile.stretches <= streamed::kKeyGroup;
      return bytes * (whole_slots ? ceil_div(tile.count, streamed::kKeyGroup) : 1) >= kMemoryPage;
    };
    return in_strands_ && is_long(stream.keys.main) && is_long(stream.values);
  }

  void take(const Stream& stream, Range entries, Tile& tile) {
    const KeySpan& span = block_.spans[tile.stream];
    tile.cut = false;
    tile.masked = static_cast<bool>(stream.mask);
    tile.joined = has_general_lists(stream);
    if (tile.joined) {
      const auto taken = block_.listed[tile.stream].take(entries, tile.positions, {tile.owners[0], tile.owners[1]});
      tile.cut = !taken.by_all;
      tile.take_positions(stream, span, taken.count);
    } else if (stream.indices) {
      tile.take_indices(stream, span, block_.visible[tile.stream], block_.rows[0].token, entries);
    } else if (stream.has_holes()) {
      tile.cut = !block_.seen[tile.stream].take(entries, tile.positions);
      tile.masked = tile.masked && tile.cut;
      tile.take_positions(stream, span, entries.size());
    } else {
      tile.cut = intersect(entries, block_.common[tile.stream]).size() < entries.size();
      tile.take_range(stream, span, entries);
    }
  }

  // Finds the keys at a place, and returns the prefetches that are due before work on them starts.
  Prefetches fetch(int64_t place, int64_t end, Tile& tile) {
    tile.stream = place >= second_stream_ && problem_.stream_count > 1 ? 1 : 0;
    tile.count = 0;
    const Stream& stream = problem_.streams[tile.stream];
    const Range all = block_.entries[tile.stream];
    const int64_t skipped = tile.stream == 1 ? place - second_stream_ : place;
    if (place < end && skipped < all.size()) {
      const int first = all.begin + static_cast<int>(skipped);
      take(stream, {first, min_of(first + tile_size_, all.end)}, tile);
    }
    return has_long_strands(stream, tile) ? spans_.restart() : spans_.add(stream, tile, heads_, lead_);
  }

  void fetch_outputs(Prefetches& prefetches) {
    const View& out = problem_.out;
    if (out.stride[3] != (out.dtype == DType::kFloat32 ? 4 : 2)) return;
    for (int i = 0; i < block_.padded_rows(); ++i) {
      const QueryRow row = block_.rows[i];
      spans_.add(prefetches, out.at(row.request, row.token, row.head), problem_.value_width * out.stride[3]);
    }
  }

  // Computes a subtree. Finished subtrees wait on a stack until their sibling is done, as the bits of a counter do.
  void reduce_segments(Range segments, const Partial& result) {
    const auto stacked = [&](int level) { return level == 0 ? result : own_partial(level); };
    const int64_t end = segment_start(segments.end);
    int64_t place = segment_start(segments.begin);
    int current = 0;
    fetch(place, end, fetched_[current]).finish();
    on_matrix() ? matrix().pack_queries() : block_.pack_queries(problem_, query_runs(), queries_);

    int level = 0;
    for (int done = 1; done <= segments.size(); ++done, ++level) {
      const Partial partial = stacked(level);
      partial.clear();
      softmax_.start(partial);
      for (const int64_t stop = segment_start(segments.begin + done); place < stop; current ^= 1) {
        place += tile_size_;
        Prefetches prefetches = fetch(place, end, fetched_[current ^ 1]);
        if (place >= end && segments.size() == segments_) fetch_outputs(prefetches);
        consume(fetched_[current], prefetches);
      }
      softmax_.finish(partial);
      for (int carry = done; carry % 2 == 0; carry /= 2, --level) stacked(level - 1).merge(stacked(level));
    }
  }

  void run_convoy(const Task& task) {
    Convoy convoy(problem_, block_.spans[0], task.block.tokens, task.convoy, schedule_.convoy_memory(index_));
    const auto alone = [&](int token) {
      const Convoy::Leg leg{.token = token};
      block_.set(problem_, task.block, task.convoy.begin, {&leg, 1});
      return partial_of(convoy, token);
    };
    for (int token = 0; token < task.convoy.size(); ++token) {
      alone(token).clear();
      block_.keep_queries(problem_, query_runs(), convoy.queries(token));
    }
    choose_tiles();
    visit_blocks(task, convoy);
    for (int token = 0; token < task.convoy.size(); ++token)
      alone(token).store_results(problem_, block_, loader_.values(0));
  }

  Partial partial_of(const Convoy& convoy, int token) const {
    return {convoy.partial(token), problem_.group(), problem_.value_width};
  }

  void visit_blocks(const Task& task, Convoy& convoy) {
    const Stream& stream = problem_.streams[0];
    const int tiles = ceil_div(stream.block_size, max_of(tile_size_, kConvoyTile));
    const int step = round_up(ceil_div(stream.block_size, tiles), Softmax::kKeys);
    int furthest = 0;  // of the keys that have been asked for
    const auto fetch = [&](const Convoy::Party& party, int first, Tile& tile) {
      const Range keys = intersect({first, first + step}, party.keys);
      tile.stream = 0;
      tile.joined = tile.masked = false;
      tile.cut = keys.end > party.common.end;
      tile.take_range(stream, block_.spans[0], keys);
      const Prefetches prefetches = keys.end > furthest ? spans_.add(stream, tile, heads_, lead_) : spans_.restart();
      furthest = max_of(furthest, keys.end);
      return prefetches;
    };
    const Partial padding(schedule_.own_partial(index_, 0), problem_.group(), problem_.value_width);
    padding.clear();
    Convoy::Party party = convoy.next();
    fetch(party, party.keys.begin, fetched_[0]).finish();
    for (int current = 0; party.count > 0;) {
      const Convoy::Party next = convoy.next();
      block_.set(problem_, task.block, task.convoy.begin, party);
      on_matrix() ? matrix().pack_kept_queries(convoy, party)
                  : block_.pack_kept_queries(convoy, party, query_runs(), queries_);
      softmax_.start(padding);
      for (int i = 0; i < party.count; ++i)
        softmax_.resume(i * problem_.group(), partial_of(convoy, party.legs[i].token));
      for (int first = party.keys.begin; first < party.keys.end; first += step, current ^= 1) {
        const bool last = first + step >= party.keys.end;
        Prefetches prefetches =
            fetch(last ? next : party, last ? next.keys.begin : first + step, fetched_[current ^ 1]);
        for (int i = 0; first == party.keys.begin && i < next.count; ++i)
          spans_.add(prefetches, convoy.partial(next.legs[i].token), convoy.partial_bytes());
        for (int i = 0; last && i < next.count; ++i)
          spans_.add(prefetches, convoy.queries(next.legs[i].token), problem_.group() * query_runs().words() * 4);
        consume(fetched_[current], prefetches);
      }
      for (int i = 0; i < party.count; ++i)
        softmax_.suspend(i * problem_.group(), partial_of(convoy, party.legs[i].token));
      party = next;
    }
  }

  void consume(const Tile& tile, Prefetches& prefetches) {
    if (tile.count > 0) {
      block_.is_streamed ? consume_streamed(tile, prefetches) : consume_blocked(tile, prefetches);
    }
    prefetches.finish();
  }

  ScoreStep score_step(const Tile& tile, const Run& run, Range heads, int slice, float* scores) {
    const float* scales = run.operands == Operands::kShorts ? block_.integer_scales : block_.scales;
    const int words = query_runs().words();
    return {.keys = loader_.open(tile, run, heads),
            .count = tile.count,
            .queries = queries_ + slice * words * block_.stride + run.first_word * blocked::panel_rows(block_.stride),
            .query_words = words,
            .row_scales = scales + slice * block_.columns,
            .scores = scores,
            .stride = block_.stride,
            .is_band = block_.is_band,
            .first = run.first == 0};
  }

  ValueStep value_step(const Tile& tile, const Run& run, Range heads, int slice, const float* weights) {
    return {.values = loader_.open(tile, run, heads),
            .count = tile.count,
            .weights = weights,
            .sums = softmax_.sums().from(slice * block_.stride, run.first),
            .stride = block_.stride,
            .rows = block_.real_rows};
  }

  // Calls visit(run, heads, their first slice, sweep), with all the heads at once wherever the loader can open them.
  template <class Visit>
  ATTNKIT_INLINE void for_each_sweep(const Runs& runs, Visit visit) const {
    for (const Run& run : runs) {
      const streamed::Sweep sweep{.heads = run.direct ? heads_.size() : 1,
                                  .slices_per_head = block_.slices_per_head,
                                  .keys = sweep_keys_,
                                  .query_pitch = query_runs().words() * streamed::kRows,
                                  .rows = block_.real_rows,
                                  .head_rows = block_.head_rows,
                                  .in_strands = in_strands_};
      for (int head = heads_.begin; head < heads_.end; head += sweep.heads) {
        visit(run, Range{head, head + sweep.heads}, (head - heads_.begin) * block_.slices_per_head, sweep);
      }
    }
  }

  void consume_streamed(const Tile& tile, Prefetches& prefetches) {
    const auto scores = [&](int slice) { return scores_ + slice * streamed::kScorePitch; };
    for_each_sweep(loader_.streamed_keys(tile.stream),
                   [&](const Run& run, Range heads, int slice, streamed::Sweep sweep) {
                     const ScoreStep step = score_step(tile, run, heads, slice, scores(slice));
                     if (digits::suit(problem_, run))
                       return digits::score(digits::are_rounded(problem_), step, sweep, prefetches);
                     if (block_.stages_keys(problem_, run)) return staged::score(step, sweep, prefetches);
                     streamed::score(run.operands, step, sweep, prefetches);
                   });
    for (int slice = 0; slice < block_.slices; ++slice) {
      for (int i = 0; i < 4; ++i) prefetches.issue<4, streamed::kLeadLevel>();  // memory need not rest meanwhile
      softmax_.make_weights<Operands::kFloats>(tile, slice, scores(slice));
    }
    for_each_sweep(loader_.streamed_values(tile.stream),
                   [&](const Run& run, Range heads, int slice, streamed::Sweep sweep) {
                     const ValueStep step = value_step(tile, run, heads, slice, scores(slice));
                     if (staged::suit(sweep.slices_per_head)) return staged::weigh(step, sweep, prefetches);
                     streamed::weigh(pairs_, step, sweep, staged_, prefetches);
                   });
  }

  // A blocked slice is all the rows of a head.
  void consume_blocked(const Tile& tile, Prefetches& prefetches) {
    if (on_matrix()) return matrix().consume(tile, heads_, prefetches);
    for (int slice = 0; slice < block_.slices; ++slice) {
      const Range head{heads_.begin + slice, heads_.begin + slice + 1};
      for (const Run& run : loader_.blocked_keys(tile.stream)) {
        blocked::score(run, score_step(tile, run, head, slice, scores_), staged_, prefetches);
      }
      const auto weigh = [&]<Operands kOperands>() {
        softmax_.make_weights<kOperands>(tile, slice, scores_);
        for (const Run& run : loader_.values(tile.stream)) {
          blocked::weigh<kOperands>(value_step(tile, run, head, slice, scores_), staged_, prefetches);
        }
      };
      pairs_ ? weigh.operator()<kBestOperands>() : weigh.operator()<Operands::kFloats>();
    }
  }

  void clear_padding(const Task& task) const {
    static constexpr float kZeros[kMaxWidth] = {};
    const View& out = problem_.out;
    for (int token = task.padding.begin; token < task.padding.end; ++token) {
      for (int head = 0; head < problem_.heads; ++head) {
        const QueryRow row{task.block.request, task.block.tokens.first + token, head};
        store_floats(out.at(row.request, row.token, head), out.dtype, out.stride[3], problem_.value_width, kZeros);
        problem_.store_statistics(row, -kInfinity, -kInfinity);
      }
    }
  }

  const AttentionProblem& problem_;
  Schedule& schedule_;
  int index_;
  Loader loader_;

  // The current task.
  BlockRows block_;
  Softmax softmax_;
  Range heads_;
  bool pairs_ = false;  // whether weights and values may be multiplied as bfloat16
  bool in_strands_ = false;
  int tile_size_ = 0;
  int sweep_keys_ = 0;
  int64_t lead_ = kWholeTile;
  int segments_ = 0;
  int64_t second_stream_ = 0;

  Tile fetched_[2];
  SpanQueue spans_;
  alignas(kCacheLine) float staged_[kBlockRows * kMaxWidth];  // operands of blocked products, or sums of streamed ones
  alignas(kCacheLine) float scores_[kMaxTile * kBlockRows];
  alignas(kCacheLine) float queries_[kMaxWidth * kBlockRows];
};

static_assert(sizeof(Worker) <= kAttentionScratchBytes);

void work(const AttentionProblem& problem, Schedule& schedule, int index, void* scratch) {
  [[maybe_unused]] const MatrixEngine::Scope scope;
  Worker* worker = ::new (scratch) Worker(problem, schedule, index);
  for (Task task; schedule.take(task);) worker->run(task);
}

}  // namespace
}  // namespace attnkit::cpu::ATTNKIT_ISA

namespace attnkit::cpu {

template <>
void attend<ATTNKIT_ISA::kThisSet>(const AttentionProblem& problem, Schedule& schedule, int worker, void* scratch) {
  ATTNKIT_ISA::work(problem, schedule, worker, scratch);
}

}  // namespace attnkit::cpu
