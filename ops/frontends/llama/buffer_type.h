#ifndef KILN_OPS_FRONTENDS_LLAMA_BUFFER_TYPE_H_
#define KILN_OPS_FRONTENDS_LLAMA_BUFFER_TYPE_H_

#include "ggml-backend-impl.h"
#include "kiln/ops/frontends/llama/weight.h"

namespace kiln::llama {

// "CPU_KILN" in llama.cpp's log. Attaching sets its device and its context.
extern ggml_backend_buffer_type buffer_type;

// The weight that a tensor is, or is a view of. Null for a tensor outside Kiln's buffers.
inline Weight* WeightBehind(const ggml_tensor* tensor) {
  if (tensor != nullptr && tensor->view_src != nullptr) tensor = tensor->view_src;
  const bool ours =
      tensor != nullptr && tensor->buffer != nullptr && tensor->buffer->buft == &buffer_type;
  return ours ? static_cast<Weight*>(tensor->extra) : nullptr;
}

// None, unless the tensor is itself a packed weight.
inline absl::Span<const PackedWeights* const> MatricesOf(const ggml_tensor& tensor) {
  const Weight* const weight = tensor.view_src == nullptr ? WeightBehind(&tensor) : nullptr;
  return weight != nullptr ? weight->matrices() : absl::Span<const PackedWeights* const>();
}

}  // namespace kiln::llama

#endif  // KILN_OPS_FRONTENDS_LLAMA_BUFFER_TYPE_H_
