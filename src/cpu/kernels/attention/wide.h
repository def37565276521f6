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

// Calls body(vectors), with a constant for a whole run so that the loop over it unrolls.
template <class Body>
ATTNKIT_INLINE void with_vectors(const Codes& codes, Body body) {
  codes.width == kRunWidth ? body(kRunWidth / kLanes) : body(codes.width / kLanes);
}

// [key][channel] as floats, with key_scales applied if kScales says so.
template <DType kType, Scales kScales>
void stage_floats(const Codes& codes, int count, float* __restrict staged) {
  with_vectors(
      codes, [&](int vectors) __attribute__((always_inline)) {
        for (int key = 0; key < count; ++key) {
          const char* row = codes.row(key);
          for (int v = 0; v < vectors; ++v) {
            Floats channels = codes.scaled<kType, kScales == Scales::kPerChannel>(row + codes.vector_offsets[v], v);
            if constexpr (kScales == Scales::kPerKey) channels *= codes.key_scales[key];
            store(staged + key * kRunWidth + v * kLanes, channels);
          }
        }
      });
}

// [key][channel] as bfloat16, which holds any of these codes exactly.
template <DType kType>
void stage_key_pairs(const Codes& codes, int count, float* __restrict staged) {
  with_vectors(
      codes, [&](int vectors) __attribute__((always_inline)) {
        for (int key = 0; key < count; ++key) {
          const char* row = codes.row(key);
          for (int v = 0; v < vectors; ++v) {
            const char* from = row + codes.vector_offsets[v];
            float* to = staged + (key * kRunWidth + v * kLanes) / 2;
            if constexpr (kType == DType::kBFloat16) {
              memcpy(to, from, kVectorBytes / 2);
            } else {
              store_exact_bfloat16(to, load<kType>(from));
            }
          }
        }
      });
}

inline void stage_key_shorts(const Codes& codes, int count, float* __restrict staged) {
  for (int key = 0; key < count; ++key) {
    for (int v = 0; v < codes.width / kLanes; v += 2) {
      const Words shorts = load_int8_as_shorts(codes.row(key) + codes.vector_offsets[v]);
      store_as(staged + (key * kRunWidth + v * kLanes) / 2, shorts);
    }
  }
}

// [key / 2][channel], each lane holding a channel of two keys.
template <DType kType, Scales kScales>
void stage_value_pairs(const Codes& codes, int count, float* __restrict staged) {
  with_vectors(
      codes, [&](int vectors) __attribute__((always_inline)) {
        for (int key = 0; key < count; key += 2) {
          for (int v = 0; v < vectors; ++v) {
            const auto at = [&](int k) { return codes.row(k) + codes.vector_offsets[v]; };
            const auto value = [&](int k) {
              const Floats channels = codes.scaled<kType, kScales == Scales::kPerChannel>(at(k), v);
              return kScales == Scales::kPerKey ? channels * codes.key_scales[k] : channels;
            };
            store_as(staged + key / 2 * kRunWidth + v * kLanes, kType == DType::kBFloat16
                                                                    ? load_pairs(at(key), at(key + 1))
                                                                    : round_to_pairs(value(key), value(key + 1)));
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
  const int depth = step.keys.width * kPitch / kRunWidth;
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
  if (operands == Operands::kShorts) {
    stage_key_shorts(keys, count, staged);
    return score_staged<Operands::kShorts>(step, staged, pending);
  }
  if constexpr (kHasPairDot) {
    if (operands == Operands::kPairs) {
      with_type(keys.type, [&]<DType kType>() {
        if constexpr (kType == DType::kBFloat16 || kSizeOf<kType> == 1) stage_key_pairs<kType>(keys, count, staged);
      });
      return score_staged<Operands::kPairs>(step, staged, pending);
    }
  }
  with_format(keys.type, keys.scales, [&]<DType kType, Scales kScales>() {
    stage_floats<kType, kScales == Scales::kPerKey ? Scales::kNone : kScales>(keys, count, staged);
  });
  score_staged<Operands::kFloats>(step, staged, pending);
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
  with_format(values.type, values.scales, [&]<DType kType, Scales kScales>() {
    if constexpr (kOperands == Operands::kPairs) {
      stage_value_pairs<kType, kScales>(values, count, staged);
    } else {
      stage_floats<kType, kScales>(values, count, staged);
    }
  });
  // Panels are two or four vectors. Leftovers in an odd one could be subnormal, and so slow.
  const int width = round_up(values.width, 2 * kLanes);
  for (int k = 0; width > values.width && k < depth; ++k) store(staged + k * kRunWidth + values.width, Floats{});
  int channel = 0;
  for (; channel + kPanel * kLanes <= width; channel += kPanel * kLanes) {
    weigh_panel<kOperands, kPanel>(step, channel, staged, depth, pending);
  }
  if (channel < width) weigh_panel<kOperands, 2>(step, channel, staged, depth, pending);
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::wide
