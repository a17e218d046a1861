#include "kiln/storage/input/input.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/storage/packed/packer.h"
#include "kiln/storage/packed/panel_extractor.h"

namespace kiln {
namespace {

// The strides of the last two axes mean nothing, and the type is one that any layout allows.
Layout MatrixLayout(const PackedView& packed) {
  return {ExtractedType(packed), 2, {}, {packed.lines, packed.depth}, {}};
}

// Puts batch axes in front of a matrix's two.
void PrependAxis(Layout& layout, int64_t extent, int64_t stride) {
  std::shift_right(layout.extents.begin(), layout.extents.end(), 1);
  std::shift_right(layout.strides.begin(), layout.strides.end(), 1);
  layout.extents[0] = extent;
  layout.strides[0] = stride;
  ++layout.rank;
}

}  // namespace

Input::Input(const PackedView& packed)
    : layout_(MatrixLayout(packed)),
      kind_(InputKind::kPacked),
      data_(packed.data),
      packed_(packed) {}

absl::StatusOr<Input> Input::OfBatch(absl::Span<const PackedMatrix> matrices,
                                     absl::Span<const int64_t> batch_extents) {
  const auto invalid = [&](const char* why) {
    return absl::InvalidArgumentError(StringPrintf("A batch [%s] of %d packed matrices: %s.",
                                                   absl::StrJoin(batch_extents, ","),
                                                   matrices.size(), why));
  };
  if (matrices.empty()) return invalid("an empty batch has no matrix shape");
  if (batch_extents.size() > kMaxRank - 2) return invalid("there can be at most five batch axes");
  Input input(matrices.front());
  input.batch_ = matrices.data();
  int64_t count = 1;
  for (auto extent = batch_extents.rbegin(); extent != batch_extents.rend(); ++extent) {
    PrependAxis(input.layout_, *extent, count);
    if (*extent < 0 || __builtin_mul_overflow(count, *extent, &count))
      return invalid("an extent is out of range");
  }
  if (count != std::ssize(matrices))
    return invalid("the extents must multiply to the number of matrices");
  for (const PackedMatrix& matrix : matrices) {
    if (matrix.format() != input.packed_.format || matrix.view().quant != input.packed_.quant ||
        matrix.lines() != input.packed_.lines || matrix.depth() != input.packed_.depth ||
        matrix.view().source_dtype != input.packed_.source_dtype) {
      return invalid("they must all have one format, type and shape");
    }
  }
  return input;
}

int64_t Input::scratch_bytes() const {
  return kind_ == InputKind::kVirtual ? packed_.panel_bytes : 0;
}

absl::StatusOr<const std::byte*> Input::Panel(int64_t index, absl::Span<std::byte> scratch,
                                              PackerProvider& packers) const {
  const PanelFormat& format = packed_.format;
  if (kind_ == InputKind::kStrided || kind_ == InputKind::kQuantized || format.slab_depth != 0) {
    return absl::FailedPreconditionError(
        "Panel: only a virtual input, or one packed without slabs, has contiguous panels.");
  }
  if (index < 0 || index >= packed_.panels()) {
    return absl::OutOfRangeError(
        StringPrintf("Panel: there is no panel %d; %d lines of width %d make %d.", index,
                     packed_.lines, format.width, packed_.panels()));
  }
  if (kind_ == InputKind::kPacked) return packed_.data + index * packed_.panel_bytes;
  const int alignment = format.Normalized().alignment;
  if (std::ssize(scratch) < scratch_bytes() ||
      reinterpret_cast<uintptr_t>(scratch.data()) % alignment != 0) {
    return absl::InvalidArgumentError(StringPrintf(
        "Panel: a virtual input needs %d bytes of scratch aligned to %d, but got %d bytes at %p.",
        scratch_bytes(), alignment, scratch.size(), scratch.data()));
  }
  const FpModeGuard guard(/*flush_denormals=*/false);
  KILN_RETURN_IF_ERROR(source_->Fill({format,
                                      {index * format.width, (index + 1) * format.width},
                                      {0, packed_.depth},
                                      {scratch.data(), packed_.panel_bytes, nullptr},
                                      Packer(packers)}));
  return scratch.data();
}

InputSpec InputSpec::Prepacked(const PanelFormat& format, int64_t lines, int64_t depth,
                               int64_t panel_bytes) {
  InputSpec spec;
  spec.shape_ = {format, format.dtype, lines, depth, panel_bytes};
  return spec;
}

InputSpec InputSpec::Virtual(const PanelFormat& format, int64_t depth,
                             std::shared_ptr<const SourceSpec> source) {
  InputSpec spec = Prepacked(format, 0, depth);
  spec.is_virtual_ = true;
  spec.source_ = std::move(source);
  return spec;
}

absl::StatusOr<Input> InputSpec::Bind(const TensorView& tensor) const {
  KILN_RETURN_IF_ERROR(tensor.layout().Validate());
  if (!is_virtual_) return BindPrepacked(tensor);
  if (source_ == nullptr || shape_.format.slab_depth != 0) {
    return absl::InvalidArgumentError(
        "Bind: a virtual input needs a source, and a format without slabs.");
  }
  KILN_ASSIGN_OR_RETURN(std::unique_ptr<PanelSource> source, source_->Bind(tensor, shape_.depth));
  if (source == nullptr || !IsKnown(source->dtype()) || IsSubByte(source->dtype())) {
    return absl::InvalidArgumentError(
        "Bind: the source spec must return a source whose type is of whole bytes.");
  }
  KILN_ASSIGN_OR_RETURN(
      const PackedView shape,
      PackedView::At(nullptr, shape_.format, source->dtype(), source->lines(), shape_.depth));
  Input input(shape);
  input.kind_ = InputKind::kVirtual;
  input.layout_.strides[0] = 1;
  input.source_ = std::move(source);
  return input;
}

absl::StatusOr<Input> InputSpec::BindPrepacked(const TensorView& tensor) const {
  const PanelFormat& format = shape_.format;
  KILN_RETURN_IF_ERROR(format.Validate());
  // Shifting by half the range is how a byte changes its sign.
  DType source = format.dtype;
  if (format.dtype == DType::kI8 && format.shift == 128) source = DType::kU8;
  if (format.dtype == DType::kU8 && format.shift == -128) source = DType::kI8;
  KILN_ASSIGN_OR_RETURN(PackedView packed,
                        PackedView::At(tensor.data(), format, source, shape_.lines, shape_.depth));
  const int64_t bytes = BytesOf(format.dtype);
  const auto invalid = [&](const std::string& why) {
    return absl::InvalidArgumentError(StringPrintf(
        "Bind: %s cannot hold %d lines of depth %d packed as %s: %s.", tensor.layout().ToString(),
        packed.lines, packed.depth, format.ToString(), why));
  };
  if (format.sums || (format.shift != 0 && source == format.dtype)) {
    return invalid(
        "a tensor has no place for sums, or for the type that was shifted, so pass a PackedMatrix");
  }
  if (shape_.panel_bytes != 0 && shape_.panel_bytes != packed.panel_bytes) {
    if (shape_.panel_bytes < packed.panel_bytes || shape_.panel_bytes % bytes != 0 ||
        format.slab_depth != 0) {
      return invalid(StringPrintf("panel_bytes is %d but a panel takes %d", shape_.panel_bytes,
                                  packed.panel_bytes));
    }
    packed.panel_bytes = shape_.panel_bytes;
  }
  const int last = tensor.rank() - 1;
  int64_t needed = 0;
  if (__builtin_mul_overflow(packed.panels(), packed.panel_bytes / bytes, &needed))
    return invalid("the length overflows");
  if (last < 0 || last > kMaxRank - 2 || tensor.dtype() != format.dtype ||
      tensor.extent(last) < needed || (needed > 1 && tensor.stride(last) != 1)) {
    return invalid(StringPrintf("it needs at most six axes, the last of %d adjacent %s elements",
                                needed, DTypeName(format.dtype)));
  }
  Input input(packed);
  for (int axis = last - 1; axis >= 0; --axis)
    PrependAxis(input.layout_, tensor.extent(axis), tensor.stride(axis) * bytes);
  return input;
}

}  // namespace kiln
