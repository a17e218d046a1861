#ifndef KILN_OPS_RUNTIME_RESOURCES_H_
#define KILN_OPS_RUNTIME_RESOURCES_H_

#include <cstddef>

#include "absl/types/span.h"

namespace kiln {

// The caller's own threads and memory, for one call. No choice here changes a result.
struct Resources {
  // For hosts whose threads are already running. With `shares` above zero, the call does only its
  // share of the output, on the calling thread, and the context's threads stay idle. The output is
  // complete once the same call has been made for each `share` from 0 to shares - 1: at once or in
  // any order, since none waits for another.
  int share = 0;
  int shares = 0;

  // Working memory, of any alignment and contents, which nothing else may use during the call. Each
  // share needs its own. If it is null, Kiln uses a buffer that it keeps for the calling thread.
  absl::Span<std::byte> scratch = {};
};

}  // namespace kiln

#endif  // KILN_OPS_RUNTIME_RESOURCES_H_
