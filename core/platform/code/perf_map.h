#ifndef KILN_CORE_PLATFORM_CODE_PERF_MAP_H_
#define KILN_CORE_PLATFORM_CODE_PERF_MAP_H_

#include <cstddef>

#include "absl/strings/string_view.h"

namespace kiln {

// Adds a line to /tmp/perf-PID.map, where perf looks for the names of generated code. If that
// fails, the code only stays nameless.
void AddToPerfMap(const void* code, size_t bytes, absl::string_view name);

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_CODE_PERF_MAP_H_
