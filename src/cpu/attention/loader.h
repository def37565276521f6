// The loader. It cuts rows into runs of channels, and presents a run of a tile to the products in one form, whatever
// the cache's layout and format.
#pragma once

#include "cpu/attention/codes.h"
#include "cpu/products/matrix.h"
#include "cpu/rows/scale_table.h"

namespace attnkit::cpu::ATTNKIT_ISA {

constexpr int kMaxRuns = kMaxWidth / kRunWidth;

// A blocked product reads this many adjacent words of a key at each turn. A twin of any operands is whole turns.
constexpr int kTurnWords = min_of(kLanes, 8);

// It stages this many channels of bfloat16 at once, which take the room of one run of floats.
constexpr int kStagedPairsWidth = 2 * kRunWidth;

struct Run {
  int first = 0;
  int width = 0;
  // Whether vectors can be loaded straight from the cache: the run is whole vectors of one part, none of which crosses
  // a strip. If not, as at the end of an odd width, decode_part makes fp32 rows of it.
  bool direct = false;
  bool adjacent = false;  // the same holds for twins
  // A twin of bfloat16 widens most cheaply into its even and its odd channels. Queries and sums then follow that order.
  bool split = false;
  Part part = kMain;
  int part_first = 0;
  Scales scales = Scales::kNone;
  // Scales of channels that hold for every key are left out of the products. They go into the queries or the results.
  bool folded = false;

  // Keys only.
  Operands operands = Operands::kFloats;
  bool in_place = false;  // the cache holds the operands themselves, so a blocked product needs no copy
  int first_word = 0;     // of a row of packed queries

  ATTNKIT_INLINE int words() const { return round_up(width, kRunWidth) / channels_per_word(operands); }

  // For queries that must stay as they are.
  ATTNKIT_INLINE void unfold() {
    if (folded) scales = Scales::kPerChannel;
    folded = false;
  }
};

struct Runs {
  Run runs[kMaxRuns];
  int count = 0;

  ATTNKIT_INLINE const Run* begin() const { return runs; }
  ATTNKIT_INLINE const Run* end() const { return runs + count; }
  // Of a row of packed queries.
  ATTNKIT_INLINE int words() const { return runs[count - 1].first_word + runs[count - 1].words(); }
};

// Multiplies a run of one row by the scales that its products leave out.
inline void apply_folded_scales(const Stream& stream, const Run& run, int head, float* row) {
  const View& stored = part_of(stream, run.part).scales;
  alignas(kCacheLine) float scales[kRunWidth];
  load_floats(stored.at(0, 0, head, run.part_first), DType::kFloat32, stored.stride[3], run.width, scales);
  for (int c = 0; c < run.width; c += kLanes) store(row + c, load(row + c) * load(scales + c));
}

class Loader {
 public:
  explicit Loader(const AttentionProblem& problem) : problem_(problem) {
    for (int i = 0; i < problem.stream_count; ++i) {
      const Stream& stream = problem.streams[i];
      keys_[i] = cut(stream, problem.key_width, false);
      values_[i] = cut(stream, problem.value_width, stream.values.width != 0);
      for (int part = 0; part < kParts; ++part) {
        const RowPart& stored = part_of(stream, part);
        for (int v = 0; v < stored.width / kLanes; ++v) offsets_[i][part][v] = stored.channel_offset(v * kLanes);
        if (!has_small_groups(stored)) continue;
        scale_values_[i][part] = scale_table(stored.scales.dtype, code_unit(stored.codes.dtype));
        for (int v = 0; v < stored.width / kLanes; ++v) {
          scale_offsets_[i][part][v] = (v * kLanes >> stored.group_shift) * stored.scales.stride[3];
        }
      }
    }
    choose_order(keys_);
    choose_order(values_);
    Runs blocked[2] = {keys_[0], keys_[1]};
    set_operands(keys_, false);
    set_operands(blocked, true);
    blocked_queries_ = blocked[0];
    for (int i = 0; i < problem.stream_count; ++i) {
      streamed_keys_[i] = join(problem.streams[i], keys_[i], both_direct);
      streamed_values_[i] = join(problem.streams[i], values_[i], both_direct);
      blocked_keys_[i] = join(problem.streams[i], blocked[i], join_when_blocked);
    }
    suits_matrix_ = kHasMatrixEngine && weighs_pairs() && !problem.quantises_q && cut_for_matrix();
    for (int key = 0; key < kMaxTile; ++key) decoded_rows_[key] = reinterpret_cast<const char*>(decoded_[key]);
    for (int v = 0; v < kRunWidth / kLanes; ++v) decoded_offsets_[v] = int64_t{v} * kVectorBytes;
  }

