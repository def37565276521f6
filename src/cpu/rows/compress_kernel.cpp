#include "cpu/rows/compress.h"
#include "cpu/rows/rotations.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

struct Scratch {
  float* row;
  float* values;
  float* gates;
  float* bias;
  float* highest;
  float* total;
};

void load_channels(const Channels& from, int count, float* to) {
  load_floats(from.data, from.dtype, from.stride, count, to);
}

// The softmax-weighted mean of the row's tokens, channel by channel.
void pool(const CompressProblem& problem, const CompressSpan& span, int row, const Scratch& s) {
  const int width = problem.width;
  const auto for_each_term = [&](bool with_values, auto visit) {
    const Range positions = problem.pooled_positions(row);
    for (int position = positions.begin; position < positions.end; ++position) {
      const PoolTerm term = problem.term(span, row, position);
      load_channels(term.gates, width, s.gates);
      if (problem.position_bias) load_channels(term.bias, width, s.bias);
      if (with_values) load_channels(term.values, width, s.values);
      for (int c = 0; c < width; c += kLanes) visit(c, load(s.gates + c) + load(s.bias + c));
    }
  };
  for (int c = 0; c < width; c += kLanes) {
    store(s.highest + c, splat(-kInfinity));
    store(s.bias + c, Floats{});
    store(s.total + c, Floats{});
    store(s.row + c, Floats{});
  }
  for_each_term(false, [&](int c, Floats gate) { store(s.highest + c, max(load(s.highest + c), gate)); });
  for_each_term(true, [&](int c, Floats gate) {
    const Floats weight = exp(gate - load(s.highest + c));
    store(s.total + c, load(s.total + c) + weight);
    store(s.row + c, multiply_add(weight, load(s.values + c), load(s.row + c)));
  });
  for (int c = 0; c < width; c += kLanes) {
    store(s.row + c, lane_indices() < width - c ? load(s.row + c) / load(s.total + c) : Floats{});
  }
}

void normalise(const CompressProblem& problem, float* row, float* gain) {
  const int width = problem.width;
  Floats squares{};
  for (int c = 0; c < width; c += kLanes) squares = multiply_add(load(row + c), load(row + c), squares);
  const float factor = 1 / sqrtf(sum_lanes(squares) / static_cast<float>(width) + problem.epsilon);
  load_channels({problem.gain.data, problem.gain.stride[0], problem.gain.dtype}, width, gain);
  for (int c = 0; c < width; c += kLanes) store(row + c, load(row + c) * factor * load(gain + c));
}

void rotate(const CompressProblem& problem, int row, const Scratch& s) {
  float* const cos = s.values;
  float* const sin = s.gates;
  float* const turned = s.bias;
  const int at = problem.table_row(row);
  load_channels({problem.cos.at(at), problem.cos.stride[1], problem.cos.dtype}, problem.pairs, cos);
  load_channels({problem.sin.at(at), problem.sin.stride[1], problem.sin.dtype}, problem.pairs, sin);
  float* const rotary = s.row + problem.first_rotary;
  turn_pairs(problem.pairing, problem.pairs, cos, sin, 1, rotary, turned);
  memcpy(rotary, turned, sizeof(float) * 2 * problem.pairs);
}

void compress(const CompressProblem& problem, const CompressSpan& span, int row, float* scratch) {
  const auto nth = [&](int64_t i) { return scratch + i * padded_width(problem.width); };
  const Scratch s{nth(0), nth(1), nth(2), nth(3), nth(4), nth(5)};
  static_assert(sizeof(Scratch) == kCompressScratchRows * sizeof(float*));
  pool(problem, span, row, s);
  if (problem.gain) normalise(problem, s.row, s.values);
  if (const View& latents = problem.latents) {
    store_floats(problem.latent(span, row), latents.dtype, latents.stride[3], problem.width, s.row);
  }
  if (problem.pairs > 0) rotate(problem, row, s);
  if (problem.hadamard) hadamard_in_place(s.row, problem.width);
  encode_row(problem.stream.keys, problem.stream.locate(span.keys, row), 0, s.row);
}

void save(const CompressProblem& problem, const CompressSpan& span, int position, float* scratch) {
  const Slot slot = problem.state_row(span, position);
  if (!slot) return;
  const int width = problem.token_width();
  load_channels(problem.fresh_channels(problem.values, span, position, 0), width, scratch);
  load_channels(problem.fresh_channels(problem.gates, span, position, 0), width, scratch + width);
  store_floats(problem.state.at(slot.page, slot.offset), problem.state.dtype, problem.state.stride[2], 2 * width,
               scratch);
}

}  // namespace
}  // namespace attnkit::cpu::ATTNKIT_ISA

namespace attnkit::cpu {

template <>
void compress_row<ATTNKIT_ISA::kThisSet>(const CompressProblem& problem, const CompressSpan& span, int row,
                                         float* scratch) {
  ATTNKIT_ISA::compress(problem, span, row, scratch);
}

template <>
void save_token<ATTNKIT_ISA::kThisSet>(const CompressProblem& problem, const CompressSpan& span, int position,
                                       float* scratch) {
  ATTNKIT_ISA::save(problem, span, position, scratch);
}

}  // namespace attnkit::cpu
