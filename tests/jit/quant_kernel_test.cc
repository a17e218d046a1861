// Every block format on every back end, with the values that would make a narrow sum wrap. The
// reference sums in double precision.

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kiln/bench/check/reference.h"
#include "kiln/ops/matmul/quantized_activations.h"
#include "kiln/storage/quant/column_span.h"
#include "kiln/tests/support/block_formats.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

class QuantKernelTest : public IsaTest {
 protected:
  // The columns take each pairing of extreme codes, block scales and span scales.
  PackedWeights ExtremeWeights(const WeightFormat& format, int64_t k) {
    constexpr int kColumns = 4 * 2 * 6;
    const QuantLayout layout = QuantLayoutOf(format);
    const bool nibbles = layout.block_scales == QuantLayout::BlockScales::kNibbles;
    const std::array<double, 6> scales =
        layout.scale_type == QuantLayout::kExponent
            ? std::array<double, 6>{128, 0, 1, 2, 255, 254}
            : std::array<double, 6>{1, 65504, -65504, 0x1p-24, 0, INFINITY};
    const auto [lowest, highest] =
        std::ranges::minmax(AllCodes(layout), {}, [&](int code) { return LevelOf(layout, code); });
    const int64_t bytes = ValueOf(PackedWeightsBytes(format, kColumns, k));
    std::byte* const data = Make(DType::kI32, {bytes / 4}, {0}).data();
    ColumnSpan span{};
    for (int column = 0; column < kColumns; ++column) {
      const bool largest = column / 4 % 2 == 0;
      for (int i = 0; i < layout.span_depth(); ++i) {
        const std::array high = {true, false, i % 2 == 0, i % 4 < 2};
        span.codes[i] = high[column % 4] ? highest : lowest;
      }
      span.block_scales.fill(nibbles ? (largest ? 15 : 1) : (largest ? INT8_MAX : INT8_MIN));
      span.block_minimums.fill(largest ? 0 : (nibbles ? 15 : UINT8_MAX));
      WriteElement(span.scale.data(), layout.scale_type, 0, scales[column / 8]);
      WriteElement(span.offset.data(), layout.offset_type, 0, largest ? 0 : 255);
      std::byte* const panel = data + column / kPanelWidth * layout.PanelBytes(k);
      for (int64_t first = 0; first < k; first += layout.span_depth())
        span.Store(layout, panel + layout.PanelBytes(first), column % kPanelWidth);
    }
    return ValueOf(PackedWeights::Wrap(format, kColumns, k, {data, static_cast<size_t>(bytes)}));
  }

  // Each becomes codes of 127 or -127, whose signs follow or oppose those of some column.
  MutableView ExtremeRows(int64_t m, int64_t k) {
    Values values;
    for (int64_t row = 0; row < m; ++row) {
      for (int64_t i = 0; i < k; ++i) {
        const std::array positive = {true, i % 2 == 0, i % 4 < 2};
        values.push_back(positive[row / 2 % 3] == (row % 2 == 0) ? 1 : -1);
      }
    }
    return Make(DType::kF32, {m, k}, values);
  }

  void ExpectTheReference(const TensorView& a, const PackedWeights& w, bool quantize = true) {
    const MatMulOptions options = {.quantization = {.quantize_activations = quantize}};
    const MutableView c = Make(DType::kF32, {a.rows(), w.n()});
    const MutableView expected = Make(DType::kF32, {a.rows(), w.n()});
    ASSERT_THAT(MatMul(context_, a, w, c, options), IsOk());
    ReferenceMatMul(a, w, expected, options);
    EXPECT_TRUE(Holds(c, Elements(expected)))
        << w.weight_format().ToString() << " m=" << a.rows() << " quantize=" << quantize;
  }

 private:
  static std::vector<int> AllCodes(const QuantLayout& layout) {
    std::vector<int> codes;
    while (std::ssize(codes) < 1 << layout.bits) codes.push_back(static_cast<int>(codes.size()));
    return codes;
  }
};
KILN_ON_EACH_ISA(QuantKernelTest);

// One row; one tile, with and without registers to spare; and enough to decode a strip once.
constexpr std::array<int64_t, 4> kQuantRowCounts = {1, 4, 6, 35};

TEST_P(QuantKernelTest, ExtremeCodesAndScalesAgainstExtremeActivationsDoNotWrap) {
  for (const WeightFormat& format : EachBlockFormat()) {
    const PackedWeights w = ExtremeWeights(format, 512);
    for (const int64_t m : kQuantRowCounts) ExpectTheReference(ExtremeRows(m, 512), w);
    ExpectTheReference(ExtremeRows(2, 512), w, /*quantize=*/false);
  }
}

TEST_P(QuantKernelTest, EveryCodeIsTakenFromItsOwnPlace) {
  const TensorView source = Random(DType::kF32, {512, 69});
  for (const WeightFormat& format : EachBlockFormat()) {
    const PackedWeights w = ValueOf(PackWeights(context_, source, format));
    for (const int64_t m : kQuantRowCounts) ExpectTheReference(Random(DType::kF32, {m, 512}), w);
    for (const int64_t m : {1, 2})
      ExpectTheReference(Random(DType::kF32, {m, 512}), w, /*quantize=*/false);
  }
}

