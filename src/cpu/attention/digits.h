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

// AVX2 has no dot product of bytes, so it widens the codes to shorts, and the queries' integers stay whole. The
// exception is nibbles against queries that were rounded to one digit, whose products can be added in 16 bits.
constexpr bool kRuns = kHasByteDot || kThisSet == KernelSet::kAvx2;
constexpr bool in_shorts(Nibbles nibbles, bool rounded) {
  return kThisSet == KernelSet::kAvx2 && (nibbles == Nibbles::kNone || !rounded);
}

// With four lanes to a row, two take each digit. That saves joining the digits, and Zen 5 broadcasts 8 bytes for free,
// where 16 take a shuffle.
constexpr bool digits_share_vectors(bool rounded) { return kRowLanes == 4 && !rounded; }

// A block of a slice's queries. It takes the place of their floats.
struct Queries {
  // In shorts, these are for the block's first 16 channels and its last, by turn of the rows. If digits share vectors,
  // they are for each step's first half and its last.
  Words high[kSteps];
  Words low[kSteps];
  Ints start;  // takes away what the keys' offset will add
  Floats step;
};
static_assert(sizeof(Queries) <= sizeof(float) * kRows * kBlock);

// Shorts are not broadcast: a lane keeps its own two channels, and the rows take turns at it. Their sums move along
// with them, and row r ends in the lanes that are r modulo kRows.
constexpr int kTurns = kSteps;
static_assert(kTurns == kRows || !in_shorts(Nibbles::kNone, false));
constexpr int next_in_turn(int lane) { return lane / kRows * kRows + (lane + 1) % kRows; }
ATTNKIT_INLINE Ints rows_at(int turn) { return (lane_indices() + turn + 1) % kRows; }

template <int kKeys>
ATTNKIT_INLINE void dot_in_turns(const Words (&codes)[kKeys][2], const Queries& queries, Ints start, Ints* dots) {
  ATTNKIT_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    const Words first = queries.high[turn], last = queries.low[turn];
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      Ints own = pinned(dot_shorts(codes[key][0], first, turn == kTurns - 1 ? start : Ints{}));
      own = pinned(dot_shorts(codes[key][1], last, own));
      dots[key] = turn == 0 ? own : pinned(own + shuffle<next_in_turn>(dots[key], dots[key]));
    }
  }
}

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

// Whether every low digit is 0, which packing and scoring must agree on. Other keys may fold scales into the queries.
inline bool are_rounded(const AttentionProblem& problem) {
  return problem.quantises_q && problem.streams[0].keys.main.scales_among_codes();
}

