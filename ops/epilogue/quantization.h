#ifndef KILN_OPS_EPILOGUE_QUANTIZATION_H_
#define KILN_OPS_EPILOGUE_QUANTIZATION_H_

#include <optional>

#include "kiln/ops/epilogue/epilogue.h"

namespace kiln {

// When A and W both hold integers of at most 8 bits, the product is the exact i32 sum of
// (a - a_zero_point) * (w - w_zero_point). Scales belong to the epilogue.
struct Quantization {
  // Each lies in the range of its operand's type.
  Operand a_zero_point = 0.0;  // A scalar, or [M, 1] for one per row.
  Operand w_zero_point = 0.0;  // A scalar, or [N] for one per column.

  // Whether a float A is quantised to -127..127 to meet quantised weights. If not, the weights are
  // expanded to f32. Either way the epilogue starts from an f32.
  //  - Block-quantised weights: the default is true. Each block of each row has its own scale.
  //  - Integer weights: the default is false. Each row has its own scale, and the epilogue usually
  //    starts with Dequantize(the weights' scales).
  std::optional<bool> quantize_activations = std::nullopt;
};

}  // namespace kiln

#endif  // KILN_OPS_EPILOGUE_QUANTIZATION_H_
