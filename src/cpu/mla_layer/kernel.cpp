#include "cpu/mla_layer/projection.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// `spare` is as wide as the row. Channels past `width` stay as they are.
void normalise(const Norm& norm, int width, float* row, float* spare) {
  Floats squares = {};
  for (int c = 0; c < width; c += kLanes) {
    const Floats x = load_first(row + c, width - c);
    squares = multiply_add(x, x, squares);
  }
  const float root = sqrtf(sum_lanes(squares) / static_cast<float>(width) + norm.epsilon);
  const float inverse = root == 0 ? 0.F : 1 / root;
  load_floats(norm.gain.data, norm.gain.dtype, norm.gain.stride[0], width, spare);
  for (int c = 0; c < width; c += kLanes) store_first(row + c, load(row + c) * inverse * load(spare + c), width - c);
  if (!norm.bias) return;
  load_floats(norm.bias.data, norm.bias.dtype, norm.bias.stride[0], width, spare);
  for (int c = 0; c < width; c += kLanes) store_first(row + c, load(row + c) + load(spare + c), width - c);
}

constexpr int evens(int i) { return 2 * i; }
constexpr int odds(int i) { return 2 * i + 1; }

void rotate(const Rotation& rotation, const float* angles, const float* from, float* to) {
  const int half = rotation.width / 2;
  const float* cos = angles;
  const float* sin = angles + rotation.width;
  int i = 0;
  for (; rotation.cos && i + kLanes <= half; i += kLanes) {
    const Floats low = load(from + rotation.first(i));
    const Floats high = load(from + (rotation.interleaved ? 2 * i + kLanes : i + half));
    const Floats a = rotation.interleaved ? shuffle<evens>(low, high) : low;
    const Floats b = rotation.interleaved ? shuffle<odds>(low, high) : high;
    store(to + i, a * load(cos + i) - b * load(sin + i));
    store(to + i + half, b * load(cos + i + half) + a * load(sin + i + half));
  }
  for (; i < half; ++i) {
    const float a = from[rotation.first(i)];
    const float b = from[rotation.second(i)];
    to[i] = rotation.cos ? a * cos[i] - b * sin[i] : a;
    to[i + half] = rotation.cos ? b * cos[i + half] + a * sin[i + half] : b;
  }
}

ATTNKIT_INLINE float* angles_of(const Pass& pass, const Rotation& rotation, int token) {
  return pass.angles + int64_t{2} * token * rotation.width;
}

// For a view [token, head, channel].
ATTNKIT_INLINE Results results_in(const View& out, int token, int head, DType type) {
  return {out.at(token, head), out.stride[0], out.stride[2], type};
}

void write_key(const MlaPreprocessProblem& problem, const Pass& pass, int token, Slot slot, const Worker& worker) {
  const View& latents = pass.latents;
  const int rank = problem.kv_rank();
  load_floats(latents.at(token), latents.dtype, latents.stride[1], rank, worker.row);
  normalise(problem.kv_norm, rank, worker.row, worker.spare_row);
  load_floats(latents.at(token, rank), latents.dtype, latents.stride[1], problem.rotation.width, worker.spare_row);
  rotate(problem.rotation, angles_of(pass, problem.rotation, token), worker.spare_row, worker.row + rank);
  for (int c = 0; problem.rounds_cache_codes() && c < problem.cache.main.width; ++c) {
    worker.row[c] = problem.snap_to_cache_code(slot, c, worker.row[c]);
  }
  encode_row(problem.cache, slot, 0, worker.row);
}

}  // namespace
}  // namespace attnkit::cpu::ATTNKIT_ISA

