// A block's query rows as the kernel holds them: cut into slices, with what each one selects.
#pragma once

#include "cpu/attention/blocked.h"
#include "cpu/attention/convoy.h"
#include "cpu/attention/digits.h"
#include "cpu/attention/listed_keys.h"
#include "cpu/attention/seen_keys.h"
#include "cpu/attention/staged.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// A column is a lane of a vector of scores. In a blocked slice that is a row; a streamed one repeats its rows across
// one vector. What the softmax needs of a row is kept by column.
constexpr int kMaxColumns = kBlockRows / streamed::kRows * kLanes;

static_assert(kBlockRows <= SeenKeys::kMostTokens && kBlockRows <= ListedKeys::kMostTokens);

// Whether a stream's lists need ListedKeys. Others name single keys, which a tile takes by itself.
ATTNKIT_INLINE bool has_general_lists(const Stream& stream) {
  return stream.indices && (stream.block_size > 1 || stream.mask);
}

struct BlockRows {
  bool suits_matrix;  // the problem does
  bool on_matrix;
  bool is_streamed;
  bool is_band;  // of a larger block
  int first_token;
  int slices;
  int slices_per_head;
  int real_rows;  // per KV head
  int head_rows;  // the same with padding
  int stride;     // rows per slice, with padding
  int columns;    // per slice

  // Padding repeats its KV head's last row, so that it needs no care until results are stored.
  QueryRow rows[kBlockRows];
  bool is_padding[kBlockRows];

  KeySpan spans[2];
  Range entries[2];      // all that any row selects
  Range common[2];       // what every row selects
  Range visible[2];      // for lists of single keys, where the block is one token
  SeenKeys seen[2];      // if the stream has holes; entries are then the ranks of these
  ListedKeys listed[2];  // likewise, if it has_general_lists

  alignas(kCacheLine) float scales[kMaxColumns];
  alignas(kCacheLine) float integer_scales[kMaxColumns];  // with the scale of an int8 query
  alignas(kCacheLine) float slopes[kMaxColumns];
  alignas(kCacheLine) int positions[kMaxColumns];
  alignas(kCacheLine) int begins[2][kMaxColumns];
  alignas(kCacheLine) int ends[2][kMaxColumns];
  alignas(kCacheLine) int tokens[kMaxColumns];  // from the block's first

  ATTNKIT_INLINE int padded_rows() const { return slices * stride; }
  ATTNKIT_INLINE int keys_per_vector() const { return is_streamed ? streamed::kKeysPerVector : 1; }
  ATTNKIT_INLINE bool stages_keys(const AttentionProblem& problem, const Run& run) const {
    return staged::suit(slices_per_head) && problem.key_width <= staged::kWidestKeys &&
           run.operands == Operands::kFloats && !digits::suit(problem, run);
  }

  void set(const AttentionProblem& problem, const Schedule& schedule, const Block& block) {
    const int group = problem.group();
    first_token = block.tokens.first + static_cast<int>(block.first_row / group);
    real_rows = block.band.size();
    is_band = real_rows < block.rows;
    is_streamed = block.rows <= streamed::most_slices(problem.streams[0]) * streamed::kRows;
    stride = is_streamed ? streamed::kRows : blocked::stride_for(block.rows);
    on_matrix = suits_matrix && !is_streamed && stride % kStripColumns == 0;
    if (is_band) stride = round_up(real_rows, kBandRows);
    columns = max_of(stride, kLanes);
    slices_per_head = ceil_div(real_rows, stride);
    head_rows = heads_share_slices(problem, block.rows) ? 1 : slices_per_head * stride;
    slices = ceil_div(head_rows * block.kv_heads.size(), stride);
    for (int i = 0; i < 2; ++i) {
      if (i < problem.stream_count) spans[i] = problem.streams[i].span(block.request, block.kv_heads.begin);
      entries[i] = {};
      common[i] = {0, kMaxLength};
    }

    const Range own{block.band.begin, block.band.begin + head_rows};
    int token = static_cast<int>(block.first_row / group);
    int head = static_cast<int>(block.first_row % group);
    Selection selections[2];
    for (int row = 0; row < max_of(own.end, block.rows); ++row) {
      if (row > 0 && row < block.rows && ++head == group) {
        head = 0;
        ++token;
      }
      for (int i = 0; i < problem.stream_count && (row == 0 || head == 0); ++i) {
        selections[i] = problem.streams[i].select(spans[i], block.tokens, token);
        include(i, selections[i]);
      }
      for (int kv = 0; own.contains(row) && kv < block.kv_heads.size(); ++kv) {
        const int index = kv * own.size() + row - own.begin;
        rows[index] = {block.request, block.tokens.first + token, (block.kv_heads.begin + kv) * group + head};
        is_padding[index] = row >= block.rows;
        prefetch_query(problem, rows[index]);
        set_columns(problem, index, selections);
      }
    }
    for (int index = head_rows * block.kv_heads.size(); index < padded_rows(); ++index) {
      rows[index] = rows[index - 1];
      is_padding[index] = true;
      set_columns(problem, index, selections);
    }
    const Range which{static_cast<int>(block.first_row / group), token + 1};
    for (int i = 0; i < problem.stream_count; ++i) {
      if (problem.streams[i].has_holes()) {
        seen[i].set(problem.streams[i], schedule.summary(i), block.request, block.tokens, which, block.kv_heads);
        entries[i] = {0, seen[i].count()};
      } else if (has_general_lists(problem.streams[i])) {
        listed[i].set(problem, i, block.request, block.tokens, which, block.kv_heads.begin);
        entries[i] = {0, listed[i].count()};
      }
    }
  }