  // Run i is the same channels, with the same operands and order, in both streams. Queries are packed by these.
  const Runs& streamed_queries() const { return keys_[0]; }
  const Runs& blocked_queries() const { return blocked_queries_; }
  const Runs& values(int stream) const { return values_[stream]; }
  // The same, joined as far as the format and the product allow.
  const Runs& streamed_keys(int stream) const { return streamed_keys_[stream]; }
  const Runs& streamed_values(int stream) const { return streamed_values_[stream]; }
  const Runs& blocked_keys(int stream) const { return blocked_keys_[stream]; }

  // Whether a MatrixEngine can make the products. It has runs of keys of its own: those by which queries are packed,
  // and the same joined.
  bool suits_matrix() const { return suits_matrix_; }
  const Runs& matrix_queries() const { return matrix_queries_; }
  const Runs& matrix_keys(int stream) const { return matrix_keys_[stream]; }

  // Whether weights and values may be rounded to bfloat16: the queries are, and no value has more bits to lose.
  bool weighs_pairs() const {
    bool may = problem_.compute_type == DType::kBFloat16;
    for (int i = 0; i < problem_.stream_count; ++i) {
      const Stream& stream = problem_.streams[i];
      for (const RowPart* part : {&stream.keys.main, &stream.keys.rope, &stream.values}) {
        may = may && part->codes.dtype != DType::kFloat16 && part->codes.dtype != DType::kFloat32;
      }
    }
    return may;
  }

  // Valid until the next call. A run that is not direct opens for one head only.
  const Codes& open(const Tile& tile, const Run& run, Range heads) {
    if (!run.direct) return decode(tile, run, heads.begin);
    const RowPart& part = part_of(problem_.streams[tile.stream], run.part);
    codes_.rows = tile.rows[run.part];
    codes_.head_offset = heads.begin * part.codes.stride[2];
    codes_.head_stride = part.codes.stride[2];
    codes_.vector_offsets = offsets_[tile.stream][run.part] + run.part_first / kLanes;
    codes_.scale_rows = tile.scale_rows[run.part];
    codes_.scale_offsets = scale_offsets_[tile.stream][run.part] + run.part_first / kLanes;
    codes_.scale_values = scale_values_[tile.stream][run.part];
    codes_.nibbles = part.nibbles;
    codes_.type = part.codes.dtype;
    codes_.vectors = run.width / kLanes;
    codes_.adjacent = run.adjacent;
    codes_.split = run.split;
    codes_.scales = run.scales;
    codes_.unit = run.folded && part.codes.dtype == DType::kInt8;
    for (int i = 0; run.scales != Scales::kNone && run.scales != Scales::kPerGroup && i < heads.size(); ++i) {
      if (run.scales == Scales::kPerKey) {
        find_key_scales(tile, part, heads.begin + i, run, codes_.key_scales[i]);
      } else {
        find_channel_scales(part, heads.begin + i, run, i * codes_.channel_pitch());
      }
    }
    return codes_;
  }