namespace attnkit::cpu {

using namespace ATTNKIT_ISA;  // NOLINT(google-build-using-namespace)
using Kernels = MlaLayerKernels<kThisSet>;

template <>
void Kernels::stage_hidden(const MlaPreprocessProblem& problem, const Pass& pass, int token, const Worker& worker) {
  const int width = problem.hidden_width();
  load_floats(problem.hidden.at(pass.first_token + token), problem.type(), problem.hidden.stride[1], width, worker.row);
  if (problem.input_norm.gain) normalise(problem.input_norm, width, worker.row, worker.spare_row);
  stage_operands(worker.row, width, problem.type(), problem.kv_down.weight.dtype, problem.hidden_quantizer, pass.input,
                 token);
}

template <>
void Kernels::project_down(const MlaPreprocessProblem& problem, const Pass& pass, TokenBlock block, int panel,
                           const Worker& worker) {
  const int kv_rows = problem.kv_down.weight.rows;
  const int kv_panels = ceil_div(kv_rows, pass.panel_rows);
  const bool query = panel >= kv_panels;
  const Linear& linear = query ? problem.q_down : problem.kv_down;
  const int row = (query ? panel - kv_panels : panel) * pass.panel_rows;
  const View& out = pass.latents;
  project(linear, 0, row, min_of(row + pass.panel_rows, linear.weight.rows), pass.input.from(block.first), block.count,
          {out.at(block.first, row + (query ? kv_rows : 0)), out.stride[0], out.stride[1], out.dtype}, *worker.product);
}

template <>
void Kernels::finish_latents(const MlaPreprocessProblem& problem, const Pass& pass, int token, const Worker& worker) {
  const int in_call = pass.first_token + token;
  if (const Rotation& rotation = problem.rotation; rotation.cos) {
    float* angles = angles_of(pass, rotation, token);
    load_floats(rotation.cos.at(in_call), rotation.cos.dtype, rotation.cos.stride[1], rotation.width, angles);
    load_floats(rotation.sin.at(in_call), rotation.sin.dtype, rotation.sin.stride[1], rotation.width,
                angles + rotation.width);
  }
  if (const Slot slot = problem.cache.slot(problem.slots.integer(in_call)))
    write_key(problem, pass, token, slot, worker);
  if (!problem.q_down) return;

  const int rank = problem.q_rank();
  load_floats(pass.latents.at(token, problem.kv_down.weight.rows), problem.type(), pass.latents.stride[1], rank,
              worker.row);
  normalise(problem.q_norm, rank, worker.row, worker.spare_row);
  if (const View& out = problem.q_latent) store_floats(out.at(in_call), out.dtype, out.stride[1], rank, worker.row);
  stage_operands(worker.row, rank, problem.type(), problem.q_up.weight.dtype, problem.q_latent_quantizer, pass.q_input,
                 token);
}

template <>
void Kernels::make_queries(const MlaPreprocessProblem& problem, const Pass& pass, TokenBlock block, int head,
                           const Worker& worker) {
  const DType type = problem.type();
  const int width = problem.head_width();
  const int plain = problem.k_up.rows;
  const int64_t size = size_of(type);
  project(problem.q_up, 0, head * width, (head + 1) * width, pass.q_input.from(block.first), block.count,
          {worker.queries, width * size, size, type}, *worker.product);

  const int first_token = pass.first_token + block.first;
  for (int i = 0; i < block.count; ++i) {
    load_floats(worker.queries + i * size * width, type, size, width, worker.row);
    rotate(problem.rotation, angles_of(pass, problem.rotation, block.first + i), worker.row + plain, worker.spare_row);
    store_floats(problem.out_rope.at(first_token + i, head), type, problem.out_rope.stride[2], problem.rotation.width,
                 worker.spare_row);
    stage_operands(worker.row, plain, type, type, {}, worker.operands, i);
  }

  Results results = results_in(problem.out, first_token, head, type);
  results.int8 = static_cast<bool>(problem.out_scale);
  if (results.int8) results.int8_scale = problem.out_scale.real(head);
  project({problem.k_up.transposed()}, head, 0, problem.kv_rank(), worker.operands, block.count, results,
          *worker.product);
}

template <>
void Kernels::project_values(const MlaValuesProblem& problem, TokenBlock block, int head, const Worker& worker) {
  const DType type = problem.latents.dtype;
  const int rank = problem.v_up.columns;
  for (int i = 0; i < block.count; ++i) {
    load_floats(problem.latents.at(block.first + i, head), type, problem.latents.stride[2], rank, worker.row);
    stage_operands(worker.row, rank, type, type, {}, worker.operands, i);
  }
  project({problem.v_up}, head, 0, problem.v_up.rows, worker.operands, block.count,
          results_in(problem.out, block.first, head, type), *worker.product);
}

template <>
void Kernels::gather_latent(const MlaExpandProblem& problem, const Pass& pass, int token, const Worker& worker) {
  const DType type = problem.k_up.dtype;
  const int in_call = pass.first_token + token;
  const int rank = problem.kv_rank();
  if (const Slot slot = problem.cache.slot(problem.slots.integer(in_call))) {
    decode_row(problem.cache, slot, 0, worker.row);
  } else {
    memset(worker.row, 0, sizeof(float) * problem.cache.width());
  }
  for (int head = 0; head < problem.k_up.heads; ++head) {
    store_floats(problem.k.at(in_call, head, problem.k_up.rows), type, problem.k.stride[2],
                 problem.cache.width() - rank, worker.row + rank);
  }
  stage_operands(worker.row, rank, type, type, {}, pass.input, token);
}

template <>
void Kernels::expand(const MlaExpandProblem& problem, const Pass& pass, TokenBlock block, int head,
                     const Worker& worker) {
  const DType type = problem.k_up.dtype;
  const TokenRows latents = pass.input.from(block.first);
  const int first_token = pass.first_token + block.first;
  project({problem.k_up}, head, 0, problem.k_up.rows, latents, block.count,
          results_in(problem.k, first_token, head, type), *worker.product);
  project({problem.v_up}, head, 0, problem.v_up.rows, latents, block.count,
          results_in(problem.v, first_token, head, type), *worker.product);
}

}  // namespace attnkit::cpu
