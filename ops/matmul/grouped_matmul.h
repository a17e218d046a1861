#ifndef KILN_OPS_MATMUL_GROUPED_MATMUL_H_
#define KILN_OPS_MATMUL_GROUPED_MATMUL_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/ops/matmul/matmul.h"

namespace kiln {

// The arguments of one plan->Run, such as one expert of a mixture and the rows routed to it. It
// borrows them all.
struct MatMulGroup {
  const MatMulPlan* plan;
  Input a;
  MutableView c;
  absl::Span<const TensorView> operands = {};
};

// Runs every group in one dispatch to the threads, with the bits that each would have alone. The
// plans share a context, but may differ in shape, type and epilogue, and a group may have no rows.
// No group may write what another reads or writes. After a wrong argument in any group, nothing has
// been written.
KILN_API absl::Status MatMulGroups(absl::Span<const MatMulGroup> groups,
                                   const Resources& resources = {});

// The least Resources::scratch for that call or, with `shares`, for any one of its shares. The
// data of the views may be null.
KILN_API absl::StatusOr<int64_t> MatMulGroupsScratchBytes(absl::Span<const MatMulGroup> groups,
                                                          int shares = 0);

}  // namespace kiln

#endif  // KILN_OPS_MATMUL_GROUPED_MATMUL_H_
