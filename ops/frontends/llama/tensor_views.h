#ifndef KILN_OPS_FRONTENDS_LLAMA_TENSOR_VIEWS_H_
#define KILN_OPS_FRONTENDS_LLAMA_TENSOR_VIEWS_H_

// ggml's tensors in Kiln's terms. ggml lists axes from the innermost, and its strides count bytes.

#include <optional>

#include "ggml.h"
#include "kiln/kiln.h"

namespace kiln::llama {

// Set for f32, f16 and bf16.
std::optional<DType> FloatTypeOf(ggml_type type);

// The `rank` innermost axes of a tensor of floats or i32, at these indices of its outer two.
MutableView AxesOf(const ggml_tensor& tensor, int rank, int64_t index2 = 0, int64_t index3 = 0);
// All the rows of a tensor of floats as one matrix, if they are evenly spaced.
std::optional<MutableView> RowsOf(const ggml_tensor& tensor);

}  // namespace kiln::llama

#endif  // KILN_OPS_FRONTENDS_LLAMA_TENSOR_VIEWS_H_
