#include "cpu/rows/rotations.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

constexpr int each_twice(int lane) { return lane / 2; }

// The even and the odd numbers of 2 * kLanes, which bfloat16 gives without a shuffle.
template <DType kType>
ATTNKIT_INLINE Twin load_alternate(const char* from) {
  if constexpr (kType == DType::kBFloat16) return {low_halves(load_as<Words>(from)), high_halves(load_as<Words>(from))};
  return split_alternate({load<kType>(from), load<kType>(from + kLanes * kSizeOf<kType>)});
}

template <DType kType>
ATTNKIT_INLINE void store_alternate(char* to, Twin x) {
  if constexpr (kType == DType::kBFloat16) {
    store_as(to, round_to_bfloat16(x.half[0]) | round_to_bfloat16(x.half[1]) << 16);
  } else {
    x = join_alternate(x);
    store<kType>(to, x.half[0]);
    store<kType>(to + kLanes * kSizeOf<kType>, x.half[1]);
  }
}

// Whether both views have adjacent channels of one type.
bool are_alike(const RowMap& rows) {
  const DType type = rows.x.dtype;
  return rows.out.dtype == type && rows.x.stride[3] == size_of(type) && rows.out.stride[3] == size_of(type);
}

// Whole vectors of pairs go from the input to the output, with the bits of turn_pairs.
template <DType kType>
void turn_in_registers(const RopeProblem& problem, const float* cos, const float* sin, const char* from, char* to) {
  constexpr int64_t kSize = kSizeOf<kType>;
  const int64_t pairs = problem.pairs;
  const bool adjacent = problem.pairing == Pairing::kAdjacent;
  const float sign = problem.sin_sign;
  for (int64_t m = 0; m < pairs; m += kLanes) {
    const Twin x = adjacent ? load_alternate<kType>(from + 2 * m * kSize)
                            : Twin{load<kType>(from + m * kSize), load<kType>(from + (pairs + m) * kSize)};
    const Floats cosines = load(cos + m);
    const Floats sines = load(sin + m) * sign;
    const Twin turned{multiply_add(x.half[1], -sines, x.half[0] * cosines),
                      multiply_add(x.half[0], sines, x.half[1] * cosines)};
    if (adjacent) {
      store_alternate<kType>(to + 2 * m * kSize, turned);
    } else {
      store<kType>(to + m * kSize, turned.half[0]);
      store<kType>(to + (pairs + m) * kSize, turned.half[1]);
    }
  }
}

// The butterflies between lanes of one vector.
template <int kBit = 1>
ATTNKIT_INLINE Floats mix_lanes(Floats x, int width) {
  if constexpr (kBit < kLanes) {
    if (kBit >= width) return x;
    const Floats signs = (lane_indices() & kBit) != 0 ? splat(-1.F) : splat(1.F);
    return mix_lanes<2 * kBit>(multiply_add(x, signs, shuffle<lanes::across<kBit>>(x, x)), width);
  }
  return x;
}

// The butterflies between whole vectors.
template <int kVectors>
ATTNKIT_INLINE void mix_registers(Floats (&x)[kVectors]) {
  ATTNKIT_UNROLL
  for (int level = 0; 1 << level < kVectors; ++level) {
    ATTNKIT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int partner = i ^ 1 << level;
      if (partner < i) continue;
      const Floats difference = x[i] - x[partner];
      x[i] += x[partner];
      x[partner] = difference;
    }
  }
}

// Scaling first keeps the sums from overflowing where the result does not.
ATTNKIT_INLINE float hadamard_scale(int width) { return 1 / sqrtf(static_cast<float>(width)); }

// A row that the registers hold goes from the input to the output, with the bits of hadamard_in_place.
template <DType kType, int kVectors>
void hadamard_in_registers(const char* from, char* to) {
  constexpr int64_t kBytes = kLanes * kSizeOf<kType>;
  Floats x[kVectors];
  ATTNKIT_UNROLL
  for (int i = 0; i < kVectors; ++i)
    x[i] = mix_lanes(load<kType>(from + i * kBytes) * hadamard_scale(kVectors * kLanes), kLanes);
  mix_registers(x);
  ATTNKIT_UNROLL
  for (int i = 0; i < kVectors; ++i) store<kType>(to + i * kBytes, x[i]);
}

