// A block pools one row, with a thread for each channel. A second kernel then saves the newest tokens, since it
// overwrites state that the first may read, and blanks the latents that got no row.
#include <cfloat>

#include "core/compress_problem.h"
#include "cuda/rows/rotations.cuh"
#include "cuda/rows/store_row.cuh"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit {
namespace cuda {
namespace {

constexpr int kTermsAtOnce = 8;
constexpr int kSaveThreads = 256;

// Loading and widening are apart, so that several loads can be in flight whatever their types.
__device__ __forceinline__ uint32_t load_bits(const Channels& from, int c) {
  const char* at = from.data + c * from.stride;
  if (from.dtype == DType::kFloat32) return *reinterpret_cast<const uint32_t*>(at);
  return *reinterpret_cast<const uint16_t*>(at);
}

__device__ __forceinline__ float widen(uint32_t bits, DType dtype) {
  if (dtype == DType::kFloat16) return from_float16(static_cast<uint16_t>(bits));
  return bits_as<float>(dtype == DType::kBFloat16 ? bits << 16 : bits);
}

// The softmax-weighted mean of channel c over the row's tokens.
__device__ __forceinline__ float pool(const CompressProblem& problem, const CompressSpan& span, int row, int c) {
  const Range positions = problem.pooled_positions(row);
  float highest = -FLT_MAX;  // finite, so that gates of -inf get no weight even if they come first
  float total = 0;
  float sum = 0;
  for (int first = positions.begin; first < positions.end; first += kTermsAtOnce) {
    uint32_t values[kTermsAtOnce];
    uint32_t gates[kTermsAtOnce];
    uint32_t biases[kTermsAtOnce];
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i) {
      const PoolTerm term = problem.term(span, row, min_of(first + i, positions.end - 1));
      values[i] = load_bits(term.values, c);
      gates[i] = load_bits(term.gates, c);
      biases[i] = problem.position_bias ? load_bits(term.bias, c) : 0;
    }
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i) {
      if (first + i >= positions.end) break;
      const DType dtype = first + i < span.fresh.begin ? problem.state.dtype : problem.values.dtype;
      const float gate = widen(gates[i], dtype) + widen(biases[i], problem.position_bias.dtype);
      // Either the new term or all the earlier ones shrink, so one exponential serves.
      const float shrink = ptx::exp2(-fabsf(gate - highest) * kLog2E);
      const bool rises = gate > highest;
      total = rises ? fmaf(total, shrink, 1) : total + shrink;
      sum = rises ? fmaf(sum, shrink, widen(values[i], dtype)) : fmaf(widen(values[i], dtype), shrink, sum);
      highest = fmaxf(highest, gate);
    }
  }
  return sum / total;
}

__device__ __forceinline__ float sum_across_block(float x) {
  __shared__ float warp_sums[kMaxCompressedWidth / 32];
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(~0U, x, distance);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = x;
  __syncthreads();
  float total = 0;
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) total += warp_sums[warp];
  return total;
}

__global__ void __launch_bounds__(kMaxCompressedWidth) pool_kernel(CompressProblem problem) {
  __shared__ float exchange[kMaxCompressedWidth];
  __shared__ __align__(16) float finished[kMaxCompressedWidth];
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const TokenChunk chunk = TokenChunks{problem.tokens, problem.stream.ratio}[static_cast<int>(blockIdx.x)];
  const CompressSpan span = problem.span(chunk.request);
  const Range rows = problem.completed_rows(span);
  if (chunk.index >= rows.size()) return;
  const int row = rows.begin + chunk.index;
  const Slot slot = problem.stream.locate(span.keys, row);

  // Spare threads repeat the last channel, and add nothing to the norm.
  const int thread = ptx::thread_index();
  const int c = min_of(thread, problem.width - 1);
  const int rotary = c - problem.first_rotary;
  const bool turns = Range{0, 2 * problem.pairs}.contains(rotary);
  const bool adjacent = problem.pairing == Pairing::kAdjacent;
  const bool second = adjacent ? rotary % 2 != 0 : rotary >= problem.pairs;
  const int apart = adjacent ? 1 : problem.pairs;
  const int pair = adjacent ? rotary / 2 : rotary - (second ? apart : 0);
  const float gain = problem.gain ? problem.gain.real(c) : 1.F;
  const float cos = turns ? problem.cos.real(problem.table_row(row), pair) : 1.F;
  const float sin = turns ? problem.sin.real(problem.table_row(row), pair) : 0.F;
  float x[1] = {pool(problem, span, row, c)};
  if (problem.gain) {
    const float squares = sum_across_block(thread == c ? x[0] * x[0] : 0.F);
    x[0] = x[0] / sqrtf(squares / static_cast<float>(problem.width) + problem.epsilon) * gain;
  }
  if (const View& latents = problem.latents; latents && thread == c) {
    store_float(problem.latent(span, row) + c * latents.stride[3], latents.dtype, x[0]);
  }

  exchange[thread] = x[0];
  __syncthreads();
  if (turns) {
    x[0] = second ? turn_second(exchange[c - apart], x[0], cos, sin) : turn_first(x[0], exchange[c + apart], cos, sin);
  }
  if (problem.hadamard) hadamard_across_block(x, problem.width, exchange);
  finished[thread] = x[0];
  __syncthreads();
  if (thread < 32) store_row(problem.stream.keys, slot, 0, finished);
}

