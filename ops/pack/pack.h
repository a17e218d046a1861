#ifndef KILN_OPS_PACK_PACK_H_
#define KILN_OPS_PACK_PACK_H_

#include <cstddef>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/format/panel_format.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/storage/packed/packed_matrix.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// Packs a copy of a matrix, of any strides, whose rows are the lines: A as it is, or
// w.Transposed(). Fails if the format is invalid, or is of integers and cannot hold the type.
KILN_API absl::StatusOr<PackedMatrix> PackMatrix(const Context& context, const TensorView& matrix,
                                                 const PanelFormat& format);

// The same into the caller's memory, which must outlive the result, have the format's alignment and
// lie apart from the matrix. PackedView::At tells its size.
KILN_API absl::StatusOr<PackedMatrix> PackMatrixInto(const Context& context,
                                                     const TensorView& matrix,
                                                     const PanelFormat& format,
                                                     absl::Span<std::byte> memory);

// Gives what PackMatrixInto would for the sub-matrix `lines` x `depth`. The lines may go past the
// last one: those are padding, and are never read.
KILN_API absl::StatusOr<PackedMatrix> PackSegmentInto(const Context& context,
                                                      const TensorView& matrix,
                                                      const PanelFormat& format, Range lines,
                                                      Range depth, absl::Span<std::byte> memory);

}  // namespace kiln

#endif  // KILN_OPS_PACK_PACK_H_
