#ifndef KILN_OPS_QUANTIZATION_H_
#define KILN_OPS_QUANTIZATION_H_

#include "kiln/ops/epilogue.h"

namespace kiln {

// When A and W both hold integers of at most 8 bits, the product is the exact i32 sum of
// (a - a_zero_point) * (w - w_zero_point). Scales belong to the epilogue.
struct Quantization {
  // Each lies in the range of its operand's type.
  Operand a_zero_point = 0.0;  // A scalar, or [M, 1] for one per row.
  Operand w_zero_point = 0.0;  // A scalar, or [N] for one per column.

  // For a float A and an integer W: quantise each row of A to -127..127 by its own largest
  // magnitude, take the exact product, and scale it back. The epilogue starts from that f32, and
  // usually with Dequantize(the weights' scales). Without this, such a W is widened to f32.
  bool quantize_activations = false;
};

}  // namespace kiln

#endif  // KILN_OPS_QUANTIZATION_H_
