// Products for slices of four rows, as in GQA decode. Memory limits them, so they convert codes in registers as they
// come from the cache. The lanes hold channels. They take all the KV heads of a block in one sweep, a few keys at a
// time, so that they follow the order of memory and each line is still near at hand after its prefetch.
#pragma once

#include "cpu/attention/steps.h"
#include "cpu/products/engine.h"

namespace attnkit::cpu::ATTNKIT_ISA::streamed {

constexpr int kRows = 4;
constexpr int kTile = 64;
constexpr int kSums = kRegisters / 2;  // vectors; the other registers hold codes as they are converted

// Of one KV head. Blocked products pad their rows to whole vectors, and win once they fill them or multiply pairs.
// Zen's streamed products keep up if there is nothing to convert, and they read memory in a better order.
ATTNKIT_INLINE int most_slices(const Stream& stream) {
  const bool plain_values = stream.values.width != 0 && stream.values.element_size == 2;
  return kLanes == 4 ? 1 : !kHasPairDot || (kForZen && plain_values) ? 3 : 2;
}

// A vector of scores holds all the rows of this many keys.
constexpr int kKeysPerVector = kLanes / kRows;

constexpr int key_of_lane(int lane) { return lane / kRows; }

// A number for each key, laid out like the scores.
ATTNKIT_INLINE Floats spread(const void* per_key) {
  const Floats keys = load(per_key);
  return shuffle<key_of_lane>(keys, keys);
}

// The bytes that all heads take in a turn, by which prefetches also lead, and the cache that they fill. Intel's large
// second-level caches allow long turns, which reload the sums less often. Skylake has too few miss buffers to refill
// its first-level cache while memory occupies them. ggml's rows are no power of two apart, so more of them fit Zen's.
ATTNKIT_INLINE int turn_bytes(bool ggml) { return (kForSkylake || kForIceLake ? 64 : kForZen && ggml ? 32 : 16) << 10; }
constexpr Level kLeadLevel = kForSkylake ? Level::kSecond : Level::kFirst;

// What the values' loop asks for at once.
constexpr int kBurstBytes = (kLanes == 8 ? 2 : 4) * kCacheLine;

// Asks for as much memory as the loops read. The slices of one head read the same memory, so each asks at only some of
// its turns, and memory does not rest while the later ones work.
struct Pace {
  Prefetches prefetches;
  uint32_t turns;  // a bit for each that asks, in rotation

  template <int kBytes>
  ATTNKIT_INLINE void keep() {
    turns = turns << 1 | turns >> 31;
    // Rounding a part of a line away costs little of the lead, which the softmax's own prefetches make up.
    constexpr int kLines = max_of(kBytes, kBytes - kBytes / 8 + int{kCacheLine} - 1) / kCacheLine;
    if (turns & 1) prefetches.issue<kLines, kLeadLevel>();
  }
};

// The slices that a step covers. The step's pointers are those of the first.
struct Sweep {
  int heads;
  int slices_per_head;
  int keys;         // that each slice takes before the next has its turn: a multiple of kKeyGroup, or kLoneKeys
  int query_pitch;  // from one slice's queries to the next's
  int rows;         // of a KV head, without padding
  int head_rows;    // with padding. If 1, four heads share a slice
  bool in_strands;  // then `keys` is kKeyGroup

