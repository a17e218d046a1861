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

// Plans a finished product, or recalls its plan, and shares its blocks among the engine's threads.
// If it can, it notes what it does in `replay`. It may throw std::bad_alloc.
absl::Status RunProduct(Engine& engine, Product& product, const Resources& resources = {},
                        Replay* replay = nullptr);

// The scratch that RunProduct needs with this many shares. It touches no operand.
absl::StatusOr<int64_t> ProductScratchBytes(Engine& engine, const Product& product, int shares);

// What RunProduct would do. It touches no operand.
absl::StatusOr<Description> DescribeProduct(Engine& engine, Product& product, bool with_listing);

}  // namespace kiln

#endif  // KILN_OPS_GEMM_SCHEDULER_H_
