// The formats of block-quantised weights: import, export, quantising and refusals.

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/escaping.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/tensor/element.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

using Bytes = std::vector<std::byte>;

std::vector<WeightFormat> NBitsFormats() {
  std::vector<WeightFormat> formats;
  for (const WeightType type : WeightTypesWhere(IsNBits)) {
    for (const DType scales : {DType::kF32, DType::kF16, DType::kBF16}) {
      for (const auto zero : {ZeroPoints::kNone, ZeroPoints::kInteger, ZeroPoints::kFloat}) {
        for (int block = 16; block <= kLongestSpan; block *= 2)
          formats.push_back({type, scales, zero, block});
      }
    }
  }
  return formats;
}

class BlockWeightsTest : public TensorsTest {
 protected:
  Bytes RandomBytes(int64_t count) {
    Bytes bytes(count);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(Between(0, 255));
    return bytes;
  }
  Values Unpacked(const PackedWeights& w) {
    const MutableView values = Make(DType::kF32, {w.k(), w.n()});
    EXPECT_THAT(w.Unpack(values), IsOk());
    return Elements(values);
  }
  absl::StatusOr<PackedWeights> Quantize(const WeightFormat& format, const Values& column) {
    return PackWeights(context_, Make(DType::kF32, {std::ssize(column), 1}, column), format);
  }
  std::string QuantizedHex(WeightType type, const Values& column) {
    std::string block(ValueOf(BlockBytes(type, 1, std::ssize(column))), '?');
    EXPECT_THAT(ExportBlocks(ValueOf(Quantize({type}, column)),
                             {reinterpret_cast<std::byte*>(block.data()), block.size()}),
                IsOk());
    return absl::BytesToHexString(block);
  }
  // Each byte is its own offset, but for the f16 values at `halves_at`.
  Values CountingBlock(WeightType type, int halves_at, const Values& halves) {
    Bytes block(GgmlBlockBytes(type));
    for (size_t i = 0; i < block.size(); ++i) block[i] = static_cast<std::byte>(i);
    for (int i = 0; i < std::ssize(halves); ++i)
      WriteElement(&block[halves_at], DType::kF16, i, halves[i]);
    return Unpacked(ValueOf(PackBlocks(context_, block, type, 1, 256)));
  }

  const Context context_{{.threads = 2}};
};

TEST_F(BlockWeightsTest, QuantisesTheWorkedExamples) {
  Values ramp(32);
  std::iota(ramp.begin(), ramp.end(), -16);
  EXPECT_EQ(QuantizedHex(WeightType::kQ4_0, ramp), "0040809191a2a2b3b3c4c4d5d5e6e6f7f7f8");
  EXPECT_EQ(QuantizedHex(WeightType::kQ4_0, Values(32, 0)), "0080" + std::string(32, '8'));
  EXPECT_THAT(QuantizedHex(WeightType::kQ8_0, ramp),
              testing::AllOf(testing::StartsWith("083081899199"), testing::EndsWith("676f77")));
}

TEST_F(BlockWeightsTest, DecodesTheWorkedExamples) {
  const Values q4 = CountingBlock(WeightType::kQ4_K, 0, {1, 0.5});
  EXPECT_THAT((Values{q4[0], q4[33], q4[130], q4[255]}), testing::ElementsAre(-4, 0.5, 24, 120));
  const Values q6 = CountingBlock(WeightType::kQ6_K, 208, {1});
  EXPECT_THAT((Values{q6[0], q6[33], q6[100], q6[255]}),
              testing::ElementsAre(2048, 1922, -116, -343));

  const auto sizes =
      ValueOf(NBitsBytes({WeightType::kNBits4, DType::kF32, ZeroPoints::kInteger}, 3, 70));
  EXPECT_EQ(sizes.codes, 3 * 3 * 16);
  EXPECT_EQ(sizes.scales, 3 * 3 * 4);
  EXPECT_EQ(sizes.zero_points, 3 * 2);
  const Bytes codes(sizes.codes, std::byte{0x3A});
  const MutableView scales = Make(DType::kF32, {3, 3}, {0.5});
  const Values w = Unpacked(
      ValueOf(PackNBits(context_, {{WeightType::kNBits4}, 3, 70, {codes, {scales.data(), 36}}})));
  EXPECT_EQ(w[0], 1);
  EXPECT_EQ(w[3], -2.5);
}

