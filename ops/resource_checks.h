#ifndef KILN_OPS_RESOURCE_CHECKS_H_
#define KILN_OPS_RESOURCE_CHECKS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kiln/ops/resources.h"

namespace kiln {

// `call` starts the message.
absl::Status CheckShare(const char* call, int share, int shares);
absl::Status CheckScratch(const char* call, const Resources& resources, int64_t needed);

}  // namespace kiln

#endif  // KILN_OPS_RESOURCE_CHECKS_H_
