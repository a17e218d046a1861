#include "kiln/storage/packed/packed_matrix.h"

#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/storage/packed/panel_extractor.h"

namespace kiln {

absl::StatusOr<PackedView> PackedView::At(const std::byte* memory, const PanelFormat& format,
                                          DType source_dtype, int64_t lines, int64_t depth) {
  KILN_RETURN_IF_ERROR(format.Validate());
  KILN_RETURN_IF_ERROR(format.ValidateSource(source_dtype));
  KILN_RETURN_IF_ERROR(format.Length(depth, lines).status());
  PackedView view = {
      format, source_dtype, lines, depth, format.PanelLength(depth) * BytesOf(format.dtype),
      memory};
  if (format.sums && memory != nullptr)
    view.sums = reinterpret_cast<const int32_t*>(memory + RoundUp(view.data_bytes(), 4));
  return view;
}

absl::Status PackedMatrix::UnpackLines(const MutableView& values) const {
  KILN_RETURN_IF_ERROR(values.layout().Validate());
  if (values.rank() != 2 || values.rows() != lines() || values.cols() != depth()) {
    return absl::InvalidArgumentError(
        StringPrintf("Unpack: the packed matrix has %d lines of depth %d, but the output is %s. "
                     "Give it a row for each line.",
                     lines(), depth(), values.layout().ToString()));
  }
  if (values.data() == nullptr && lines() > 0 && depth() > 0)
    return absl::InvalidArgumentError("Unpack: the output is null.");
  const FpModeGuard guard(/*flush_denormals=*/false);
  return PanelExtractor(view_).Read({0, lines()}, {0, depth()}, values);
}

}  // namespace kiln