 private:
  Runs cut(const Stream& stream, int width, bool own_values) const {
    Runs runs;
    for (int first = 0; first < width; first += kRunWidth) {
      Run& run = runs.runs[runs.count++];
      run.first = first;
      run.width = min_of(width - first, kRunWidth);
      run.part = own_values ? kValues : first < stream.keys.main.width ? kMain : kRope;
      run.part_first = run.part == kRope ? first - stream.keys.main.width : first;
      const RowPart& part = part_of(stream, run.part);
      run.adjacent = in_vectors(part, run, kTwin);
      run.direct = run.part_first + run.width <= part.width &&
                   (part.element_size == 1 ? run.adjacent : in_vectors(part, run, kLanes));
      if (part.scaling == Scaling::kNone) continue;
      run.folded = run.direct && part.group_shift == 0 && !part.offsets && problem_.stream_count == 1;
      run.scales = part.scaled_by_channel() && !run.folded ? Scales::kPerChannel : Scales::kPerKey;
      if (!has_small_groups(part)) continue;
      run.scales = Scales::kPerGroup;
      // A byte of such nibbles has a channel from each half of its block, so readers take only whole blocks.
      const bool cuts_block = part.nibbles == Nibbles::kInt4Halves && run.width % kGgmlBlock != 0;
      run.direct = run.direct && has_group_reader(part) && !cuts_block;
    }
    return runs;
  }

  static bool has_small_groups(const RowPart& part) {
    return part.writer_picks_scales() && (1 << part.group_shift < kRunWidth || part.nibbles != Nibbles::kNone);
  }

  static bool has_group_reader(const RowPart& part) {
    const DType scales = part.scales.dtype;
    if (part.scales_among_codes()) return scales == DType::kFloat16 && 1 << part.group_shift == kGgmlBlock;
    return size_of(scales) == 1 && part.scales.stride[2] == 0 &&
           (part.codes.dtype == DType::kFloat8E4M3 || part.nibbles == Nibbles::kFloat4Pairs);
  }

  // Whether bfloat16 holds a part's codes exactly, and the scales of its groups too, where those go with the codes.
  static bool exact_in_pairs(const RowPart& part) {
    return part.codes.dtype == DType::kBFloat16 || (part.element_size == 1 && !part.scales_among_codes());
  }

  static bool in_vectors(const RowPart& part, const Run& run, int channels) {
    return run.width % channels == 0 && run.part_first % channels == 0 && 1 << part.strip_shift >= channels;
  }

  // Narrower operands must hold the queries exactly, and in a streamed product the codes too. A blocked one may round
  // quantised keys to bfloat16, as it does values: floats would take twice as long.
  Operands choose_operands(int index, bool blocked) const {
    const bool int8_queries = problem_.q.dtype == DType::kInt8 && keys_[0].runs[index].first < problem_.q_width;
    const bool bfloat16_queries = problem_.compute_type == DType::kBFloat16 && !problem_.quantises_q;
    const Operands narrow = int8_queries ? Operands::kShorts : bfloat16_queries ? kBestOperands : Operands::kFloats;
    for (int i = 0; i < problem_.stream_count; ++i) {
      const Run& run = keys_[i].runs[index];
      const RowPart& part = part_of(problem_.streams[i], run.part);
      const bool exact = !run.folded && run.scales != Scales::kPerChannel && exact_in_pairs(part);
      const bool rounds = blocked && narrow == Operands::kPairs && part.element_size == 1;
      if (!run.direct || !(exact || rounds)) return Operands::kFloats;
    }
    return narrow;
  }

  void set_operands(Runs (&streams)[2], bool blocked) const {
    for (int index = 0, word = 0; index < streams[0].count; ++index) {
      const Operands operands = choose_operands(index, blocked);
      for (int i = 0; i < problem_.stream_count; ++i) {
        Run& run = streams[i].runs[index];
        const RowPart& part = part_of(problem_.streams[i], run.part);
        run.operands = operands;
        if (operands != Operands::kFloats) run.unfold();
        run.in_place = operands == Operands::kPairs && part.codes.dtype == DType::kBFloat16 && run.width % kTwin == 0 &&
                       in_vectors(part, run, 2 * kTurnWords);
        run.first_word = word;
      }
      word += streams[0].runs[index].words();
    }
  }