// The same for bfloat16, whose first butterflies are between the halves of each word. A NaN here has no low bits that
// rounding could carry into its exponent.
template <int kVectors>
void hadamard_of_pairs(const char* from, char* to) {
  const float scale = hadamard_scale(kVectors * kLanes);
  Floats even[kVectors / 2];
  Floats odd[kVectors / 2];
  ATTNKIT_UNROLL
  for (int i = 0; i < kVectors / 2; ++i) {
    const Twin x = load_alternate<DType::kBFloat16>(from + i * kVectorBytes);
    even[i] = mix_lanes(x.half[0] * scale + x.half[1] * scale, kLanes);
    odd[i] = mix_lanes(x.half[0] * scale - x.half[1] * scale, kLanes);
  }
  mix_registers(even);
  mix_registers(odd);
  const auto round = [](Floats x) { return bits_as<Words>(x) + 0x7FFF + (bits_as<Words>(x) >> 16 & 1); };
  ATTNKIT_UNROLL
  for (int i = 0; i < kVectors / 2; ++i)
    store_as(to + i * kVectorBytes, round(even[i]) >> 16 | (round(odd[i]) & 0xFFFF0000));
}

template <DType kType, int kVectors>
constexpr auto hadamard_of() {
  if constexpr (kType == DType::kBFloat16) {
    return hadamard_of_pairs<kVectors>;
  } else {
    return hadamard_in_registers<kType, kVectors>;
  }
}

// Null unless the rows are such.
auto find_hadamard_in_registers(const RowMap& rows) {
  void (*found)(const char*, char*) = nullptr;
  with_type(rows.x.dtype, [&]<DType kType>() {
    if constexpr (size_of(kType) > 1) {
      if (rows.width == 4 * kLanes) found = hadamard_of<kType, 4>();
      if (rows.width == 8 * kLanes) found = hadamard_of<kType, 8>();
      if (rows.width == 16 * kLanes) found = hadamard_of<kType, 16>();
    }
  });
  return are_alike(rows) ? found : nullptr;
}

// The butterflies between vectors that lie `distance` apart, as many of them at once as the row and the registers hold.
// Each vector first goes through prepare(). Returns the next distance.
template <int kVectors = 8, class Prepare>
ATTNKIT_INLINE int mix_vectors(float* row, int width, int distance, Prepare prepare) {
  if constexpr (kVectors > 1) {
    if (kVectors * distance > width) return mix_vectors<kVectors / 2>(row, width, distance, prepare);
  }
  const int others = (kVectors - 1) * distance;
  for (int c = 0; c < width; c = (c + kLanes + others) & ~others) {
    Floats x[kVectors];
    ATTNKIT_UNROLL
    for (int i = 0; i < kVectors; ++i) x[i] = prepare(load(row + c + i * distance));
    mix_registers(x);
    ATTNKIT_UNROLL
    for (int i = 0; i < kVectors; ++i) store(row + c + i * distance, x[i]);
  }
  return kVectors * distance;
}

void load_channels(const View& view, RowIndex at, Range channels, float* to) {
  load_floats(view.at(at.batch, at.token, at.head, channels.begin), view.dtype, view.stride[3], channels.size(), to);
}

void store_channels(const View& view, RowIndex at, Range channels, const float* from) {
  store_floats(view.at(at.batch, at.token, at.head, channels.begin), view.dtype, view.stride[3], channels.size(), from);
}

void copy_channels(const RowMap& rows, RowIndex at, Range channels, float* scratch) {
  const View& x = rows.x;
  if (are_alike(rows)) {
    memcpy(rows.out.at(at.batch, at.token, at.head, channels.begin), x.at(at.batch, at.token, at.head, channels.begin),
           channels.size() * x.stride[3]);
    return;
  }
  load_channels(x, at, channels, scratch);
  store_channels(rows.out, at, channels, scratch);
}

// Asks for some channels of the row that comes a few KiB later, if rows go on as they do within a token. A core's own
// prefetcher stops at each page, and a store waits for its line as a load does.
class RowsAhead {
 public:
  RowsAhead(const RowMap& rows, const View& view, Range channels)
      : view_(view), bytes_(view.stride[3] == size_of(view.dtype) ? channels.size() * view.stride[3] : 0) {
    const int64_t lead = bytes_ > 0 ? ceil_div(kLeadBytes, bytes_) : 0;
    offset_ = lead * view.stride[rows.heads > 1 ? 2 : 1] + channels.begin * view.stride[3];
  }

  ATTNKIT_INLINE void fetch(RowIndex at) const {
    const char* row = view_.at(at.batch, at.token, at.head) + offset_;
    for (int64_t byte = 0; byte < bytes_; byte += kLineBytes) prefetch<Level::kFirst>(row + byte);
  }

 private:
  static constexpr int64_t kLeadBytes = 2 << 10;
  static constexpr int64_t kLineBytes = 64;
  const View view_;
  const int64_t bytes_;
  int64_t offset_;
};

