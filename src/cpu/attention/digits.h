// Streamed scores from integer keys, by dot products of bytes. Each 32 channels of a query become 16-bit integers with
// a step of their own, and each of those two bytes: its digits. A row takes a quarter of the lanes, and a key's codes
// are broadcast to all four rows as they lie in the cache, so nothing is converted and little is left to add up.
#pragma once

#include "cpu/attention/streamed.h"
#include "cpu/isa/bytes.h"

namespace attnkit::cpu::ATTNKIT_ISA::digits {

using streamed::kRows;

constexpr int kBlock = kGgmlBlock;
constexpr int kSteps = kBlock / kLanes;  // each is kLanes channels
constexpr int kRowLanes = kLanes / kRows;
constexpr float kLargest = 127 << 8;  // so a query that was rounded to Q8_0 stays exact

// AVX2 has no dot product of bytes. Those of nibbles are small enough to be added in 16 bits. Other keys are widened to
// 16 bits there, and the queries' integers stay whole.
constexpr bool kRuns = kHasByteDot || kThisSet == KernelSet::kAvx2;
constexpr bool in_shorts(Nibbles nibbles) { return !kHasByteDot && nibbles == Nibbles::kNone; }

// A block of a slice's queries. It takes the place of their floats.
struct Queries {
  Words high[kSteps];  // in shorts: the first half of each step's channels, and the second
  Words low[kSteps];
  Ints start;  // takes away what the keys' offset will add
  Floats step;
};
static_assert(sizeof(Queries) <= sizeof(float) * kRows * kBlock);

// What is added to a code before it is multiplied.
ATTNKIT_INLINE constexpr uint32_t offset_of(Nibbles nibbles) {
  return nibbles != Nibbles::kNone ? 8 : kHasByteDot ? kByteDotBias : 0;
}

// float32 queries keep all their bits.
inline bool suit(const AttentionProblem& problem, const Run& run) {
  const RowPart& keys = problem.streams[0].keys.main;
  return kRuns && (problem.compute_type != DType::kFloat32 || problem.quantises_q) && problem.stream_count == 1 &&
         problem.q.dtype != DType::kInt8 && run.direct && run.part == kMain && run.operands == Operands::kFloats &&
         keys.width % kBlock == 0 &&
         (keys.scales_among_codes() || (keys.codes.dtype == DType::kInt8 && run.scales == Scales::kPerKey));
}

// From [vector][row][lane].
inline void pack(float* block, Nibbles nibbles) {
  const bool shorts = in_shorts(nibbles);
  Queries packed{};
  for (int row = 0; row < kRows; ++row) {
    const auto channels = [&](int step) { return load(block + (step * kRows + row) * kLanes); };
    Floats extent{};
    Floats spoilt{};  // NaN if a channel is not finite
    for (int step = 0; step < kSteps; ++step) {
      extent = max(extent, abs(channels(step)));
      spoilt += channels(step) * 0;
    }
    const float largest = max_lanes(extent);
    packed.step = lane_indices() / kRowLanes == row ? splat(largest / kLargest + sum_lanes(spoilt)) : packed.step;
    for (int step = 0; largest > 0 && step < kSteps; ++step) {
      const auto whole = bits_as<Words>(round_to_ints(channels(step) / largest * kLargest));
      char* high = reinterpret_cast<char*>(packed.high + step) + row * kLanes;
      char* low = reinterpret_cast<char*>(packed.low + step) + row * kLanes;
      if (shorts) {
        char halves[2][kLanes];
        store_uint16(halves, whole & 0xFFFF);
        memcpy(high, halves[0], kLanes);
        memcpy(low, halves[1], kLanes);
      } else {
        store_uint8(high, (whole + 128) >> 8 & 0xFF);
        store_uint8(low, whole & 0xFF);
      }
    }
  }
  const Words offsets = Words{} + offset_of(nibbles) * 0x01010101;
  for (int step = 0; !shorts && step < kSteps; ++step)
    packed.start -= dot_bytes(offsets, packed.high[step], Ints{}) * 256 + dot_bytes(offsets, packed.low[step], Ints{});
  memcpy(block, &packed, sizeof packed);
}

// A step's codes with their offset, once for each row.
template <Nibbles kNibbles>
ATTNKIT_INLINE Words read_bytes(const char* from, int step) {
  const auto bytes = bits_as<Words>(broadcast<kRowLanes>(from));
  return kNibbles == Nibbles::kNone ? bytes ^ kByteDotBias * 0x01010101U : bytes >> step * kLanes / 16 * 4 & 0x0F0F0F0F;
}

// One block of each of kKeys keys. `offsets` has the place of each step in a row.
template <Nibbles kNibbles, bool kGgml>
struct Blocks {
  static constexpr int kKeys = kRegisters / 4;
  const char* const (&rows)[kKeys];
  const int64_t* offsets;
  int64_t first = offsets[0];

