#include "tensor_cores.h"

#include <cstring>

#include "shared_memory.h"

#ifdef __x86_64__
#define EMULATOR_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define EMULATOR_VECTORIZED
#endif

namespace emulator {
namespace {

using attnkit::DType;

struct MatrixLoad {
  const Site& site;
  uint32_t* registers;
  uint32_t row;
  int count;
};

struct Product {
  const Site& site;
  DType type;
  void* sums;
  uint32_t a[4];
  uint32_t b[2];
};

template <class Operands>
Operands* const* whole_warp(void* const* operands, uint32_t lanes) {
  const auto* typed = reinterpret_cast<Operands* const*>(operands);
  if (lanes != kAllLanes) fault(typed[std::countr_zero(lanes)]->site, "a matrix instruction needs all 32 lanes");
  return typed;
}

template <bool kTransposed>
void load_for_warp(void* const* operands, uint32_t mask) {
  MatrixLoad* const* lanes = whole_warp<MatrixLoad>(operands, mask);
  for (int m = 0; m < lanes[0]->count; ++m) {
    uint16_t matrix[8][8];
    for (int row = 0; row < 8; ++row) {
      memcpy(matrix[row], shared_pointer(lanes[8 * m + row]->row, 16, lanes[0]->site), 16);
    }
    for (int lane = 0; lane < warpSize; ++lane) {
      const int g = lane / 4;
      const int t = lane % 4 * 2;
      lanes[lane]->registers[m] = kTransposed ? matrix[t][g] | uint32_t{matrix[t + 1][g]} << 16
                                              : matrix[g][t] | uint32_t{matrix[g][t + 1]} << 16;
    }
  }
}

using Words = uint32_t __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(32)));

// Element i of each of eight registers.
template <DType kType, class Vector>
__attribute__((always_inline)) inline void unpack(const Words& registers, int i, Vector& elements) {
  if constexpr (kType == DType::kInt8) {
    elements = reinterpret_cast<Ints>(registers << (24 - 8 * i)) >> 24;
  } else {
    Words bits = registers >> 16 * i << 16;
    if constexpr (kType == DType::kFloat16) {
      // Moved into a float32's fields, a finite float16 is 2^-112 of its value.
      const Words moved = (bits & 0x7FFF0000) >> 3;
      const auto finite = reinterpret_cast<Words>(reinterpret_cast<Floats>(moved) * 0x1p112F);
      bits = (bits & 0x80000000) | (moved >= 0x0F800000 ? moved | 0x7F800000 : finite);
    }
    elements = reinterpret_cast<Floats>(bits);
  }
}

// A row of A and a column of B are each eight registers. Vectors run along B's eight columns.
template <DType kType>
__attribute__((always_inline)) inline void multiply_fragments(Product* const* lanes) {
  using Vector = std::conditional_t<kType == DType::kInt8, Ints, Floats>;
  constexpr int kPerRegister = kType == DType::kInt8 ? 4 : 2;
  Words a[16];
  Words b[8];
  for (int lane = 0; lane < warpSize; ++lane) {
    for (int r = 0; r < 4; ++r) a[lane / 4 + r % 2 * 8][lane % 4 + r / 2 * 4] = lanes[lane]->a[r];
    for (int r = 0; r < 2; ++r) b[lane % 4 + r * 4][lane / 4] = lanes[lane]->b[r];
  }
  Vector products[16] = {};
  for (int i = 0; i < kPerRegister; ++i) {
    Vector b_rows[8];
    for (int k = 0; k < 8; ++k) unpack<kType>(b[k], i, b_rows[k]);
    for (int row = 0; row < 16; ++row) {
      Vector a_row;
      unpack<kType>(a[row], i, a_row);
      for (int k = 0; k < 8; ++k) products[row] += a_row[k] * b_rows[k];
    }
  }
  for (int lane = 0; lane < warpSize; ++lane) {
    auto* sums = static_cast<std::conditional_t<kType == DType::kInt8, int32_t, float>*>(lanes[lane]->sums);
    for (int r = 0; r < 4; ++r) sums[r] += products[lane / 4 + r / 2 * 8][lane % 4 * 2 + r % 2];
  }
}

// Not a template: Clang cannot clone one for several targets.
EMULATOR_VECTORIZED void multiply_for_warp(void* const* operands, uint32_t mask) {
  Product* const* lanes = whole_warp<Product>(operands, mask);
  if (lanes[0]->type == DType::kBFloat16) {
    multiply_fragments<DType::kBFloat16>(lanes);
  } else if (lanes[0]->type == DType::kFloat16) {
    multiply_fragments<DType::kFloat16>(lanes);
  } else {
    multiply_fragments<DType::kInt8>(lanes);
  }
}

}  // namespace

void load_matrices(uint32_t* registers, int count, bool transposed, uint32_t row, const Site& site) {
  MatrixLoad load{site, registers, row, count};
  converge(kAllLanes, transposed ? load_for_warp<true> : load_for_warp<false>, &load, site);
}

void multiply(DType type, void* sums, const uint32_t* a, uint32_t b0, uint32_t b1, const Site& site) {
  Product product{site, type, sums, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  converge(kAllLanes, multiply_for_warp, &product, site);
}

}  // namespace emulator
