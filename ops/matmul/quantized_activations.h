#ifndef KILN_OPS_MATMUL_QUANTIZED_ACTIVATIONS_H_
#define KILN_OPS_MATMUL_QUANTIZED_ACTIVATIONS_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/format/weight_format.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/ops/runtime/resources.h"
#include "kiln/storage/input/input.h"

namespace kiln {

// A[M, K], quantised once for several products with block-quantised weights, or for all the shares
// of one. It is passed in place of A, and gives the same bits as A would.
//
// It only describes the caller's memory, so it is cheap to make and to copy. The bytes depend on
// the ISA, and are not for storing.
class QuantizedActivations {
 public:
  // Both fail unless the format is block-quantised and can have this K.
  KILN_API static absl::StatusOr<int64_t> Bytes(const Context& context, const WeightFormat& weights,
                                                int64_t rows, int64_t k);
  // Does not touch `memory`, which may have any alignment, and is fastest at a multiple of 64.
  KILN_API static absl::StatusOr<QuantizedActivations> Wrap(const Context& context,
                                                            const WeightFormat& weights,
                                                            int64_t rows, int64_t k,
                                                            absl::Span<std::byte> memory);

  // Fills the memory from a matrix of rows() x k(). With shares, it is complete once they have all
  // returned. It needs no scratch.
  KILN_API absl::Status Quantize(const Context& context, const Input& a,
                                 const Resources& resources = {}) const;

  // Whether that context can multiply these by weights of that format. Formats whose blocks are
  // alike can often share them.
  KILN_API bool Suits(const Context& context, const WeightFormat& weights) const;
  // Some of the rows, sharing the memory. Gives OutOfRange for others.
  KILN_API absl::StatusOr<QuantizedActivations> Rows(Range rows) const;

  int64_t rows() const { return input_.packed_.lines; }
  int64_t k() const { return input_.packed_.depth; }
  // Rows lie this far apart. Each stands alone, so an engine may copy them, as it sorts its tokens.
  int64_t row_bytes() const { return input_.packed_.panel_bytes; }

  operator const Input&() const { return input_; }  // NOLINT(google-explicit-constructor)

 private:
  QuantizedActivations(const PackedView& rows, uint8_t family) : input_(rows) {
    input_.kind_ = InputKind::kQuantized;
    input_.family_ = family;
  }

  Input input_;
};

}  // namespace kiln

#endif  // KILN_OPS_MATMUL_QUANTIZED_ACTIVATIONS_H_
