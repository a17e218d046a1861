#include "kiln/ops/frontends/llama/tensor_views.h"

namespace kiln::llama {

std::optional<DType> FloatTypeOf(ggml_type type) {
  if (type == GGML_TYPE_F32) return DType::kF32;
  if (type == GGML_TYPE_F16) return DType::kF16;
  if (type == GGML_TYPE_BF16) return DType::kBF16;
  return std::nullopt;
}

MutableView AxesOf(const ggml_tensor& tensor, int rank, int64_t index2, int64_t index3) {
  Layout layout = {FloatTypeOf(tensor.type).value_or(DType::kI32), rank};
  for (int axis = 0; axis < rank; ++axis) {
    layout.extents[rank - 1 - axis] = tensor.ne[axis];
    layout.strides[rank - 1 - axis] = static_cast<int64_t>(tensor.nb[axis]) / BytesOf(layout.dtype);
  }
  auto* const data = static_cast<std::byte*>(tensor.data);
  return {data != nullptr ? data + index2 * tensor.nb[2] + index3 * tensor.nb[3] : nullptr, layout};
}

std::optional<MutableView> RowsOf(const ggml_tensor& tensor) {
  Layout layout = AxesOf(tensor, 2).layout();
  int64_t& rows = layout.extents[0];
  for (const int axis : {2, 3}) {
    if (tensor.ne[axis] == 1) continue;
    const int64_t stride = static_cast<int64_t>(tensor.nb[axis]) / BytesOf(layout.dtype);
    if (rows == 1) layout.strides[0] = stride;
    if (stride != rows * layout.strides[0]) return std::nullopt;
    rows *= tensor.ne[axis];
  }
  return MutableView(tensor.data, layout);
}

}  // namespace kiln::llama
