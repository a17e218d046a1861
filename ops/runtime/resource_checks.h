#ifndef KILN_OPS_RUNTIME_RESOURCE_CHECKS_H_
#define KILN_OPS_RUNTIME_RESOURCE_CHECKS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kiln/ops/runtime/resources.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// Checks of a call's Resources and memory. `call` starts the message.
absl::Status CheckShare(const char* call, int share, int shares);
absl::Status CheckScratch(const char* call, const Resources& resources, int64_t needed);
// Whether `bytes` of packed data may be written to `memory` while the valid `sources` are read.
absl::Status CheckPackingMemory(const char* call, absl::Span<const std::byte> memory, int64_t bytes,
                                int alignment, absl::Span<const TensorView> sources);

}  // namespace kiln

#endif  // KILN_OPS_RUNTIME_RESOURCE_CHECKS_H_
