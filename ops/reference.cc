#include "kiln/ops/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "kiln/core/element.h"
#include "kiln/core/portable_epilogue.h"
#include "kiln/core/portable_target.h"

namespace kiln {
namespace {

// Broadcasts as the epilogue's operands do.
double At(const TensorView& view, int64_t row, int64_t col) {
  const int last = view.rank() - 1;
  int64_t offset = view.extent(last) > 1 ? col * view.stride(last) : 0;
  if (last > 0 && view.extent(last - 1) > 1) offset += row * view.stride(last - 1);
  return ReadElement(view.data(), view.dtype(), offset);
}

double At(const Operand& operand, absl::Span<const TensorView> operands, int64_t row, int64_t col) {
  if (operand.kind == Operand::Kind::kView) return At(operand.view, row, col);
  return operand.kind == Operand::Kind::kPerCall ? At(operands[operand.index], row, col)
                                                 : operand.scalar;
}

std::vector<float> RowsOf(const TensorView& matrix) {
  std::vector<float> values;
  values.reserve(matrix.rows() * matrix.cols());
  for (int64_t i = 0; i < matrix.rows(); ++i) {
    for (int64_t j = 0; j < matrix.cols(); ++j)
      values.push_back(static_cast<float>(At(matrix, i, j)));
  }
  return values;
}

float OrderedSum(const float* a, const float* w, int64_t depth) {
  float total = 0;
  RunVectorized([&] {  // For its FMA instruction.
    for (int64_t first = 0; first < depth; first += kRunDepth) {
      float sum = 0;
      for (int64_t k = first; k < std::min(depth, first + kRunDepth); ++k)
        sum = std::fma(a[k], w[k], sum);
      total += sum;
    }
  });
  return total;
}

float FloatStep(EpilogueOp op, float x, float p, float q) {
  switch (op) {
      // clang-format off
    case EpilogueOp::kAdd: return x + p;
    case EpilogueOp::kSubtract: return x - p;
    case EpilogueOp::kSubtractFrom: return p - x;
    case EpilogueOp::kMultiply: return x * p;
    case EpilogueOp::kMin: return std::isunordered(x, p) ? NAN : std::min(x, p);
    case EpilogueOp::kMax: return std::isunordered(x, p) ? NAN : std::max(x, p);
    case EpilogueOp::kAddProduct: return std::fma(p, q, x);
    case EpilogueOp::kRelu: return x < 0 ? 0 : x;
    case EpilogueOp::kLeakyRelu: return x < 0 ? x * p : x + 0 * p;
    // clang-format on
    default: {
      LaneSlots slots{};
      slots[0][0] = std::bit_cast<uint32_t>(x);
      Interpret(ProgramOf(op, /*on_float=*/true), slots, 1);
      return std::bit_cast<float>(slots[0][0]);
    }
  }
}

}  // namespace

void ReferenceMatMul(const TensorView& a, const TensorView& w, const MutableView& c,
                     const MatMulOptions& options, absl::Span<const TensorView> operands) {
  const int64_t depth = options.alpha == 0 ? 0 : a.cols();
  const std::vector<float> rows = depth == 0 ? std::vector<float>() : RowsOf(a);
  const std::vector<float> cols = depth == 0 ? std::vector<float>() : RowsOf(w.Transposed());
  for (int64_t i = 0; i < c.rows(); ++i) {
    for (int64_t j = 0; j < c.cols(); ++j) {
      float x =
          depth == 0 ? 0 : options.alpha * OrderedSum(&rows[i * depth], &cols[j * depth], depth);
      if (options.beta != 0) x = std::fma(options.beta, static_cast<float>(At(c, i, j)), x);
      for (const Epilogue::Step& step : options.epilogue.steps()) {
        x = FloatStep(step.op, x, static_cast<float>(At(step.operands[0], operands, i, j)),
                      static_cast<float>(At(step.operands[1], operands, i, j)));
      }
      WriteElement(c.data(), c.dtype(), i * c.stride(0) + j * c.stride(1), x);
    }
  }
}

uint32_t CanonicalBits(const TensorView& matrix, int64_t row, int64_t col) {
  const double value = At(matrix, row, col);
  if (!IsFloat(matrix.dtype())) return static_cast<int32_t>(value);
  if (std::isnan(value)) return 0x7FC00000;
  return value == 0 ? 0 : std::bit_cast<uint32_t>(static_cast<float>(value));
}

}  // namespace kiln
