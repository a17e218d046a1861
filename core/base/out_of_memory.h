#ifndef KILN_CORE_BASE_OUT_OF_MEMORY_H_
#define KILN_CORE_BASE_OUT_OF_MEMORY_H_

#include <new>

#include "absl/status/status.h"

namespace kiln {

// What a public call returns when it catches std::bad_alloc. It has no message if there is no
// memory for one.
inline absl::Status OutOfMemoryError() try {
  return absl::ResourceExhaustedError("Out of memory.");
} catch (const std::bad_alloc&) {
  return {absl::StatusCode::kResourceExhausted, ""};
}

}  // namespace kiln

#endif  // KILN_CORE_BASE_OUT_OF_MEMORY_H_