void rope(const RopeProblem& problem, Range range, float* scratch) {
  const RowMap& rows = problem.rows;
  const int pitch = padded_width(rows.width);
  float* const given = scratch;
  float* const turned = given + pitch;
  float* const cos = turned + pitch;
  float* const sin = cos + pitch;
  const Range rotary{problem.first, problem.first + 2 * problem.pairs};
  const Range rest = rotary.begin == 0 ? Range{rotary.end, rows.width} : Range{0, rotary.begin};
  const RowsAhead inputs(rows, rows.x, rows.in_place() ? rotary : Range{0, rows.width});
  const RowsAhead outputs(rows, rows.out, {0, rows.in_place() ? 0 : rows.width});
  decltype(&turn_in_registers<DType::kFloat32>) in_registers = nullptr;
  with_type(rows.x.dtype, [&]<DType kType>() {
    if constexpr (size_of(kType) > 1)
      in_registers = are_alike(rows) && problem.pairs % kLanes == 0 ? turn_in_registers<kType> : nullptr;
  });
  for (int row = range.begin; row < range.end;) {
    RowIndex at = rows.index(row);
    const RowIndex angles{at.batch, at.token, problem.table_row(at)};
    load_channels(problem.cos, angles, {0, problem.pairs}, cos);
    load_channels(problem.sin, angles, {0, problem.pairs}, sin);
    for (; at.head < rows.heads && row < range.end; ++at.head, ++row) {
      inputs.fetch(at);
      outputs.fetch(at);
      if (!rows.in_place()) copy_channels(rows, at, rest, given);
      if (in_registers) {
        in_registers(problem, cos, sin, rows.x.at(at.batch, at.token, at.head, rotary.begin),
                     rows.out.at(at.batch, at.token, at.head, rotary.begin));
        continue;
      }
      load_channels(rows.x, at, rotary, given);
      turn_pairs(problem.pairing, problem.pairs, cos, sin, problem.sin_sign, given, turned);
      store_channels(rows.out, at, rotary, turned);
    }
  }
}

void hadamard(const RowMap& rows, Range range, float* scratch) {
  const auto in_registers = find_hadamard_in_registers(rows);
  const RowsAhead inputs(rows, rows.x, {0, rows.width});
  const RowsAhead outputs(rows, rows.out, {0, rows.in_place() ? 0 : rows.width});
  for (int row = range.begin; row < range.end;) {
    for (RowIndex at = rows.index(row); at.head < rows.heads && row < range.end; ++at.head, ++row) {
      inputs.fetch(at);
      outputs.fetch(at);
      if (in_registers) {
        in_registers(rows.x.at(at.batch, at.token, at.head), rows.out.at(at.batch, at.token, at.head));
        continue;
      }
      load_channels(rows.x, at, {0, rows.width}, scratch);
      hadamard_in_place(scratch, rows.width);
      store_channels(rows.out, at, {0, rows.width}, scratch);
    }
  }
}

}  // namespace

void turn_pairs(Pairing pairing, int pairs, const float* cos, const float* sin, float sin_sign, const float* from,
                float* to) {
  if (pairing == Pairing::kAdjacent) {
    const Floats signs = (lane_indices() & 1) != 0 ? splat(sin_sign) : splat(-sin_sign);
    for (int c = 0; c < 2 * pairs; c += kLanes) {
      const Floats x = load(from + c);
      const Floats cosines = shuffle<each_twice>(load(cos + c / 2), x);
      const Floats sines = shuffle<each_twice>(load(sin + c / 2), x) * signs;
      store(to + c, multiply_add(shuffle<lanes::across<1>>(x, x), sines, x * cosines));
    }
    return;
  }
  // The second half comes last, as the first may spill into it.
  for (int half = 0; half < 2; ++half) {
    const int own = half * pairs;
    const float sign = half == 0 ? -sin_sign : sin_sign;
    for (int m = 0; m < pairs; m += kLanes) {
      const Floats partner = load(from + pairs - own + m);
      store(to + own + m, multiply_add(partner, load(sin + m) * sign, load(from + own + m) * load(cos + m)));
    }
  }
}

void hadamard_in_place(float* row, int width) {
  const float scale = hadamard_scale(width);
  if (width < kLanes) return store(row, mix_lanes(load(row) * scale, width));
  int distance = mix_vectors(row, width, kLanes, [=](Floats x) { return mix_lanes(x * scale, kLanes); });
  while (distance < width) distance = mix_vectors(row, width, distance, [](Floats x) { return x; });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA

namespace attnkit::cpu {

template <>
void rope_rows<ATTNKIT_ISA::kThisSet>(const RopeProblem& problem, Range rows, float* scratch) {
  ATTNKIT_ISA::rope(problem, rows, scratch);
}

template <>
void hadamard_rows<ATTNKIT_ISA::kThisSet>(const HadamardProblem& problem, Range rows, float* scratch) {
  ATTNKIT_ISA::hadamard(problem.rows, rows, scratch);
}

}  // namespace attnkit::cpu
