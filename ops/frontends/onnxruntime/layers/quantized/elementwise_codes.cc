#include "kiln/ops/frontends/onnxruntime/layers/quantized/elementwise_codes.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "kiln/ops/frontends/onnxruntime/layers/convolution.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/between.h"
#include "kiln/ops/frontends/onnxruntime/layers/quantized/integer_fusion.h"

namespace kiln::ort {
namespace {

// The node and those after it become the epilogue of a depthwise filter of single ones.
std::optional<Layer> AsEpilogue(const Search& search, const Node& node, size_t input) {
  const Coded image = Coded::Input(node, input);
  const std::optional<Coding> coding = image.coding();
  const int rank = image.codes->rank();
  const int64_t channels = image.codes->extent(1);
  if (!coding || rank < 3 || rank > 5 || channels <= 0) return std::nullopt;
  Layer layer = {.inputs = {image.codes}, .outputs = {image.codes}, .images = Images::kBetween};
  IntegerFusion fusion(search, layer, ResultKind::kImage, channels);
  if (!fusion.StartAt(node, *coding)) return std::nullopt;
  fusion.Finish();
  layer.kernel = EpilogueKernel(search.session().context(), *image.codes, fusion.floats(),
                                fusion.quantization());
  return layer;
}

Layer MatchCodesAsEpilogue(const Search& search, const Node& node) {
  std::optional<Layer> layer = AsEpilogue(search, node, 0);
  if (!layer && node.op != "DequantizeLinear") layer = AsEpilogue(search, node, 3);
  return layer ? *layer : MatchIndifferent(search, node);
}

}  // namespace

Matcher MatcherOfElementwiseCodes(const Node& node) {
  static constexpr std::pair<std::string_view, Matcher> kRows[] = {
      {"DequantizeLinear", MatchCodesAsEpilogue},
      {"com.microsoft.QLinearAdd", MatchCodesAsEpilogue},
      {"com.microsoft.QLinearMul", MatchCodesAsEpilogue},
      {"com.microsoft.QLinearSigmoid", MatchIndifferent},
      {"com.microsoft.QLinearLeakyRelu", MatchIndifferent},
      {"QuantizeLinear", MatchIndifferent},
      {"DynamicQuantizeLinear", MatchIndifferent},
  };
  for (const auto& [op, matcher] : kRows) {
    if (node.op == op) return matcher;
  }
  return nullptr;
}

}  // namespace kiln::ort
