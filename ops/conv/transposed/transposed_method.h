#ifndef KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_METHOD_H_
#define KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_METHOD_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/ops/conv/transposed/transposed_shape.h"
#include "kiln/ops/gemm/gemm_call.h"

namespace kiln {

// A checked call, whose output is not empty.
struct TransposedCall {
  const TensorView& input;
  const MutableView& output;
  absl::Span<const TensorView> operands;
  const GemmCall& pixels;  // The output and its epilogue, from FinishPixelCall.
};

// A filter with a way to run it. It borrows what it is made from, until Pack has copied the filter.
class TransposedMethod {
 public:
  virtual ~TransposedMethod() = default;

  virtual absl::Status Run(const TransposedCall& call, const Resources& resources) const = 0;
  virtual absl::StatusOr<int64_t> ScratchBytes(const TransposedCall& call, int shares) const = 0;
  virtual absl::StatusOr<Description> Describe(const TransposedCall& call) const = 0;

  virtual absl::Status Pack() = 0;
  // These two are for a packed filter. The view is of f32, and has the filter's shape.
  virtual int64_t packed_bytes() const = 0;
  virtual absl::Status Unpack(const MutableView& filter) const = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_METHOD_H_
