#include <vector>

#include "kiln/kiln.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"

namespace kiln {
namespace {

class QuantizedActivationsTest : public IsaTest {
 protected:
  QuantizedActivations Blank(const WeightFormat& format, int64_t rows, int64_t k) {
    const int64_t bytes = ValueOf(QuantizedActivations::Bytes(context_, format, rows, k));
    std::byte* const data = guarded_.emplace_back(bytes, GuardedBuffer::Guard::kAfter).data();
    return ValueOf(
        QuantizedActivations::Wrap(context_, format, rows, k, absl::MakeSpan(data, bytes)));
  }
  MatMulPlan Layer(const WeightFormat& format, int64_t n, int64_t k) {
    const PackedWeights w = ValueOf(PackWeights(context_, Random(DType::kF32, {k, n}), format));
    return ValueOf(PlanMatMul(context_, w, {.epilogue = Epilogue().Silu()}));
  }

 private:
  std::deque<GuardedBuffer> guarded_;
};
KILN_ON_EACH_BACK_END(QuantizedActivationsTest);

TEST_P(QuantizedActivationsTest, GiveTheBitsOfTheFloatsForEveryBlockType) {
  for (int i = 0; ParseWeightType(WeightTypeName(static_cast<WeightType>(i))).ok(); ++i) {
    const WeightFormat format = {static_cast<WeightType>(i)};
    if (!format.Validate(1, 256).ok() || QuantLayoutOf(format).empty()) continue;
    for (const auto& [m, k] : {std::pair{1, 512}, {19, format.Validate(1, 77).ok() ? 77 : 256}}) {
      SCOPED_TRACE(absl::StrCat(format.ToString(), " M=", m));
      const MatMulPlan layer = Layer(format, 37, k);
      const TensorView a =
          m == 1 ? Random(DType::kF32, {m, k}) : Random(DType::kF16, {k, m}).Transposed();
      const MutableView expected = Make(DType::kF32, {m, 37});
      ASSERT_THAT(layer.Run(a, expected), IsOk());

      const QuantizedActivations rows = Blank(format, m, k);
      for (int share = 0; share < 3; ++share)
        ASSERT_THAT(rows.Quantize(context_, a, {share, 3}), IsOk());
      const MutableView c = Make(DType::kF32, {m, 37});
      for (int share = 0; share < 2; ++share)
        ASSERT_THAT(layer.Run(rows, c, {}, {share, 2}), IsOk());
      EXPECT_TRUE(Holds(c, Elements(expected)));

      const MutableView last = Make(DType::kF32, {1, 37});
      ASSERT_THAT(layer.Run(ValueOf(rows.Rows({m - 1, m})), last), IsOk());
      EXPECT_TRUE(Holds(last, Elements(ValueOf(expected.Sliced(0, {m - 1, m})))));
    }
  }
}

TEST_P(QuantizedActivationsTest, ServeSeveralDepthBlocksAndFormatsThatAreAlike) {
  constexpr int64_t kDepth = 16384 + 4096;
  const WeightFormat other = {WeightType::kNBits4};
  const TensorView a = Random(DType::kF32, {9, kDepth});
  const QuantizedActivations rows = Blank({WeightType::kQ4_0}, 9, kDepth);
  ASSERT_THAT(rows.Quantize(context_, a), IsOk());
  ASSERT_TRUE(rows.Suits(context_, other));
  const MatMulPlan layer = Layer(other, 3, kDepth);
  const MutableView expected = Make(DType::kF32, {9, 3});
  const MutableView c = Make(DType::kF32, {9, 3});
  ASSERT_THAT(layer.Run(a, expected), IsOk());
  ASSERT_THAT(layer.Run(rows, c), IsOk());
  EXPECT_TRUE(Holds(c, Elements(expected)));
}

TEST_P(QuantizedActivationsTest, MistakesAreRefused) {
  const WeightFormat format = {WeightType::kQ4_0};
  const QuantizedActivations rows = Blank(format, 2, 256);
  const MutableView c = Make(DType::kF32, {2, 16});
  EXPECT_FALSE(rows.Suits(context_, {WeightType::kQ4_K}));
  EXPECT_THAT(Layer({WeightType::kQ4_K}, 16, 256).Run(rows, c), FailsWith("quantised for other"));
  EXPECT_THAT(Layer({WeightType::kF16}, 16, 256).Run(rows, c), FailsWith("quantised for other"));
  EXPECT_THAT(MatMul(context_, Make(DType::kF32, {2, 256}), rows, Make(DType::kF32, {2, 2})),
              FailsWith("can only be A"));
  EXPECT_THAT(rows.Quantize(context_, Make(DType::kF32, {3, 256})), FailsWith("made for 2x256"));
  EXPECT_THAT(rows.Quantize(context_, rows), FailsWith("quantised already"));
  const Input& input = rows;
  EXPECT_THAT(rows.Quantize(context_, TensorView(input.data(),
                                                 Layout::Strided(DType::kF32, {2, 256}, {0, 0}))),
              FailsWith("lies in their memory"));
  EXPECT_THAT(Layer(format, 16, 256).Run(rows, {const_cast<std::byte*>(input.data()), c.layout()}),
              FailsWith("shares elements with A"));
  EXPECT_THAT(rows.Rows({1, 3}), FailsWith("there are 2 rows"));
  EXPECT_THAT(QuantizedActivations::Bytes(context_, {WeightType::kF32}, 2, 256),
              FailsWith("not f32"));
  EXPECT_THAT(QuantizedActivations::Wrap(context_, format, 2, 256, {}), FailsWith("memory has 0"));
}

}  // namespace
}  // namespace kiln
