#include "kiln/ops/gemm/row_col_terms.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

// Without its sign, a float's bits order as its magnitude does, with NaN above all.
template <typename Bits>
float LargestMagnitude(const StridedLines& a, int64_t row) {
  constexpr int64_t kBytes = sizeof(Bits);
  constexpr int64_t kAtOnce = 128 / kBytes;
  const std::byte* data = a.At(row, 0);
  const auto magnitude = [&](int64_t offset) {
    Bits bits;
    std::memcpy(&bits, data + offset * kBytes, kBytes);
    return static_cast<Bits>(bits & std::numeric_limits<Bits>::max());
  };
  Bits largest = 0;
  RunVectorized([&](auto /*target*/) {
    std::array<Bits, kAtOnce> lanes{};
    int64_t k = 0;
    for (; a.depth_stride == 1 && k + kAtOnce <= a.depth; k += kAtOnce) {
      for (int64_t i = 0; i < kAtOnce; ++i) lanes[i] = std::max(lanes[i], magnitude(k + i));
    }
    for (const Bits lane : lanes) largest = std::max(largest, lane);
    for (; k < a.depth; ++k) largest = std::max(largest, magnitude(k * a.depth_stride));
  });
  return static_cast<float>(ReadElement(reinterpret_cast<const std::byte*>(&largest), a.dtype, 0));
}

// Kernels index by the product's rows and columns, so `values` belong to line `first` and on.
void PointTerm(const GemmCall& product, GemmCall::RowColTerm term, const void* values,
               int64_t first, EpilogueMatrices& matrices) {
  for (int i = 0; i < product.epilogue.matrix_count; ++i) {
    if (product.row_col_terms[i] == term)
      matrices[i].data = static_cast<const std::byte*>(values) - 4 * first;
  }
}

}  // namespace

void RowTerms::Begin(const GemmOperand& lhs, Range rows, const EpilogueMatrices& matrices) const {
  const int zero_points = product_.lhs_zero_points;
  for (int64_t row = rows.begin; row < rows.end && schedule_.lhs_format.sums; ++row) {
    int64_t offset = product_.lhs_offset;
    if (zero_points != 0) {
      const MatrixRef& ref = matrices[zero_points];
      offset -= static_cast<int64_t>(ReadElement(ref.data + row * ref.row_bytes,
                                                 product_.epilogue.matrices[zero_points].dtype, 0));
    }
    sums_[row - rows_.begin] = static_cast<int32_t>(offset * lhs.depth);
  }
  for (int64_t row = rows.begin; row < rows.end && quantizes(); ++row) {
    const int64_t i = row - rows_.begin;
    const float largest = BytesOf(lhs.dtype) == 4 ? LargestMagnitude<int32_t>(lhs, row)
                                                  : LargestMagnitude<int16_t>(lhs, row);
    // A row that is zero, or nearly, becomes zeros. One that is not finite makes its outputs NaN.
    const float multiplier = 127 / largest;
    multipliers()[i] = std::isfinite(multiplier) ? multiplier : 0;
    scales()[i] = std::isfinite(largest) ? largest / 127 : NAN;
  }
}

void RowTerms::Supply(EpilogueMatrices& matrices) const {
  PointTerm(product_, GemmCall::RowColTerm::kLhsSums, sums_, rows_.begin, matrices);
  PointTerm(product_, GemmCall::RowColTerm::kLhsScales, scales(), rows_.begin, matrices);
}

void ColumnTerms::Begin(const GemmOperand& rhs, Range cols, EpilogueMatrices& matrices) const {
  if (!schedule_.rhs_format.sums) return;
  const bool prepacked = schedule_.rhs == Access::kPanels;
  if (!prepacked) std::fill_n(sums_, cols.size(), 0);
  PointTerm(product_, GemmCall::RowColTerm::kRhsSums, prepacked ? rhs.Packed().sums : sums_,
            prepacked ? 0 : cols.begin, matrices);
}

}  // namespace kiln
