#ifndef KILN_OPS_FRONTENDS_LLAMA_ACTIVATIONS_H_
#define KILN_OPS_FRONTENDS_LLAMA_ACTIVATIONS_H_

// The float operand of MUL_MAT and MUL_MAT_ID, which is the node's second source. Each function
// needs the first to be a packed weight.

#include <cstdint>

#include "ggml.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/llama/operation.h"

namespace kiln::llama {

// Whether the node lets block-quantised weights quantise them, as they do unless it asks for more.
bool MayQuantizeActivations(const ggml_tensor& node);

// An Operation's work_bytes, for SharedActivations.
int64_t ActivationBytes(const ggml_tensor& node, int threads);

// All their rows, which must be evenly spaced, as a product's A. Where that saves work the threads
// quantise them together first, so every thread must call this.
absl::StatusOr<Input> SharedActivations(const ggml_tensor& node, const Worker& worker);

}  // namespace kiln::llama

#endif  // KILN_OPS_FRONTENDS_LLAMA_ACTIVATIONS_H_