// From [vector][row][lane].
inline void pack(float* block, Nibbles nibbles, bool rounded) {
  const bool shorts = in_shorts(nibbles, rounded);
  const Ints rows = shorts ? rows_at(kTurns - 1) : lane_indices() / kRowLanes;
  Queries packed{};
  uint16_t shorts_by_row[kRows][kBlock] = {};
  for (int row = 0; row < kRows; ++row) {
    const auto channels = [&](int step) { return load(block + (step * kRows + row) * kLanes); };
    Floats extent{};
    Floats spoilt{};  // NaN if a channel is not finite
    for (int step = 0; step < kSteps; ++step) {
      extent = max(extent, abs(channels(step)));
      spoilt += channels(step) * 0;
    }
    const float largest = max_lanes(extent);
    packed.step = rows == row ? splat(largest / kLargest + sum_lanes(spoilt)) : packed.step;
    for (int step = 0; largest > 0 && step < kSteps; ++step) {
      const auto whole = bits_as<Words>(round_to_ints(channels(step) / largest * kLargest));
      if (shorts) {
        store_uint16(shorts_by_row[row] + step * kLanes, whole & 0xFFFF);
      } else {
        store_uint8(reinterpret_cast<char*>(packed.high + step) + row * kLanes, (whole + 128) >> 8 & 0xFF);
        store_uint8(reinterpret_cast<char*>(packed.low + step) + row * kLanes, whole & 0xFF);
      }
    }
  }
  ATTNKIT_UNROLL
  for (int i = 0; i < kTurns * kRows; ++i) {
    if (!shorts) break;
    const int turn = i / kRows, row = i % kRows;
    const Ints own = rows_at(turn) == row;
    packed.high[turn] = own ? load_as<Words>(shorts_by_row[row]) : packed.high[turn];
    packed.low[turn] = own ? load_as<Words>(shorts_by_row[row] + kBlock - kTwin) : packed.low[turn];
  }
  const Words offsets = splat(offset_of(nibbles) * (shorts ? 0x00010001 : 0x01010101));
  Ints added{};
  if (shorts) dot_in_turns<1>({{offsets, offsets}}, packed, Ints{}, &added);
  const bool shared = digits_share_vectors(rounded);
  for (int step = 0; !shorts && step < kSteps; ++step) {
    const Words high = packed.high[step], low = packed.low[step];
    if (shared) packed.high[step] = shuffle<lanes::halves<2, 0>>(high, low);
    if (shared) packed.low[step] = shuffle<lanes::halves<2, 1>>(high, low);
    added += dot_bytes(offsets, packed.low[step], dot_bytes(offsets, packed.high[step], Ints{}) * (shared ? 1 : 256));
  }
  if (shared) packed.step = lane_indices() & 2 ? packed.step : packed.step * 256;
  packed.start = -added;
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

  ATTNKIT_INLINE int64_t offset(int step) const {
    return kGgml ? first + step * kLanes % (kNibbles == Nibbles::kNone ? 32 : 16) : offsets[step];
  }
  ATTNKIT_INLINE const char* at(int key, int step) const { return rows[key] + offset(step); }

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

  // Where digits share vectors. The high nibbles come first and stay in place, so their sums are shifted instead.
  ATTNKIT_INLINE void dot_shared(const Queries& queries, Ints (&dots)[kKeys]) const {
    constexpr bool kWhole = kNibbles == Nibbles::kNone;
    for_keys([&](int key) { dots[key] = kWhole ? queries.start : queries.start * 16; });
    ATTNKIT_UNROLL
    for (int step = kSteps - 1; step >= 0; --step) {
      // In 64-bit units and in a register, so that each broadcast joins the instruction that uses it.
      const auto mask = bits_as<Longs>(in_register(splat((kWhole ? kByteDotBias : 15 << 4 * step) * 0x01010101U)));
      const int64_t place = opaque(offset(step));
      ATTNKIT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Words digits = in_register(half ? queries.low[step] : queries.high[step]);
        for_keys([&](int key) {
          const auto bytes = bits_as<Longs>(broadcast<2>(rows[key] + place + half * sizeof(uint64_t)));
          dots[key] = pinned(dot_bytes(bits_as<Words>(kWhole ? bytes ^ mask : bytes & mask), digits, dots[key]));
        });
      }
      if (!kWhole && step > 0) for_keys([&](int key) { dots[key] >>= 4; });
    }
  }

  // For nibbles and one digit, whose sums fit 16 bits.
  ATTNKIT_INLINE void dot_nibbles(const Queries& queries, Ints (&dots)[kKeys]) const {
    for_keys([&](int key) {
      Shorts sums{};
      ATTNKIT_UNROLL
      for (int i = 0; i < kSteps; ++i)
        sums = pinned(multiply_bytes(read_bytes<kNibbles>(at(key, i), i), queries.high[i]) + sums);
      dots[key] = pinned(dot_shorts(bits_as<Words>(sums), splat(0x00010001U), queries.start >> 8));
    });
  }

  // Two keys at a time, which is what the registers hold.
  ATTNKIT_INLINE void dot_widened(const Queries* queries, Ints (&dots)[kKeys]) const {
    ATTNKIT_UNROLL
    for (int key = 0; key < kKeys; key += 2, queries = opaque(queries)) {
      Words codes[2][2];
      ATTNKIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        if constexpr (kNibbles == Nibbles::kNone) {
          codes[i][0] = pinned(load_int8_as_shorts(at(key + i, 0)));
          codes[i][1] = pinned(load_int8_as_shorts(at(key + i, kSteps / 2)));
        } else {
          const Shorts both = load_uint8_as_shorts(at(key + i, 0));
          codes[i][0] = pinned(bits_as<Words>(both & 15));
          codes[i][1] = pinned(bits_as<Words>(both >> 4));
        }
      }
      dot_in_turns(codes, *queries, kNibbles == Nibbles::kNone ? Ints{} : queries->start, dots + key);
    }
  }
};

