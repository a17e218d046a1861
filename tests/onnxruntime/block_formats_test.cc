// Holds the block formats to the gguf package's and to ONNX Runtime's reading of them.

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/tests/onnxruntime/case_files.h"

namespace kiln {
namespace {

absl::Span<std::byte> BytesIn(const MutableView& view) {
  return {view.data(), static_cast<size_t>(internal::ByteBounds(view.layout()).end)};
}

using BlockFormatsTest = CaseFilesTest;
KILN_ON_EACH_ISA(BlockFormatsTest);

TEST_P(BlockFormatsTest, DecodesAndQuantisesAsGgufDoes) {
  const auto check = [&](const std::string& name, const Case& x) {
    const WeightType type = ValueOf(ParseWeightType(name));
    const GgmlType ggml = GgmlTypeOf(type).value_or(GgmlType{});
    EXPECT_TRUE(Holds(x.at("id_weights_bytes"),
                      {1.0 * ggml.id, 1.0 * ggml.block_weights, 1.0 * ggml.block_bytes}));
    const TensorView expected = x.at("y");
    const PackedWeights w = ValueOf(
        PackBlocks(context_, BytesIn(x.at("blocks")), type, expected.rows(), expected.cols()));
    const MutableView values = Make(expected.layout(), {77});
    ASSERT_THAT(w.Unpack(values.Transposed()), IsOk());
    EXPECT_TRUE(Holds(values, Elements(expected)));
    if (!x.contains("source")) return;
    const MutableView blocks = Make(x.at("blocks").layout(), {77});
    ASSERT_THAT(ExportBlocks(ValueOf(PackWeights(context_, x.at("source").Transposed(), {type})),
                             BytesIn(blocks)),
                IsOk());
    EXPECT_TRUE(Holds(blocks, Elements(x.at("blocks"))));
  };
  for (const WeightType type : WeightTypesWhere(HasGgmlBlocks))
    ForEachCase({absl::AsciiStrToUpper(WeightTypeName(type))}, check);
}

TEST_P(BlockFormatsTest, MultipliesAsMatMulNBitsDoes) {
  ForEachCase({"MatMulNBits"}, [&](const std::string&, const Case& x) {
    const auto number = [&](const char* name) { return static_cast<int>(Elements(x.at(name))[0]); };
    NBitsWeights source = {{ValueOf(ParseWeightType(absl::StrCat("nbits", number("bits")))),
                            x.at("scales").dtype(), ZeroPoints::kNone, number("block_size")},
                           number("N"),
                           number("K"),
                           {BytesIn(x.at("codes")), BytesIn(x.at("scales"))}};
    if (x.contains("zeros")) {
      source.format.zero_points =
          IsFloat(x.at("zeros").dtype()) ? ZeroPoints::kFloat : ZeroPoints::kInteger;
      source.data.zero_points = BytesIn(x.at("zeros"));
    }
    const PackedWeights w = ValueOf(PackNBits(context_, source));
    const Values expected = Elements(x.at("y"));
    const double largest = std::abs(std::ranges::max(expected, {}, [](double y) { return y * y; }));
    ASSERT_GT(largest, 0);
    for (const bool quantize : {false, true}) {
      const MutableView y = Make(x.at("y").layout(), {77});
      ASSERT_THAT(
          MatMul(context_, x.at("a"), w, y, {.quantization = {.quantize_activations = quantize}}),
          IsOk());
      // Activations are rounded more coarsely the more of them share a scale.
      const double rounding = number("block_size") > 128 ? 2e-2 : 1e-2;
      const double tolerance = quantize ? rounding : (y.dtype() == DType::kF16 ? 2e-3 : 2e-6);
      EXPECT_THAT(Elements(y),
                  testing::Pointwise(testing::DoubleNear(tolerance * largest), expected));
    }
  });
}

}  // namespace
}  // namespace kiln
