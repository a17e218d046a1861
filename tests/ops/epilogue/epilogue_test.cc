// Epilogues and quantisation, against their formulas written out in wide arithmetic.

#include <algorithm>
#include <bit>
#include <cfloat>

#include "absl/strings/str_format.h"
#include "kiln/tests/ops/epilogue/activations.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

using enum DType;
using enum Rounding;

int64_t Saturate(int64_t x, DType type) { return std::clamp(x, MinOf(type), MaxOf(type)); }
int64_t Wrap(int64_t x) { return static_cast<int32_t>(x); }
int64_t HighMultiply(int64_t a, int64_t b) { return Saturate((a * b + (1 << 30)) >> 31, kI32); }
int64_t RoundingDivide(int64_t x, int64_t n) {
  return n == 0 ? x : (x < 0 ? -1 : 1) * ((std::abs(x) + (int64_t{1} << (n - 1))) >> n);
}
int64_t DoubleRounding(int64_t x, int64_t m, int64_t e) {
  return RoundingDivide(HighMultiply(Saturate(x << std::max<int64_t>(e, 0), kI32), m),
                        std::max<int64_t>(-e, 0));
}
int64_t SingleRounding(int64_t x, int64_t m, int64_t e) {
  return Saturate((x * m + (int64_t{1} << (30 - e))) >> (31 - e), kI32);
}

class EpilogueTest : public IsaTest {
 protected:
  // Runs `steps` on the sums `x`, which enter as a residual on a product of zeros.
  MutableView Apply(const TensorView& x, DType output, absl::FunctionRef<void(Epilogue&)> steps) {
    const DType type = IsFloat(x.dtype()) ? kF32 : kU8;
    MatMulOptions options = {.epilogue = Epilogue().Add(x)};
    steps(options.epilogue);
    const MutableView c = Make(output, {x.rows(), x.cols()});
    EXPECT_THAT(MatMul(context_, Make(type, {x.rows(), 1}, {0}), Make(type, {1, x.cols()}, {0}), c,
                       options),
                IsOk());
    return c;
  }
  MutableView Row(DType type, const Values& values) {
    return Make(type, {1, std::ssize(values)}, values);
  }
  // Of every magnitude, with many ties and both extremes.
  MutableView Integers(Extents extents) {
    Values values = Elements(Random(kI32, extents));
    for (double& value : values) {
      const int64_t kind = Between(0, 15);
      const int64_t bits = kind < 5 ? Between(-3, 3) << 29 : static_cast<int64_t>(value);
      value = static_cast<double>(kind == 0   ? INT32_MIN
                                  : kind == 1 ? INT32_MAX
                                              : bits >> Between(0, 31));
    }
    return Make(kI32, extents, values);
  }
};
KILN_ON_EACH_ISA(EpilogueTest);

TEST_P(EpilogueTest, WorkedExamplesOfOffsetsAndRounding) {
  const MutableView c = Make(kI32, {1, 1});
  ASSERT_THAT(MatMul(context_, Row(kU8, {1, 2, 3}), Row(kU8, {4, 5, 6}).Transposed(), c,
                     {.quantization = {1.0, 4.0}}),
              IsOk());
  EXPECT_TRUE(Holds(c, {5}));
  EXPECT_TRUE(Holds(
      Apply(Row(kI32, {3, -3, INT32_MIN}), kI32,
            [&](Epilogue& e) { e.FixedPointScale(Row(kI32, {1 << 30, 1 << 30, INT32_MIN}), 0.0); }),
      {2, -1, INT32_MAX}));
  EXPECT_TRUE(Holds(Apply(Row(kI32, {5, -5, -5}), kI32,
                          [&](Epilogue& e) { e.IntegerScale(0.0, 1.0, Row(kI32, {1, 1, 2})); }),
                    {3, -3, -1}));
  const auto quarter = [&](Rounding rounding, int zero_point) {
    return Apply(Row(kI32, {1, 2, 5, 6, 10, -2, -6, -10}), kI8,
                 [&](Epilogue& e) { e.Requantize({rounding, 0.5, 1.0, 2.0, zero_point}); });
  };
  EXPECT_TRUE(Holds(quarter(kDouble, 0), {1, 1, 2, 2, 3, -1, -2, -3}));
  EXPECT_TRUE(Holds(quarter(kSingle, 0), {0, 1, 1, 2, 3, 0, -1, -2}));
  EXPECT_TRUE(Holds(quarter(kFloat, 0), {0, 0, 1, 2, 2, 0, -2, -2}));
  // The zero point is added after rounding, so an odd one does not move the ties.
  EXPECT_TRUE(Holds(quarter(kFloat, 1), {1, 1, 2, 3, 3, 1, -1, -1}));
}