  // For one KV head and stream, after set(). The stride is always one at which a score's sum takes the same order.
  void set(const AttentionProblem& problem, const Block& block, int leader, const Convoy::Party& party) {
    const int group = problem.group();
    real_rows = party.count * group;
    first_token = block.tokens.first + leader;
    is_streamed = is_band = false;
    slices = slices_per_head = 1;
    on_matrix = suits_matrix;
    columns = stride = on_matrix ? round_up(real_rows, kStripColumns)
                                 : blocked::stride_for(max_of(real_rows, (blocked::Shape::kVectors / 2 + 1) * kLanes));
    for (int index = 0, member = 0, head = 0; index < stride; ++index) {
      const Convoy::Leg& leg = party.legs[member];
      const Selection selections[2] = {{leg.position, leg.keys, leg.keys}};
      rows[index] = {block.request, first_token + leg.token, block.kv_heads.begin * group + head};
      is_padding[index] = index >= real_rows;
      set_columns(problem, index, selections);
      if (index + 1 < real_rows && ++head == group) {
        head = 0;
        ++member;
      }
    }
  }

  // Keeps the real rows as operands, one after another, for pack_kept_queries.
  void keep_queries(const AttentionProblem& problem, const Runs& runs, float* kept) const {
    alignas(kCacheLine) float words[kRunWidth];
    for (int row = 0; row < real_rows; ++row) {
      for (const Run& run : runs) {
        load_query(problem, rows[row], run, words);
        memcpy(kept + row * runs.words() + run.first_word, words, run.words() * sizeof(float));
      }
    }
  }

  void find_kept_queries(const Convoy& convoy, const Convoy::Party& party, int words, const float** kept) const {
    for (int member = 0, group = real_rows / party.count; member < party.count; ++member) {
      for (int head = 0; head < group; ++head)
        kept[member * group + head] = convoy.queries(party.legs[member].token) + head * words;
    }
    for (int row = real_rows; row < stride; ++row) kept[row] = kept[0];
  }

  void pack_kept_queries(const Convoy& convoy, const Convoy::Party& party, const Runs& runs, float* packed) const {
    const int words = runs.words();
    const float* kept[kBlockRows];
    find_kept_queries(convoy, party, words, kept);
    for (int first = 0; first < stride; first += kLanes) {
      for (int word = 0; word < words; word += kLanes) {
        blocked::pack_queries([&](int i) { return load(kept[first + i] + word); }, first, stride, false, words,
                              packed + word * blocked::panel_rows(stride));
      }
    }
  }

  // Fills `packed` with [slice][run], each in the layout of the slice's product.
  void pack_queries(const AttentionProblem& problem, const Runs& runs, float* packed) const {
    alignas(kCacheLine) float words[kLanes][kRunWidth];
    const int at_once = is_streamed ? streamed::kRows : kLanes;
    for (int first = 0; first < padded_rows(); first += at_once) {
      float* slice = packed + first / stride * stride * runs.words();
      for (const Run& run : runs) {
        for (int i = 0; i < at_once; ++i) load_query(problem, rows[first + i], run, words[i]);
        for (int word = 0; word * channels_per_word(run.operands) < round_up(run.width, kTwin); word += kLanes) {
          float* to = slice + (run.first_word + word) * blocked::panel_rows(stride);
          const auto load_row = [&](int i) { return load(words[i] + word); };
          if (!is_streamed) blocked::pack_queries(load_row, first % stride, stride, is_band, runs.words(), to);
          for (int i = 0; is_streamed && i < at_once; ++i) store(to + i * kLanes, load_row(i));
        }
        for (int c = 0; is_streamed && digits::suit(problem, run) && c < run.width; c += digits::kBlock)
          digits::pack(slice + (run.first_word + c) * stride, problem.streams[0].keys.main.nibbles,
                       digits::are_rounded(problem));
        for (int c = 0; is_streamed && stages_keys(problem, run) && c < round_up(run.width, kTwin); c += kLanes)
          staged::pack(slice + (run.first_word + c) * stride);
      }
    }
  }

