#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_MATCHERS_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_MATCHERS_H_

// The table of what Kiln takes. A new kind of layer is a file in this folder and a row there.

#include <string_view>

#include "absl/types/span.h"
#include "kiln/ops/frontends/onnxruntime/layer.h"

namespace kiln::ort {

struct MatcherRow {
  std::string_view op;  // Of the node that the layer is found from.
  Matcher match;
  // Whether users expect the node to be taken, so that the log should say why it was not. It gives
  // the first row's reason that is not empty.
  bool explains = true;
};

// Earlier rows have the first pick of a graph's nodes.
absl::Span<const MatcherRow> Matchers();

Layer MatchGroupQueryAttention(const Search& search, const Node& node);
Layer MatchMultiHeadAttention(const Search& search, const Node& node);
Layer MatchProjectedAttention(const Search& search, const Node& node);
Layer MatchStandardAttention(const Search& search, const Node& node);
Layer MatchSpeltAttention(const Search& search, const Node& node);

Layer MatchNormalization(const Search& search, const Node& node);
Layer MatchSpeltNormalization(const Search& search, const Node& node);

Layer MatchMatMul(const Search& search, const Node& node);
Layer MatchMatMulNBits(const Search& search, const Node& node);
Layer MatchDequantizedBlocks(const Search& search, const Node& node);

Layer MatchQLinearProduct(const Search& search, const Node& node);
Layer MatchQdqProduct(const Search& search, const Node& node);
Layer MatchIntegerProduct(const Search& search, const Node& node);
Layer MatchMatMulIntegerToFloat(const Search& search, const Node& node);
Layer MatchDynamicQuantizeMatMul(const Search& search, const Node& node);

Layer MatchChoiceOfCodes(const Search& search, const Node& node);
Layer MatchSiluOfCodes(const Search& search, const Node& node);
Layer MatchConcatOfCodes(const Search& search, const Node& node);
Layer MatchAveragePoolOfCodes(const Search& search, const Node& node);
Layer MatchGlobalAverageOfCodes(const Search& search, const Node& node);

Layer MatchConv(const Search& search, const Node& node);
Layer MatchConvTranspose(const Search& search, const Node& node);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_MATCHERS_H_