  // The engine has no floats, so queries must fit its operands as they are, and no scale is folded into them. kFloats
  // then stands for keys that bfloat16 does not hold: see matrix.h.
  bool cut_for_matrix() {
    Runs keys[2] = {keys_[0], keys_[1]};
    for (int index = 0, word = 0; index < keys[0].count; ++index) {
      bool exact = true;
      bool bytes = true;
      for (int i = 0; i < problem_.stream_count; ++i) {
        Run& run = keys[i].runs[index];
        const RowPart& part = part_of(problem_.streams[i], run.part);
        run.unfold();
        const bool plain = part.codes.dtype == DType::kBFloat16 && run.part_first + run.width <= part.width;
        exact = exact && (plain || (run.direct && run.scales != Scales::kPerChannel && exact_in_pairs(part)));
        bytes = bytes && part.codes.dtype == DType::kInt8;
      }
      const bool int8_queries = problem_.q.dtype == DType::kInt8 && keys[0].runs[index].first < problem_.q_width;
      if (int8_queries && !(exact && bytes)) return false;
      for (Runs& runs : keys) {
        runs.runs[index].operands = int8_queries ? Operands::kQuads : exact ? Operands::kPairs : Operands::kFloats;
        runs.runs[index].first_word = word;
      }
      word += keys[0].runs[index].words();
    }
    matrix_queries_ = keys[0];
    for (int i = 0; i < problem_.stream_count; ++i) matrix_keys_[i] = join(problem_.streams[i], keys[i], both_direct);
    return true;
  }

  void choose_order(Runs (&streams)[2]) const {
    for (int index = 0; index < streams[0].count; ++index) {
      bool split = true;
      for (int i = 0; i < problem_.stream_count; ++i) {
        const Run& run = streams[i].runs[index];
        split = split && run.direct && part_of(problem_.streams[i], run.part).codes.dtype == DType::kBFloat16;
      }
      for (Runs& runs : streams) runs.runs[index].split = split;
    }
  }

  static bool both_direct(const Run& last, const Run& run) { return last.direct && run.direct; }

  static bool join_when_blocked(const Run& last, const Run& run) {
    if (last.in_place) return run.in_place;
    return both_direct(last, run) && run.operands == Operands::kPairs && last.width + run.width <= kStagedPairsWidth;
  }

  static Runs join(const Stream& stream, const Runs& runs, bool (*may_join)(const Run& last, const Run& run)) {
    Runs joined;
    for (const Run& run : runs) {
      Run& last = joined.runs[max_of(joined.count - 1, 0)];
      const int shift = part_of(stream, run.part).group_shift;
      const bool one_scale =
          run.scales != Scales::kPerKey || run.folded || last.part_first >> shift == run.part_first >> shift;
      const bool alike = last.operands == run.operands && last.split == run.split;
      if (may_join(last, run) && last.part == run.part && alike && one_scale) {
        last.adjacent = last.adjacent && run.adjacent;
        last.width += run.width;
      } else {
        joined.runs[joined.count++] = run;
      }
    }
    return joined;
  }

  static void find_key_scales(const Tile& tile, const RowPart& part, int head, const Run& run, float* scales) {
    const int keys = tile.padded_count();
    const float unit = run.operands == Operands::kPairs ? 1 : code_unit(part.codes.dtype);
    if (!scales_by_slot(part)) {
      const Floats scale = splat(run.folded ? unit : unit * part.scale({0, 0}, head, run.part_first));
      for (int key = 0; key < keys; key += kLanes) store(scales + key, scale);
      return;
    }
    const char* const* rows = tile.scale_rows[run.part];
    const int64_t offset = head * part.scales.stride[2] + (run.part_first >> part.group_shift) * part.scales.stride[3];
    if (part.scales.dtype == kExponentByte) {
      alignas(kCacheLine) uint32_t exponents[kMaxTile] = {};
      for (int key = 0; key < keys; ++key) exponents[key] = load_as<uint8_t>(rows[key] + offset);
      for (int key = 0; key < keys; key += kLanes)
        store(scales + key, unit * powers_of_two(load_as<Words>(exponents + key)));
    } else {
      for (int key = 0; key < keys; ++key) scales[key] = unit * load_scale(rows[key] + offset, part.scales.dtype);
    }
  }

