#ifndef KILN_OPS_GEMM_ACTIVATION_QUANTIZER_H_
#define KILN_OPS_GEMM_ACTIVATION_QUANTIZER_H_

#include "absl/status/status.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/storage/input/gemm_operand.h"

namespace kiln {

// The layout of an operand that is quantised already.
inline ActivationLayout ActivationsOf(const GemmOperand& a) {
  return ActivationsFor(KernelFamilies()[a.family], a.packed->quant);
}

// GemmOperand::Fill for the kernels of block-quantised weights: quantises some rows of A, of any
// kind, type and strides, a row to each of the target's panels. The depth must start at a span.
absl::Status QuantizeRows(const GemmOperand& a, Range rows, Range depth,
                          const ActivationLayout& layout, PanelTarget target,
                          KernelProvider& kernels);

}  // namespace kiln

#endif  // KILN_OPS_GEMM_ACTIVATION_QUANTIZER_H_