  // One run of one row as operands, with zeros after it.
  static void load_query(const AttentionProblem& problem, QueryRow row, const Run& run, float* to) {
    const Operands operands = run.operands;
    const auto load_from = [&](const View& view, int first, int count, float* into) {
      load_floats(view.at(row.request, row.token, row.head, first), view.dtype, view.stride[3], count, into);
    };
    const int plain = clamp_to(problem.q_width - run.first, 0, run.width);
    if ((run.split || operands == Operands::kPairs) && plain == kRunWidth && !problem.quantises_q &&
        problem.q.dtype == DType::kBFloat16 && problem.q.stride[3] == 2) {
      const auto* from = problem.q.at<uint16_t>(row.request, row.token, row.head, run.first);
      for (int c = 0; c < kRunWidth; c += kTwin) {
        const auto pairs = load_as<Words>(from + c);
        if (operands == Operands::kPairs) {
          store_as(to + c / 2, pairs);
        } else {
          store(to + c, low_halves(pairs));
          store(to + c + kLanes, high_halves(pairs));
        }
      }
      return;
    }
    for (int c = plain / kLanes * kLanes; c < kRunWidth; c += kLanes) store(to + c, Floats{});
    if (plain > 0) load_from(problem.q, run.first, plain, to);
    if (problem.q_scale && operands == Operands::kFloats) {
      const float scale = problem.q_scale.real(row.request, row.token, row.head);
      for (int c = 0; c < plain; c += kLanes) store(to + c, load(to + c) * scale);
    }
    if (plain < run.width)
      load_from(problem.q_rope, run.first + plain - problem.q_width, run.width - plain, to + plain);
    for (int c = 0; problem.quantises_q && c < run.width; c += kGgmlBlock) round_to_q8_0(to + c);
    if (run.folded) apply_folded_scales(problem.streams[0], run, row.head / problem.group(), to);
    if (const int last = (run.width - 1) / kLanes * kLanes; last % kTwin == 0) {
      // The keys' last vector is read twice. A query of 0 against the repeat would turn an infinite key into NaN.
      const Floats half = load(to + last) * 0.5F;
      store_twin(to + last, {half, half});
    }
    for (int c = 0; operands == Operands::kFloats && run.split && c < kRunWidth; c += kTwin) split_twin(to + c);
    pack_words(operands, to, kRunWidth);
  }

 private:
  void include(int stream, const Selection& selection) {
    const Range own = selection.entries;
    entries[stream] = hull(entries[stream], own);
    common[stream] = intersect(common[stream], own);
    visible[stream] = selection.visible;
  }

  ATTNKIT_INLINE static void prefetch_query(const AttentionProblem& problem, QueryRow row) {
    for (int c = 0; c < problem.q_width; c += int{kCacheLine} / 2)
      prefetch(problem.q.at(row.request, row.token, row.head, c));
  }

  ATTNKIT_INLINE void set_columns(const AttentionProblem& problem, int index, const Selection* selections) {
    const QueryRow row = rows[index];
    const float scale = problem.row_scale(row);
    const float q_scale = problem.q_scale ? problem.q_scale.real(row.request, row.token, row.head) : 1;
    const float slope = problem.alibi_slopes ? problem.alibi_slopes.real(row.request, row.head) : 0;
    const int first = is_streamed ? index / streamed::kRows * kLanes + index % streamed::kRows : index;
    for (int repeat = 0; repeat < keys_per_vector(); ++repeat) {
      const int column = first + repeat * streamed::kRows;
      scales[column] = scale;
      integer_scales[column] = scale * q_scale;
      slopes[column] = slope;
      positions[column] = selections[0].position;
      tokens[column] = row.token - first_token;
      for (int i = 0; i < 2; ++i) {
        begins[i][column] = selections[i].entries.begin;
        ends[i][column] = selections[i].entries.end;
      }
    }
  }
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