TEST(FixedPointTest, RoundsCarriesAndUnderflows) {
  const auto fixed = [](double real) {
    return std::pair(ToFixedPoint(real).multiplier, ToFixedPoint(real).exponent);
  };
  EXPECT_EQ(fixed(0.3), std::pair(1288490189, -1));
  EXPECT_EQ(fixed(INFINITY), std::pair(0, 0));
  EXPECT_EQ(fixed(0.25), std::pair(1 << 30, -1));
  EXPECT_EQ(fixed(0.5 + 0x1p-32), std::pair((1 << 30) + 1, 0));
  EXPECT_EQ(fixed(1 - 0x1p-33), std::pair(1 << 30, 1));
  EXPECT_EQ(fixed(0x1p-32), std::pair(1 << 30, -31));
  EXPECT_EQ(fixed(0x1p-33), std::pair(0, 0));
  EXPECT_EQ(fixed(0), std::pair(0, 0));
}

TEST_P(EpilogueTest, OutputStagesFollowTheirFormulasPerRowAndPerColumn) {
  constexpr int64_t kSize = 63;
  for (const bool per_row : {false, true}) {
    const std::vector<int64_t> shape = {per_row ? kSize : 1, per_row ? 1 : kSize};
    Values all_exponents, all_shifts;
    for (int i = 0; i < kSize; ++i) all_exponents.push_back(i - 31), all_shifts.push_back(i % 32);
    const MutableView x = Integers({kSize, kSize});
    const MutableView offset = Integers(shape), multiplier = Integers(shape);
    const MutableView exponent = Make(kI32, shape, all_exponents),
                      shift = Make(kI32, shape, all_shifts);
    Values integer, fixed_point, clamped;
    for (int64_t i = 0; i < kSize * kSize; ++i) {
      const auto of = [&](const TensorView& y) {
        return static_cast<int64_t>(At(y, i / kSize % y.rows(), i % kSize % y.cols()));
      };
      integer.push_back(RoundingDivide(Wrap(Wrap(of(x) + of(offset)) * of(multiplier)), of(shift)));
      fixed_point.push_back(Wrap(DoubleRounding(of(x), of(multiplier), of(exponent)) - 9));
      clamped.push_back(Saturate(std::clamp<int64_t>(Wrap(of(x) + of(offset)), -99, 99999), kI16));
    }
    EXPECT_TRUE(Holds(
        Apply(x, kI32, [&](Epilogue& e) { e.IntegerScale(offset, multiplier, shift); }), integer));
    EXPECT_TRUE(
        Holds(Apply(x, kI32, [&](Epilogue& e) { e.FixedPointScale(multiplier, exponent, -9); }),
              fixed_point));
    EXPECT_TRUE(
        Holds(Apply(x, kI16, [&](Epilogue& e) { e.Bias(offset).Clamp(-99.0, 99999.0); }), clamped));
  }
}

