// Products with block-quantised and half-precision weights. The seeded problems hold their bits to
// the reference; these hold the reference to the truth, and try the inputs that others fail on.

#include <algorithm>
#include <vector>

#include "kiln/core/tensor/element.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/tests/support/block_formats.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

class LlmProductTest : public IsaTest {
 protected:
  PackedWeights Weights(const WeightFormat& format, int64_t n, int64_t k) {
    return ValueOf(PackWeights(context_, Random(DType::kF32, {k, n}), format));
  }

  MutableView Product(const Input& a, int64_t m, const PackedWeights& w,
                      const MatMulOptions& options = {}) {
    const MutableView c = Make(DType::kF32, {m, w.n()});
    EXPECT_THAT(ValueOf(PlanMatMul(context_, w, options)).Run(a, c), IsOk());
    return c;
  }
  MutableView Product(const TensorView& a, const PackedWeights& w, bool quantize = true) {
    return Product(a, a.rows(), w, {.quantization = {.quantize_activations = quantize}});
  }
  MutableView Unpacked(const PackedWeights& w) {
    const MutableView values = Make(DType::kF32, {w.k(), w.n()});
    EXPECT_THAT(w.Unpack(values), IsOk());
    return values;
  }
};
KILN_ON_EACH_ISA(LlmProductTest);

TensorView Row(const TensorView& matrix, int64_t row) {
  return ValueOf(matrix.Sliced(0, {row, row + 1}));
}

// Of the root mean squares, against double precision.
double RelativeError(const TensorView& a, const TensorView& w, const TensorView& c) {
  const Values x = Elements(a), y = Elements(w), z = Elements(c);
  double error = 0, size = 0;
  for (int64_t i = 0; i < std::ssize(z); ++i) {
    double exact = 0;
    for (int64_t k = 0; k < a.cols(); ++k)
      exact += x[i / c.cols() * a.cols() + k] * y[k * c.cols() + i % c.cols()];
    error += (z[i] - exact) * (z[i] - exact);
    size += exact * exact;
  }
  return std::sqrt(error / size);
}

TEST_P(LlmProductTest, TheErrorIsThatOfRoundingTheActivations) {
  for (const WeightFormat& format : EachBlockFormat()) {
    SCOPED_TRACE(format.ToString());
    const TensorView a = Random(DType::kF32, {7, 768});
    const PackedWeights w = Weights(format, 37, 768);
    const TensorView values = Unpacked(w);
    // Uniform values in steps of 1/127 are off by 1/254 of their root mean square.
    EXPECT_THAT(RelativeError(a, values, Product(a, w)), testing::DoubleNear(1.0 / 254, 1e-3));
    const TensorView expanded = Product(a, w, /*quantize=*/false);
    EXPECT_LT(RelativeError(a, values, expanded), 1e-6);
    EXPECT_TRUE(Holds(expanded, Elements(Product(a, 7, ValueOf(PackWeights(context_, values))))));
  }
}

TEST_P(LlmProductTest, ARowKeepsItsBitsInAnyCompany) {
  for (const WeightFormat& format : EachBlockFormat()) {
    for (const bool quantize : {true, false}) {
      SCOPED_TRACE(absl::StrCat(format.ToString(), quantize ? "" : ", expanded"));
      const PackedWeights w = Weights(format, 50, 512);
      const MutableView a = Random(DType::kF32, {19, 512});
      for (int64_t k = 0; k < 512; ++k) {
        WriteElement(a.data(), DType::kF32, 512 + k, 1000 * At(a, 1, k));
        WriteElement(a.data(), DType::kF32, 1024 + k, 0);
      }
      const Values poison = {NAN, INFINITY, -INFINITY};
      for (int i = 0; i < 3; ++i) WriteElement(a.data(), DType::kF32, (3 + i) * 513L, poison[i]);
      const TensorView c = Product(a, w, quantize);
      for (int64_t row = 0; row < 19; ++row) {
        const Values alone = Elements(Product(Row(a, row), w, quantize));
        EXPECT_TRUE(Holds(Row(c, row), alone)) << "row " << row;
        EXPECT_EQ(std::ranges::count_if(alone, [](double x) { return std::isfinite(x); }),
                  row >= 3 && row < 6 ? 0 : 50);
      }
      EXPECT_TRUE(Holds(Row(c, 2), {0}));
    }
  }
}

TEST_P(LlmProductTest, HalfPrecisionIsSummedInF32) {
  for (const DType type : {DType::kBF16, DType::kF16}) {
    const PackedWeights w = ValueOf(PackWeights(context_, Make(type, {4096, 20}, {1})));
    EXPECT_EQ(w.bytes().size(), 2 * 4096 * 32);
    for (const bool fast_math : {false, true}) {
      for (const int64_t m : {1, 9})
        EXPECT_TRUE(
            Holds(Product(Make(type, {m, 4096}, {1}), m, w, {.fast_math = fast_math}), {4096}));
    }
  }
}

TEST_P(LlmProductTest, OnlyFastMathRoundsActivationsToBFloat16) {
  const PackedWeights w = ValueOf(PackWeights(context_, Make(DType::kBF16, {64, 16}, {1})));
  const TensorView a = Make(DType::kF32, {4, 64}, {1 + 0x1p-10});
  const bool native = EngineOf(context_).Family(ProductKind::kFastBF16).a_type == DType::kBF16;
  EXPECT_TRUE(Holds(Product(a, 4, w), {64.0625}));
  EXPECT_TRUE(Holds(Product(a, 4, w, {.fast_math = true}), {native ? 64 : 64.0625}));
}

TEST_P(LlmProductTest, PackedActivationsGiveTheBitsOfPlainOnes) {
  const TensorView a = Random(DType::kF32, {21, 512});
  const PackedMatrix packed = ValueOf(PackMatrix(context_, a, {.width = 4}));
  for (const WeightFormat& format : EachBlockFormat()) {
    const PackedWeights w = Weights(format, 20, 512);
    EXPECT_TRUE(Holds(Product(packed, 21, w), Elements(Product(a, w)))) << format.ToString();
  }
}

}  // namespace
}  // namespace kiln
