#ifndef KILN_OPS_PACKED_WEIGHTS_H_
#define KILN_OPS_PACKED_WEIGHTS_H_

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/ops/context.h"
#include "kiln/storage/packed_matrix.h"
#include "kiln/storage/view.h"

namespace kiln {

// W[K, N] in the one layout that every ISA, batch size and context reads as it is. Immutable;
// copies share the data. Its lines are W's columns.
class PackedWeights : public PackedMatrix {
 public:
  explicit PackedWeights(PackedMatrix matrix) : PackedMatrix(std::move(matrix)) {}

  int64_t cols() const { return lines(); }
  // Writes the exact values back to a KxN matrix.
  absl::Status Unpack(const MutableView& w) const { return PackedMatrix::Unpack(w.Transposed()); }
};

enum class WeightType : uint8_t {
  kAuto,  // kInt8 for integers of at most 8 bits, and kF32 for all else.
  kF32,
  kInt8,
};

struct PackOptions {
  WeightType type = WeightType::kAuto;
};

// Packs W[K, N], of any strides. Weights stored NxK are passed as w.Transposed().
absl::StatusOr<PackedWeights> PackWeights(const Context& context, const TensorView& w,
                                          const PackOptions& options = {});

// The same into the caller's memory, which must be aligned to 64 bytes, hold PackedWeightsBytes and
// outlive the result.
absl::StatusOr<int64_t> PackedWeightsBytes(const TensorView& w, const PackOptions& options = {});
absl::StatusOr<PackedWeights> PackWeightsInto(const Context& context, const TensorView& w,
                                              absl::Span<std::byte> memory,
                                              const PackOptions& options = {});

}  // namespace kiln

#endif  // KILN_OPS_PACKED_WEIGHTS_H_
