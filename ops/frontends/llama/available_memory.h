#ifndef KILN_OPS_FRONTENDS_LLAMA_AVAILABLE_MEMORY_H_
#define KILN_OPS_FRONTENDS_LLAMA_AVAILABLE_MEMORY_H_

#include <cstdint>
#include <string>

namespace kiln::llama {

// How much more memory the process can take without swapping or being killed, under the limits of
// the machine and of every cgroup above it. Cached files count as free, since they give way. `root`
// goes before /proc and /sys, for tests.
int64_t AvailableMemoryBytes(const std::string& root = "");

}  // namespace kiln::llama

#endif  // KILN_OPS_FRONTENDS_LLAMA_AVAILABLE_MEMORY_H_
