// Products for slices of many rows. Arithmetic limits them, so a run of the tile is converted once, into a buffer that
// stays in the first-level cache, and then goes through a register-blocked matrix product. For the scores the lanes
// hold rows, so the softmax needs no reduction across lanes. For the values they hold channels.
#pragma once

#include "cpu/kernels/attention/products.h"

namespace attnkit::cpu::ATTNKIT_ISA::wide {

// Operands for kTile keys take 12 KiB, and so do the weights of kBlockRows rows.
constexpr int kTile = 48;
constexpr int kPairTile = 96;

// The depth of a product is a multiple of this.
constexpr int kUnroll = 4;

// A slice's rows, as whole vectors and, if there is more than one panel, whole panels.
ATTNKIT_INLINE int stride_for(int rows) { return round_up(rows, rows <= kPanel * kLanes ? kLanes : kPanel * kLanes); }

// ---- Staging

// Keys that are staged as two channels to a lane lie twice as close.
template <Operands kOperands>
constexpr int kKeyPitch = kOperands == Operands::kFloats ? kRunWidth : kRunWidth / 2;

// Calls stage(key, its place, the channel) for each twin of every other key, a cache line of bfloat16 at a time. Past
// the end of the run, its last twin stands in.
template <class Reader, class Stage>
ATTNKIT_INLINE void for_each_twin(const Codes& codes, int count, Stage stage) {
  constexpr int kTwins = int{kCacheLine} / 2 / kTwin;
  const int twins = codes.twins();
  for (int first = 0; first < twins; first += kTwins) {
    Place places[kTwins];
    ATTNKIT_UNROLL
    for (int i = 0; i < kTwins; ++i) places[i] = Reader::place(codes, min_of(first + i, twins - 1));
    const char* const* rows = codes.rows;
    for (int64_t key = 0; key < count; key += 2) {
      const char* both[2] = {rows[key], rows[key + 1]};
      ATTNKIT_UNROLL
      for (int i = 0; i < kTwins; ++i) stage(key, both, places[i], (first + i) * kTwin);
    }
  }
}

// [key][channel]
template <class Reader, Operands kOperands>
void stage_keys(const Codes& codes, int count, float* staged) {
  constexpr int kPitch = kKeyPitch<kOperands>;
  for_each_twin<Reader>(codes, count, [&](int64_t key, const char* const* rows, const Place& at, int channel) {
    ATTNKIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Twin twin = read_keys<Reader, kOperands>(rows[i], at);
      float* to = staged + (key + i) * kPitch + channel / (kRunWidth / kPitch);
      store(to, twin.half[0]);
      if constexpr (kOperands == Operands::kFloats) store(to + kLanes, twin.half[1]);
    }
  });
}

// [key][channel] as floats, or [key / 2][channel] with a channel of two keys in each lane.
template <class Reader, Operands kOperands>
void stage_values(const Codes& codes, int count, float* staged) {
  for_each_twin<Reader>(codes, count, [&](int64_t key, const char* const* rows, const Place& at, int channel) {
    float* to = staged + (kOperands == Operands::kPairs ? key / 2 : key) * kRunWidth + channel;
    if constexpr (kOperands == Operands::kPairs && Reader::kSplit) {
      const Words low = in_register(Reader::pairs(rows[0], at));
      const Words high = in_register(Reader::pairs(rows[1], at));
      store_as(to, (low & 0xFFFF) | high << 16);
      store_as(to + kLanes, low >> 16 | (high & 0xFFFF0000));
      return;
    }
    Twin twins[2] = {Reader::floats(rows[0], at), Reader::floats(rows[1], at)};
    ATTNKIT_UNROLL
    for (int half = 0; half < 2; ++half, to += kLanes) {
      if constexpr (Reader::kScales == Scales::kPerKey) {
        twins[0].half[half] *= codes.key_scales[key];
        twins[1].half[half] *= codes.key_scales[key + 1];
      }
      if constexpr (kOperands == Operands::kPairs) {
        store_as(to, round_to_pairs(twins[0].half[half], twins[1].half[half]));
      } else {
        store(to, twins[0].half[half]);
        store(to + kRunWidth, twins[1].half[half]);
      }
    }
  });
}

// ---- The matrix product

struct Matrix {
  const float* data;
  int64_t step;  // along the depth
};

// sums[i][v] += the sum over k of scalars(k)[i * kPitch] * vectors(k)[v].
template <Operands kOperands, int kPitch, int kScalars, int kVectors>
ATTNKIT_INLINE void multiply(Matrix scalars, Matrix vectors, int depth, SumsOf<kOperands> (&sums)[kScalars][kVectors],
                             Prefetches& prefetches) {
  do {
    prefetches.issue<kOperands == Operands::kPairs && kVectors == 1 ? 2 : 1>();
    ATTNKIT_UNROLL
    for (int k = 0; k < kUnroll; ++k) {
      Floats panel[kVectors];
      ATTNKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) panel[v] = load(vectors.data + v * kLanes);
      ATTNKIT_UNROLL
      for (int i = 0; i < kScalars; ++i) {
        const Floats scalar = broadcast(scalars.data + i * kPitch);
        ATTNKIT_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[i][v] = accumulate<kOperands>(panel[v], scalar, sums[i][v]);
      }
      scalars.data += scalars.step;
      vectors.data += vectors.step;
    }
  } while ((depth -= kUnroll) > 0);
}