TEST_P(EpilogueTest, EachRequantisationFollowsItsFormulaAtEveryScale) {
  constexpr int64_t kRows = 96, kCols = 21;
  // Each range of exponents takes its own steps.
  for (const Range exponents : {Range{-35, -6}, {-6, -2}, {-3, 0}, {-3, 3}, {0, 28}}) {
    Values scales(kCols);
    for (double& scale : scales) {
      const double fraction = Between(0, 2) == 0 ? 0.5 : 0x1p-24 * Between(1 << 23, (1 << 24) - 1);
      scale = std::ldexp(fraction, static_cast<int>(Between(exponents.begin, exponents.end)));
    }
    const MutableView x = Integers({kRows, kCols});
    const MutableView w_scale = Make(kF32, {kCols}, scales);
    const MutableView a_scale = Make(kF32, {kRows, 1}, {0.75, 0.6F, 0.375});
    for (const auto& [type, zero_point] : {std::pair{kU8, 255}, {kI8, -127}, {kI16, 1001}}) {
      for (const Rounding rounding : {kDouble, kSingle, kFloat}) {
        Values expected;
        for (int64_t i = 0; i < kRows * kCols; ++i) {
          const auto sum = static_cast<int64_t>(At(x, i / kCols, i % kCols));
          const double product = At(a_scale, i / kCols, 0) * scales[i % kCols];
          const auto [m, e] = ToFixedPoint(product / 0.75);
          const float real = static_cast<float>(sum) * (static_cast<float>(product) / 0.75F);
          const int64_t scaled = rounding == kDouble   ? DoubleRounding(sum, m, e)
                                 : rounding == kSingle ? SingleRounding(sum, m, e)
                                                       : std::llrint(real);
          expected.push_back(Saturate(scaled + zero_point, type));
        }
        const Requantization requantization = {rounding, a_scale, w_scale, 0.75, zero_point};
        EXPECT_TRUE(
            Holds(Apply(x, type, [&](Epilogue& e) { e.Requantize(requantization); }), expected))
            << "rounding " << static_cast<int>(rounding) << ", exponents to " << exponents.end;
      }
    }
  }
}

TEST_P(EpilogueTest, ZeroPointsPerRowAndColumnAreExactAndMayChangeWithEachCall) {
  for (const DType a_type : {kU8, kI8}) {
    for (const DType w_type : {kU8, kI8}) {
      const MutableView w = Random(w_type, {70, 19});
      const MatMulPlan plan = ValueOf(PlanMatMul(context_, ValueOf(PackWeights(context_, w)),
                                                 {.quantization = {PerCall{0}, PerCall{1}}}));
      for (const int64_t m : {1, 9}) {
        const MutableView a = Random(a_type, {m, 70});
        const MutableView a_zero = Random(a_type, {m, 1}), w_zero = Random(w_type, {1, 19});
        Values expected(m * 19);
        for (int64_t i = 0; i < m * 19 * 70; ++i) {
          const int64_t row = i / 70 / 19, col = i / 70 % 19, k = i % 70;
          expected[i / 70] +=
              (At(a, row, k) - At(a_zero, row, 0)) * (At(w, k, col) - At(w_zero, 0, col));
        }
        const MutableView c = Make(kI32, {m, 19});
        ASSERT_THAT(plan.Run(a, c, {a_zero, w_zero}), IsOk());
        EXPECT_TRUE(Holds(c, expected));
      }
    }
  }
}

TEST_P(EpilogueTest, TheLargestDepthThatCannotOverflowIsExactAndTheNextIsRefused) {
  const struct {
    DType type;
    double value, zero_point;
    int64_t depth;
  } limits[] = {
      {kU8, 255, 0, 33025}, {kU8, 0, 255, 33025}, {kI8, -128, 127, 33025}, {kI8, -128, 0, 131071}};
  for (const auto& [type, value, zero_point, depth] : limits) {
    const MutableView longer = Make(type, {1, depth + 1}, {value});
    const MutableView a = ValueOf(longer.Sliced(1, {0, depth}));
    const MatMulOptions options = {.quantization = {zero_point, zero_point}};
    for (const bool packed : {false, true}) {
      const MutableView c = Make(kI32, {1, 1});
      EXPECT_THAT(Multiply(context_, packed, a, a.Transposed(), c, options), IsOk());
      EXPECT_THAT(Multiply(context_, packed, longer, longer.Transposed(), c, options),
                  FailsWith(absl::StrFormat("past K = %d the sum could overflow i32", depth)));
      EXPECT_TRUE(Holds(c, {(value - zero_point) * (value - zero_point) * depth}));
    }
  }
}

TEST_P(EpilogueTest, StepsRunInOrderOnEveryKindOfOperand) {
  const MutableView x = Make(kF32, {2, 2}, {1, 2, 3, 4});
  const MutableView rows = Make(kF32, {2, 1}, {10, 20}), cols = Make(kF32, {2}, {1, -1});
  EXPECT_TRUE(
      Holds(Apply(x, kF32, [&](Epilogue& e) { e.SubtractFrom(rows).Multiply(cols).Subtract(x); }),
            {8, -10, 14, -20}));
  EXPECT_TRUE(Holds(Apply(x, kF32, [&](Epilogue& e) { e.AddProduct(rows, cols).LeakyRelu(0.25); }),
                    {11, -2, 23, -4}));
  EXPECT_TRUE(
      Holds(Apply(x, kF32, [&](Epilogue& e) { e.Min(x.Transposed()).Add(-2.0).Relu().Max(cols); }),
            {1, 0, 1, 2}));
}

