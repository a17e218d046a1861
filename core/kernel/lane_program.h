#ifndef KILN_CORE_KERNEL_LANE_PROGRAM_H_
#define KILN_CORE_KERNEL_LANE_PROGRAM_H_

#include <cstdint>
#include <span>

#include "kiln/core/kernel/epilogue_op.h"

namespace kiln {

// Operations on 32-bit lanes, d = op(a, b), that give the same bits on every ISA.
enum class LaneOp : uint8_t {
  kCopy,  // b
  kAddF32,
  kSubF32,
  kMulF32,
  kDivF32,
  kMinF32,  // These two pass on a NaN in a. With a NaN in b they give a or NaN.
  kMaxF32,
  kAddProductF32,  // d + a * b, fused
  kHornerF32,      // d * a + b, fused
  kOrderedF32,     // All ones unless a or b is NaN.
  kToF32,          // Of a.
  kRoundToI32,     // Of a, which must fit; nearest even.
  kAddI32,
  kSubI32,
  kMulI32,
  kMulHighI32,  // The upper half of the signed product.
  kMinI32,
  kMaxI32,
  kGreaterI32,  // All ones if a > b.
  kAnd,
  kOr,
  kXor,
  kShiftLeft,  // By 0..31.
  kShiftRightLogical,
  kShiftRightSigned,
};

// The value, the step's two operands, temporaries, and the instruction's own constant.
enum class LaneSlot : uint8_t { kX, kP, kQ, kT0, kT1, kT2, kConstant };

struct LaneInstruction {
  LaneOp op;
  LaneSlot d;
  LaneSlot a;
  LaneSlot b;
  uint32_t constant = 0;  // Only b may be kConstant.
};

// The one definition of an epilogue step. The JIT emits it and the compiled-in epilogue interprets
// it, so the two cannot drift apart. Empty if the step does not apply to that kind of value.
std::span<const LaneInstruction> LaneProgramOf(EpilogueOp op, bool on_float);

// For attention: x = exp(x - p), where p is at least x. It is exactly 1 at p, and zero from about
// 88 below. t0 and t1 are left with x rounded by kHighRounder, and the rest of x by kLowRounder.
std::span<const LaneInstruction> SoftmaxWeightProgram();

// Whether the value is f32 after the step.
constexpr bool YieldsFloat(EpilogueOp op, bool on_float) {
  return op == EpilogueOp::kToFloat || (on_float && op != EpilogueOp::kRound);
}

const char* EpilogueOpName(EpilogueOp op);

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_LANE_PROGRAM_H_
