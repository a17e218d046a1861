#include "kiln/ops/packed_weights.h"

#include "absl/strings/str_format.h"
#include "kiln/core/kernel_family.h"
#include "kiln/core/status_macros.h"
#include "kiln/ops/pack.h"

namespace kiln {
namespace {

absl::StatusOr<PanelFormat> FormatFor(const TensorView& w, const PackOptions& options) {
  KILN_RETURN_IF_ERROR(w.layout().Validate());
  if (w.rank() != 2) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "PackWeights: W is %s, but must be one KxN matrix.", w.layout().ToString()));
  }
  const bool integer =
      options.type == WeightType::kAuto ? FitsInByte(w.dtype()) : options.type == WeightType::kInt8;
  return FormatOfWeights(integer ? ProductKind::kInt8 : ProductKind::kF32, w.dtype());
}

}  // namespace

absl::StatusOr<PackedWeights> PackWeights(const Context& context, const TensorView& w,
                                          const PackOptions& options) {
  KILN_ASSIGN_OR_RETURN(const PanelFormat format, FormatFor(w, options));
  KILN_ASSIGN_OR_RETURN(PackedMatrix matrix, PackMatrix(context, w.Transposed(), format));
  return PackedWeights(std::move(matrix));
}

absl::StatusOr<int64_t> PackedWeightsBytes(const TensorView& w, const PackOptions& options) {
  KILN_ASSIGN_OR_RETURN(const PanelFormat format, FormatFor(w, options));
  KILN_ASSIGN_OR_RETURN(const PackedView shape,
                        PackedView::At(nullptr, format, w.dtype(), w.cols(), w.rows()));
  return shape.total_bytes();
}

absl::StatusOr<PackedWeights> PackWeightsInto(const Context& context, const TensorView& w,
                                              absl::Span<std::byte> memory,
                                              const PackOptions& options) {
  KILN_ASSIGN_OR_RETURN(const PanelFormat format, FormatFor(w, options));
  KILN_ASSIGN_OR_RETURN(PackedMatrix matrix,
                        PackMatrixInto(context, w.Transposed(), format, memory));
  return PackedWeights(std::move(matrix));
}

}  // namespace kiln