  ATTNKIT_INLINE const char* at(int key, int step) const {
    return rows[key] + (kGgml ? first + step * kLanes % (kNibbles == Nibbles::kNone ? 32 : 16) : offsets[step]);
  }

  // Each stage takes all the keys, or one key's chain of dependent instructions would clog the scheduler.
  ATTNKIT_INLINE static void for_keys(auto stage) {
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; ++key) stage(key);
  }

  // kRounded says that every low digit is 0, and the dots are then those of the high ones.
  template <bool kRounded>
  ATTNKIT_INLINE void dot_digits(const Queries& queries, Ints (&high)[kKeys]) const {
    Ints low[kKeys];
    for_keys([&](int key) {
      high[key] = kRounded ? queries.start >> 8 : Ints{};
      low[key] = queries.start;
    });
    ATTNKIT_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      for_keys([&](int key) {
        const Words bytes = read_bytes<kNibbles>(at(key, i), i);
        high[key] = pinned(dot_bytes(bytes, queries.high[i], high[key]));
        if constexpr (!kRounded) low[key] = pinned(dot_bytes(bytes, queries.low[i], low[key]));
      });
    }
    if constexpr (!kRounded) for_keys([&](int key) { high[key] = pinned(high[key] * 256 + low[key]); });
  }

  // The same for nibbles, whose sums fit 16 bits.
  template <bool kRounded>
  ATTNKIT_INLINE void dot_nibbles(const Queries& queries, Ints (&dots)[kKeys]) const {
    for_keys([&](int key) {
      Shorts high, low;
      ATTNKIT_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        const Words bytes = read_bytes<kNibbles>(at(key, i), i);
        high = pinned(multiply_bytes(bytes, queries.high[i]) + (i > 0 ? high : Shorts{}));
        if constexpr (!kRounded) low = pinned(multiply_bytes(bytes, queries.low[i]) + (i > 0 ? low : Shorts{}));
      }
      const Ints rest =
          kRounded ? queries.start >> 8 : dot_shorts(bits_as<Words>(low), splat(0x00010001U), queries.start);
      dots[key] = pinned(dot_shorts(bits_as<Words>(high), splat(kRounded ? 0x00010001U : 0x01000100U), rest));
    });
  }

  // Each key is widened once, a block ahead, into memory, from where a load broadcasts it for nothing.
  ATTNKIT_INLINE void widen(Words (&wide)[kKeys][kSteps / 2]) const {
    for_keys([&](int key) {
      ATTNKIT_UNROLL
      for (int i = 0; i < kSteps / 2; ++i) wide[key][i] = load_int8_as_shorts(at(key, 2 * i));
    });
  }

  ATTNKIT_INLINE static void dot_widened(const Queries& queries, const char* wide, Ints (&dots)[kKeys]) {
    ATTNKIT_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) {
      const Words query = in_register(i % 2 == 0 ? queries.high[i / 2] : queries.low[i / 2]);
      for_keys([&](int key) {
        const auto codes = bits_as<Words>(broadcast<kRowLanes>(wide + 2 * kBlock * key + kLanes * i));
        dots[key] = pinned(dot_shorts(codes, query, i > 0 ? dots[key] : Ints{}));
      });
    }
  }
};

constexpr int by_key_then_row(int lane) { return lane % kRows * kRowLanes + lane / kRows; }

