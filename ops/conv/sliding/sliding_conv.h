#ifndef KILN_OPS_CONV_SLIDING_SLIDING_CONV_H_
#define KILN_OPS_CONV_SLIDING_SLIDING_CONV_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/ops/conv/sliding/sliding_call.h"
#include "kiln/ops/gemm/description.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/resources.h"

namespace kiln {

// These are as RunGemm, GemmScratchBytes and DescribeGemm.
absl::Status RunSliding(Engine& engine, const SlidingCall& call, const Resources& resources);
absl::StatusOr<int64_t> SlidingScratchBytes(Engine& engine, const SlidingCall& call, int shares);
absl::StatusOr<Description> DescribeSliding(Engine& engine, const SlidingCall& call);

}  // namespace kiln

#endif  // KILN_OPS_CONV_SLIDING_SLIDING_CONV_H_
