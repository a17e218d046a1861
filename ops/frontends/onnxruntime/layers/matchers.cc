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

      // Products with block-quantised weights.
      {"com.microsoft.MatMulNBits", MatchMatMulNBits},
      {"MatMul", MatchDequantizedBlocks, /*explains=*/false},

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
