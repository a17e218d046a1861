#ifndef KILN_CORE_PLATFORM_CODE_EXECUTABLE_MEMORY_H_
#define KILN_CORE_PLATFORM_CODE_EXECUTABLE_MEMORY_H_

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/platform/fork_safe_lock.h"

namespace kiln {

// Holds many pieces of generated code, end to end, until it is destroyed. Neither the memory nor
// the number of mappings that they take depends much on the size of a page.
//
// An executable page is never written. To add to one, Publish makes a private copy with the new
// code at its end, makes the copy executable, and moves it over the original with one mremap. A
// thread that is running the older code finds the same bytes at the same addresses. So:
//  - no page is ever writable and executable at once;
//  - published code keeps its execute permission until its owner is destroyed;
//  - after fork, neither process can overwrite code that the other runs;
//  - no descriptor stays open between calls, for a host to close or reuse.
class ExecutableMemory {
 public:
  // Each piece starts on a cache line, and takes a whole number of them.
  static constexpr int64_t kAlignment = 64;

  ExecutableMemory() = default;
  ExecutableMemory(const ExecutableMemory&) = delete;
  ExecutableMemory& operator=(const ExecutableMemory&) = delete;
  ~ExecutableMemory();

  // Copies position-independent `code`, and returns where any thread can call it. Threads take
  // turns. Works under PR_SET_MDWE too. Fails with kResourceExhausted when out of memory or file
  // descriptors, and with kPermissionDenied where the system allows no generated code.
  absl::StatusOr<const void*> Publish(absl::Span<const uint8_t> code);

  // Whether the system refused to make written pages executable, so that these map memory files.
  bool from_file() const { return from_file_; }

 private:
  struct Region;

  absl::Status AddRegion(int64_t least_bytes);
  // Replaces the region's pages from `begin` on by a copy that has `code` appended.
  absl::Status Remap(const Region& region, int64_t begin, absl::Span<const uint8_t> code);

  ForkSafeLock publishing_;
  std::atomic<Region*> newest_ = nullptr;
  std::atomic<bool> from_file_ = false;
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_CODE_EXECUTABLE_MEMORY_H_