TEST_P(EpilogueTest, AResidualMayBeTheOutputItself) {
  for (const auto& [type, output] :
       {std::pair{kF32, kF32}, {kF32, kF16}, {kU8, kI32}, {kU8, kI16}}) {
    // Several runs of depth, so that partial sums must be kept somewhere else.
    const PackedWeights w = ValueOf(PackWeights(context_, Make(type, {700, 19}, {1})));
    const MatMulPlan plan = ValueOf(
        PlanMatMul(context_, w,
                   {.epilogue = Epilogue().Add(PerCall{0}).Subtract(PerCall{0}).Add(PerCall{0})}));
    for (const int64_t m : {1, 9}) {
      const MutableView c =
          Make(output, {m, 19},
               Values{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19});
      Values expected = Elements(c);
      for (double& value : expected) value += 1400;
      const MutableView a = Make(type, {m, 700}, {1});
      ASSERT_THAT(plan.Run(a, c, {c}), IsOk());
      ASSERT_THAT(MatMul(context_, a, w, c, {.epilogue = Epilogue().Add(c)}), IsOk());
      EXPECT_TRUE(Holds(c, expected));
    }
  }
}

TEST_P(EpilogueTest, SixteenBitFloatOutputsRoundOnceToNearestEven) {
  const auto store = [&](DType type, const Values& x) {
    return Apply(Row(kF32, x), type, [](Epilogue&) {});
  };
  EXPECT_TRUE(Holds(store(kF16, {2049, 2051, 2049.001, 65519, 65520, -1e9, 0x1p-25, 0x3p-25, NAN}),
                    {2048, 2052, 2050, 65504, INFINITY, -INFINITY, 0, 0x1p-23, NAN}));
  EXPECT_TRUE(Holds(store(kBF16, {257, 259, 257.001, -FLT_MAX, 0x1p-134, 0x3p-134, INFINITY,
                                  std::bit_cast<float>(0x7FFFFFFF)}),
                    {256, 260, 258, -INFINITY, 0, 0x1p-132, INFINITY, NAN}));
  EXPECT_TRUE(Holds(Apply(Row(kI32, {4098, -4102}), kF16, [](Epilogue& e) { e.Dequantize(0.5); }),
                    {2048, -2052}));
}

TEST_P(EpilogueTest, AClampKeepsANanInTheValueOrInABound) {
  const MutableView x = Row(kF32, {-INFINITY, -1, 3, 7, NAN});
  const auto clamp = [&](const Operand& low, const Operand& high) {
    return Apply(x, kF32, [&](Epilogue& e) { e.Clamp(low, high); });
  };
  EXPECT_TRUE(Holds(clamp(0.0, 6.0), {0, 0, 3, 6, NAN}));
  EXPECT_TRUE(Holds(clamp(Row(kF32, {0, NAN, 0, 0, 0}), 6.0), {0, NAN, 3, 6, NAN}));
  EXPECT_TRUE(Holds(clamp(0.0, NAN), Values(5, NAN)));
}

TEST_P(EpilogueTest, AResidualThatIsLargeEnoughToPrefetchIsAdded) {
  constexpr int64_t kRows = 1100, kCols = 123;
  const MutableView residual = Random(kF32, {kRows, kCols});
  const MutableView y = Make(kF32, {kRows, kCols});
  ASSERT_THAT(
      MatMul(context_, Make(kF32, {kRows, 1}, Values(kRows, 2)),
             Make(kF32, {1, kCols}, Values(kCols, 3)), y, {.epilogue = Epilogue().Add(residual)}),
      IsOk());
  Values expected = Elements(residual);
  for (double& value : expected) value = static_cast<float>(value + 6);
  EXPECT_TRUE(Holds(y, expected));
}

