#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_HEADS_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_HEADS_H_

// What the attention operators have in common. Their views are [batch, heads, tokens, depth].

#include <cstdint>
#include <optional>
#include <type_traits>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/layer.h"

namespace kiln::ort {

// A layer's inputs and outputs, by the numbers that its operator gives them.
class OperatorPorts {
 public:
  // Adds to the layer the node, its outputs, and its inputs from `first_input` on.
  OperatorPorts(const Node& node, Layer& layer, size_t first_input = 0);

  std::optional<Array> Input(const Call& call, size_t index) const;
  // Throws if the node lacks it.
  Array RequiredInput(const Call& call, size_t index) const;
  bool IsRead(const Call& call, size_t output) const;
  // A temporary if the node lacks it.
  Array Output(Call& call, size_t index, const Shape& shape) const;

 private:
  ElementType type_;
  std::vector<std::optional<int>> inputs_;
  std::vector<std::optional<int>> outputs_;
};

// Throws unless the view has this shape.
void RequireShape(const char* name, const TensorView& view, absl::Span<const int64_t> shape);
// Throws unless it broadcasts to the scores of this many keys, and has them all.
void RequireMaskShape(const TensorView& mask, const TensorView& q, int64_t keys);

// From [batch, tokens, heads * depth]. A view that has four axes already is returned as it is.
MutableView SplitHeads(const MutableView& tokens, int64_t heads);

template <typename T = std::byte, typename Byte>
auto* TokenOf(const BasicView<Byte>& view, int64_t entry, int64_t head, int64_t token) {
  const int64_t offset = entry * view.stride(0) + head * view.stride(1) + token * view.stride(2);
  return reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(
      view.data() + offset * BytesOf(view.dtype()));
}

// Calls task(entry, head) for each head of the view, on as many threads as the bytes are worth.
void ForEachHead(Call& call, const TensorView& view, int64_t bytes,
                 absl::FunctionRef<void(int64_t, int64_t)> task);

// Makes each entry of the contiguous `present` its first kept(entry) tokens of `past`, then those
// of `fresh`, then zeros. If `past` is the same memory, only `fresh` is written. `past` is
// contiguous, or has no rank.
void ExtendCache(Call& call, const TensorView& past, const TensorView& fresh,
                 const MutableView& present, absl::FunctionRef<int64_t(int64_t)> kept);

// The present keys or values of an operator whose cache grows. It is `fresh` itself if there is no
// past and nothing reads the output.
TensorView GrowCache(Call& call, const OperatorPorts& ports, size_t past_input,
                     const TensorView& fresh, size_t present_output);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_ATTENTION_HEADS_H_
