#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_SPELLING_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_SPELLING_H_

// Finds attention where an exporter has spelt it out:
//
//   Q -> scales -+
//                +-> MatMul -> scales -> soft cap -> masks -> Softmax -> NaNs to zeros -+
//   K -> scales -+                                                                      |
//   V -------------------------------------------------------------------------> MatMul <+
//
// All but the products and Softmax is optional. Casts between floats may lie anywhere between the
// products, the masks may lie between two Reshapes, and a Transpose may follow.

#include <array>
#include <cstdint>
#include <vector>

#include "kiln/ops/frontends/onnxruntime/layer.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/score_mask.h"

namespace kiln::ort {

// All that a run needs to know. It names values by their place among the operands.
struct AttentionSpelling {
  enum Operand : uint8_t { kQ, kK, kV };

  // How com.microsoft.FusedMatMul transposes an operand.
  struct Transposition {
    bool matrix = false;
    bool batch = false;
  };
  // A number that is known only in a run.
  struct Scale {
    int operand = 0;
    bool divides = false;
  };
  // A mask, or a Reshape of the scores to the operand.
  struct Step {
    int operand = 0;
    bool reshapes = false;
    bool allows_zero = false;
    bool fills_where = false;
    float fill = kMinusInfinity;
  };

  std::array<Transposition, 3> transpositions;
  double scale = 1;
  std::vector<Scale> scales;
  float soft_cap = 0;
  std::vector<Step> steps;
  MaskedRows masked_rows = MaskedRows::kAsSoftmax;
  Shape output_axes;  // Of the last Transpose, if any.
};

// Gives the layer the nodes around a Softmax, and their output. Throws if they are not attention.
AttentionSpelling FindSpeltAttention(const Search& search, const Node& softmax, Layer& layer,
                                     std::vector<const Value*>& operands);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_SPELLING_H_
