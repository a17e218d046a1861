#ifndef KILN_STORAGE_VIEW_H_
#define KILN_STORAGE_VIEW_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "absl/types/span.h"
#include "kiln/core/dtype.h"
#include "kiln/core/layout.h"

namespace kiln {

// Borrowed elements: the address of element (0, ..., 0) and a layout. The last two axes are a
// matrix's rows and columns, and any before them are batch axes. Making a view checks nothing.
template <typename Byte>
class BasicView {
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
  int64_t extent(int axis) const { return layout_.extents[axis]; }
  int64_t stride(int axis) const { return layout_.strides[axis]; }
  // These two need a rank of at least 2.
  int64_t rows() const { return extent(rank() - 2); }
  int64_t cols() const { return extent(rank() - 1); }

  // The same elements with the last two axes exchanged. Below rank 2 there is nothing to exchange.
  BasicView Transposed() const;

 private:
  Byte* data_ = nullptr;
  Layout layout_;
};

using TensorView = BasicView<const std::byte>;
using MutableView = BasicView<std::byte>;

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
                 absl::Span<const int64_t> strides = {});

}  // namespace kiln

#endif  // KILN_STORAGE_VIEW_H_