  // For products that take all of a head's slices as one.
  ATTNKIT_INLINE Sweep by_heads() const {
    Sweep whole = *this;
    whole.slices_per_head = 1;
    return whole;
  }
};

constexpr int kKeyGroup = 8;
// The group for heads of one row, whose slots are long. On Zen 5, eight of them would not fit the first-level cache.
constexpr int kLoneKeys = kForZen ? 2 : kKeyGroup;
constexpr int kScorePitch = kTile * kRows;

// Heads of one row leave the core time to spare, and Zen's own prefetcher then delivers a quarter more than software
// can ask for, if it follows several long strands of memory. So a tile is cut into kKeyGroup strands of adjacent keys,
// a group takes one key of each, and the loops look only a little way along them.
constexpr bool kHasStrands = kLanes == 8;
constexpr int kStrandLead = 256;  // bytes

// Every step-th of some keys.
struct Strided {
  Range keys;
  int step = 1;
};

// What heads of one row take in the place of some keys.
ATTNKIT_INLINE Strided take_keys(const Sweep& sweep, int count, Range place) {
  if (!kHasStrands || !sweep.in_strands) return {place};
  const int first = place.begin / kKeyGroup, step = ceil_div(count, kKeyGroup);
  return {{first, first + kKeyGroup * step}, step};
}

// Calls visit(keys, head, slice, pace).
template <class Visit>
ATTNKIT_INLINE void for_each_slice(const Sweep& sweep, int count, Prefetches& pending, Visit visit) {
  constexpr uint32_t kEveryNthBit[] = {0xFFFFFFFF, 0xAAAAAAAA, 0x92492492};
  Pace pace{pending, kEveryNthBit[sweep.slices_per_head - 1]};
  const int heads = sweep.heads, slices_per_head = sweep.slices_per_head, step = sweep.keys;
  for (int first = 0; first < count; first += step) {
    const Range keys{first, min_of(first + step, count)};
    for (int head = 0; head < heads; ++head) {
      for (int i = 0; i < slices_per_head; ++i) visit(keys, head, head * slices_per_head + i, pace);
    }
  }
  pending = pace.prefetches;
}

// Calls visit.template operator()<rows>() with the rows of a slice to compute. The arithmetic for much padding would
// hold memory up, and the more so with short vectors.
template <class Reader, class Visitor>
ATTNKIT_INLINE void with_used_rows(const Sweep& sweep, Visitor visit) {
  if constexpr (kSizeOf<Reader::kType> == 2) {
    if (sweep.rows == 1) return visit.template operator()<1>();
  }
  // ggml's values have a scale for each block, and a panel has one set of weights.
  constexpr bool kFitsBlock = Reader::kScales == Scales::kInWeights && kSums / 4 * kTwin <= kGgmlBlock;
  if constexpr (kLanes < 16 && (kSizeOf<Reader::kType> == 2 || kFitsBlock)) {
    if (sweep.rows <= 2) return visit.template operator()<2>();
  }
  visit.template operator()<kRows>();
}

// A vector of a slice's dot products, from the key `first` on.
template <class Reader>
ATTNKIT_INLINE void add_to_scores(const ScoreStep& step, int64_t head, int64_t slice, int64_t first, Floats dots) {
  if (Reader::kScales == Scales::kPerKey && !step.keys.unit) dots *= spread(step.keys.key_scales[head] + first);
  float* at = step.scores + slice * kScorePitch + first * kRows;
  store(at, multiply_add(dots, load(step.row_scales + slice * kLanes), step.first ? Floats{} : load(at)));
}

// The queries are [vector][row][lane]. A turn takes kTwins twins, to hide the loop's own cost where that matters.
template <class Reader, Operands kOperands, int kUsed, int kTwins = kRegisters == 16 ? 4 : 1>
[[gnu::flatten, gnu::noinline]] void score(const ScoreStep& step, const Sweep& sweep, Prefetches& pending) {
  constexpr int kKeys = kSums / kRows;
  constexpr int kVectors = kOperands == Operands::kFloats ? 2 : 1;
  const Codes& keys = step.keys;
  const int64_t twins = keys.twins();
  const auto visit = [&](Range range, int64_t head, int64_t slice, Pace& pace) ATTNKIT_INLINE_LAMBDA {
    const HeadCodes codes(keys, head);
    const float* first_query = step.queries + slice * sweep.query_pitch;
    for (int64_t first = range.begin; first < range.end; first += kKeys) {
      KeyRow rows[kKeys];
      ATTNKIT_UNROLL
      for (int key = 0; key < kKeys; ++key)
        rows[key] = {opaque(keys.rows[first + key] + codes.offset), keys.scale_rows[first + key]};
      typename VectorEngine<kOperands>::Sums sums[kKeys * kRows] = {};
      const float* queries = first_query;
      const auto add_twin = [&](int64_t twin) ATTNKIT_INLINE_LAMBDA {
        const Place place = Reader::place(codes, twin, 0);
        Twin channels[kKeys];
        ATTNKIT_UNROLL
        for (int key = 0; key < kKeys; ++key) channels[key] = read_keys<Reader, kOperands>(rows[key], place);
        ATTNKIT_UNROLL
        for (int i = 0; i < kVectors * kRows; ++i, queries += kLanes) {
          if (i % kRows >= kUsed) continue;
          const Floats query = in_register(load(queries));
          ATTNKIT_UNROLL
          for (int key = 0; key < kKeys; ++key) {
            auto& sum = sums[key * kRows + i % kRows];
            sum = VectorEngine<kOperands>::add(channels[key].half[i / kRows], query, sum);
          }
        }
      };
      int64_t twin = 0;
      for (; kTwins > 1 && twin + kTwins <= twins; twin += kTwins) {
        ATTNKIT_UNROLL
        for (int i = 0; i < kTwins; ++i) {
          if (i % 2 == 0) pace.keep<2 * kKeys * Reader::kTwinBytes>();
          add_twin(twin + i);
        }
      }
      for (; twin < twins; ++twin) {
        pace.keep<kKeys * Reader::kTwinBytes>();
        add_twin(twin);
      }
      ATTNKIT_UNROLL
      for (int key = 0; key < kKeys; key += kKeysPerVector)
        add_to_scores<Reader>(step, head, slice, first + key, to_floats(sum_each(sums + key * kRows)));
    }
  };
  for_each_slice(sweep, step.count, pending, visit);
}

// For heads of one row. More keys stand in for the rows, or each product would wait for the one before.
template <class Reader, Operands kOperands>
[[gnu::flatten, gnu::noinline]] void score_lone_rows(const ScoreStep& step, const Sweep& sweep, Prefetches& pending) {
  constexpr int kVectors = kOperands == Operands::kFloats ? 2 : 1;
  const int64_t twins = step.keys.twins();
  const auto visit = [&](Range range, int64_t head, int64_t /*slice*/, Pace& pace) ATTNKIT_INLINE_LAMBDA {
    const HeadCodes codes(step.keys, head);
    const int64_t slice = head * sweep.head_rows / kRows, row = head * sweep.head_rows % kRows;
    const float scale = step.row_scales[slice * kLanes + row];
    for (int first = range.begin; first < range.end; first += kLoneKeys) {
      const Strided group = take_keys(sweep, step.count, {first, first + kLoneKeys});
      const char* rows[kLoneKeys];
      ATTNKIT_UNROLL
      for (int key = 0; key < kLoneKeys; ++key) rows[key] = step.keys.rows[group.keys.begin + key * group.step];
      Floats sums[max_of(kLoneKeys, kLanes)] = {};
      const float* queries = step.queries + slice * sweep.query_pitch + row * kLanes;
      for (int64_t twin = 0; twin < twins; ++twin, queries += kVectors * kRows * kLanes) {
        pace.keep<kLoneKeys * Reader::kTwinBytes>();
        const Place place = Reader::place(codes, twin, codes.offset);
        const Twin query{load(queries), load(queries + (kVectors - 1) * kRows * kLanes)};
        ATTNKIT_UNROLL
        for (int key = 0; key < kLoneKeys; ++key) {
          if constexpr (kHasStrands) prefetch<Level::kFirst>(rows[key] + place.first + kStrandLead);
          const Twin channels = read_keys<Reader, kOperands>({rows[key]}, place);
          for (int i = 0; i < kVectors; ++i)
            sums[key] = VectorEngine<kOperands>::add(channels.half[i], query.half[i], sums[key]);
        }
      }
      float dots[max_of(kLoneKeys, kLanes)];
      ATTNKIT_UNROLL
      for (int key = 0; key < kLoneKeys; key += kLanes) store(dots + key, sum_each(sums + key) * scale);
      float* scores = step.scores + slice * kScorePitch + group.keys.begin * kRows + row;
      ATTNKIT_UNROLL
      for (int key = 0; key < kLoneKeys; ++key, scores += group.step * kRows)
        *scores = step.first ? dots[key] : *scores + dots[key];
    }
  };
  for_each_slice(sweep, step.count, pending, visit);
}

inline void score(Operands operands, const ScoreStep& step, const Sweep& sweep, Prefetches& pending) {
  with_key_reader(step.keys, operands, [&]<class Reader, Operands kOperands>() {
    if constexpr (kForZen && Reader::kSplit && kOperands == Operands::kPairs) {
      if (sweep.slices_per_head == 3) return score<Reader, kOperands, kRows, 4>(step, sweep, pending);
    }
    with_used_rows<Reader>(sweep, [&]<int kUsed>() {
      if constexpr (kUsed == 1) {
        score_lone_rows<Reader, kOperands>(step, sweep, pending);
      } else {
        score<Reader, kOperands, kUsed>(step, sweep, pending);
      }
    });
  });
}

// Of a row's first weight, counted from the start of a slice.
ATTNKIT_INLINE int64_t weight_offset(int64_t row) { return row / kRows * kScorePitch + row % kRows; }

// Adds some keys to the sums of kTwins twins of kUsed rows.
template <class Reader, Operands kOperands, int kTwins, int kUsed>
ATTNKIT_INLINE void weigh_panel(const HeadCodes& codes, const char* const* rows, const char* const* scale_rows,
                                Strided taken, int64_t first_twin, const float* weights,
                                Floats (&sums)[kUsed][2 * kTwins], Pace& pace) {
  constexpr int kLeastKeys =
      clamp_to(kBurstBytes / (kTwins * Reader::kTwinBytes), 2, kUsed == 1 ? kLoneKeys : kKeyGroup);
  constexpr int kKeys = kLeastKeys <= 2 ? 2 : kLeastKeys <= 4 ? 4 : 8;  // which divides the group
  constexpr int kTogether = channels_per_word(kOperands);               // keys
  Place places[kTwins];
  ATTNKIT_UNROLL
  for (int twin = 0; twin < kTwins; ++twin) places[twin] = Reader::place(codes, first_twin + twin, codes.offset);
  const Range keys = taken.keys;
  const int64_t step = taken.step * kTogether;
  const char* const* end = rows + keys.end;
  rows += keys.begin;
  scale_rows += keys.begin;
  weights += keys.begin * (kRows / kTogether);
  do {
    pace.keep<kKeys * kTwins * Reader::kTwinBytes>();
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; key += kTogether, rows += step, scale_rows += step, weights += taken.step * kRows) {
      Twin channels[kTwins];
      ATTNKIT_UNROLL
      for (int twin = 0; twin < (kHasStrands && kUsed == 1 ? kTwins : 0); twin += 2)
        prefetch<Level::kFirst>(*rows + places[twin].first + kStrandLead);
      ATTNKIT_UNROLL
      for (int twin = 0; twin < kTwins; ++twin) {
        if constexpr (kOperands == Operands::kPairs) {
          channels[twin] = Reader::paired_keys({rows[0], scale_rows[0]}, {rows[1], scale_rows[1]}, places[twin]);
        } else {
          channels[twin] = Reader::floats({*rows, *scale_rows}, places[twin]);
        }
      }
      ATTNKIT_UNROLL
      for (int row = 0; row < kUsed; ++row) {
        const Floats weight = broadcast(weights + weight_offset(row));
        ATTNKIT_UNROLL
        for (int v = 0; v < 2 * kTwins; ++v)
          sums[row][v] = VectorEngine<kOperands>::add(weight, channels[v / 2].half[v % 2], sums[row][v]);
      }
    }
  } while (rows < end);
}

