#include <algorithm>
#include <array>

#include "kiln/ops/frontends/c/boundary.h"

namespace kiln::c {

static_assert(KILN_MAX_RANK == kMaxRank && KILN_F32 == static_cast<int>(DType::kF32) &&
              KILN_U8 == static_cast<int>(DType::kU8));

DType ToDType(int32_t dtype) {
  return static_cast<DType>(dtype >= KILN_F32 && dtype <= KILN_U8 ? dtype : UINT8_MAX);
}

MutableView ToView(const kiln_view& view) {
  return {view.data,
          {ToDType(view.dtype),
           view.rank,
           {},
           std::to_array(view.extents),
           std::to_array(view.strides)}};
}

kiln_view FromView(const TensorView& view) {
  kiln_view result = {const_cast<std::byte*>(view.data()), static_cast<int32_t>(view.dtype()),
                      view.rank()};
  std::ranges::copy(view.layout().extents, result.extents);
  std::ranges::copy(view.layout().strides, result.strides);
  return result;
}

}  // namespace kiln::c

kiln_view kiln_vector(const void* data, int32_t dtype, int64_t size) {
  return {const_cast<void*>(data), dtype, 1, {size}, {1}};
}

kiln_view kiln_matrix(const void* data, int32_t dtype, int64_t rows, int64_t cols) {
  return {const_cast<void*>(data), dtype, 2, {rows, cols}, {cols, 1}};
}

kiln_view kiln_tensor(const void* data, int32_t dtype, int32_t rank, const int64_t* extents) {
  kiln_view view = {const_cast<void*>(data), dtype, extents != nullptr ? rank : -1};
  uint64_t stride = 1;  // It may wrap, for extents that are refused later.
  for (int axis = view.rank <= KILN_MAX_RANK ? view.rank : 0; axis-- > 0; stride *= extents[axis]) {
    view.extents[axis] = extents[axis];
    view.strides[axis] = static_cast<int64_t>(stride);
  }
  return view;
}

kiln_view kiln_transposed(kiln_view view) {
  return kiln::c::FromView(kiln::c::ToView(view).Transposed());
}