TEST_P(EpilogueTest, ActivationsStayNearDoublePrecision) {
  Values x = {0, FLT_MAX, -FLT_MAX, FLT_MIN, 0x1p-149};
  while (x.size() < 4000) x.push_back(static_cast<float>(0x1p-20 * Between(-20 << 20, 20 << 20)));
  while (x.size() < 6000) {
    const auto any = std::bit_cast<float>(static_cast<uint32_t>(Between(0, UINT32_MAX)));
    if (std::isfinite(any)) x.push_back(any);
  }
  for (const Activation& activation : kActivations) {
    const Values y =
        Elements(Apply(Row(kF32, x), kF32, [&](Epilogue& e) { (e.*activation.append)(); }));
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_LE(Activation::Error(y[i], activation.exact(x[i])), Activation::kTolerance)
          << activation.name << " of " << x[i];
    }
  }
}

using QuantizationRefusalTest = TensorsTest;

TEST_F(QuantizationRefusalTest, NamesEachMistakeAndWritesNothing) {
  const MutableView a = Make(kU8, {2, 4}), w = Make(kI8, {4, 3});
  const MutableView bytes = Make(kU8, {2, 3}), floats = Make(kF32, {2, 3});
  const auto zero_points = [&](const Quantization& q) {
    return MatMul(a, w, bytes, {.quantization = q});
  };
  const auto steps = [&](const Epilogue& e) { return MatMul(a, w, bytes, {.epilogue = e}); };
  const auto scales = [&](const Requantization& r) { return steps(Epilogue().Requantize(r)); };
  const PackedWeights weights = ValueOf(PackWeights(Context::Default(), w));
  const auto plan = [&](const Epilogue& e) {
    return PlanMatMul(Context::Default(), weights, {.epilogue = e});
  };
  const std::pair<absl::Status, const char*> refusals[] = {
      {zero_points({256.0}), "a_zero_point is 256"},
      {zero_points({-1.0}), "0..255, the range of u8"},
      {zero_points({0.5}), "must be an integer"},
      {zero_points({NAN}), "a_zero_point"},
      {zero_points({0.0, 128.0}), "-128..127, the range of i8"},
      {zero_points({0.0, Make(kI32, {3}, {0, -129, 5})}), "w_zero_point has values from -129 to 5"},
      {zero_points({0.0, Make(kF32, {3}, {1})}),
       "w_zero_point is f32[3]/(1), but must have an integer"},
      {zero_points({Make(kU8, {3})}), "One for each row is [M, 1]"},
      {zero_points({Make(kU8, {3, 1})}), "does not broadcast"},
      {zero_points({.quantize_activations = true}), "view of floats"},
      {scales({kFloat, -1.0}), "a_scale is -1"},
      {scales({}), "Requantize needs a rounding"},
      {scales({kDouble, 1.0, Make(kF32, {3}, {1, NAN, 1})}), "w_scale"},
      {scales({kSingle, 1.0, 1.0, INFINITY}), "must be finite and not negative"},
      {scales({kFloat, 1.0, 1.0, 0.0}), "y_scale is zero"},
      {scales({kFloat, 1e30, 1e30}), "a_scale * w_scale / y_scale"},
      {scales({kSingle, 0x1p30}), "-31..30"},
      {scales({kDouble, 1.0, Make(kF32, {2})}), "does not broadcast"},
      {scales({kDouble, 1.0, 1.0, 1.0, 256}), "y_zero_point is 256, but must be in 0..255"},
      {MatMul(a, w, floats, {.epilogue = Epilogue().Requantize({kFloat})}),
       "8 or 16 bits, not f32"},
      {steps(Epilogue().IntegerScale(0.0, 1.0, 32.0)), "0..31"},
      {steps(Epilogue().FixedPointScale(1.0, -32.0)), "-31..31"},
      {steps(Epilogue().Gelu()), "Dequantise first"},
      {steps(Epilogue().Add(0.5)), "the operand 0.5"},
      {steps(Epilogue().Bias(Make(kF32, {3}))), "cannot take the operand f32[3]"},
      {steps(Epilogue().Dequantize(1.0)), "the output is u8, but the result is a float"},
      {MatMul(a, w, floats, {.alpha = 2}), "alpha and beta are for float products"},
      {plan(Epilogue().Dequantize(-0.5)).status(), "not negative"},
      {ValueOf(plan(Epilogue().Dequantize(PerCall{0}))).Run(a, floats, {Make(kF32, {3}, {-1})}),
       "not negative"},
  };
  for (const auto& [status, message] : refusals) EXPECT_THAT(status, FailsWith(message));
  EXPECT_TRUE(Holds(bytes, {77}) && Holds(floats, {77}));
}

}  // namespace
}  // namespace kiln
