#include "ops/lower_projection.h"

#include <bit>

namespace attnkit {
namespace {

constexpr int kMaxRows = 1 << 28;

int log2_of(int64_t power_of_two) { return std::countr_zero(static_cast<uint64_t>(power_of_two)); }

void lower_strips(const Argument& weight, const MatrixShape& shape, Matrix& matrix) {
  const int first = shape.per_head ? 1 : 0;
  weight.rank(first + 3, first + 3,
              shape.per_head ? "[heads, strips, rows, strip_width] for NZ" : "[strips, rows, strip_width] for NZ");
  const int width = weight.count(-1, 1, kMaxLayerWidth, "columns per strip");
  if (!std::has_single_bit(static_cast<unsigned>(width))) {
    weight.fail("has strips of ", width, " columns, expected a power of two");
  }
  const Shape strips{shape.columns == kAny ? kAny : ceil_div(shape.columns, width), shape.rows, width};
  weight.shape(shape.per_head ? Shape{shape.heads} + strips : strips, (std::string("NZ of ") + shape.meaning).c_str());
  matrix.columns = shape.columns == kAny ? width * weight.count(first, 1, kMaxLayerWidth / width, "strips")
                                         : static_cast<int>(shape.columns);
  const View view = weight.view({shape.per_head ? 0 : kNoAxis, first, first + 1, first + 2});
  matrix.head_stride = view.stride[0];
  matrix.row = {view.stride[2]};
  matrix.column = {view.stride[3], view.stride[1], log2_of(width)};
}

void lower_tiles(const Argument& weight, Matrix& matrix) {
  weight.contiguous();
  if (matrix.rows % kTileRows != 0 || matrix.columns % 4 != 0) {
    weight.fail("has shape ", Shape(weight.tensor()), ", but tiles need rows in sixteens and columns in fours");
  }
  const int64_t size = size_of(matrix.dtype);
  const int64_t group = tile_columns(matrix.dtype);
  matrix.row = {group * size, kTileRows * size * matrix.columns, log2_of(kTileRows)};
  matrix.column = {size, kTileRows * group * size, log2_of(group)};
  matrix.tiled = true;
}

void lower_scale(const Argument& scale, Linear& linear) {
  const Matrix& weight = linear.weight;
  if (size_of(weight.dtype) > 1) {
    if (scale) scale.fail("is for int8 and float8 weights, not ", weight.dtype);
    return;
  }
  if (!scale) scale.fail("is required for ", weight.dtype, " weights");
  if (linear.integer()) {
    scale.type({DType::kFloat32, DType::kInt64}).shape({weight.rows}, "[rows]");
  } else {
    constexpr int kBlock = 1 << kScaleBlockShift;
    const bool per_row = scale.tensor().rank == 2 && scale.tensor().size(0) == weight.rows;
    linear.scale_row_shift = per_row ? 0 : kScaleBlockShift;
    scale.type({DType::kFloat32});
    scale.shape({per_row ? weight.rows : ceil_div(weight.rows, kBlock), ceil_div(weight.columns, kBlock)},
                "[rows / 128 or rows, columns / 128]");
  }
  linear.scale = scale.view();
  // An int64 scale is read through its low half, which comes first on every supported processor.
  linear.scale.dtype = DType::kFloat32;
}

}  // namespace

Matrix lower_matrix(const Call& call, const Projection& projection, const MatrixShape& shape) {
  const Argument weight = call[projection.weight];
  weight.required().type({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8, DType::kFloat8E4M3});
  Matrix matrix{.data = static_cast<char*>(projection.weight.data), .dtype = projection.weight.dtype};
  if (projection.layout == WeightLayout::kNZ) {
    lower_strips(weight, shape, matrix);
  } else {
    const Shape plain{shape.rows, shape.columns};
    weight.shape(shape.per_head ? Shape{shape.heads} + plain : plain, shape.meaning);
    matrix.columns = weight.count(-1, 1, kMaxLayerWidth, "columns");
    const View view = shape.per_head ? weight.view() : weight.view({kNoAxis, 0, 1, kNoAxis});
    matrix.head_stride = view.stride[0];
    matrix.row = {view.stride[1]};
    matrix.column = {view.stride[2]};
  }
  matrix.heads = shape.per_head ? weight.count(0, 1, kMaxLayerHeads, "heads") : 1;
  matrix.rows = weight.count(-2, 1, shape.per_head ? kMaxLayerWidth : kMaxRows, "rows");
  if (projection.layout == WeightLayout::kTiled) lower_tiles(weight, matrix);
  return matrix;
}

Linear lower_linear(const Call& call, const Projection& projection, const MatrixShape& shape) {
  Linear linear{lower_matrix(call, projection, shape)};
  lower_scale(call[projection.scale], linear);
  const Argument bias = call[projection.bias];
  bias.type({DType::kFloat32, DType::kFloat16, DType::kBFloat16, linear.integer() ? DType::kInt32 : DType::kFloat32});
  linear.bias = bias.shape({linear.weight.rows}, "[rows]").view();
  return linear;
}

CallInfo pack_projection(const Projection& source, const Projection& out, const Context& context) {
  const Call call(signatures::kPackProjection, source, out, context);
  if (out.layout == WeightLayout::kNZ) call.fail(out, "has the NZ layout, expected a plain or tiled one");
  const bool per_head = out.weight.rank > 2;
  const char* meaning = per_head ? "[heads, rows, columns]" : "[rows, columns]";
  PackProblem problem{.out = lower_matrix(call, out, {per_head, kAny, kAny, kAny, meaning})};
  const Matrix& to = problem.out;
  problem.source = lower_linear(call, source, {per_head, to.heads, to.rows, to.columns, meaning});

  const bool converts = to.dtype != source.weight.dtype;
  if (per_head && (size_of(to.dtype) == 1 || problem.source.scale)) {
    call.fail(out, "has a matrix per head, so neither it nor the source can be quantised");
  }
  if (converts && to.dtype == DType::kFloat8E4M3) call.fail(out, "is float8, which only a float8 source can fill");
  const Argument scale = call[out.scale];
  if (converts && to.dtype == DType::kInt8) {
    problem.out_scale = scale.required().type({DType::kFloat32}).shape({to.rows}, "[rows]").view();
  } else if (scale) {
    scale.fail("is filled only when another type is quantised to int8");
  }
  return call.run(problem);
}

}  // namespace attnkit