// Random bytes include NaN scales, and codes past K.
TEST_F(BlockWeightsTest, GgmlBlocksComeBackByteForByteAndGrowLittle) {
  for (const WeightType type : WeightTypesWhere(HasGgmlBlocks)) {
    for (const int64_t n : {0, 1, 16, 37}) {
      SCOPED_TRACE(absl::StrCat(WeightTypeName(type), " n=", n));
      const Bytes blocks = RandomBytes(ValueOf(BlockBytes(type, n, 768)));
      const PackedWeights w = ValueOf(PackBlocks(context_, blocks, type, n, 768));
      Bytes exported(blocks.size());
      ASSERT_THAT(ExportBlocks(w, absl::MakeSpan(exported)), IsOk());
      EXPECT_TRUE(exported == blocks);
      EXPECT_LE(w.bytes().size() * 100, ValueOf(BlockBytes(type, RoundUp(n, 16), 768)) * 105);
    }
  }
}

TEST_F(BlockWeightsTest, NBitsComeBackByteForByteAndGrowLittle) {
  for (const WeightFormat& format : NBitsFormats()) {
    for (const int64_t k : {5, 70, 512, 700}) {
      SCOPED_TRACE(absl::StrCat(format.ToString(), " k=", k));
      const auto sizes = ValueOf(NBitsBytes(format, 19, k));
      const NBitsBuffers<Bytes> in = {RandomBytes(sizes.codes), RandomBytes(sizes.scales),
                                      RandomBytes(sizes.zero_points)};
      const PackedWeights w =
          ValueOf(PackNBits(context_, {format, 19, k, {in.codes, in.scales, in.zero_points}}));
      NBitsBuffers<Bytes> out = {RandomBytes(sizes.codes), RandomBytes(sizes.scales),
                                 RandomBytes(sizes.zero_points)};
      ASSERT_THAT(ExportNBits(w, {absl::MakeSpan(out.codes), absl::MakeSpan(out.scales),
                                  absl::MakeSpan(out.zero_points)}),
                  IsOk());
      EXPECT_TRUE(out.codes == in.codes);
      EXPECT_TRUE(out.scales == in.scales);
      EXPECT_TRUE(out.zero_points == in.zero_points);
      // An integer zero point takes a byte, which shows beside a short block of 2-bit codes.
      const bool short_blocks = format.type == WeightType::kNBits2 && format.block_size < 64 &&
                                format.zero_points == ZeroPoints::kInteger;
      EXPECT_LE(w.bytes().size() * 19 * 100,
                (sizes.codes + sizes.scales + sizes.zero_points) * 32 * (short_blocks ? 112 : 105));
    }
  }
}

TEST_F(BlockWeightsTest, QuantisedValuesAreWithinAStepOfTheirSource) {
  std::vector<WeightFormat> formats = NBitsFormats();
  for (const WeightType type : WeightTypesWhere(HasGgmlBlocks)) formats.push_back({type});
  for (const WeightFormat& format : formats) {
    SCOPED_TRACE(format.ToString());
    const TensorView w = Random(DType::kF32, {18, IsNBits(format.type) ? 300 : 512}).Transposed();
    const Values source = Elements(w);
    const Values values = Unpacked(ValueOf(PackWeights(context_, w, format)));
    // Values lie in -1..1, and the side opposite a symmetric block's extreme is a step short.
    // A codebook's steps are up to twice as long as even ones, and one of three codes is 1.
    const QuantLayout layout = QuantLayoutOf(format);
    const double step = format.type == WeightType::kTQ2_0
                            ? 1
                            : (layout.has_codebook() ? 4.0 : 2.0) / (1 << layout.bits);
    double worst = 0;
    double squares = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      worst = std::max(worst, std::abs(values[i] - source[i]));
      squares += std::pow(values[i] - source[i], 2);
    }
    EXPECT_LE(worst, step + (format.dtype == DType::kBF16 ? 1.0 / 128 : 1.0 / 1024));
    EXPECT_LE(std::sqrt(squares / static_cast<double>(values.size())), 0.4 * step);
  }
}

