#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"

namespace kiln::ort {

absl::Span<const MatcherRow> Matchers() {
  static constexpr MatcherRow kRows[] = {
      // Attention.
      {"com.microsoft.GroupQueryAttention", MatchGroupQueryAttention},
      {"com.microsoft.MultiHeadAttention", MatchMultiHeadAttention},
      {"com.microsoft.Attention", MatchProjectedAttention},
      {"Attention", MatchStandardAttention},
      {"Softmax", MatchSpeltAttention},

      // Normalisation.
      {"LayerNormalization", MatchNormalization},
      {"RMSNormalization", MatchNormalization},
      {"SimplifiedLayerNormalization", MatchNormalization},
      {"com.microsoft.SkipLayerNormalization", MatchNormalization},
      {"com.microsoft.SkipSimplifiedLayerNormalization", MatchNormalization},
      {"Sqrt", MatchSpeltNormalization, /*explains=*/false},

      // Products and convolutions of bytes.
      {"QLinearMatMul", MatchQLinearProduct},
      {"com.microsoft.QGemm", MatchQLinearProduct},
      {"QLinearConv", MatchQLinearProduct},
      {"MatMul", MatchQdqProduct},
      {"Gemm", MatchQdqProduct},
      {"Conv", MatchQdqProduct},
      {"MatMulInteger", MatchIntegerProduct},
      {"ConvInteger", MatchIntegerProduct},
      {"com.microsoft.MatMulIntegerToFloat", MatchMatMulIntegerToFloat},
      {"com.microsoft.DynamicQuantizeMatMul", MatchDynamicQuantizeMatMul},

      // What lies between convolutions of bytes.
      {"MaxPool", MatchChoiceOfCodes, /*explains=*/false},
      {"Resize", MatchChoiceOfCodes, /*explains=*/false},
      {"Slice", MatchChoiceOfCodes, /*explains=*/false},
      {"Split", MatchChoiceOfCodes, /*explains=*/false},
      {"Sigmoid", MatchSiluOfCodes, /*explains=*/false},
      {"com.microsoft.QLinearSigmoid", MatchSiluOfCodes, /*explains=*/false},
      {"Concat", MatchConcatOfCodes, /*explains=*/false},
      {"com.microsoft.QLinearConcat", MatchConcatOfCodes, /*explains=*/false},
      {"com.microsoft.QLinearAveragePool", MatchAveragePoolOfCodes, /*explains=*/false},
      {"GlobalAveragePool", MatchGlobalAverageOfCodes, /*explains=*/false},
      {"com.microsoft.QLinearGlobalAveragePool", MatchGlobalAverageOfCodes, /*explains=*/false},

      // Products with block-quantised weights.
      {"com.microsoft.MatMulNBits", MatchMatMulNBits},
      {"MatMul", MatchDequantizedBlocks, /*explains=*/false},
      {"Gemm", MatchDequantizedBlocks, /*explains=*/false},

      // Products of floats.
      {"MatMul", MatchMatMul},
      {"Gemm", MatchMatMul},
      {"com.microsoft.FusedMatMul", MatchMatMul},
      {"com.microsoft.FusedGemm", MatchMatMul},

      // Convolutions of floats.
      {"Conv", MatchConv},
      {"com.microsoft.FusedConv", MatchConv},
      {"ConvTranspose", MatchConvTranspose},
  };
  return kRows;
}

}  // namespace kiln::ort