// Lane i of each 128 bits, in all four of their lanes.
template <int kLane>
constexpr int within_rows(int lane) {
  return lane / kRows * kRows + kLane;
}

// A float16 from each of some rows. Only the portable set looks them up faster than it converts them.
ATTNKIT_INLINE Floats gather_scales(const HeadCodes& codes, const char* const (&rows)[kLanes], int64_t offset) {
  uint16_t __attribute__((vector_size(2 * kLanes))) bits{};
  Floats looked_up{};
  ATTNKIT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    const auto scale = load_as<uint16_t>(rows[i] + offset);
    bits[i] = scale;
    looked_up[i] = codes.scale_values[scale];
  }
  return kThisSet == KernelSet::kPortable ? looked_up : load<DType::kFloat16>(&bits);
}

// Multiplies some keys' weights by the scale of each of their blocks, into [block][key][row].
// A panel may read whole groups of keys.
ATTNKIT_INLINE void scale_weights(const HeadCodes& codes, const char* const* rows, Range keys, const float* weights,
                                  float* scaled) {
  for (int64_t first = keys.begin; first < round_up(keys.end, kKeyGroup); first += kLanes) {
    const char* starts[kLanes];  // in an order that needs no shuffle across 128 bits
    ATTNKIT_UNROLL
    for (int i = 0; i < kLanes; ++i) starts[i] = opaque(rows[first + i % kRows * kKeysPerVector + i / kRows]);
    const float* plain = weights + first * kRows;
    float* to = scaled + first * kRows;
    for (int64_t vector = 0; vector <= codes.last_vector; vector += kGgmlBlock / kLanes, to += kScorePitch) {
      const Floats scales = gather_scales(codes, starts, codes.offset + codes.vector_offsets[vector] - 2);
      [&]<int... kVector>(std::integer_sequence<int, kVector...>) {
        (store(to + kVector * kLanes, load(plain + kVector * kLanes) * shuffle<within_rows<kVector>>(scales, scales)),
         ...);
      }
      (std::make_integer_sequence<int, kRows>{});
    }
  }
}

