#ifndef KILN_CORE_TENSOR_LAYOUT_H_
#define KILN_CORE_TENSOR_LAYOUT_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/tensor/dtype.h"
#include "kiln/core/tensor/tensor_format.h"

namespace kiln {

inline constexpr int kMaxRank = 7;

// The memory that a layout covers, relative to element (0, ..., 0). All zero if it has no elements.
struct LayoutSpan {
  Range elements;    // With the padding of an image's last row.
  Range bytes;       // The same range.
  int64_t last = 0;  // One past the highest element: the end without that padding.

  friend bool operator==(const LayoutSpan&, const LayoutSpan&) = default;
};

// Where each element of a tensor lies. Strides are signed and count elements; zero broadcasts.
// Making a layout checks nothing: every operation that takes one validates it.
struct Layout {
  DType dtype = DType::kF32;
  int rank = 0;  // Zero means "no shape yet", not a scalar.
  TensorFormat format;
  std::array<int64_t, kMaxRank> extents{};
  std::array<int64_t, kMaxRank> strides{};

  // Row-major, with the padding that the format asks for.
  KILN_API static absl::StatusOr<Layout> Contiguous(DType dtype, absl::Span<const int64_t> extents);
  KILN_API static absl::StatusOr<Layout> Contiguous(DType dtype, absl::Span<const int64_t> extents,
                                                    TensorFormat format);
  // The strides given, or contiguous ones if there are none. Validate reports any mistake.
  KILN_API static Layout Strided(DType dtype, absl::Span<const int64_t> extents,
                                 absl::Span<const int64_t> strides);
  KILN_API static Layout Strided(DType dtype, absl::Span<const int64_t> extents,
                                 absl::Span<const int64_t> strides, TensorFormat format);

  // Fails unless the format allows this layout, the product of its non-zero extents fits 63 bits,
  // and so does every offset in it, in bits, even one step past the end of each axis.
  KILN_API absl::Status Validate() const;
  // Such as "f32[2,3]/(3,1)". Any format but the default one follows, after a space.
  KILN_API std::string ToString() const;

  // The extents in use; none if the rank is out of range.
  absl::Span<const int64_t> shape() const {
    return {extents.data(), static_cast<size_t>(rank >= 0 && rank <= kMaxRank ? rank : 0)};
  }
  bool HasZeroExtent() const {
    for (const int64_t extent : shape()) {
      if (extent == 0) return true;
    }
    return false;
  }

  // Each query below fails on an invalid layout.

  // The product of the extents; zero for rank 0.
  KILN_API absl::StatusOr<int64_t> ElementCount() const;
  // The elements that a contiguous tensor of this shape and format takes, padding included.
  KILN_API absl::StatusOr<int64_t> ContiguousCount() const;
  // Whether it has elements (or rank 0) and the strides of Contiguous, axes of extent 1 aside. An
  // image may have a larger pitch, and a single low-bit column may have one element in each byte.
  KILN_API absl::StatusOr<bool> IsContiguous() const;
  // As few axes as visit the same addresses in the same order. An image's height and width stay
  // apart. Where the format would not allow the result, this is the layout itself.
  KILN_API absl::StatusOr<Layout> Collapsed() const;
  KILN_API absl::StatusOr<LayoutSpan> Span() const;

  // These three need an image format.
  KILN_API absl::StatusOr<int64_t> ImageWidth() const;   // In pixels.
  KILN_API absl::StatusOr<int64_t> ImageHeight() const;  // Broadcast axes add no rows.
  KILN_API absl::StatusOr<int64_t> ImagePitch() const;   // In bytes.

  // Whether a stride takes part in comparison. That of an axis with at most one index moves
  // nothing, but among an image's height axes it can still set the pitch.
  bool StrideMatters(int axis) const { return extents[axis] > 1 || axis < format.align_axis(); }

  friend KILN_API bool operator==(const Layout& a, const Layout& b);
  template <typename H>
  friend H AbslHashValue(H state, const Layout& layout) {
    for (int axis = 0; axis < std::min(layout.rank, kMaxRank); ++axis) {
      state = H::combine(std::move(state), layout.extents[axis],
                         layout.StrideMatters(axis) ? layout.strides[axis] : 0);
    }
    return H::combine(std::move(state), layout.dtype, layout.rank, layout.format);
  }
};

}  // namespace kiln

#endif  // KILN_CORE_TENSOR_LAYOUT_H_