template <class Reader, Nibbles kNibbles, bool kRounded = false>
[[gnu::flatten, gnu::noinline]] void score(const ScoreStep& step, const streamed::Sweep& sweep, Prefetches& pending) {
  constexpr bool kGgml = Reader::kScales == Scales::kPerGroup;
  using Block = Blocks<kNibbles, kGgml>;
  constexpr int kKeys = Block::kKeys;
  const Codes& keys = step.keys;
  const int64_t blocks = keys.vectors / kSteps;
  const auto visit = [&](Range range, int64_t head, int64_t slice, streamed::Pace& pace) ATTNKIT_INLINE_LAMBDA {
    const HeadCodes codes(keys, head);
    float* scores = step.scores + slice * streamed::kScorePitch;
    for (int64_t first = range.begin; first < range.end; first += kKeys) {
      const char* rows[kKeys];
      ATTNKIT_UNROLL
      for (int key = 0; key < kKeys; ++key) rows[key] = opaque(keys.rows[first + key] + codes.offset);
      Floats sums[kKeys] = {};
      const float* packed = step.queries + slice * sweep.query_pitch;
      Words wide[2][kKeys][kSteps / 2];
      if (in_shorts(kNibbles)) Block{rows, codes.vector_offsets}.widen(wide[0]);
      for (int64_t block = 0; block < blocks; ++block, packed += kRows * kBlock) {
        pace.keep<kKeys * kBlock / kTwin * Reader::kTwinBytes>();
        const auto& queries = *reinterpret_cast<const Queries*>(packed);
        const Block part{rows, codes.vector_offsets + block * kSteps};
        Ints high[kKeys];
        if constexpr (in_shorts(kNibbles)) {
          if (block + 1 < blocks) Block{rows, codes.vector_offsets + (block + 1) * kSteps}.widen(wide[(block + 1) % 2]);
          Block::dot_widened(queries, opaque(reinterpret_cast<const char*>(wide[block % 2])), high);
        } else if constexpr (kHasByteDot) {
          part.template dot_digits<kRounded>(queries, high);
        } else {
          part.template dot_nibbles<kRounded>(queries, high);
        }
        Block::for_keys([&](int key) {
          Floats unit = kRounded ? queries.step * 256 : queries.step;
          if constexpr (kGgml) unit *= codes.scale_values[load_as<uint16_t>(part.at(key, 0) - 2)];
          sums[key] = add_product(to_floats(high[key]), unit, sums[key]);
        });
      }
      ATTNKIT_UNROLL
      for (int key = 0; key < kKeys; key += kRowLanes) {
        const Floats by_row = sum_each<kRowLanes>(sums + key);
        Floats dots = shuffle<by_key_then_row>(by_row, by_row);
        if (!kGgml && !keys.unit) dots *= streamed::spread(keys.key_scales[head] + first + key);
        float* at = scores + (first + key) * kRows;
        store(at, multiply_add(dots, load(step.row_scales + slice * kLanes), step.first ? Floats{} : load(at)));
      }
    }
  };
  streamed::for_each_slice(sweep, step.count, pending, visit);
}

template <DType kType, Nibbles kNibbles>
void score_ggml(bool rounded, const ScoreStep& step, const streamed::Sweep& sweep, Prefetches& pending) {
  using Reader = GroupReader<kType, kNibbles, true>;
  (rounded ? score<Reader, kNibbles, !in_shorts(kNibbles)> : score<Reader, kNibbles>)(step, sweep, pending);
}

inline void score(bool rounded, const ScoreStep& step, const streamed::Sweep& sweep, Prefetches& pending) {
  if constexpr (kRuns) {
    if (step.keys.scales == Scales::kPerKey) {
      score<Reader<DType::kInt8, Scales::kPerKey>, Nibbles::kNone>(step, sweep, pending);
    } else if (step.keys.nibbles == Nibbles::kNone) {
      score_ggml<DType::kInt8, Nibbles::kNone>(rounded, step, sweep, pending);
    } else {
      score_ggml<DType::kUInt8, Nibbles::kInt4Halves>(rounded, step, sweep, pending);
    }
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA::digits
