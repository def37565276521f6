// The operators around multi-head latent attention, as back ends see them. attnkit/mla_layer.h has the formulas.
#pragma once

#include "core/projection.h"

namespace attnkit {

struct Norm {
  View gain;  // if absent, there is no norm
  View bias;
  float epsilon = 0;
};

struct Rotation {
  View cos;  // [token, channel]; if absent, 1 and 0
  View sin;
  int width = 0;
  bool interleaved = false;

  // Where a projection leaves the two channels that end up at i and i + width / 2.
  ATTNKIT_INLINE int first(int i) const { return interleaved ? 2 * i : i; }
  ATTNKIT_INLINE int second(int i) const { return interleaved ? 2 * i + 1 : i + width / 2; }
};

struct MlaPreprocessProblem {
  int tokens = 0;
  View hidden;  // [token, channel], of the type that every stage rounds to
  Norm input_norm, q_norm, kv_norm;
  InputQuantizer hidden_quantizer, q_latent_quantizer;
  Linear kv_down;
  Linear q_down;  // if absent, q_up reads the hidden states
  Linear q_up;
  Matrix k_up;
  Rotation rotation;
  CacheRows cache;
  View slots;
  View out;       // [token, head, latent channel]
  View out_rope;  // [token, head, rotary channel]
  View out_scale;
  View q_latent;

  ATTNKIT_INLINE DType type() const { return hidden.dtype; }
  ATTNKIT_INLINE int hidden_width() const { return kv_down.weight.columns; }
  ATTNKIT_INLINE int q_rank() const { return q_down.weight.rows; }
  ATTNKIT_INLINE int kv_rank() const { return k_up.columns; }
  ATTNKIT_INLINE int heads() const { return k_up.heads; }
  ATTNKIT_INLINE int head_width() const { return k_up.rows + rotation.width; }

  // Whether the cache's codes are Ascend's i8(x * (1 / scale)), which differs from the writers' x / scale in rounding.
  ATTNKIT_INLINE bool rounds_cache_codes() const {
    return cache.main.codes.dtype == DType::kInt8 && cache.main.scaling == Scaling::kFixed && !cache.main.offsets;
  }
  // The value that a writer turns into that code.
  ATTNKIT_INLINE float snap_to_cache_code(Slot slot, int c, float x) const {
    const float scale = cache.main.scale(slot, 0, c);
    return static_cast<float>(to_int8_via_float16(x * (1 / scale))) * scale;
  }
};

struct MlaValuesProblem {
  int tokens = 0;
  View latents;  // [token, head, channel]
  Matrix v_up;
  View out;
};

struct MlaExpandProblem {
  int tokens = 0;
  CacheRows cache;
  View slots;
  Matrix k_up, v_up;
  View k, v;  // [token, head, channel]

  ATTNKIT_INLINE int kv_rank() const { return k_up.columns; }
};

CallInfo run(const CpuCall& call, const MlaPreprocessProblem& problem);
CallInfo run(const CudaCall& call, const MlaPreprocessProblem& problem);
CallInfo run(const CpuCall& call, const MlaValuesProblem& problem);
CallInfo run(const CudaCall& call, const MlaValuesProblem& problem);
CallInfo run(const CpuCall& call, const MlaExpandProblem& problem);
CallInfo run(const CudaCall& call, const MlaExpandProblem& problem);

}  // namespace attnkit
