#ifndef KILN_OPS_GEMM_SCHEDULER_H_
#define KILN_OPS_GEMM_SCHEDULER_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/ops/gemm/description.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/gemm/recorded_call.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/resources.h"

namespace kiln {

// Runs a finished call on the engine's threads, or the caller's share of it. `small` is the same
// call as its caller gave it, if it may be recorded.
absl::Status RunGemm(Engine& engine, GemmCall& call, const Resources& resources = {},
                     const SmallCall* small = nullptr);

// These two touch no operand.

// The scratch that RunGemm needs with this many shares.
absl::StatusOr<int64_t> GemmScratchBytes(Engine& engine, const GemmCall& call, int shares);
// What RunGemm would do.
absl::StatusOr<Description> DescribeGemm(Engine& engine, GemmCall& call, bool with_listing);

}  // namespace kiln

#endif  // KILN_OPS_GEMM_SCHEDULER_H_
