// Products of a block of tokens with rows of a weight matrix.
#pragma once

#include "cpu/mla_layer/kernel.h"
#include "cpu/rows/codec.h"

namespace attnkit::cpu::ATTNKIT_ISA {

// Writes a token's operands for weights of type `weights`: rounded to `type`, or quantised. `row` has room for whole
// vectors, and is overwritten.
void stage_operands(float* row, int width, DType type, DType weights, const InputQuantizer& quantizer,
                    const TokenRows& operands, int token);

struct Results {
  char* data;  // of the first token and the first row
  int64_t token_stride;
  int64_t row_stride;
  DType type;
  // If set, each result, once rounded to `type`, is multiplied by `int8_scale` and stored as int8.
  bool int8 = false;
  float int8_scale = 1;
};

// The rows from `row_begin` to `row_end` of a head's matrix, for at most kBlockTokens tokens. A token's sums are taken
// in one order, whatever tokens come with it.
void project(const Linear& linear, int head, int row_begin, int row_end, const TokenRows& operands, int tokens,
             const Results& results, ProductScratch& scratch);

}  // namespace attnkit::cpu::ATTNKIT_ISA