// With 512-bit vectors, fewer rows than these do not decode a strip once.
TEST_P(QuantKernelTest, TallProductsDecodeTheirStripsToTheSameBits) {
  const TensorView a = Random(DType::kF32, {131, 256});
  const TensorView source = Random(DType::kF32, {256, 17});
  for (const WeightType type : WeightTypesWhere(HasGgmlBlocks))
    ExpectTheReference(a, ValueOf(PackWeights(context_, source, {type})));
}

// AMX reads other codes than those that a caller quantises for every number of rows.
TEST_P(QuantKernelTest, ManyRowsUseTheBestFamilyEvenIfTheyAreQuantisedAlready) {
  constexpr int64_t kRows = 13;
  constexpr int64_t kDepth = 512;
  const TensorView a = Random(DType::kF32, {kRows, kDepth});
  const TensorView source = Random(DType::kF32, {kDepth, 5});
  for (const WeightFormat& format : EachBlockFormat()) {
    SCOPED_TRACE(format.ToString());
    const PackedWeights w = ValueOf(PackWeights(context_, source, format));
    std::vector<std::byte> memory(
        ValueOf(QuantizedActivations::Bytes(context_, format, kRows, kDepth)));
    const QuantizedActivations rows = ValueOf(
        QuantizedActivations::Wrap(context_, format, kRows, kDepth, absl::MakeSpan(memory)));
    ASSERT_THAT(rows.Quantize(context_, a), IsOk());
    const MutableView c = Make(DType::kF32, {kRows, w.n()});
    const MutableView expected = Make(DType::kF32, {kRows, w.n()});
    ASSERT_THAT(MatMul(context_, rows, w, c), IsOk());
    ReferenceMatMul(a, w, expected, {});
    EXPECT_TRUE(Holds(c, Elements(expected)));

    const QuantLayout layout = QuantLayoutOf(format);
    const KernelFamily& best = EngineOf(context_).Family(KindOfQuantized(layout));
    if (best.isa == Isa::kAmx && layout.block_depth == 16) continue;
    const MatMulPlan plan = ValueOf(PlanMatMul(context_, w));
    EXPECT_THAT(plan.Describe(kRows), testing::HasSubstr(best.name));
  }
}

// The depth ends in the middle of a word, of a block and of the second run of a span.
TEST_P(QuantKernelTest, AFewFloatRowsExpandIntegerWeightsInTheKernel) {
  constexpr int64_t kDepth = 301;
  const MatMulOptions options = {.quantization = {.quantize_activations = false}};
  const auto expect_expanded = [&](const PackedWeights& w) {
    const TensorView a = Make(DType::kF32, {1, kDepth});
    const MutableView c = Make(DType::kF32, {1, w.n()});
    EXPECT_THAT(ValueOf(DescribeMatMul(context_, a, w, c, options)).summary,
                testing::HasSubstr(" expanded -> "));
  };
  const TensorView floats = Random(DType::kF32, {kDepth, 19});
  for (const WeightFormat& format : EachBlockFormat()) {
    if (!IsNBits(format.type)) continue;
    const PackedWeights w = ValueOf(PackWeights(context_, floats, format));
    expect_expanded(w);
    for (const int64_t m : {1, 7})
      ExpectTheReference(Random(DType::kF32, {m, kDepth}), w, /*quantize=*/false);
  }
  for (const DType type : {DType::kI8, DType::kU8}) {
    const TensorView integers = Random(type, {kDepth, 69});
    const PackedWeights w = ValueOf(PackWeights(context_, integers));
    expect_expanded(w);
    for (const int64_t m : {1, 7, 57}) {  // The last expands them into scratch instead.
      const TensorView a = Random(DType::kF32, {m, kDepth});
      const MutableView c = Make(DType::kF32, {m, w.n()});
      const MutableView expected = Make(DType::kF32, {m, w.n()});
      ASSERT_THAT(MatMul(context_, a, w, c, options), IsOk());
      ReferenceMatMul(a, integers, expected, options);
      EXPECT_TRUE(Holds(c, Elements(expected))) << DTypeName(type) << " m=" << m;
    }
  }
}

// Half of this depth, in whole runs of 256, is not whole spans.
TEST_P(QuantKernelTest, TheLongestSpansSurviveDepthBlocksAndStridedRows) {
  constexpr int64_t kDepth = 4400;
  const TensorView a = Random(DType::kF32, {kDepth, 19}).Transposed();
  for (const WeightType type : WeightTypesWhere(IsNBits)) {
    const PackedWeights w = ValueOf(PackWeights(context_, Random(DType::kF32, {kDepth, 17}),
                                                {type, DType::kF32, ZeroPoints::kInteger, 512}));
    for (const bool quantize : {true, false}) ExpectTheReference(a, w, quantize);
  }
}

}  // namespace
}  // namespace kiln
