#ifndef KILN_CORE_BASE_OUT_OF_MEMORY_H_
#define KILN_CORE_BASE_OUT_OF_MEMORY_H_

#include <new>

#include "absl/status/status.h"

namespace kiln {

// What a public call returns when it catches std::bad_alloc. Even a message may be too much to ask.
inline absl::Status OutOfMemoryError() try {
  return absl::ResourceExhaustedError("Out of memory.");
} catch (const std::bad_alloc&) {
  return {absl::StatusCode::kResourceExhausted, ""};
}

}  // namespace kiln

#endif  // KILN_CORE_BASE_OUT_OF_MEMORY_H_
