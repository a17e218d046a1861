#ifndef KILN_OPS_GEMM_ZERO_POINT_STEPS_H_
#define KILN_OPS_GEMM_ZERO_POINT_STEPS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kiln/core/kernel/kernel_family.h"
#include "kiln/ops/epilogue/quantization.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/runtime/engine.h"

namespace kiln {

inline bool IsZero(const Operand& operand) { return operand.is_scalar() && operand.scalar() == 0; }

ProductKind KindOfProduct(DType a, DType w, const Quantization& quantization);

// Whether W, and so its zero point, may differ along the output's batch axes. A filter does not.
enum class WeightBatches : uint8_t { kAllowed, kNone };

// Checks the zero points and the depth against the product's operands, and adds the steps that turn
// the kernel's sums into the product that Quantization defines. They come before any other.
absl::Status AddQuantizationSteps(const Engine& engine, const Quantization& quantization,
                                  absl::Span<const TensorView> operands, GemmCall& product,
                                  WeightBatches batches = WeightBatches::kAllowed);

}  // namespace kiln

#endif  // KILN_OPS_GEMM_ZERO_POINT_STEPS_H_
