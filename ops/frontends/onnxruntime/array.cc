#include "kiln/ops/frontends/onnxruntime/array.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kiln/ops/frontends/onnxruntime/errors.h"

namespace kiln::ort {

DType DTypeFor(ElementType type) {
  switch (type) {
    case kFloat:
      return DType::kF32;
    case kHalf:
      return DType::kF16;
    case kInt32:
      return DType::kI32;
    case kInt8:
      return DType::kI8;
    case kUint8:
    case kBool:
      return DType::kU8;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4:
      return DType::kI4;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4:
      return DType::kU4;
    default:
      throw std::runtime_error(absl::StrCat("Kiln lacks ONNX's element type ", type));
  }
}

int64_t ElementsIn(absl::Span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

Shape Broadcast(absl::Span<const int64_t> a, absl::Span<const int64_t> b) {
  Shape result = Padded(a, static_cast<int>(b.size()));
  auto extent = result.end() - std::ssize(b);
  for (const int64_t other : b) {
    if (*extent == 1) *extent = other;
    if (other != 1 && other != *extent) {
      throw std::runtime_error(
          absl::StrCat("cannot broadcast ", ShapeText(a), " with ", ShapeText(b)));
    }
    ++extent;
  }
  return result;
}

Shape Padded(absl::Span<const int64_t> shape, int rank) {
  Shape result(std::max<int64_t>(rank, std::ssize(shape)), 1);
  std::ranges::copy(shape, result.end() - std::ssize(shape));
  return result;
}

std::string ShapeText(absl::Span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ","), "]");
}

int64_t Array::bytes() const {
  return CeilDiv(size() * (type == kInt64 ? 64 : BitsOf(DTypeFor(type))), 8);
}

MutableView Array::view(int least_rank) const {
  Shape extents = Padded(shape, least_rank);
  Require(extents.size() <= kMaxRank, "a tensor has too many axes");
  Layout layout = {.dtype = DTypeFor(type), .rank = static_cast<int>(extents.size())};
  std::ranges::copy(extents, layout.extents.begin());
  if (all_channels != 0) extents[layout.rank - rank() + 1] = all_channels;
  const int channel_axis = channels_last ? layout.rank - rank() + 1 : layout.rank - 1;
  layout.strides[channel_axis] = 1;
  int64_t stride = extents[channel_axis];
  for (int axis = layout.rank - 1; axis >= 0; --axis) {
    if (axis == channel_axis) continue;
    layout.strides[axis] = stride;
    stride *= extents[axis];
  }
  return {data, layout};
}

MutableView Array::Reshaped(absl::Span<const int64_t> extents) const {
  if (channels_last || ElementsIn(extents) != size()) {
    throw std::runtime_error(
        absl::StrCat("a tensor is ", ShapeText(shape), ", where ", ShapeText(extents), " is due"));
  }
  return Array{type, {extents.begin(), extents.end()}, data}.view();
}

std::vector<double> Array::Numbers() const {
  const auto all = [&](const auto* values) { return std::vector<double>(values, values + size()); };
  if (type == kInt64) return all(as<int64_t>());
  if (type == kInt32) return all(as<int32_t>());
  std::vector<float> floats(size());
  Check(Relayout(Array{type, {size()}, data}.view(), View(floats.data(), size())));
  return all(floats.data());
}

}  // namespace kiln::ort