__device__ __forceinline__ void blank_latents(const CompressProblem& problem, const CompressSpan& span, int first,
                                              int c) {
  const View& latents = problem.latents;
  for (int i = first; i < min_of(first + kTermsAtOnce, span.own.owned); ++i) {
    if (char* latent = problem.blank_latent(span, i)) store_float(latent + c * latents.stride[3], latents.dtype, 0);
  }
}

// A block saves some channels of a chunk of tokens.
__global__ void __launch_bounds__(kSaveThreads) save_kernel(CompressProblem problem) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const TokenChunk chunk = TokenChunks{problem.tokens, kTermsAtOnce}[static_cast<int>(blockIdx.x)];
  const CompressSpan span = problem.span(chunk.request);
  const Range saved = problem.saved_positions(span);
  const int c = static_cast<int>(blockIdx.y) * kSaveThreads + ptx::thread_index();
  if (problem.latents && c < problem.width) blank_latents(problem, span, chunk.index * kTermsAtOnce, c);
  const int count = min_of(saved.size() - chunk.index * kTermsAtOnce, kTermsAtOnce);
  if (c >= problem.token_width() || count <= 0) return;
  const int first = saved.begin + chunk.index * kTermsAtOnce;
  uint32_t values[kTermsAtOnce];
  uint32_t gates[kTermsAtOnce];
#pragma unroll
  for (int i = 0; i < kTermsAtOnce; ++i) {
    if (i >= count) break;
    values[i] = load_bits(problem.fresh_channels(problem.values, span, first + i, 0), c);
    gates[i] = load_bits(problem.fresh_channels(problem.gates, span, first + i, 0), c);
  }
  const auto save = [&](Slot slot, int channel, uint32_t bits) {
    char* at = problem.state.at(slot.page, slot.offset, channel);
    if (problem.state.dtype == DType::kFloat32) {
      *reinterpret_cast<float*>(at) = widen(bits, problem.values.dtype);
    } else {
      *reinterpret_cast<uint16_t*>(at) = static_cast<uint16_t>(bits);
    }
  };
#pragma unroll
  for (int i = 0; i < kTermsAtOnce; ++i) {
    if (i >= count) break;
    const Slot slot = problem.state_row(span, first + i);
    if (!slot) continue;
    save(slot, c, values[i]);
    save(slot, problem.token_width() + c, gates[i]);
  }
}

}  // namespace
}  // namespace cuda

CallInfo run(const CudaCall& call, const CompressProblem& problem) {
  using namespace cuda;
  const Gpu gpu(call);
  const CallInfo info{gpu.kernel_name("compress")};
  if (call.context.stage != Stage::kRun) return info;
  const int rows = TokenChunks{problem.tokens, problem.stream.ratio}.count();
  gpu.launch(pool_kernel, {dim3(rows), round_up(problem.width, 32), 0, true}, problem);
  const int chunks = TokenChunks{problem.tokens, kTermsAtOnce}.count();
  gpu.launch(save_kernel, {dim3(chunks, ceil_div(problem.token_width(), kSaveThreads)), kSaveThreads, 0, true},
             problem);
  return info;
}

}  // namespace attnkit
