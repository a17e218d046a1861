#include "kiln/core/kernel/lane_program.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>

#include "kiln/core/kernel/softmax_abi.h"

namespace kiln {
namespace {

using enum LaneOp;
using enum LaneSlot;

constexpr LaneInstruction Op(LaneOp op, LaneSlot d, LaneSlot a, LaneSlot b) {
  return {op, d, a, b};
}
constexpr LaneInstruction Op(LaneOp op, LaneSlot d, LaneSlot a, float b) {
  return {op, d, a, kConstant, std::bit_cast<uint32_t>(b)};
}
constexpr LaneInstruction Op(LaneOp op, LaneSlot d, LaneSlot a, int32_t b) {
  return {op, d, a, kConstant, static_cast<uint32_t>(b)};
}

template <size_t... kSizes>
constexpr auto Join(const std::array<LaneInstruction, kSizes>&... parts) {
  std::array<LaneInstruction, (kSizes + ...)> whole{};
  auto next = whole.begin();
  ((next = std::copy(parts.begin(), parts.end(), next)), ...);
  return whole;
}

// d = the polynomial in `a` with these coefficients, highest first.
template <typename... Rest>
constexpr auto Polynomial(LaneSlot d, LaneSlot a, float first, Rest... rest) {
  return std::array{Op(kCopy, d, d, first), Op(kHornerF32, d, a, rest)...};
}

// Splits t0 into an integer n and a fraction in [-0.5, 0.5]: t0 = the fraction, t1 = 2^n. Adding
// 1.5 * 2^23 rounds to an integer, and leaves n + 127 in the low bits, ready to be an exponent.
constexpr float kRounder = 0x1.8p23F + 127;
constexpr auto SplitExponent(float lowest, float highest) {
  return std::array{Op(kMaxF32, kT0, kT0, lowest),   Op(kMinF32, kT0, kT0, highest),
                    Op(kAddF32, kT1, kT0, kRounder), Op(kSubF32, kT2, kT1, kRounder),
                    Op(kSubF32, kT0, kT0, kT2),      Op(kShiftLeft, kT1, kT1, 23)};
}

// d = 2^a, for a in [-0.5, 0.5]. All the polynomials here are minimax fits.
constexpr auto Exp2OfFraction(LaneSlot d, LaneSlot a) {
  return Polynomial(d, a, 0x1.5bba24p-10F, 0x1.3cea9p-7F, 0x1.c6b752p-5F, 0x1.ebf9bcp-3F,
                    0x1.62e42ap-1F, 1.0F);
}

// t2 = 1 + 2^t0. It overflows to infinity on purpose, so that x / t2 is zero however large x is.
constexpr auto kOnePlusExp2 = Join(SplitExponent(-64, 128), Exp2OfFraction(kT2, kT0),
                                   std::array{Op(kHornerF32, kT2, kT1, 1.0F)});

constexpr float kLog2E = 1.44269504F;
constexpr auto kOnePlusExpMinusX = Join(std::array{Op(kMulF32, kT0, kX, -kLog2E)}, kOnePlusExp2);

// An exponent of -127 has the bits of zero.
constexpr auto kSoftmaxWeight = Join(
    std::array{Op(kSubF32, kX, kX, kP), Op(kMulF32, kX, kX, kLog2E), Op(kMaxF32, kX, kX, -127.0F),
               Op(kAddF32, kT1, kX, kRounder), Op(kSubF32, kT0, kT1, kRounder),
               Op(kSubF32, kX, kX, kT0), Op(kShiftLeft, kT1, kT1, 23)},
    Exp2OfFraction(kT0, kX),
    std::array{Op(kMulF32, kX, kT0, kT1), Op(kAddF32, kT0, kX, kHighRounder),
               Op(kSubF32, kT1, kT0, kHighRounder), Op(kSubF32, kT1, kX, kT1),
               Op(kAddF32, kT1, kT1, kLowRounder)});

// Both GELUs are x / (1 + 2^(x * P(x^2))); they differ only in P.
template <typename... Coefficients>
constexpr auto Gelu(Coefficients... coefficients) {
  return Join(std::array{Op(kMulF32, kT1, kX, kX)}, Polynomial(kT0, kT1, coefficients...),
              std::array{Op(kMulF32, kT0, kT0, kX)}, kOnePlusExp2,
              std::array{Op(kDivF32, kX, kX, kT2)});
}

// One order of the operands passes on a NaN in x and the other one in p, and OR keeps a NaN a NaN.
constexpr auto EitherOrder(LaneOp op) {
  return std::array{Op(op, kT0, kP, kX), Op(op, kX, kX, kP), Op(kOr, kX, kX, kT0)};
}

// clang-format off
constexpr std::array kAddFloats = {Op(kAddF32, kX, kX, kP)};
constexpr std::array kAddInts = {Op(kAddI32, kX, kX, kP)};
constexpr std::array kSubFloats = {Op(kSubF32, kX, kX, kP)};
constexpr std::array kSubInts = {Op(kSubI32, kX, kX, kP)};
constexpr std::array kSubFromFloats = {Op(kSubF32, kX, kP, kX)};
constexpr std::array kSubFromInts = {Op(kSubI32, kX, kP, kX)};
constexpr std::array kMulFloats = {Op(kMulF32, kX, kX, kP)};
constexpr std::array kMulInts = {Op(kMulI32, kX, kX, kP)};
constexpr std::array kMinFloats = EitherOrder(kMinF32);
constexpr std::array kMinInts = {Op(kMinI32, kX, kX, kP)};
constexpr std::array kMaxFloats = EitherOrder(kMaxF32);
constexpr std::array kMaxInts = {Op(kMaxI32, kX, kX, kP)};
constexpr std::array kAtMostFloats = {Op(kMinF32, kX, kX, kP)};
constexpr std::array kAtLeastFloats = {Op(kMaxF32, kX, kX, kP)};
constexpr std::array kProductFloats = {Op(kAddProductF32, kX, kP, kQ)};
constexpr std::array kProductInts = {Op(kMulI32, kT0, kP, kQ), Op(kAddI32, kX, kX, kT0)};
constexpr std::array kSubProductInts = {Op(kMulI32, kT0, kP, kQ), Op(kSubI32, kX, kX, kT0)};
constexpr std::array kReluFloats = {Op(kMaxF32, kX, kX, 0.0F)};
constexpr std::array kReluInts = {Op(kMaxI32, kX, kX, 0)};

constexpr std::array kLeakyRelu = {
    Op(kMinF32, kT0, kX, 0.0F), Op(kMaxF32, kX, kX, 0.0F), Op(kAddProductF32, kX, kT0, kP)};
constexpr auto kSigmoid =
    Join(kOnePlusExpMinusX, std::array{Op(kCopy, kX, kX, 1.0F), Op(kDivF32, kX, kX, kT2)});
constexpr auto kSilu = Join(kOnePlusExpMinusX, std::array{Op(kDivF32, kX, kX, kT2)});
// With e = exp(2x) - 1, tanh is e / (e + 2), which stays accurate near zero.
constexpr auto kTanh = Join(
    std::array{Op(kMulF32, kT0, kX, 2 * kLog2E)}, SplitExponent(-32, 32),
    Polynomial(kT2, kT0, 1.54035188e-4F, 1.33907394e-3F, 9.61823749e-3F, 5.55035743e-2F,
               0.240226498F, 0.693147188F),
    std::array{Op(kMulF32, kT2, kT2, kT0), Op(kSubF32, kX, kT1, 1.0F),
               Op(kAddProductF32, kX, kT2, kT1), Op(kAddF32, kT0, kX, 2.0F),
               Op(kDivF32, kX, kX, kT0)});
constexpr auto kGelu = Gelu(-5.20869199e-9F, 3.84995561e-7F, -1.14517004e-5F, 1.5938452e-4F,
                            9.56081439e-5F, -0.104838601F, -2.3022072F);
// -2 * log2(e) * sqrt(2 / pi) * (0.044715, 1)
constexpr auto kGeluTanh = Gelu(-0.10294324F, -2.3022082F);
constexpr auto kHardSwish = Join(
    Polynomial(kT0, kX, 1.0F / 6, 0.5F),
    std::array{Op(kMaxF32, kT0, kT0, 0.0F), Op(kMinF32, kT0, kT0, 1.0F), Op(kMulF32, kX, kX, kT0)});
constexpr std::array kRound = {
    Op(kOrderedF32, kT0, kX, kX), Op(kAnd, kX, kX, kT0),
    Op(kMaxF32, kX, kX, -0x1p30F), Op(kMinF32, kX, kX, 0x1p30F), Op(kRoundToI32, kX, kX, kX)};

constexpr std::array kToFloat = {Op(kToF32, kX, kX, kX)};
constexpr std::array kSaturatingShift = {
    // It overflowed where shifting back does not give x.
    Op(kShiftLeft, kT0, kX, kP), Op(kShiftRightSigned, kT1, kT0, kP),
    Op(kGreaterI32, kT2, kT1, kX), Op(kGreaterI32, kT1, kX, kT1), Op(kOr, kT1, kT1, kT2),
    // There, take the limit on x's side.
    Op(kShiftRightSigned, kX, kX, 31), Op(kXor, kX, kX, INT32_MAX),
    Op(kXor, kX, kX, kT0), Op(kAnd, kX, kX, kT1), Op(kXor, kX, kX, kT0)};
constexpr std::array kRoundingShift = {
    // The remainder in t1, and in t0 the largest remainder that rounds down.
    Op(kCopy, kT0, kT0, 1), Op(kShiftLeft, kT0, kT0, kP), Op(kSubI32, kT0, kT0, 1),
    Op(kAnd, kT1, kX, kT0), Op(kShiftRightLogical, kT0, kT0, 1),
    Op(kShiftRightLogical, kT2, kX, 31), Op(kAddI32, kT0, kT0, kT2),
    Op(kGreaterI32, kT1, kT1, kT0), Op(kShiftRightSigned, kX, kX, kP), Op(kSubI32, kX, kX, kT1)};
constexpr std::array kFixedPoint = {
    // Twice the upper half, plus what the lower half rounds to.
    Op(kMulHighI32, kT0, kX, kP), Op(kMulI32, kT1, kX, kP), Op(kShiftRightLogical, kT1, kT1, 30),
    Op(kAddI32, kT1, kT1, 1), Op(kShiftRightLogical, kT1, kT1, 1),
    // Only INT32_MIN squared overflows, and one less is the saturated result.
    Op(kGreaterI32, kX, kT0, (1 << 30) - 1), Op(kAddI32, kT1, kT1, kX),
    Op(kShiftLeft, kT0, kT0, 1), Op(kAddI32, kX, kT0, kT1)};
constexpr std::array kMultiplyShift = {
    Op(kMulHighI32, kT0, kX, kP), Op(kShiftRightSigned, kT0, kT0, kQ),
    Op(kAddI32, kT0, kT0, 1), Op(kShiftRightSigned, kX, kT0, 1)};

struct StepDefinition {
  const char* name;
  std::span<const LaneInstruction> on_float;
  std::span<const LaneInstruction> on_integer;
};

// Indexed by EpilogueOp.
constexpr auto kSteps = std::to_array<StepDefinition>({
    {"add", kAddFloats, kAddInts},
    {"subtract", kSubFloats, kSubInts},
    {"subtract-from", kSubFromFloats, kSubFromInts},
    {"multiply", kMulFloats, kMulInts},
    {"min", kMinFloats, kMinInts},
    {"max", kMaxFloats, kMaxInts},
    {"at-most", kAtMostFloats, kMinInts},
    {"at-least", kAtLeastFloats, kMaxInts},
    {"add-product", kProductFloats, kProductInts},
    {"relu", kReluFloats, kReluInts},
    {"leaky-relu", kLeakyRelu, {}},
    {"sigmoid", kSigmoid, {}},
    {"tanh", kTanh, {}},
    {"silu", kSilu, {}},
    {"gelu", kGelu, {}},
    {"gelu-tanh", kGeluTanh, {}},
    {"hard-swish", kHardSwish, {}},
    {"round", kRound, {}},
    {"subtract-product", {}, kSubProductInts},
    {"to-float", {}, kToFloat},
    {"shift-left", {}, kSaturatingShift},
    {"rounding-shift", {}, kRoundingShift},
    {"multiply-fixed-point", {}, kFixedPoint},
    {"multiply-shift", {}, kMultiplyShift},
});
// clang-format on

}  // namespace

std::span<const LaneInstruction> LaneProgramOf(EpilogueOp op, bool on_float) {
  const StepDefinition& step = kSteps[static_cast<size_t>(op)];
  return on_float ? step.on_float : step.on_integer;
}

std::span<const LaneInstruction> SoftmaxWeightProgram() { return kSoftmaxWeight; }

const char* EpilogueOpName(EpilogueOp op) { return kSteps[static_cast<size_t>(op)].name; }

}  // namespace kiln
