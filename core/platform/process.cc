#include "kiln/core/platform/process.h"

#include <pthread.h>
#include <unistd.h>

namespace kiln {

int32_t ProcessId() { return getpid(); }

bool CallAroundForks(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  return pthread_atfork(before, in_parent, in_child) == 0;
}

}  // namespace kiln
