#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_ARRAY_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_ARRAY_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kiln/kiln.h"
#include "onnxruntime_c_api.h"

namespace kiln::ort {

using ElementType = ONNXTensorElementDataType;
inline constexpr ElementType kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
inline constexpr ElementType kHalf = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
inline constexpr ElementType kBool = ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL;
inline constexpr ElementType kInt8 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8;
inline constexpr ElementType kUint8 = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
inline constexpr ElementType kInt32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
inline constexpr ElementType kInt64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;

// Throws for a type that Kiln lacks. A bool is a u8.
DType DTypeFor(ElementType type);

using Shape = absl::InlinedVector<int64_t, kMaxRank>;

int64_t ElementsIn(absl::Span<const int64_t> shape);
// As in NumPy. Throws if they disagree.
Shape Broadcast(absl::Span<const int64_t> a, absl::Span<const int64_t> b);
// With leading ones, up to `rank`.
Shape Padded(absl::Span<const int64_t> shape, int rank);
// Such as "[2,3]".
std::string ShapeText(absl::Span<const int64_t> shape);

// One of ONNX Runtime's tensors, borrowed. Unlike a view, it may be a scalar, or of any rank.
struct Array {
  ElementType type = kFloat;
  Shape shape;  // Always in ONNX's order of axes.
  std::byte* data = nullptr;
  // Whether axis 1 varies fastest in memory. Only the layers that handle images meet such arrays.
  bool channels_last = false;
  // If not zero, these are some channels of an image that has this many. Only view() then serves.
  int64_t all_channels = 0;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const { return ElementsIn(shape); }
  int64_t bytes() const;
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  // With leading axes of one element, if it has fewer than `least_rank`.
  MutableView view(int least_rank = 1) const;
  // The same elements in another shape. The array may not be channels last.
  MutableView Reshaped(absl::Span<const int64_t> extents) const;
  // The values in the order of memory, for any type of whole bytes but text.
  std::vector<double> Numbers() const;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_ARRAY_H_
