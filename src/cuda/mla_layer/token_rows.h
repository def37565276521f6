// The MLA layer's work on whole tokens, between its products: norms, quantisation, rotation and the cache.
#pragma once

#include "core/mla_layer_problem.h"
#include "cuda/runtime/gpu.h"

namespace attnkit::cuda {

// Rows that a product will read: int8 codes with a scale for each token, or else the activations' type.
struct StagedRows {
  Matrix rows;
  float* token_scales = nullptr;
};

// The bare sums of the two down projections, as [split][token][kv_down's rows, then from `q_at` q_down's].
struct SplitSums {
  uint32_t* bits = nullptr;
  int splits = 0;
  int pitch = 0;
  int q_at = 0;
};

// Normalises and quantises the hidden states, as the weights require.
void stage_hidden(const Gpu& gpu, const MlaPreprocessProblem& problem, const StagedRows& out);

// Finishes both latents, writes the cache, and copies the rotation's tables to `angles` [token, channel].
void finish_latents(const Gpu& gpu, const MlaPreprocessProblem& problem, const SplitSums& sums,
                    const StagedRows& hidden, const StagedRows& q_latent, float2* angles);

// Decodes each slot's latent into `latents`, and its rotary channels into every head's key.
void gather_latents(const Gpu& gpu, const MlaExpandProblem& problem, const Matrix& latents);

void pack_rows(const Gpu& gpu, const PackProblem& problem);

}  // namespace attnkit::cuda
