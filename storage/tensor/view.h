#ifndef KILN_STORAGE_TENSOR_VIEW_H_
#define KILN_STORAGE_TENSOR_VIEW_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/tensor/dtype.h"
#include "kiln/core/tensor/layout.h"

namespace kiln {

// Borrowed elements: the address of element (0, ..., 0) and a layout. The last two axes are a
// matrix's rows and columns, and any before them are batch axes. Making a view checks nothing.
// It is a plain value, which threads may share.
template <typename Byte>
class KILN_API BasicView {
 public:
  using Pointer = std::conditional_t<std::is_const_v<Byte>, const void*, void*>;

  BasicView() = default;
  BasicView(Pointer data, const Layout& layout)
      : data_(static_cast<Byte*>(data)), layout_(layout) {}
  // A view that may write is also one that may read.
  template <typename Other>
    requires(std::is_const_v<Byte> && !std::is_const_v<Other>)
  BasicView(const BasicView<Other>& other)  // NOLINT(google-explicit-constructor)
      : data_(other.data()), layout_(other.layout()) {}

  Byte* data() const { return data_; }
  const Layout& layout() const { return layout_; }
  DType dtype() const { return layout_.dtype; }
  int rank() const { return layout_.rank; }
  // These two need an axis below the rank.
  int64_t extent(int axis) const { return layout_.extents[axis]; }
  int64_t stride(int axis) const { return layout_.strides[axis]; }
  // These two need a rank of at least 2.
  int64_t rows() const { return extent(rank() - 2); }
  int64_t cols() const { return extent(rank() - 1); }

  // The same elements with the last two axes exchanged. Below rank 2 there is nothing to exchange.
  // Here and below, what is made from an image has the default format and keeps the row pitch.
  BasicView Transposed() const;

  // These four fail on an invalid view, and where the low-bit format cannot express the result.

  // Every `step`-th index of `range` along one axis. A negative step starts from the range's last.
  absl::StatusOr<BasicView> Sliced(int axis, Range range, int64_t step = 1) const;
  // One index of an axis, which is removed. Needs a rank of at least 2.
  absl::StatusOr<BasicView> Indexed(int axis, int64_t index) const;
  // Axis i of the result is axis axes[i] of this view.
  absl::StatusOr<BasicView> Permuted(absl::Span<const int> axes) const;
  // Repeats along new leading axes and along axes of extent 1, as NumPy does.
  absl::StatusOr<BasicView> BroadcastTo(absl::Span<const int64_t> extents) const;

 private:
  // The view of `layout` that starts `offset` elements into this one.
  absl::StatusOr<BasicView> Derive(int64_t offset, Layout layout) const;

  Byte* data_ = nullptr;
  Layout layout_;
};

using TensorView = BasicView<const std::byte>;
using MutableView = BasicView<std::byte>;
// Without KILN_API here too, clang gives these the visibility of std::byte, which it hides.
extern template class KILN_API BasicView<const std::byte>;
extern template class KILN_API BasicView<std::byte>;

template <typename T>
using ViewOf = std::conditional_t<std::is_const_v<T>, TensorView, MutableView>;

// A matrix whose element (i, j) is data[i * row_stride + j * col_stride].
template <typename T>
ViewOf<T> View(T* data, int64_t rows, int64_t cols, int64_t row_stride, int64_t col_stride = 1) {
  return {data, {DTypeOf<T>(), 2, {}, {rows, cols}, {row_stride, col_stride}}};
}

// A row-major matrix.
template <typename T>
ViewOf<T> View(T* data, int64_t rows, int64_t cols) {
  return View(data, rows, cols, cols);
}

// A vector.
template <typename T>
ViewOf<T> View(T* data, int64_t size) {
  return {data, {DTypeOf<T>(), 1, {}, {size}, {1}}};
}

// A tensor of any rank; row-major if `strides` is empty.
template <typename T>
ViewOf<T> ViewNd(T* data, absl::Span<const int64_t> extents,
                 absl::Span<const int64_t> strides = {}) {
  return {data, Layout::Strided(DTypeOf<T>(), extents, strides)};
}

}  // namespace kiln

#endif  // KILN_STORAGE_TENSOR_VIEW_H_