// The weights, in `scaled` if each key has a scale to multiply them by.
template <class Reader>
ATTNKIT_INLINE const float* apply_key_scales(const ValueStep& step, const Sweep& sweep, float* scaled) {
  if (Reader::kScales != Scales::kPerKey || step.values.unit) return step.weights;
  for (int slice = 0; slice < sweep.heads * sweep.slices_per_head; ++slice) {
    const float* scales = step.values.key_scales[slice / sweep.slices_per_head];
    for (int key = 0; key < round_up(step.count, kKeyGroup); key += kKeysPerVector) {
      const int at = slice * kScorePitch + key * kRows;
      store(scaled + at, load(step.weights + at) * spread(scales + key));
    }
  }
  return scaled;
}

// From [key][row] to [pair of keys][row]. A slice stays where it starts, so `paired` may be `weights`.
inline const float* pair_weights(const float* weights, int slices, int count, float* paired) {
  for (int slice = 0; slice < slices; ++slice) {
    for (int key = 0; key < round_up(count, kKeyGroup); key += 2 * kKeysPerVector) {
      const Twin keys = load_twin(weights + slice * kScorePitch + key * kRows);
      store_as(paired + slice * kScorePitch + key / 2 * kRows,
               round_to_pairs(shuffle<lanes::alternate<kRows, kLanes, 0>>(keys.half[0], keys.half[1]),
                              shuffle<lanes::alternate<kRows, kLanes, 1>>(keys.half[0], keys.half[1])));
    }
  }
  return paired;
}

