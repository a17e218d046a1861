#ifndef KILN_OPS_STAND_INS_H_
#define KILN_OPS_STAND_INS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/storage/blob.h"
#include "kiln/storage/input.h"
#include "kiln/storage/view.h"

namespace kiln {

// Owns the tensors of a warm-up. That is a real run, so nothing is left for the first call to do:
// no kernel or packer to generate, no thread to start, and no page of weights or scratch to fetch.
class StandIns {
 public:
  // A tensor of zeros.
  absl::StatusOr<MutableView> Make(const Layout& layout);
  // The view itself or, if it is null, zeros.
  absl::StatusOr<TensorView> For(const TensorView& view);
  absl::StatusOr<Input> For(const Input& input);
  // Null operands become ones, which are valid both as scales and as zero points.
  absl::StatusOr<std::vector<TensorView>> ForOperands(absl::Span<const TensorView> views);

 private:
  std::vector<Blob> memory_;
};

}  // namespace kiln

#endif  // KILN_OPS_STAND_INS_H_
