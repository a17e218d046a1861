// Compares whole products, bit for bit, with gemmlowp and its output pipelines.

#define GEMMLOWP_ALLOW_SLOW_SCALAR_FALLBACK
#include <gemmlowp/public/gemmlowp.h>

#include <set>
#include <tuple>

#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

using enum DType;
using gemmlowp::MapOrder;
using gemmlowp::VectorShape;

// gemmlowp's Col vectors have a value for each row, and its Row vectors one for each column.
template <VectorShape kShape>
gemmlowp::VectorMap<const int32_t, kShape> Map(const TensorView& vector) {
  return {reinterpret_cast<const int32_t*>(vector.data()),
          static_cast<int>(vector.rows() * vector.cols())};
}

class GemmlowpPipelineTest : public IsaTest {
 protected:
  MutableView RandomIn(int64_t rows, int64_t cols, int64_t low, int64_t high) {
    Values values(rows * cols);
    for (double& value : values) value = static_cast<double>(Between(low, high));
    return Make(kI32, {rows, cols}, values);
  }

  // Full-range operands, with a zero point for each row of A and each column of W.
  template <typename Output, typename... Stages>
  void Compare(int m, int n, int k, const Epilogue& steps, const Stages&... stages) {
    const MutableView a = Random(kU8, {m, k});
    const MutableView w = Random(kU8, {n, k}).Transposed();
    const MutableView a_zero = RandomIn(m, 1, 0, 255), w_zero = RandomIn(1, n, 0, 255);
    const auto negated = [&](const TensorView& x) {
      Values values = Elements(x);
      for (double& value : values) value = -value;
      return Make(x.layout(), values);
    };
    std::vector<Output> theirs(m * n);
    gemmlowp::MatrixMap<Output, MapOrder::ColMajor> result(theirs.data(), m, n);
    using Bytes = const uint8_t;
    // The public entry point only adds a transposition, and doubles the time to compile.
    gemmlowp::GemmContext context;
    using Depths = gemmlowp::DefaultL8R8BitDepthParams;
    const gemmlowp::DefaultKernel<Depths> kernel;
    gemmlowp::SingleThreadGemm<typename decltype(kernel)::Format, uint8_t, Output, Depths>(
        &context, kernel,
        gemmlowp::MatrixMap<Bytes, MapOrder::RowMajor>(reinterpret_cast<Bytes*>(a.data()), m, k),
        gemmlowp::MatrixMap<Bytes, MapOrder::ColMajor>(reinterpret_cast<Bytes*>(w.data()), k, n),
        &result, Map<VectorShape::Col>(negated(a_zero)), Map<VectorShape::Row>(negated(w_zero)),
        std::make_tuple(stages...));
    const Values expected = Elements(View(theirs.data(), n, m).Transposed());
    // A pipeline that saturated everything would hide the rounding.
    EXPECT_GT(std::set(expected.begin(), expected.end()).size(), 8);
    for (const bool packed : {false, true}) {
      const MutableView c = Make(DTypeOf<Output>(), {m, n});
      ASSERT_THAT(Multiply(context_, packed, a, w, c,
                           {.epilogue = steps, .quantization = {a_zero, w_zero}}),
                  IsOk());
      EXPECT_TRUE(Holds(c, expected)) << m << "x" << n << "x" << k;
    }
  }

  static constexpr std::tuple<int, int, int> kShapes[] = {{1, 300, 9}, {45, 37, 3}, {70, 50, 301}};
};
KILN_ON_EACH_ISA(GemmlowpPipelineTest);

TEST_P(GemmlowpPipelineTest, AnEmptyPipelineGivesTheSums) {
  for (const auto& [m, n, k] : kShapes) Compare<int32_t>(m, n, k, {});
}

TEST_P(GemmlowpPipelineTest, IntegerScalePerRow) {
  for (const auto& [m, n, k] : kShapes) {
    const MutableView offset = RandomIn(m, 1, 0, 30000), multiplier = RandomIn(m, 1, 1, 3);
    Compare<uint8_t>(m, n, k, Epilogue().IntegerScale(offset, multiplier, 9.0),
                     gemmlowp::OutputStageQuantizeDownInt32ToUint8ScalePC<VectorShape::Col>{
                         Map<VectorShape::Col>(offset), Map<VectorShape::Col>(multiplier), 9},
                     gemmlowp::OutputStageSaturatingCastToUint8());
  }
}

TEST_P(GemmlowpPipelineTest, BiasFixedPointScaleAndClamp) {
  for (const auto& [m, n, k] : kShapes) {
    for (const auto& [multiplier, shift] : {std::pair{1 << 30, 7}, {1288490189, 9}}) {
      const MutableView bias = RandomIn(1, n, -9999, 9999);
      Compare<int8_t>(
          m, n, k, Epilogue().Bias(bias).FixedPointScale(multiplier, -shift, 3).Clamp(-200.0, 99.0),
          gemmlowp::OutputStageBiasAddition<gemmlowp::VectorMap<const int32_t, VectorShape::Row>>{
              Map<VectorShape::Row>(bias)},
          gemmlowp::OutputStageQuantizeDownInt32ByFixedPoint{multiplier, shift, 3},
          gemmlowp::OutputStageClamp{-200, 99}, gemmlowp::OutputStageSaturatingCastToInt8());
    }
  }
}

TEST_P(GemmlowpPipelineTest, ExponentPerColumnAndRequantize) {
  for (const auto& [m, n, k] : kShapes) {
    const MutableView multiplier = RandomIn(1, n, 1 << 30, INT32_MAX);
    const MutableView exponent = RandomIn(1, n, -12, 2);
    // Cut to 24 bits, so that an f32 scale is exactly the same number.
    Values multipliers = Elements(multiplier), scales;
    for (int j = 0; j < n; ++j) {
      multipliers[j] = std::floor(multipliers[j] / 128) * 128;
      scales.push_back(std::ldexp(multipliers[j], static_cast<int>(At(exponent, 0, j)) - 31));
    }
    Assign(multiplier, multipliers);
    for (const Epilogue& steps :
         {Epilogue().FixedPointScale(multiplier, exponent, -5),
          Epilogue().Requantize({Rounding::kDouble, 1.0, Make(kF32, {n}, scales), 1.0, -5})}) {
      Compare<int16_t>(m, n, k, steps,
                       gemmlowp::OutputStageScaleInt32ByFixedPointAndExponentPC<VectorShape::Row>{
                           Map<VectorShape::Row>(multiplier), Map<VectorShape::Row>(exponent), -5},
                       gemmlowp::OutputStageSaturatingCastToInt16());
    }
  }
}

}  // namespace
}  // namespace kiln
