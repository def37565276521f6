// A block takes one token's row, and holds it in shared memory as floats. For a few tokens these kernels are all
// latency, so a thread asks for several channels at a time.
#include "cuda/mla_layer/token_rows.h"
#include "cuda/rows/store_row.cuh"
#include "cuda/runtime/ptx.cuh"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

__device__ __forceinline__ float* shared_row() { return reinterpret_cast<float*>(ptx::dynamic_shared()); }

template <class Combine>
__device__ __forceinline__ float reduce_warp(float x, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) x = combine(x, __shfl_xor_sync(~0U, x, distance));
  return x;
}

template <class Combine>
__device__ __forceinline__ float reduce_block(float x, Combine combine) {
  __shared__ float warps[kWarps];
  x = reduce_warp(x, combine);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = warps[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) x = combine(x, warps[warp]);
  return x;
}

// Zeros for an absent vector, and past its end. An int32 vector's bits come back unchanged.
__device__ __forceinline__ Chunk load_run(const View& vector, int c, int width) {
  if (!vector) return {};
  const DType dtype = vector.dtype == DType::kInt32 ? DType::kFloat32 : vector.dtype;
  __builtin_assume(dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16);
  return load_strided(vector.at(c), vector.stride[0], dtype, min_of(width - c, kChunk));
}

__device__ __forceinline__ Chunk read(const float* row, int c) {
  return load_vector<DType::kFloat32>(reinterpret_cast<const char*>(row + c));
}

__device__ __forceinline__ void write(float* row, int c, const Chunk& run) {
  store_vector<DType::kFloat32>(reinterpret_cast<char*>(row + c), run);
}

// Every pass over the row gives a thread the same runs, so passes need no barrier between them.
template <class Body>
__device__ __forceinline__ void for_runs(int width, Body body) {
#pragma unroll 1
  for (int c = threadIdx.x * kChunk; c < width; c += kThreads * kChunk) body(c);
}

__device__ __forceinline__ void prefetch(const View& vector, int width) {
  if (vector) for_runs(width, [&](int c) { ptx::prefetch_l2(vector.at(c)); });
}

// The first `width` channels of the row.
__device__ __forceinline__ void normalise(const Norm& norm, int width) {
  float squares = 0;
  for_runs(width, [&](int c) {
    const Chunk run = read(shared_row(), c);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) squares += c + i < width ? run.x[i] * run.x[i] : 0.F;
  });
  squares = reduce_block(squares, [](float a, float b) { return a + b; });
  const float root = sqrtf(squares / static_cast<float>(width) + norm.epsilon);
  const float inverse = root == 0 ? 0.F : 1 / root;
  for_runs(width, [&](int c) {
    const Chunk gain = load_run(norm.gain, c, width);
    const Chunk bias = load_run(norm.bias, c, width);
    Chunk run = read(shared_row(), c);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (c + i < width) run.x[i] = run.x[i] * inverse * gain.x[i] + bias.x[i];
    }
    write(shared_row(), c, run);
  });
}

// Staged rows have room for whole runs.
__device__ __forceinline__ void stage_row(const StagedRows& out, const InputQuantizer& quantizer, int token) {
  const int width = out.rows.columns;
  char* to = out.rows.data + token * out.rows.row.inner;
  if (out.rows.dtype != DType::kInt8) {
    for_runs(width, [&](int c) {
      if (out.rows.dtype == DType::kBFloat16) {
        store_vector<DType::kBFloat16>(to + 2 * c, read(shared_row(), c));
      } else {
        store_vector<DType::kFloat16>(to + 2 * c, read(shared_row(), c));
      }
    });
    return;
  }
  float largest = 0;
  if (!quantizer.scale) {
    for_runs(width, [&](int c) {
      const Chunk run = read(shared_row(), c);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) largest = fmaxf(largest, c + i < width ? fabsf(run.x[i]) : 0.F);
    });
    largest = reduce_block(largest, [](float a, float b) { return fmaxf(a, b); });
  }
  const Quantization quantization = quantizer.for_token(largest);
  if (threadIdx.x == 0) out.token_scales[token] = quantization.token_scale;
  for_runs(width, [&](int c) {
    const Chunk run = read(shared_row(), c);
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int8_t code = to_int8_via_float16(__fmul_rn(run.x[i], quantization.multiplier) + quantization.offset);
      codes |= uint64_t{static_cast<uint8_t>(code)} << 8 * i;
    }
    *reinterpret_cast<uint64_t*>(to + c) = codes;
  });
}

