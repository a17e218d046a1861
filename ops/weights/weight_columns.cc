#include "kiln/ops/weights/weight_columns.h"

#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/storage/packed/panel_extractor.h"

namespace kiln {

absl::Status UnpackColumns(const PackedWeights& weights, absl::Span<const int32_t> columns,
                           const MutableView& rows) {
  KILN_RETURN_IF_ERROR(rows.layout().Validate());
  if (rows.rank() != 2 || rows.rows() != std::ssize(columns) || rows.cols() != weights.k()) {
    return absl::InvalidArgumentError(StringPrintf(
        "UnpackColumns: the output is %s, but %d columns with K = %d need it to be %dx%d.",
        rows.layout().ToString(), columns.size(), weights.k(), columns.size(), weights.k()));
  }
  if (rows.layout().HasZeroExtent()) return absl::OkStatus();
  if (rows.data() == nullptr || columns.data() == nullptr)
    return absl::InvalidArgumentError("UnpackColumns: the output or the list of columns is null.");
  for (const int32_t column : columns) {
    if (column < 0 || column >= weights.n()) {
      return absl::OutOfRangeError(
          StringPrintf("UnpackColumns: there is no column %d, since N = %d.", column, weights.n()));
    }
  }
  const FpModeGuard guard(/*flush_denormals=*/false);
  const PanelExtractor extractor(weights.view());
  for (int64_t i = 0; i < rows.rows(); ++i) {
    KILN_ASSIGN_OR_RETURN(const MutableView row, rows.Sliced(0, {i, i + 1}));
    KILN_RETURN_IF_ERROR(
        extractor.Read({columns[i], int64_t{columns[i]} + 1}, {0, weights.k()}, row));
  }
  return absl::OkStatus();
}

}  // namespace kiln
