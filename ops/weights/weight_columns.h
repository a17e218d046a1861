#ifndef KILN_OPS_WEIGHTS_WEIGHT_COLUMNS_H_
#define KILN_OPS_WEIGHTS_WEIGHT_COLUMNS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/ops/weights/packed_weights.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// Writes column columns[i] of W[K, N] to row i of `rows`, with the values that Unpack gives. It
// looks tokens up in an output head, so that a tied embedding table is held only once. It runs on
// the calling thread and allocates nothing. A column that W lacks gives OutOfRange.
KILN_API absl::Status UnpackColumns(const PackedWeights& weights, absl::Span<const int32_t> columns,
                                    const MutableView& rows);

}  // namespace kiln

#endif  // KILN_OPS_WEIGHTS_WEIGHT_COLUMNS_H_