__global__ void __launch_bounds__(kThreads)
    stage_hidden_kernel(const __grid_constant__ MlaPreprocessProblem problem, const __grid_constant__ StagedRows out) {
  ptx::let_next_kernel_start();
  const int token = blockIdx.x;
  const int width = problem.hidden_width();
  const View hidden{problem.hidden.at(token), {problem.hidden.stride[1]}, problem.type()};
  prefetch(hidden, width);
  prefetch(problem.input_norm.gain, width);
  prefetch(problem.input_norm.bias, width);
  for_runs(width, [&](int c) { write(shared_row(), c, load_run(hidden, c, width)); });
  if (problem.input_norm.gain) normalise(problem.input_norm, width);
  stage_row(out, problem.hidden_quantizer, token);
}

// Adds the splits in a fixed order, and rounds the projection's results into the row.
__device__ __forceinline__ void finish_sums(const Linear& linear, const SplitSums& sums, const uint32_t* first_split,
                                            int tokens, float token_scale, DType type) {
  const int width = linear.weight.rows;
  const bool integer = linear.integer();
  for_runs(width, [&](int c) {
    const Chunk scale = integer ? load_run(linear.scale, c, width) : Chunk{};
    const Chunk bias = load_run(linear.bias, c, width);
    float real[kChunk] = {};
    uint32_t whole[kChunk] = {};
#pragma unroll 6
    for (int split = 0; split < sums.splits; ++split) {
      const Chunk part = read(reinterpret_cast<const float*>(first_split) + int64_t{split} * tokens * sums.pitch, c);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        real[i] += part.x[i];
        whole[i] += bits_as<uint32_t>(part.x[i]);
      }
    }
    Chunk run;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const RowFinish finish = linear.bias.dtype == DType::kInt32
                                   ? RowFinish{scale.x[i], 0, bits_as<int32_t>(bias.x[i])}
                                   : RowFinish{scale.x[i], bias.x[i]};
      const float x = integer ? finish(static_cast<int32_t>(whole[i]), token_scale) : finish(real[i], 1);
      run.x[i] = widen(type, narrow(type, x));
    }
    write(shared_row(), c, run);
  });
}

__device__ __forceinline__ void finish_key(const MlaPreprocessProblem& problem, int token, Slot slot, float2* angles) {
  const Rotation& rotation = problem.rotation;
  float* row = shared_row();
  float* rotary = row + problem.kv_rank();
  float* unrotated = row + round_up(problem.cache.width(), kChunk);
  __syncthreads();
  for (int c = threadIdx.x; c < rotation.width; c += kThreads) unrotated[c] = rotary[c];
  __syncthreads();
  const int half = rotation.width / 2;
  for (int c = threadIdx.x; c < rotation.width; c += kThreads) {
    const int i = c < half ? c : c - half;
    const float a = unrotated[rotation.first(i)];
    const float b = unrotated[rotation.second(i)];
    if (rotation.cos) {
      const float2 angle = angles[c] = make_float2(rotation.cos.real(token, c), rotation.sin.real(token, c));
      rotary[c] = c < half ? a * angle.x - b * angle.y : b * angle.x + a * angle.y;
    } else {
      rotary[c] = c < half ? a : b;
    }
  }
  __syncthreads();
  if (!slot) return;
  const CacheRows& cache = problem.cache;
  if (problem.rounds_cache_codes()) {
    for (int c = threadIdx.x; c < cache.main.width; c += kThreads) row[c] = problem.snap_to_cache_code(slot, c, row[c]);
    __syncthreads();
  }
  if (const int warp = threadIdx.x / 32; warp < 2) {
    store_part(warp == 0 ? cache.main : cache.rope, slot, 0, row + warp * cache.main.width);
  }
}

