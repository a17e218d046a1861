#ifndef KILN_CORE_PLATFORM_PROCESS_H_
#define KILN_CORE_PLATFORM_PROCESS_H_

#include <cstdint>

namespace kiln {

// Positive, and different in a forked child.
int32_t ProcessId();

// From now on each fork calls `before`, and then `in_parent` and `in_child` in the two processes.
// Any may be null. False if memory ran out.
bool CallAroundForks(void (*before)(), void (*in_parent)(), void (*in_child)());

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_PROCESS_H_
