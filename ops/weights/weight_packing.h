#ifndef KILN_OPS_WEIGHTS_WEIGHT_PACKING_H_
#define KILN_OPS_WEIGHTS_WEIGHT_PACKING_H_

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/ops/weights/packed_weights.h"

namespace kiln {

// The panels of weights at `memory`, which may be null.
absl::StatusOr<PackedView> PackedViewOf(const WeightFormat& format, int64_t n, int64_t k,
                                        const std::byte* memory);

// Writes some panels of the weights that `packed` describes, whose data are writable. It is called
// from several threads at once.
using PanelWriter = absl::FunctionRef<absl::Status(const PackedView& packed, Range panels)>;

// What every way of packing weights shares: it checks the format and the placement, finds the
// memory, and spreads the panels over the threads. `sources` is all the memory that `write` reads.
absl::StatusOr<PackedWeights> PackPanelsOfWeights(const Context& context,
                                                  const WeightFormat& format, int64_t n, int64_t k,
                                                  const WeightPlacement& placement,
                                                  absl::Span<const TensorView> sources,
                                                  PanelWriter write);

// PackWeights for the block-quantised types. W is a valid matrix.
absl::StatusOr<PackedWeights> QuantizeWeights(const Context& context, const TensorView& w,
                                              const WeightFormat& format,
                                              const WeightPlacement& placement);

}  // namespace kiln

#endif  // KILN_OPS_WEIGHTS_WEIGHT_PACKING_H_
