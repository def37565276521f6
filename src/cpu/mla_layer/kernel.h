// The CPU kernels of the MLA layer's operators. Tokens go through in passes, so that scratch memory has a fixed size.
#pragma once

#include "core/mla_layer_problem.h"
#include "cpu/runtime/dispatch.h"

namespace attnkit::cpu {

// A product takes a panel of a matrix's rows, a chunk of its columns at a time, against a block of tokens.
constexpr int kPanelRows = 64;
constexpr int kChunkSteps = 64;
constexpr int kBlockTokens = 96;

// A worker's own memory for a product.
struct ProductScratch {
  uint32_t panel[kPanelRows * kChunkSteps];
  uint32_t lines[kTileRows][kChunkSteps];
  uint32_t sums[kBlockTokens][kPanelRows];
};

// Tokens as the kernel set's products read them. The form depends on the weights' type.
struct TokenRows {
  struct Header {
    float scale;
    int32_t code_sum;
  };
  // The header's cache line also keeps tokens from falling into the same cache sets.
  static constexpr int kHeaderBytes = 64;

  // A MatrixEngine may read this many rows past the last token. It drops their sums.
  static constexpr int kSlack = 15;

  char* data = nullptr;
  int64_t pitch = 0;

  static constexpr int64_t pitch_for(int width) { return kHeaderBytes + int64_t{4} * round_up(width, 64); }
  static constexpr size_t bytes_for(size_t tokens, int64_t pitch) { return (tokens + kSlack) * pitch; }
  ATTNKIT_INLINE Header& header(int token) const { return *reinterpret_cast<Header*>(data + token * pitch); }
  ATTNKIT_INLINE char* row(int token) const { return data + token * pitch + kHeaderBytes; }
  ATTNKIT_INLINE TokenRows from(int token) const { return {data + token * pitch, pitch}; }
};

// Where a pass's tokens lie between stages. Its token 0 is the call's `first_token`.
struct Pass {
  int first_token = 0;
  TokenRows input;  // the hidden states, or mla_expand's latents
  View latents;     // [token, kv_down's rows and then q_down's]
  TokenRows q_input;
  float* angles = nullptr;      // [token][cosine or sine][channel]
  int panel_rows = kPanelRows;  // of project_down
};

struct Worker {
  ProductScratch* product = nullptr;
  float* row = nullptr;  // as wide as any, in whole vectors
  float* spare_row = nullptr;
  char* queries = nullptr;  // a block of one head's
  TokenRows operands;       // a block of one head's
};

// The tokens of a pass that one item of work takes.
struct TokenBlock {
  int first = 0;
  int count = 0;
};

template <KernelSet>
struct MlaLayerKernels {
  static void stage_hidden(const MlaPreprocessProblem& problem, const Pass& pass, int token, const Worker& worker);
  // Panels count through kv_down, and then q_down.
  static void project_down(const MlaPreprocessProblem& problem, const Pass& pass, TokenBlock block, int panel,
                           const Worker& worker);
  static void finish_latents(const MlaPreprocessProblem& problem, const Pass& pass, int token, const Worker& worker);
  static void make_queries(const MlaPreprocessProblem& problem, const Pass& pass, TokenBlock block, int head,
                           const Worker& worker);

  static void project_values(const MlaValuesProblem& problem, TokenBlock block, int head, const Worker& worker);

  static void gather_latent(const MlaExpandProblem& problem, const Pass& pass, int token, const Worker& worker);
  static void expand(const MlaExpandProblem& problem, const Pass& pass, TokenBlock block, int head,
                     const Worker& worker);
};

// Whether 16 adjacent indices, from a multiple of 16, are adjacent in memory.
ATTNKIT_INLINE bool runs_of_sixteen(const Axis& axis, int element_size) {
  return axis.inner == element_size && axis.shift >= 4;
}

}  // namespace attnkit::cpu