constexpr int by_key_then_row(int lane) { return lane % kRows * kRowLanes + lane / kRows; }

// A vector of scores, from the sums of its keys.
template <bool kShorts>
ATTNKIT_INLINE Floats sum_rows(Floats* sums) {
  if constexpr (kShorts) {
    return shuffle<lanes::halves<kRows, 0>>(sums[0], sums[1]) + shuffle<lanes::halves<kRows, 1>>(sums[0], sums[1]);
  }
  const Floats by_row = sum_each<kRowLanes>(sums);
  return shuffle<by_key_then_row>(by_row, by_row);
}

template <class Reader, Nibbles kNibbles, bool kRounded = false>
[[gnu::flatten, gnu::noinline]] void score(const ScoreStep& step, const streamed::Sweep& sweep, Prefetches& pending) {
  constexpr bool kGgml = Reader::kScales == Scales::kPerGroup;
  using Block = Blocks<kNibbles, kGgml>;
  constexpr int kKeys = Block::kKeys;
  constexpr bool kShorts = in_shorts(kNibbles, kRounded);
  const Codes& keys = step.keys;
  const auto visit = [&](Range range, int64_t head, int64_t slice, streamed::Pace& pace) ATTNKIT_INLINE_LAMBDA {
    const HeadCodes codes(keys, head);
    const float* first_query = step.queries + slice * sweep.query_pitch;
    for (int64_t first = range.begin; first < range.end; first += kKeys) {
      const char* rows[kKeys];
      ATTNKIT_UNROLL
      for (int key = 0; key < kKeys; ++key) rows[key] = opaque(keys.rows[first + key] + codes.offset);
      Floats sums[kKeys] = {};
      const float* packed = first_query;
      const int64_t* offsets = codes.vector_offsets;
      do {
        pace.keep<kKeys * kBlock / kTwin * Reader::kTwinBytes>();
        const auto& queries = *reinterpret_cast<const Queries*>(packed);
        const Block part{rows, offsets};
        Ints high[kKeys];
        if constexpr (kShorts) {
          part.dot_widened(&queries, high);
        } else if constexpr (digits_share_vectors(kRounded)) {
          part.dot_shared(queries, high);
        } else if constexpr (kHasByteDot) {
          part.template dot_digits<kRounded>(queries, high);
        } else {
          part.dot_nibbles(queries, high);
        }
        const int64_t scale = opaque(part.first) - 2;
        Block::for_keys([&](int key) {
          Floats unit = kRounded ? queries.step * 256 : queries.step;
          if constexpr (kGgml) unit *= codes.scale_values[load_as<uint16_t>(rows[key] + scale)];
          sums[key] = add_product(to_floats(high[key]), unit, sums[key]);
        });
        packed += kRows * kBlock;
        offsets += kSteps;
      } while (offsets <= codes.vector_offsets + codes.last_vector);
      ATTNKIT_UNROLL
      for (int key = 0; key < kKeys; key += kRowLanes)
        streamed::add_to_scores<Reader>(step, head, slice, first + key, sum_rows<kShorts>(sums + key));
    }
  };
  streamed::for_each_slice(sweep, step.count, pending, visit);
}

template <DType kType, Nibbles kNibbles>
void score_ggml(bool rounded, const ScoreStep& step, const streamed::Sweep& sweep, Prefetches& pending) {
  using Reader = GroupReader<kType, kNibbles, true>;
  (rounded ? score<Reader, kNibbles, !in_shorts(kNibbles, true)> : score<Reader, kNibbles>)(step, sweep, pending);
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
