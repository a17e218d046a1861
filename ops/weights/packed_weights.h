#ifndef KILN_OPS_WEIGHTS_PACKED_WEIGHTS_H_
#define KILN_OPS_WEIGHTS_PACKED_WEIGHTS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/format/weight_format.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/storage/packed/packed_matrix.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// W[K, N] in the one layout of its type, which every ISA, batch size and context reads as it is.
// Immutable; copies share the data. Its lines are W's columns.
//
// The data hold no pointers. They are bytes(), a panel for each 16 columns, and then sums().
class PackedWeights : public PackedMatrix {
 public:
  // A matrix in any other layout works too, through the panel extractor. Its type is kAuto.
  explicit PackedWeights(PackedMatrix matrix) : PackedMatrix(std::move(matrix)) {}

  // Takes data that were packed earlier, such as part of a mapped file, without reading them. They
  // must be aligned to 16 bytes, and run fastest if aligned to 64. `owner` keeps them alive; if it
  // is null, the caller does.
  KILN_API static absl::StatusOr<PackedWeights> Wrap(const WeightFormat& format, int64_t n,
                                                     int64_t k, absl::Span<const std::byte> data,
                                                     std::shared_ptr<const void> owner = nullptr);

  const WeightFormat& weight_format() const { return weight_format_; }
  int64_t n() const { return lines(); }
  int64_t k() const { return depth(); }
  // Some of the columns, sharing the data. Each end is a multiple of 16, or n(); else it
  // gives OutOfRange.
  KILN_API absl::StatusOr<PackedWeights> Columns(Range columns) const;
  // Writes the values back to a KxN matrix: exactly, or dequantised as their format defines.
  absl::Status Unpack(const MutableView& w) const { return UnpackLines(w.Transposed()); }

 private:
  PackedWeights(PackedMatrix matrix, const WeightFormat& format)
      : PackedMatrix(std::move(matrix)), weight_format_(format) {}

  WeightFormat weight_format_;
};

// The size of the packed data. The format is the one that the weights will have, so not kAuto.
KILN_API absl::StatusOr<int64_t> PackedWeightsBytes(const WeightFormat& format, int64_t n,
                                                    int64_t k);

// Where packing writes. By default it allocates.
struct WeightPlacement {
  // The caller's memory, aligned to 64 bytes, for the packed data of all `total_cols` columns. It
  // must outlive the result. After an error in the values, what it holds is undefined.
  absl::Span<std::byte> memory = {};
  // The source may be only some of the columns, from a multiple of 16 up to another or to the last.
  // Calls for different columns may run at once. Each returns the columns that it packed, and Wrap
  // gives the whole.
  int64_t first_col = 0;
  int64_t total_cols = 0;  // Zero for the source's own.
};

// Packs a copy of W[K, N], of any strides, rounding or quantising it if the type asks. Weights
// stored NxK are passed as w.Transposed(). It fails on a value that is too large for the type, and
// for a block-quantised type on one that is not finite.
KILN_API absl::StatusOr<PackedWeights> PackWeights(const Context& context, const TensorView& w,
                                                   const WeightFormat& format = {},
                                                   const WeightPlacement& placement = {});

}  // namespace kiln

#endif  // KILN_OPS_WEIGHTS_PACKED_WEIGHTS_H_
