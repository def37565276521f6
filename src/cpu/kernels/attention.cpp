// One worker's part of an attention call. docs/cpu-kernels.md explains the design.
#include "cpu/attention.h"

#include <new>

#include "cpu/kernels/attention/softmax.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

class Worker {
 public:
  Worker(const AttentionProblem& problem, Schedule& schedule, int index)
      : problem_(problem), schedule_(schedule), index_(index), loader_(problem), softmax_(problem, block_) {}

  void run(const Task& task) {
    if (task.padding.size() > 0) return clear_padding(task);
    block_.set(problem_, task.block);
    heads_ = task.block.kv_heads;
    pairs_ = kHasPairDot && !block_.is_narrow && problem_.compute_type == DType::kBFloat16;
    tile_size_ = block_.is_narrow ? narrow::kTile : pairs_ ? wide::kPairTile : wide::kTile;
    // Where each head's rows lie apart, a narrow tile would ask memory for short spans, so two are fetched together.
    fetch_size_ = block_.is_narrow && heads_lie_apart(problem_) ? 2 * tile_size_ : tile_size_;
    second_stream_ = round_up(block_.entries[0].size(), kSegmentUnit);
    segments_ = segment_count(int64_t{block_.entries[0].size()} + block_.entries[1].size(), task.block.row_blocks);

    const int parts = min_of(task.parts, segments_);
    if (task.part >= parts) return;
    const auto shared = [&](int part) { return partial_at(schedule_.shared_partial(task.first_partial + part)); };
    const Partial result = parts == 1 ? own_partial(0) : shared(task.part);
    reduce_segments({task.part * segments_ / parts, (task.part + 1) * segments_ / parts}, result);
    if (parts == 1) return result.store_results(problem_, block_, loader_.values(0));

    if (!schedule_.arrive(task, parts)) return;
    for (int reach = 1; reach < parts; reach *= 2) {
      for (int part = 0; part < parts; part += 2 * reach) shared(part).merge(shared(part + reach));
    }
    shared(0).store_results(problem_, block_, loader_.values(0));
  }

 private:
  Partial partial_at(float* memory) const { return {memory, block_, problem_.value_width}; }
  Partial own_partial(int level) const { return partial_at(schedule_.own_partial(index_, level)); }

  // A place counts the block's entries through both streams. The second stream starts on a tile's boundary.
  int64_t segment_start(int segment) const {
    return ceil_div(second_stream_ + block_.entries[1].size(), kSegmentUnit) * segment / segments_ * kSegmentUnit;
  }

  int64_t place_after(int64_t place) const {
    place += fetch_size_;
    return place >= block_.entries[0].size() ? max_of(place, second_stream_) : place;
  }

  void find_tile(int stream_index, Range entries, Tile& tile) const {
    const Stream& stream = problem_.streams[stream_index];
    const KeySpan& span = block_.spans[stream_index];
    tile.stream = stream_index;
    tile.entries = entries;
    if (stream.indices) {
      tile.take_indices(stream, span, block_.visible[stream_index], block_.rows[0].token);
    } else {
      tile.take_positions(stream, span);
    }
  }

  // Finds the keys at a place, and returns the prefetches for them.
  Prefetches fetch(int64_t place, int64_t end, Tile& tile) {
    const int stream = place >= second_stream_ ? 1 : 0;
    const Range all = block_.entries[stream];
    const int64_t skipped = stream == 1 ? place - second_stream_ : place;
    tile.count = 0;
    if (place >= end || skipped >= all.size()) return {};
    const int first = all.begin + static_cast<int>(skipped);
    find_tile(stream, {first, min_of(first + fetch_size_, all.end)}, tile);
    return lines_.list(problem_.streams[stream], tile, heads_);
  }

  void consume(const Tile& fetched, const Partial& partial, Prefetches& prefetches) {
    const Range entries = fetched.entries;
    const bool halves = entries.size() > tile_size_;
    const Tile& tile = halves ? half_ : fetched;
    for (int first = entries.begin; fetched.count > 0 && first < entries.end; first += tile_size_) {
      if (halves) find_tile(fetched.stream, {first, min_of(first + tile_size_, entries.end)}, half_);
      for (int slice = 0; tile.count > 0 && slice < block_.slices; ++slice) {
        score(tile, slice, prefetches);
        weigh(tile, slice, partial, prefetches);
      }
    }
  }

