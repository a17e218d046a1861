#ifndef KILN_CORE_KERNEL_EPILOGUE_OP_H_
#define KILN_CORE_KERNEL_EPILOGUE_OP_H_

#include <cstdint>

namespace kiln {

// One step of an epilogue, on the value x with the operands p and q. x is f32 or i32; the
// arithmetic steps work on either, and on i32 they wrap.
enum class EpilogueOp : uint8_t {
  kAdd,           // x + p
  kSubtract,      // x - p
  kSubtractFrom,  // p - x
  kMultiply,      // x * p
  kMin,           // NaN if either is.
  kMax,
  kAtMost,  // The same two for a p that is known not to be NaN, which is cheaper.
  kAtLeast,
  kAddProduct,  // x + p * q, rounded once

  // On f32 only.
  kRelu,
  kLeakyRelu,  // x * p where x is negative
  kSigmoid,
  kTanh,
  kSilu,
  kGelu,
  kGeluTanh,
  kHardSwish,
  kRound,  // To i32: nearest even, saturating at +-2^30; NaN gives 0.

  // On i32 only.
  kSubtractProduct,  // x - p * q
  kToFloat,
  kShiftLeft,           // x * 2^p, saturating
  kRoundingShift,       // x / 2^p, ties away from zero
  kMultiplyFixedPoint,  // x * p / 2^31, ties up, saturating
  kMultiplyShift,       // x * p / 2^(33 + q), ties up
};

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_EPILOGUE_OP_H_