// Between its turns a slice's sums wait in `held`, unrounded, so the sweep's shape does not show in a result.
template <class Reader, Operands kOperands, int kUsed>
[[gnu::flatten, gnu::noinline]] void weigh(const ValueStep& step, const Sweep& sweep, float* held,
                                           Prefetches& pending) {
  const Codes& values = step.values;
  alignas(kCacheLine) float scaled[max_of(kBlockRows / kRows, kMaxWidth / kGgmlBlock) * kScorePitch];
  const float* weights = apply_key_scales<Reader>(step, sweep, scaled);
  if constexpr (kOperands == Operands::kPairs)
    weights = pair_weights(weights, sweep.heads * sweep.slices_per_head, step.count, scaled);
  const int64_t twins = values.twins();
  const int count = step.count;
  const auto visit = [&](Range keys, int64_t head, int64_t slice, Pace& pace) ATTNKIT_INLINE_LAMBDA {
    const HeadCodes codes(values, head);
    const char* const* rows = values.rows;
    const int64_t row = kUsed == 1 ? head * sweep.head_rows : slice * max_of(kUsed, kRows);  // of the sweep
    const Strided taken = kUsed == 1 ? take_keys(sweep, count, keys) : Strided{keys};
    if constexpr (Reader::kScales == Scales::kInWeights)
      scale_weights(codes, rows, keys, weights + slice * kScorePitch, scaled);
    const auto panel = [&]<int kTwins>(int64_t twin) ATTNKIT_INLINE_LAMBDA {
      constexpr int kVectors = 2 * kTwins;
      float* own = held + (slice * twins + twin) * kUsed * kTwin;
      const float* factors = weights + weight_offset(row);
      if constexpr (Reader::kScales == Scales::kInWeights) factors = scaled + twin / Reader::kBlockTwins * kScorePitch;
      Floats sums[kUsed][kVectors];
      ATTNKIT_UNROLL
      for (int i = 0; i < kUsed * kVectors; ++i) {
        sums[i / kVectors][i % kVectors] = keys.begin == 0 ? Floats{} : load(own + i * kLanes);
      }
      weigh_panel<Reader, kOperands, kTwins>(codes, rows, values.scale_rows, taken, twin, factors, sums, pace);
      if (keys.end < count) {
        ATTNKIT_UNROLL
        for (int i = 0; i < kUsed * kVectors; ++i) store(own + i * kLanes, sums[i / kVectors][i % kVectors]);
        return;
      }
      if constexpr (Reader::kScales == Scales::kInWeights) {
        ATTNKIT_UNROLL
        for (int i = 0; i < kUsed * kVectors; ++i) sums[i / kVectors][i % kVectors] *= Reader::kUnits[i % 2];
        add_to_sums<Reader::kWhole ? kTwin : kLanes, Reader::kHalvesApart>(sums,
                                                                           step.sums.from(row, Reader::channel(twin)));
      } else {
        add_to_sums(sums, step.sums.from(row, twin * kTwin));
      }
    };
    constexpr int kTwins = clamp_to(kSums / 2 / kUsed, 1, kRunWidth / kTwin);
    int64_t twin = 0;
    for (; twin + kTwins <= twins; twin += kTwins) panel.template operator()<kTwins>(twin);
    for (; kTwins > 1 && twin < twins; ++twin) panel.template operator()<1>(twin);
  };
  for_each_slice(kUsed > kRows ? sweep.by_heads() : sweep, step.count, pending, visit);
}

// Arithmetic limits codes of a byte or less, and heads of three slices. On Zen those are multiplied two keys at a time,
// if `may_round` allows. The three slices go as one, so that their values are paired only once.
inline void weigh(bool may_round, const ValueStep& step, const Sweep& sweep, float* held, Prefetches& pending) {
  with_reader<(kTwin < kGgmlBlock)>(step.values, [&]<class Reader>(Reader) {
    if constexpr (kForZen && kSizeOf<Reader::kType> == 1 && Reader::kScales != Scales::kPerChannel) {
      if (may_round) return weigh<Reader, Operands::kPairs, kRows>(step, sweep, held, pending);
    } else if constexpr (kForZen && Reader::kSplit) {
      if (may_round && sweep.slices_per_head == 3)
        return weigh<Reader, Operands::kPairs, 3 * kRows>(step, sweep, held, pending);
    }
    with_used_rows<Reader>(sweep,
                           [&]<int kUsed>() { weigh<Reader, Operands::kFloats, kUsed>(step, sweep, held, pending); });
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::streamed
