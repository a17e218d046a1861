#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_REARRANGEMENTS_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_REARRANGEMENTS_H_

#include <functional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kiln/ops/frontends/onnxruntime/layer.h"
#include "kiln/ops/frontends/onnxruntime/layers/attention/rearranged.h"

namespace kiln::ort {

// The nodes before a layer that only rearrange its operands, such as Transpose, Expand and Split,
// with those that work out shapes for them. ONNX Runtime would copy the elements at most of them.
class Rearrangements {
 public:
  using Operands = absl::InlinedVector<Rearranged, 8>;

  // The layer has the nodes that read the operands. It gains those that nothing else needs, and
  // the inputs that are then due.
  Rearrangements(const Search& search, Layer& layer, absl::Span<const Value* const> operands);

  Operands Run(Call& call) const;

 private:
  // The layer's inputs come first, and then each step appends its node's outputs.
  using Slots = absl::InlinedVector<Rearranged, 48>;

  struct Step {
    // Turns a copy of the node's first input into its output of this index.
    using Function = std::function<void(Call& call, Rearranged& value,
                                        absl::Span<Rearranged* const> inputs, int64_t output)>;
    Function function;
    std::vector<int> inputs;
    int64_t outputs = 1;
  };

  // Null if the node is of another kind.
  static Step::Function FunctionOf(const Node& node);

  std::vector<int> ports_;
  std::vector<Step> steps_;
  std::vector<int> operands_;
};

// What Reshape makes of its second input.
Shape ResolveShape(const Shape& from, const Array& wanted, bool allows_zero);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_REARRANGEMENTS_H_
