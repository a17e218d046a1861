#include "kiln/core/tensor/layout.h"

#include <type_traits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"

namespace kiln {
namespace {

static_assert(std::is_trivially_copyable_v<Layout> && sizeof(TensorFormat) <= 8);

using Kind = TensorFormat::Kind;
constexpr int kPixelElements = TensorFormat::kPixelElements;

// Offsets below this many elements fit 63 bits when counted in bits, whatever the type.
constexpr uint64_t kMaxReach = uint64_t{1} << 58;
// Packers step a whole panel of lines, in bits, even along an axis that has only one.
constexpr uint64_t kMaxStride = uint64_t{1} << 47;
// The rank that Strided gives a layout whose extents and strides differ in number.
constexpr int kMismatchedRank = -1;

// Out of line, so that a call to Validate that succeeds pays nothing for the messages.
template <typename... Args>
[[gnu::cold, gnu::noinline]] absl::Status Invalid(const Layout& layout,
                                                  const absl::FormatSpec<Args...>& reason,
                                                  Args... args) {
  return absl::InvalidArgumentError(
      absl::StrCat("Invalid layout ", layout.ToString(), ": ", StringPrintf(reason, args...)));
}

bool IsMali(TensorFormat format) { return format.device().vendor == ImageDevice::Vendor::kMali; }

// The format's rows start on multiples of this many elements.
int64_t RowUnit(const Layout& layout) {
  if (layout.format.kind() == Kind::kLowBit) return 8 / layout.format.bits();
  if (!layout.format.is_image() || !IsKnown(layout.dtype) || IsSubByte(layout.dtype)) return 1;
  const int64_t size = BytesOf(layout.dtype);
  const int64_t unit = std::max<int64_t>(1, layout.format.device().pitch_alignment / size);
  return IsMali(layout.format) ? kPixelElements * size * unit : unit;
}

// The first of the axes that make one padded row.
int FirstRowAxis(const Layout& layout) {
  return layout.format.is_image() ? layout.format.align_axis() : layout.rank - 1;
}

// Returns the padded element count. Overflow wraps, in a layout that Validate then refuses.
int64_t MakeContiguous(Layout& layout) {
  const auto unit_mask = static_cast<uint64_t>(RowUnit(layout) - 1);
  uint64_t count = 1;
  for (int axis = layout.rank - 1; axis >= 0; --axis) {
    layout.strides[axis] = static_cast<int64_t>(count);
    count *= static_cast<uint64_t>(layout.extents[axis]);
    if (axis == FirstRowAxis(layout)) count = (count + unit_mask) & ~unit_mask;
  }
  return layout.rank == 0 ? 0 : static_cast<int64_t>(count);
}

// The distance from the first to the last element along these axes.
int64_t Reach(const Layout& layout, int begin_axis, int end_axis) {
  int64_t reach = 0;
  for (int axis = begin_axis; axis < end_axis; ++axis) {
    reach += (layout.extents[axis] - 1) * layout.strides[axis];
  }
  return reach;
}

// The innermost non-zero stride among an image's height axes, or zero.
int64_t RowStride(const Layout& image) {
  for (int axis = image.format.align_axis() - 1; axis >= 0; --axis) {
    if (image.strides[axis] != 0) return image.strides[axis];
  }
  return 0;
}

int64_t WidthElements(const Layout& image) {
  return 1 + Reach(image, image.format.align_axis(), image.rank);
}

int64_t PitchBytes(const Layout& image) {
  const int64_t size = BytesOf(image.dtype);
  if (const int64_t row_stride = RowStride(image); row_stride != 0) return size * row_stride;
  const int64_t alignment = image.format.device().pitch_alignment;
  return RoundUp(size * WidthElements(image),
                 IsMali(image.format) ? kPixelElements * size * alignment : alignment);
}

[[gnu::noinline]] absl::Status ValidateImage(const Layout& layout) {
  if (layout.rank <= layout.format.align_axis()) {
    return Invalid(layout, "an image needs a width axis, so a rank above its align axis.");
  }
  if (IsSubByte(layout.dtype)) return Invalid(layout, "an image needs a type of whole bytes.");
  if (layout.HasZeroExtent()) return Invalid(layout, "an image cannot be empty.");
  if (layout.extents[layout.rank - 1] % kPixelElements != 0) {
    return Invalid(layout, "a pixel is 4 elements, so the last extent must be a multiple of 4.");
  }
  for (int axis = 0; axis < layout.rank; ++axis) {
    if (layout.strides[axis] < 0) return Invalid(layout, "an image allows no negative stride.");
  }
  if (RowStride(layout) % RowUnit(layout) != 0) {
    return Invalid(layout, "the row stride %d must be a multiple of %d elements on this device.",
                   RowStride(layout), RowUnit(layout));
  }
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status ValidateLowBit(const Layout& layout) {
  if (BitsOf(layout.dtype) != layout.format.bits()) {
    return Invalid(layout, "the type has %d bits, but the format has %d.", BitsOf(layout.dtype),
                   layout.format.bits());
  }
  const int64_t per_byte = RowUnit(layout);
  bool has_dense_axis = layout.rank == 0;
  for (int axis = 0; axis < layout.rank; ++axis) {
    const int64_t stride = layout.strides[axis];
    if (stride != 1 && (stride < 0 || stride % per_byte != 0)) {
      return Invalid(
          layout, "rows start on a byte, so a stride must be 1 or a non-negative multiple of %d.",
          per_byte);
    }
    has_dense_axis |= stride == 1 || stride == per_byte;
  }
  if (!has_dense_axis) return Invalid(layout, "some stride must be 1 or %d.", per_byte);
  return absl::OkStatus();
}

absl::Status RequireImage(const Layout& layout) {
  KILN_RETURN_IF_ERROR(layout.Validate());
  if (layout.format.is_image()) return absl::OkStatus();
  return absl::InvalidArgumentError(StringPrintf(
      "%s is not an image; relayout it to an Image2DPack4 format first.", layout.ToString()));
}

// Appends these axes of `from`, without those of extent 1 and with neighbours fused where one step
// of the outer is a whole pass of the inner. If none remains, appends an axis of extent 1.
void AppendMerged(const Layout& from, int begin_axis, int end_axis, int64_t stride_if_none,
                  Layout& to) {
  const int first = to.rank;
  for (int axis = begin_axis; axis < end_axis; ++axis) {
    const int64_t extent = from.extents[axis];
    const int64_t stride = from.strides[axis];
    if (extent == 1) continue;
    if (to.rank > first && to.strides[to.rank - 1] == stride * extent) {
      to.extents[to.rank - 1] *= extent;
    } else {
      to.extents[to.rank++] = extent;
    }
    to.strides[to.rank - 1] = stride;
  }
  if (to.rank > first) return;
  to.extents[to.rank] = 1;
  to.strides[to.rank++] = stride_if_none;
}

}  // namespace

absl::StatusOr<Layout> Layout::Contiguous(DType dtype, absl::Span<const int64_t> extents) {
  return Contiguous(dtype, extents, TensorFormat::For(dtype));
}

absl::StatusOr<Layout> Layout::Contiguous(DType dtype, absl::Span<const int64_t> extents,
                                          TensorFormat format) {
  const Layout layout = Strided(dtype, extents, {}, format);
  KILN_RETURN_IF_ERROR(layout.Validate());
  return layout;
}

Layout Layout::Strided(DType dtype, absl::Span<const int64_t> extents,
                       absl::Span<const int64_t> strides) {
  return Strided(dtype, extents, strides, TensorFormat::For(dtype));
}

Layout Layout::Strided(DType dtype, absl::Span<const int64_t> extents,
                       absl::Span<const int64_t> strides, TensorFormat format) {
  if (!strides.empty() && strides.size() != extents.size()) return {dtype, kMismatchedRank, format};
  Layout layout = {dtype, static_cast<int>(std::min<size_t>(extents.size(), INT32_MAX)), format};
  if (layout.rank > kMaxRank) return layout;
  std::ranges::copy(extents, layout.extents.begin());
  std::ranges::copy(strides, layout.strides.begin());
  if (strides.empty()) MakeContiguous(layout);
  return layout;
}

absl::Status Layout::Validate() const {
  if (rank < 0 || rank > kMaxRank) {
    return Invalid(*this, "the rank must be at most %d, with one stride for each extent.",
                   kMaxRank);
  }
  if (!IsKnown(dtype)) return Invalid(*this, "%d is not a DType.", static_cast<int>(dtype));
  int64_t count = 1;
  uint64_t reach = 0;
  for (int axis = 0; axis < rank; ++axis) {
    if (extents[axis] < 0) return Invalid(*this, "axis %d has a negative extent.", axis);
    const int64_t steps = std::max<int64_t>(extents[axis], 1);
    int64_t pass = 0;
    const bool overflows = __builtin_mul_overflow(count, steps, &count) ||
                           __builtin_mul_overflow(steps, strides[axis], &pass);
    reach += pass < 0 ? -static_cast<uint64_t>(pass) : static_cast<uint64_t>(pass);
    if (overflows || reach >= kMaxReach ||
        static_cast<uint64_t>(strides[axis]) + kMaxStride > 2 * kMaxStride) {
      return Invalid(*this,
                     "its size overflows; it may have 2^63 elements and span 2^58, with strides up "
                     "to 2^47.");
    }
  }
  if (format.is_image()) return ValidateImage(*this);
  if (format.kind() == Kind::kLowBit) return ValidateLowBit(*this);
  if (IsSubByte(dtype)) {
    return Invalid(*this, "a type narrower than a byte needs the format TensorFormat::For(type).");
  }
  return absl::OkStatus();
}

std::string Layout::ToString() const {
  if (rank < 0 || rank > kMaxRank) return StringPrintf("%s of rank %d", DTypeName(dtype), rank);
  return StringPrintf("%s[%s]/(%s)%s", DTypeName(dtype), absl::StrJoin(shape(), ","),
                      absl::StrJoin(strides.begin(), strides.begin() + rank, ","),
                      format == TensorFormat() ? "" : " " + format.ToString());
}

absl::StatusOr<int64_t> Layout::ElementCount() const {
  KILN_RETURN_IF_ERROR(Validate());
  int64_t count = rank == 0 ? 0 : 1;
  for (const int64_t extent : shape()) count *= extent;
  return count;
}

absl::StatusOr<int64_t> Layout::ContiguousCount() const {
  KILN_RETURN_IF_ERROR(Validate());
  Layout contiguous = *this;
  const int64_t count = MakeContiguous(contiguous);
  KILN_RETURN_IF_ERROR(contiguous.Validate());
  return count;
}

absl::StatusOr<bool> Layout::IsContiguous() const {
  KILN_RETURN_IF_ERROR(Validate());
  if (HasZeroExtent()) return false;
  const int64_t unit = RowUnit(*this);
  if (format.kind() == Kind::kLowBit && rank > 0 && strides[rank - 1] == unit &&
      *ElementCount() == extents[rank - 1]) {
    return true;
  }
  int64_t expected = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (axis == format.align_axis() - 1) expected = std::max(expected, strides[axis]);
    if (extents[axis] != 1 && strides[axis] != expected) return false;
    expected *= extents[axis];
    if (axis == FirstRowAxis(*this)) expected = RoundUp(expected, unit);
  }
  return true;
}

absl::StatusOr<Layout> Layout::Collapsed() const {
  KILN_RETURN_IF_ERROR(Validate());
  if (rank == 0) return Invalid(*this, "rank 0 means no shape yet, which cannot be collapsed.");
  if (HasZeroExtent()) return Layout{dtype, 1, format, {0}, {1}};
  Layout merged = {dtype, 0, format};
  if (format.is_image()) {
    AppendMerged(*this, 0, format.align_axis(), strides[0], merged);
    KILN_ASSIGN_OR_RETURN(merged.format, format.ChangeAxis(merged.rank));
  }
  AppendMerged(*this, format.align_axis(), rank, 1, merged);
  return merged.Validate().ok() ? merged : *this;
}

absl::StatusOr<LayoutSpan> Layout::Span() const {
  KILN_RETURN_IF_ERROR(Validate());
  if (rank == 0 || HasZeroExtent()) return LayoutSpan{};
  int64_t low = 0;
  int64_t last = 1;
  for (int axis = 0; axis < rank; ++axis) {
    (strides[axis] < 0 ? low : last) += Reach(*this, axis, axis + 1);
  }
  int64_t high = last;
  if (format.is_image()) {
    high =
        std::max(last, PitchBytes(*this) / BytesOf(dtype) + Reach(*this, 0, format.align_axis()));
  }
  const Range bytes = IsSubByte(dtype) ? Range{0, CeilDiv(high, RowUnit(*this))}
                                       : Range{low * BytesOf(dtype), high * BytesOf(dtype)};
  return LayoutSpan{.elements = {low, high}, .bytes = bytes, .last = last};
}

absl::StatusOr<int64_t> Layout::ImageWidth() const {
  KILN_RETURN_IF_ERROR(RequireImage(*this));
  const int64_t elements = WidthElements(*this);
  if (elements % kPixelElements != 0) {
    return Invalid(*this, "a row spans %d elements, which is not whole pixels of 4.", elements);
  }
  return elements / kPixelElements;
}

absl::StatusOr<int64_t> Layout::ImageHeight() const {
  KILN_RETURN_IF_ERROR(RequireImage(*this));
  int64_t height = 1;
  for (int axis = 0; axis < format.align_axis(); ++axis) {
    if (strides[axis] != 0) height *= extents[axis];
  }
  return height;
}

absl::StatusOr<int64_t> Layout::ImagePitch() const {
  KILN_RETURN_IF_ERROR(RequireImage(*this));
  return PitchBytes(*this);
}

bool operator==(const Layout& a, const Layout& b) {
  if (a.dtype != b.dtype || a.rank != b.rank || a.format != b.format) return false;
  for (int axis = 0; axis < std::min(a.rank, kMaxRank); ++axis) {
    if (a.extents[axis] != b.extents[axis]) return false;
    if (a.StrideMatters(axis) && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace kiln
