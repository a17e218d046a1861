#ifndef KILN_OPS_REFERENCE_H_
#define KILN_OPS_REFERENCE_H_

#include "absl/types/span.h"
#include "kiln/ops/matmul.h"
#include "kiln/storage/view.h"

namespace kiln {

// The definition of MatMul's result for one matrix, in plain scalar code that shares nothing with
// the kernels but the activations' formulas. It checks nothing.
void ReferenceMatMul(const TensorView& a, const TensorView& w, const MutableView& c,
                     const MatMulOptions& options = {}, absl::Span<const TensorView> operands = {});

// The bits of an element, with every NaN made one NaN and both zeros one zero.
uint32_t CanonicalBits(const TensorView& matrix, int64_t row, int64_t col);

}  // namespace kiln

#endif  // KILN_OPS_REFERENCE_H_