TEST_F(BlockWeightsTest, WrongSizesAreRefusedWithBothFigures) {
  EXPECT_THAT(PackBlocks(context_, Bytes(35), WeightType::kQ4_0, 2, 32),
              FailsWith("take 36 bytes, but the buffer has 35"));
  EXPECT_THAT(PackBlocks(context_, Bytes(144), WeightType::kQ4_K, 1, 300),
              FailsWith("K = 300 cannot be held as q4_k: K must be a multiple of 256"));
  EXPECT_THAT(Quantize({WeightType::kQ8_0}, Values(33, 1)),
              FailsWith("multiple of 32, such as 64"));
  EXPECT_THAT(PackBlocks(context_, Bytes(4), WeightType::kF32, 1, 1),
              FailsWith("not one of ggml's"));
  EXPECT_THAT(BlockBytes(WeightType::kQ4_0, INT64_MAX, 32), FailsWith("out of range"));

  const Bytes codes(16), scale(4), extra(1);
  EXPECT_THAT(PackNBits(context_, {{WeightType::kNBits4}, 1, 33, {codes, scale}}),
              FailsWith("take 32 bytes, but the buffer has 16"));
  EXPECT_THAT(PackNBits(context_, {{WeightType::kNBits4}, 1, 32, {codes, scale, extra}}),
              FailsWith("The zero points"));
  EXPECT_THAT(NBitsBytes({.type = WeightType::kNBits4, .block_size = 48}, 1, 48),
              FailsWith("block_size"));

  Bytes small(17);
  const PackedWeights w = ValueOf(Quantize({WeightType::kQ4_0}, Values(32, 1)));
  EXPECT_THAT(ExportBlocks(w, absl::MakeSpan(small)), FailsWith("18 bytes, but the buffer has 17"));
  EXPECT_THAT(ExportNBits(w, {}), FailsWith("not a format of MatMulNBits"));
}

TEST_F(BlockWeightsTest, WeightsThatCannotBeQuantisedAreRefused) {
  Values column(64, 1);
  column[40] = NAN;
  EXPECT_THAT(Quantize({WeightType::kQ4_0}, column), FailsWith("W[40, 0] is nan"));
  column[40] = 1e9;
  EXPECT_THAT(Quantize({WeightType::kQ8_0}, column), FailsWith("too large for the scales of q8_0"));
  EXPECT_THAT(Quantize({WeightType::kNBits8}, column), IsOk());
}

using NarrowWeightsTest = TensorsTest;

TEST_F(NarrowWeightsTest, OnlyAFiniteValueThatWouldBecomeInfiniteIsRefused) {
  for (const auto& [type, overflow] :
       {std::pair{WeightType::kF16, 65520.0F}, {WeightType::kBF16, 0x1.FFp127F}}) {
    const MutableView w =
        Make(DType::kF32, {5, 35}, {1, INFINITY, NAN, std::nextafter(overflow, 0.0F)});
    EXPECT_THAT(PackWeights(Context::Default(), w, {type}).status(), IsOk());
    Assign(w, {1});
    WriteElement(w.data(), DType::kF32, 5 * 35 - 1, -overflow);
    EXPECT_THAT(PackWeights(Context::Default(), w, {type}).status(), FailsWith("W[4, 34] is -"));
  }
}

TEST(EmptyMatrixNativeTest, CountlessLinesOfNoElementsTakeNoTime) {
  EXPECT_TRUE(PassesInChild([] {
    const Context& context = Context::Default();
    const TensorView w = View<const float>(nullptr, 0, int64_t{1} << 42);
    EXPECT_THAT(PackWeights(context, w), IsOk());
    EXPECT_THAT(ExportBlocks(ValueOf(PackWeights(context, w, {WeightType::kQ4_0})), {}), IsOk());
    EXPECT_THAT(ValueOf(PackMatrix(context, w.Transposed(), {}))
                    .UnpackLines(View<float>(nullptr, w.cols(), 0)),
                IsOk());
    EXPECT_THAT((PackOp{{}, 0, 1}.Run(context, w)), IsOk());
    EXPECT_THAT(Epilogue().Dequantize(w.Transposed()).status(), IsOk());
  }));
}

}  // namespace
}  // namespace kiln