// blockIdx.y is 0 for a token's key, and 1 for its query.
__global__ void __launch_bounds__(kThreads, 4)
    finish_latents_kernel(const __grid_constant__ MlaPreprocessProblem problem, const __grid_constant__ SplitSums sums,
                          const float* token_scales, const __grid_constant__ StagedRows q_latent, float2* angles) {
  const int token = blockIdx.x;
  const bool query = blockIdx.y == 1;
  const Linear& linear = query ? problem.q_down : problem.kv_down;
  const Norm& norm = query ? problem.q_norm : problem.kv_norm;
  const int rank = query ? problem.q_rank() : problem.kv_rank();
  ptx::let_next_kernel_start();
  if (token == 0) {
    prefetch(norm.gain, rank);
    prefetch(norm.bias, rank);
    if (linear.integer()) prefetch(linear.scale, linear.weight.rows);
    prefetch(linear.bias, linear.weight.rows);
    prefetch(problem.q_latent_quantizer.scale, 1);
    prefetch(problem.q_latent_quantizer.offset, 1);
  }
  if (!query && problem.rotation.cos) {
    for_runs(problem.rotation.width, [&](int c) {
      ptx::prefetch_l2(problem.rotation.cos.at(token, c));
      ptx::prefetch_l2(problem.rotation.sin.at(token, c));
    });
  }
  if (threadIdx.x == 0) ptx::prefetch_l2(problem.slots.at(token));
  ptx::wait_for_previous_kernel();

  const int64_t slot = problem.slots.integer(token);
  finish_sums(linear, sums, sums.bits + int64_t{token} * sums.pitch + (query ? sums.q_at : 0), problem.tokens,
              token_scales ? token_scales[token] : 1.F, problem.type());
  normalise(norm, rank);
  if (!query)
    return finish_key(problem, token, problem.cache.slot(slot), angles + int64_t{token} * problem.rotation.width);
  stage_row(q_latent, problem.q_latent_quantizer, token);
  if (problem.q_latent) {
    __syncthreads();
    for (int c = threadIdx.x; c < rank; c += kThreads) {
      *problem.q_latent.at<uint16_t>(token, c) = narrow(problem.type(), shared_row()[c]);
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    gather_latents_kernel(const __grid_constant__ MlaExpandProblem problem, const __grid_constant__ Matrix latents) {
  ptx::let_next_kernel_start();
  const int token = blockIdx.x;
  const Slot slot = problem.cache.slot(problem.slots.integer(token));
  const int rank = problem.kv_rank();
  const int rope_width = problem.cache.width() - rank;
  auto* rotary = reinterpret_cast<uint16_t*>(ptx::dynamic_shared());
  for (int c = threadIdx.x; c < rank + rope_width; c += kThreads) {
    const uint16_t x = narrow(latents.dtype, slot ? problem.cache.load(slot, 0, c) : 0.F);
    *(c < rank ? reinterpret_cast<uint16_t*>(latents.at(0, token, c)) : rotary + c - rank) = x;
  }
  __syncthreads();
  const View& k = problem.k;
  char* first = k.at(token, 0, problem.k_up.rows);
  const bool whole_runs =
      k.stride[2] == 2 && (reinterpret_cast<intptr_t>(first) | k.stride[1] | 2 * rope_width) % (2 * kChunk) == 0;
  const int units = whole_runs ? rope_width / kChunk : rope_width;
  for (int i = threadIdx.x; i < problem.k_up.heads * units; i += kThreads) {
    char* head = first + i / units * k.stride[1];
    if (whole_runs) {
      reinterpret_cast<uint4*>(head)[i % units] = reinterpret_cast<const uint4*>(rotary)[i % units];
    } else {
      *reinterpret_cast<uint16_t*>(head + i % units * k.stride[2]) = rotary[i % units];
    }
  }
}

// A block for each row at a time.
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ PackProblem problem) {
  const Matrix& out = problem.out;
  for (int64_t index = blockIdx.x; index < int64_t{out.heads} * out.rows; index += gridDim.x) {
    const int head = index / out.rows;
    const int r = index % out.rows;
    float scale = 1;
    if (problem.out_scale) {
      float largest = 0;
      for (int c = threadIdx.x; c < out.columns; c += kThreads) {
        largest = fmaxf(largest, fabsf(problem.source.real(head, r, c)));
      }
      scale = reduce_block(largest, [](float a, float b) { return fmaxf(a, b); }) / 127;
      if (threadIdx.x == 0) *problem.out_scale.at<float>(r) = scale;
    }
#pragma unroll 1
    for (int c = threadIdx.x; c < out.columns; c += kThreads) problem.pack(head, r, c, scale);
  }
}

int row_bytes(int width) { return round_up(width, kChunk) * static_cast<int>(sizeof(float)); }

}  // namespace

void stage_hidden(const Gpu& gpu, const MlaPreprocessProblem& problem, const StagedRows& out) {
  gpu.launch(stage_hidden_kernel, {dim3(problem.tokens), kThreads, row_bytes(problem.hidden_width())}, problem, out);
}

void finish_latents(const Gpu& gpu, const MlaPreprocessProblem& problem, const SplitSums& sums,
                    const StagedRows& hidden, const StagedRows& q_latent, float2* angles) {
  const int shared_bytes =
      max_of(row_bytes(problem.q_rank()), row_bytes(problem.cache.width()) + row_bytes(problem.rotation.width));
  gpu.launch(finish_latents_kernel, {dim3(problem.tokens, problem.q_down ? 2 : 1), kThreads, shared_bytes, true},
             problem, sums, hidden.token_scales, q_latent, angles);
}

void gather_latents(const Gpu& gpu, const MlaExpandProblem& problem, const Matrix& latents) {
  const int shared_bytes = 2 * (problem.cache.width() - problem.kv_rank());
  gpu.launch(gather_latents_kernel, {dim3(problem.tokens), kThreads, shared_bytes}, problem, latents);
}

void pack_rows(const Gpu& gpu, const PackProblem& problem) {
  const int64_t blocks = min_of(int64_t{problem.out.heads} * problem.out.rows, int64_t{gpu.multiprocessors()} * 16);
  gpu.launch(pack_kernel, {dim3(blocks), kThreads}, problem);
}

}  // namespace attnkit::cuda