  // Computes a subtree. Finished subtrees wait on a stack until their sibling is done, as the bits of a counter do.
  void reduce_segments(Range segments, const Partial& result) {
    const auto stacked = [&](int level) { return level == 0 ? result : own_partial(level); };
    const int64_t end = segment_start(segments.end);
    int64_t place = segment_start(segments.begin);
    int current = 0;
    fetch(place, end, fetched_[current]).finish();
    block_.pack_queries(problem_, loader_.keys(0), queries_);

    int level = 0;
    for (int done = 1; done <= segments.size(); ++done, ++level) {
      const Partial partial = stacked(level);
      partial.clear();
      softmax_.start();
      for (const int64_t stop = segment_start(segments.begin + done); place < stop; current ^= 1) {
        place = place_after(place);
        Prefetches prefetches = fetch(place, end, fetched_[current ^ 1]);
        consume(fetched_[current], partial, prefetches);
        prefetches.finish();
      }
      softmax_.finish(partial);
      for (int carry = done; carry % 2 == 0; carry /= 2, --level) stacked(level - 1).merge(stacked(level));
    }
  }

  void score(const Tile& tile, int slice, Prefetches& prefetches) {
    const float* queries = queries_ + slice * block_.stride * round_up(problem_.key_width, kRunWidth);
    for (const Run& run : block_.is_narrow ? loader_.long_keys(tile.stream) : loader_.keys(tile.stream)) {
      const float* scales = run.operands == Operands::kShorts ? block_.integer_scales : block_.scales;
      const ScoreStep step{.keys = loader_.open(tile, run, block_.kv_head(slice)),
                           .count = tile.count,
                           .queries = queries + run.first * block_.stride,
                           .row_scales = scales + slice * block_.columns,
                           .scores = scores_,
                           .stride = block_.stride,
                           .first = run.first == 0};
      if (block_.is_narrow) {
        narrow::score(run.operands, step, prefetches);
      } else {
        wide::score(run.operands, step, staged_, prefetches);
      }
    }
  }

  void weigh(const Tile& tile, int slice, const Partial& partial, Prefetches& prefetches) {
    constexpr Operands kBest = kHasPairDot ? Operands::kPairs : Operands::kFloats;
    if (pairs_) {
      softmax_.make_weights<kBest>(tile, slice, scores_);
    } else {
      softmax_.make_weights<Operands::kFloats>(tile, slice, scores_);
    }
    for (const Run& run : loader_.values(tile.stream)) {
      const ValueStep step{.values = loader_.open(tile, run, block_.kv_head(slice)),
                           .count = tile.count,
                           .weights = scores_,
                           .corrections = softmax_.corrections(),
                           .sums = partial.values(run.first / kRunWidth, slice * block_.stride),
                           .stride = block_.stride,
                           .rows = block_.real_rows};
      if (block_.is_narrow) {
        narrow::weigh(step, prefetches);
      } else if (pairs_) {
        wide::weigh<kBest>(step, staged_, prefetches);
      } else {
        wide::weigh<Operands::kFloats>(step, staged_, prefetches);
      }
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
  bool pairs_ = false;  // whether weights and values are multiplied as bfloat16
  int tile_size_ = 0;
  int fetch_size_ = 0;
  int segments_ = 0;
  int64_t second_stream_ = 0;

  Tile fetched_[2];
  Tile half_;
  LineList lines_;
  alignas(kCacheLine) float staged_[kMaxTile * kRunWidth];
  alignas(kCacheLine) float scores_[kMaxTile * kBlockRows];
  alignas(kCacheLine) float queries_[kMaxWidth * kBlockRows];
};

static_assert(sizeof(Worker) <= kAttentionScratchBytes);

void work(const AttentionProblem& problem, Schedule& schedule, int index, void* scratch) {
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
