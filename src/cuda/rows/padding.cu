// Copies at the speed of memory: a thread has several units in flight, each as large as the alignment allows.
#include <bit>

#include "core/padding_problem.h"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/ptx.cuh"

namespace attnkit {
namespace cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;
constexpr int64_t kMaxBlocks = 1 << 30;

// One block. Each thread adds up a stretch of the lengths, and then goes over it again from the total before it.
__global__ void __launch_bounds__(kThreads)
    find_starts(const __grid_constant__ PaddingProblem problem, int64_t* starts) {
  __shared__ int64_t totals[kThreads];
  ptx::let_next_kernel_start();
  const int64_t stretch = problem.sequences / kThreads + 1;
  const int64_t begin = threadIdx.x * stretch;
  const int64_t end = min_of<int64_t>(begin + stretch, problem.sequences);
  int64_t total = 0;
  for (int64_t sequence = begin; sequence < end; ++sequence) total += problem.length(sequence);
  totals[threadIdx.x] = total;
  __syncthreads();
  if (begin > problem.sequences) return;
  total = 0;
  for (unsigned thread = 0; thread < threadIdx.x; ++thread) total += totals[thread];
  for (int64_t sequence = begin; sequence < begin + stretch && sequence <= problem.sequences; ++sequence) {
    starts[sequence] = total;
    if (problem.cu_seqlens) *problem.cu_seqlens.at<int32_t>(sequence) = min_of<int64_t>(total, problem.packed_rows);
    if (sequence < end) total += problem.length(sequence);
  }
}

// Each row of the result has a team of 1 << team_shift threads.
template <class Unit>
__global__ void __launch_bounds__(kThreads)
    move_rows(const __grid_constant__ PaddingProblem problem, const int64_t* starts, int team_shift) {
  ptx::wait_for_previous_kernel();
  const RowRuns& runs = problem.runs;
  const int team = 1 << team_shift;
  const int member = threadIdx.x & (team - 1);
  const int teams = kThreads >> team_shift;
  const int64_t run_units = runs.bytes / sizeof(Unit);
  const int64_t units = run_units * runs.count;
  for (int64_t row = int64_t{blockIdx.x} * teams + (threadIdx.x >> team_shift); row < problem.moved_rows();
       row += int64_t{gridDim.x} * teams) {
    const PaddingProblem::Move move = problem.move(starts, row);
    if (problem.padding_offsets && member == 0) *problem.padding_offsets.at<int32_t>(row) = move.padding_offset;
    if (runs.count > 1) {
#pragma unroll 1
      for (int64_t unit = member; unit < units; unit += team) {
        const RowRuns::Offsets run = runs.offsets(unit / run_units);
        reinterpret_cast<Unit*>(move.to + run.to)[unit % run_units] =
            move.from ? reinterpret_cast<const Unit*>(move.from + run.from)[unit % run_units] : Unit{};
      }
      continue;
    }
#pragma unroll 1
    for (int64_t first = member; first < units; first += kInFlight * team) {
      Unit held[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (move.from && first + i * team < units) held[i] = reinterpret_cast<const Unit*>(move.from)[first + i * team];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * team < units) reinterpret_cast<Unit*>(move.to)[first + i * team] = held[i];
      }
    }
  }
}

// The widest unit, up to 16 bytes, that divides every address.
int unit_bytes(const PaddingProblem& problem) {
  int64_t every_step = 16 | problem.runs.bytes;
  for (const View& view : {problem.source, problem.out})
    every_step |= reinterpret_cast<intptr_t>(view.data) | view.stride[0];
  if (problem.kind == PaddingProblem::Kind::kUnpad) every_step |= problem.source.stride[1];
  if (problem.kind == PaddingProblem::Kind::kRepad) every_step |= problem.out.stride[1];
  for (const RowRuns::Offsets& stride : problem.runs.strides) every_step |= stride.from | stride.to;
  return static_cast<int>(every_step & -every_step);
}

// A block takes a few tokens of all heads: one stretch of the source, and a stretch of the result for each head.
struct LaWork {
  LaPreprocessProblem problem;
  int block_tokens[3];
  int64_t blocks[3];
};

__device__ __forceinline__ uint32_t to_float16_pair(uint32_t bfloat16_pair) {
  return ptx::make_pair<DType::kFloat16>(from_bfloat16(bfloat16_pair & 0xFFFF), from_bfloat16(bfloat16_pair >> 16));
}
__device__ __forceinline__ uint16_t convert(uint16_t x) { return to_float16(from_bfloat16(x)); }
__device__ __forceinline__ uint4 convert(uint4 x) {
  return make_uint4(to_float16_pair(x.x), to_float16_pair(x.y), to_float16_pair(x.z), to_float16_pair(x.w));
}

