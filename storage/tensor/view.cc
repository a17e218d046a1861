#include "kiln/storage/tensor/view.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/status/status.h"
#include "absl/strings/str_join.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"

namespace kiln {
namespace {

absl::Status CheckAxis(const Layout& layout, int axis) {
  KILN_RETURN_IF_ERROR(layout.Validate());
  if (axis >= 0 && axis < layout.rank) return absl::OkStatus();
  return absl::InvalidArgumentError(StringPrintf("%s has no axis %d; its axes are 0 to %d.",
                                                 layout.ToString(), axis, layout.rank - 1));
}

}  // namespace

template <typename Byte>
BasicView<Byte> BasicView<Byte>::Transposed() const {
  BasicView result = *this;
  if (rank() < 2 || rank() > kMaxRank) return result;
  Layout& layout = result.layout_;
  if (layout.format.is_image()) {
    // Dropping the format of an invalid image would hide the mistake from whoever uses the view.
    if (!layout.Validate().ok()) return result;
    layout.format = TensorFormat();
  }
  std::swap(layout.extents[rank() - 2], layout.extents[rank() - 1]);
  std::swap(layout.strides[rank() - 2], layout.strides[rank() - 1]);
  return result;
}

template <typename Byte>
absl::StatusOr<BasicView<Byte>> BasicView<Byte>::Sliced(int axis, Range range, int64_t step) const {
  KILN_RETURN_IF_ERROR(CheckAxis(layout_, axis));
  if (range.begin < 0 || range.begin > range.end || range.end > extent(axis) || step == 0) {
    return absl::InvalidArgumentError(StringPrintf(
        "Sliced: cannot take %d..%d with step %d from axis %d of %s; the range must lie within "
        "0..%d and the step must not be zero.",
        range.begin, range.end, step, axis, layout_.ToString(), extent(axis)));
  }
  Layout layout = layout_;
  layout.extents[axis] = range.empty() ? 0 : std::abs((range.size() - 1) / step) + 1;
  if (layout.extents[axis] > 1) layout.strides[axis] *= step;
  return Derive((step > 0 ? range.begin : range.end - 1) * stride(axis), layout);
}

template <typename Byte>
absl::StatusOr<BasicView<Byte>> BasicView<Byte>::Indexed(int axis, int64_t index) const {
  KILN_RETURN_IF_ERROR(CheckAxis(layout_, axis));
  if (rank() < 2 || index < 0 || index >= extent(axis)) {
    return absl::InvalidArgumentError(StringPrintf(
        "Indexed: cannot take index %d from axis %d of %s; it must be below the extent, and "
        "another axis must remain.",
        index, axis, layout_.ToString()));
  }
  Layout layout = layout_;
  --layout.rank;
  std::shift_left(layout.extents.begin() + axis, layout.extents.end(), 1);
  std::shift_left(layout.strides.begin() + axis, layout.strides.end(), 1);
  return Derive(index * stride(axis), layout);
}

template <typename Byte>
absl::StatusOr<BasicView<Byte>> BasicView<Byte>::Permuted(absl::Span<const int> axes) const {
  KILN_RETURN_IF_ERROR(layout_.Validate());
  constexpr std::array<int, kMaxRank> kAxes = {0, 1, 2, 3, 4, 5, 6};
  if (!std::is_permutation(axes.begin(), axes.end(), kAxes.begin(), kAxes.begin() + rank())) {
    return absl::InvalidArgumentError(StringPrintf("Permuted: (%s) must name each axis of %s once.",
                                                   absl::StrJoin(axes, ","), layout_.ToString()));
  }
  Layout layout = layout_;
  for (int axis = 0; axis < rank(); ++axis) {
    layout.extents[axis] = extent(axes[axis]);
    layout.strides[axis] = stride(axes[axis]);
  }
  return Derive(0, layout);
}

template <typename Byte>
absl::StatusOr<BasicView<Byte>> BasicView<Byte>::BroadcastTo(
    absl::Span<const int64_t> extents) const {
  KILN_RETURN_IF_ERROR(layout_.Validate());
  const auto mismatch = [&] {
    return absl::InvalidArgumentError(StringPrintf(
        "BroadcastTo: %s does not broadcast to [%s]. Counted from the last axis, each extent must "
        "match or be 1, and both ranks must be 1 to %d.",
        layout_.ToString(), absl::StrJoin(extents, ","), kMaxRank));
  };
  if (rank() == 0 || std::ssize(extents) < rank() || extents.size() > kMaxRank) return mismatch();
  Layout layout = {dtype(), static_cast<int>(extents.size()), layout_.format};
  std::ranges::copy(extents, layout.extents.begin());
  for (int from = 0, to = layout.rank - rank(); from < rank(); ++from, ++to) {
    if (extent(from) != extents[to] && extent(from) != 1) return mismatch();
    layout.strides[to] = extent(from) == extents[to] ? stride(from) : 0;
  }
  return Derive(0, layout);
}

template <typename Byte>
absl::StatusOr<BasicView<Byte>> BasicView<Byte>::Derive(int64_t offset, Layout layout) const {
  layout.format = TensorFormat::For(dtype());
  KILN_ASSIGN_OR_RETURN(const int64_t count, layout.ElementCount());
  if (count == 0) return BasicView(data_, layout);
  const int64_t offset_bits = offset * BitsOf(dtype());
  if (offset_bits % 8 != 0) {
    return absl::InvalidArgumentError(
        StringPrintf("A part of %s cannot start at element %d, which is inside a byte; start at "
                     "a multiple of %d.",
                     layout_.ToString(), offset, 8 / BitsOf(dtype())));
  }
  return BasicView(data_ == nullptr ? nullptr : data_ + offset_bits / 8, layout);
}

template class BasicView<const std::byte>;
template class BasicView<std::byte>;

}  // namespace kiln
