#ifndef KILN_BENCH_CHECK_REFERENCE_H_
#define KILN_BENCH_CHECK_REFERENCE_H_

#include <cstdint>

#include "absl/types/span.h"
#include "kiln/ops/conv/conv.h"
#include "kiln/ops/conv/conv_transpose.h"
#include "kiln/ops/matmul/matmul.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// The definition of MatMul's result for one matrix, in plain scalar code that shares nothing with
// the kernels but the activations' formulas. It checks nothing.
void ReferenceMatMul(const TensorView& a, const TensorView& w, const MutableView& c,
                     const MatMulOptions& options = {}, absl::Span<const TensorView> operands = {});

// The same for block-quantised weights.
void ReferenceMatMul(const TensorView& a, const PackedWeights& w, const MutableView& c,
                     const MatMulOptions& options = {}, absl::Span<const TensorView> operands = {});

// The same for Conv: the product of the explicit im2col matrix or, where fast_math chooses it,
// Winograd's. It takes no PerCall operands.
void ReferenceConv(const TensorView& input, const TensorView& filter, const MutableView& output,
                   const ConvOptions& options);

// The same for ConvTranspose. An output sums the taps that meet it, even from outside the image.
void ReferenceConvTranspose(const TensorView& input, const TensorView& filter,
                            const MutableView& output, const ConvTransposeOptions& options);

// The bits of an element, with every NaN made one NaN and both zeros one zero.
uint32_t CanonicalBits(const TensorView& view, int64_t element_offset);

}  // namespace kiln

#endif  // KILN_BENCH_CHECK_REFERENCE_H_