  void find_channel_scales(const RowPart& part, int head, const Run& run, int at) {
    float* scales = codes_.channel_scales + at;
    float* offsets = codes_.channel_offsets + at;
    if (part.group_shift == 0) {
      load_floats(part.scales.at(0, 0, head, run.part_first), DType::kFloat32, part.scales.stride[3], run.width,
                  scales);
    } else {
      for (int c = 0; c < run.width; c += kLanes) store(scales + c, splat(part.scale({0, 0}, head, 0)));
    }
    if (part.offsets) {
      load_floats(part.offsets.at(head, run.part_first), part.offsets.dtype, part.offsets.stride[1], run.width,
                  offsets);
    }
    for (int c = 0; c < run.width; c += kLanes) {
      store(offsets + c, part.offsets ? load(offsets + c) / code_unit(part.codes.dtype) : Floats{});
      store(scales + c, load(scales + c) * code_unit(part.codes.dtype));
    }
  }

  // Plain, adjacent channels. The last vector is loaded so that it ends with the run, where the row may end too, and
  // its lanes are then moved down.
  template <DType kType>
  void widen(const Tile& tile, const Run& run, int64_t offset) {
    const int whole = (run.width - 1) / kLanes * kLanes;
    const Ints sources = lane_indices() + (whole + kLanes - run.width);
    const int64_t last = int64_t{run.width - kLanes} * kSizeOf<kType>;
    const char* const* rows = tile.rows[run.part];
    for (int key = 0, end = tile.padded_count(); key < end; ++key) {
      const char* row = rows[key] + offset;
      for (int64_t c = 0; c < whole; c += kLanes) store(decoded_[key] + c, load<kType>(row + c * kSizeOf<kType>));
      store(decoded_[key] + whole, sources < kLanes ? permute(load<kType>(row + last), sources) : Floats{});
    }
  }

  const Codes& decode(const Tile& tile, const Run& run, int head) {
    const Stream& stream = problem_.streams[tile.stream];
    const RowPart& part = part_of(stream, run.part);
    const int within = min_of(run.width, part.width - run.part_first);
    codes_.vectors = ceil_div(run.width, kLanes);
    const bool plain = within == run.width && part.scaling == Scaling::kNone && part.contiguous();
    if (plain && run.part_first + run.width >= kLanes) {
      const int64_t offset = head * part.codes.stride[2] + part.channel_offset(run.part_first);
      with_type(part.codes.dtype, [&]<DType kType>() { widen<kType>(tile, run, offset); });
    } else {
      for (int key = 0; key < tile.padded_count(); ++key) {
        const Slot slot = tile.slots[key];
        float* row = decoded_[key];
        store(row + (codes_.vectors - 1) * kLanes, Floats{});
        decode_part(part, slot, head, run.part_first, within, row);
        if (within < run.width) decode_part(stream.keys.rope, slot, head, 0, run.width - within, row + within);
      }
    }
    codes_.rows = codes_.scale_rows = decoded_rows_;
    codes_.head_offset = 0;
    codes_.head_stride = 0;
    codes_.vector_offsets = decoded_offsets_;
    codes_.type = DType::kFloat32;
    codes_.scales = Scales::kNone;
    codes_.split = false;
    return codes_;
  }

  alignas(kCacheLine) float decoded_[kMaxTile][kRunWidth];
  const char* decoded_rows_[kMaxTile];
  int64_t decoded_offsets_[kRunWidth / kLanes];
  Codes codes_;
  const AttentionProblem& problem_;
  Runs keys_[2];
  Runs values_[2];
  Runs streamed_keys_[2];
  Runs streamed_values_[2];
  Runs blocked_queries_;
  Runs blocked_keys_[2];
  Runs matrix_queries_;
  Runs matrix_keys_[2];
  bool suits_matrix_ = false;
  int64_t offsets_[2][kParts][kMaxWidth / kLanes];
  int64_t scale_offsets_[2][kParts][kMaxWidth / kLanes];
  const float* scale_values_[2][kParts];
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