// ---- Scores

constexpr int keys_at_once(int vectors) { return min_of(kSumRegisters / vectors, 12); }

// The queries are [channel][row].
template <Operands kOperands, int kVectors>
void score_panels(const ScoreStep& step, const float* staged, Prefetches& pending) {
  constexpr int kKeys = keys_at_once(kVectors);
  constexpr int kPitch = kKeyPitch<kOperands>;
  const int depth = step.keys.twins() * kTwin * kPitch / kRunWidth;
  const int64_t stride = step.stride;
  const bool first_run = step.first;
  const bool scaled = step.keys.scales == Scales::kPerKey;
  Prefetches prefetches = pending;
  for (int row = 0; row < stride; row += kVectors * kLanes) {
    for (int first = 0; first < step.count; first += kKeys) {
      SumsOf<kOperands> sums[kKeys][kVectors] = {};
      multiply<kOperands, kPitch>({staged + first * kPitch, 1}, {step.queries + row, stride}, depth, sums, prefetches);
      float* scores = step.scores + first * stride + row;
      const float* row_scales = step.row_scales + row;
      ATTNKIT_UNROLL
      for (int key = 0; key < kKeys; ++key, scores += stride) {
        ATTNKIT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Floats dots = to_floats(sums[key][v]);
          if (scaled) dots *= step.keys.key_scales[first + key];
          const Floats scale = load(row_scales + v * kLanes);
          store(scores + v * kLanes, first_run ? dots * scale : multiply_add(dots, scale, load(scores + v * kLanes)));
        }
      }
    }
  }
  pending = prefetches;
}

template <Operands kOperands, int kVectors = kPanel>
void score_staged(const ScoreStep& step, const float* staged, Prefetches& pending) {
  if constexpr (kVectors > 1) {
    if (step.stride < kVectors * kLanes) return score_staged<kOperands, kVectors - 1>(step, staged, pending);
  }
  score_panels<kOperands, kVectors>(step, staged, pending);
}

inline void score(Operands operands, const ScoreStep& step, float* staged, Prefetches& pending) {
  const Codes& keys = step.keys;
  const int count = round_up(step.count, keys_at_once(min_of(step.stride / kLanes, kPanel)));
  with_key_reader(keys, operands, [&]<class Reader, Operands kOperands>() {
    stage_keys<Reader, kOperands>(keys, count, staged);
    score_staged<kOperands>(step, staged, pending);
  });
}

// ---- Values

template <Operands kOperands, int kRows, int kVectors>
void weigh_rows(const ValueStep& step, Range rows, int channel, const float* staged, int depth, Prefetches& pending) {
  Prefetches prefetches = pending;
  for (int row = rows.begin; row < rows.end; row += kRows) {
    Floats sums[kRows][kVectors] = {};
    multiply<kOperands, 1>({step.weights + row, step.stride}, {staged + channel, kRunWidth}, depth, sums, prefetches);
    add_to_sums(sums, step.corrections + row, step.sums + row * kRunWidth + channel);
  }
  pending = prefetches;
}

// Any even number of rows from four up is some sixes and at most two fours.
template <Operands kOperands, int kVectors>
void weigh_panel(const ValueStep& step, int channel, const float* staged, int depth, Prefetches& pending) {
  const int rows = max_of(round_up(step.rows, 2), 4);
  const int in_sixes = rows - (rows % 6 == 2 ? 8 : rows % 6);
  weigh_rows<kOperands, 6, kVectors>(step, {0, in_sixes}, channel, staged, depth, pending);
  weigh_rows<kOperands, 4, kVectors>(step, {in_sixes, rows}, channel, staged, depth, pending);
}

template <Operands kOperands>
void weigh(const ValueStep& step, float* staged, Prefetches& pending) {
  constexpr int kKeysPerLane = kOperands == Operands::kPairs ? 2 : 1;
  const Codes& values = step.values;
  const int count = round_up(step.count, kUnroll * kKeysPerLane);
  const int depth = count / kKeysPerLane;
  with_reader(values, [&]<class Reader>(Reader) { stage_values<Reader, kOperands>(values, count, staged); });
  const int width = values.twins() * kTwin;
  int channel = 0;
  for (; channel + kPanel * kLanes <= width; channel += kPanel * kLanes) {
    weigh_panel<kOperands, kPanel>(step, channel, staged, depth, pending);
  }
  if (channel < width) weigh_panel<kOperands, 2>(step, channel, staged, depth, pending);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::wide