template <class Unit>
__global__ void __launch_bounds__(kThreads) transpose_tokens(const __grid_constant__ LaWork work) {
  constexpr int kChannels = sizeof(Unit) / 2;
  const LaPreprocessProblem::Part& part = work.problem.parts[blockIdx.y];
  const int block_tokens = work.block_tokens[blockIdx.y];
  const unsigned head_units = part.width / kChannels;
  const unsigned token_units = head_units * part.heads;
  const int per_entry = ceil_div(part.padded_tokens, block_tokens);
  for (int64_t block = blockIdx.x; block < work.blocks[blockIdx.y]; block += gridDim.x) {
    const int64_t entry = block / per_entry;
    const int first_token = static_cast<int>(block - entry * per_entry) * block_tokens;
    const unsigned units = min_of(block_tokens, part.padded_tokens - first_token) * token_units;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < units; first += kInFlight * kThreads) {
      Unit held[kInFlight] = {};
      Unit* to[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned unit = first + i * kThreads;
        const int token = first_token + unit / token_units;
        const int head = unit % token_units / head_units;
        const int channel = (unit % token_units - head * head_units) * kChannels;
        if (unit < units && token < part.tokens) held[i] = *part.source.at<Unit>(entry, token, head, channel);
        to[i] = part.out.at<Unit>(entry, token, head, channel);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads < units) *to[i] = part.source.dtype == DType::kBFloat16 ? convert(held[i]) : held[i];
      }
    }
  }
}

bool moves_in_eights(const LaPreprocessProblem::Part& part) {
  int64_t every_step = int64_t{2} * part.width;
  for (const View& view : {part.source, part.out}) {
    if (view.stride[3] != 2) return part.batch == 0;
    every_step |= reinterpret_cast<intptr_t>(view.data) | view.stride[0] | view.stride[1] | view.stride[2];
  }
  return every_step % 16 == 0;
}

}  // namespace
}  // namespace cuda

CallInfo run(const CudaCall& call, const PaddingProblem& problem) {
  using namespace cuda;
  Gpu gpu(call);
  WorkspaceLayout layout;
  const auto region = layout.add<int64_t>(problem.sequences + size_t{1});
  const CallInfo info{gpu.kernel_name("move_rows"), layout.bytes()};
  if (call.context.stage != Stage::kRun) return info;
  int64_t* starts = region.in(gpu.workspace(layout));
  gpu.launch(find_starts, {dim3(1), kThreads}, problem, starts);

  const int unit = unit_bytes(problem);
  const int64_t units = problem.runs.bytes / unit * problem.runs.count;
  const int team_shift = std::bit_width(static_cast<unsigned>(clamp_to<int64_t>(units / kInFlight, 1, kThreads))) - 1;
  const auto kernel = unit == 16  ? move_rows<uint4>
                      : unit == 8 ? move_rows<uint64_t>
                      : unit == 4 ? move_rows<uint32_t>
                      : unit == 2 ? move_rows<uint16_t>
                                  : move_rows<uint8_t>;
  const int64_t blocks = min_of(ceil_div(problem.moved_rows(), kThreads >> team_shift), int64_t{kMaxBlocks});
  gpu.launch(kernel, {dim3(blocks), kThreads, 0, true}, problem, starts, team_shift);
  return info;
}

CallInfo run(const CudaCall& call, const LaPreprocessProblem& problem) {
  using namespace cuda;
  const Gpu gpu(call);
  bool in_eights = true;
  for (const LaPreprocessProblem::Part& part : problem.parts) in_eights &= moves_in_eights(part);
  const CallInfo info{gpu.kernel_name(in_eights ? "la_preprocess" : "la_preprocess_unaligned")};
  if (call.context.stage != Stage::kRun) return info;

  constexpr int kBlockChannels = 32 << 10;
  LaWork work{problem};
  int64_t blocks = 0;
  for (int i = 0; i < 3; ++i) {
    const LaPreprocessProblem::Part& part = problem.parts[i];
    work.block_tokens[i] =
        static_cast<int>(std::bit_ceil<unsigned>(kBlockChannels / max_of(part.heads * part.width, 1)));
    work.blocks[i] = int64_t{part.batch} * ceil_div(part.padded_tokens, work.block_tokens[i]);
    blocks = max_of(blocks, min_of(work.blocks[i], int64_t{kMaxBlocks}));
  }
  gpu.launch(in_eights ? transpose_tokens<uint4> : transpose_tokens<uint16_t>, {dim3(blocks, 3), kThreads}, work);
  return info;
}

}  // namespace attnkit
