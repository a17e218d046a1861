#ifndef KILN_JIT_EXECUTABLE_MEMORY_H_
#define KILN_JIT_EXECUTABLE_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace kiln {

// Owns the pages of one piece of generated code. The pages are private, shared with no other code
// and never written once published, from which three rules follow:
//  - no page is ever writable and executable at once;
//  - published code keeps its execute permission until its owner is destroyed;
//  - after fork, neither process can overwrite code that the other runs.
class ExecutableMemory {
 public:
  ExecutableMemory() = default;  // Holds nothing, as does one that was moved from.

  // Copies position-independent `code` to the start of fresh pages, ready to be called from any
  // thread. Works under PR_SET_MDWE too. Fails with kResourceExhausted when out of memory or file
  // descriptors, and with kPermissionDenied where the system allows no generated code.
  static absl::StatusOr<ExecutableMemory> Publish(absl::Span<const uint8_t> code);

  const void* data() const { return pages_.get(); }
  // In bytes: a whole number of pages.
  int64_t size() const { return pages_ ? static_cast<int64_t>(pages_.get_deleter().bytes) : 0; }
  // Whether the system refused to make written pages executable, so that these map a memory file.
  bool from_file() const { return from_file_; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* pages) const;
  };

  ExecutableMemory(void* pages, size_t bytes, bool from_file)
      : pages_(pages, Unmap{bytes}), from_file_(from_file) {}

  std::unique_ptr<void, Unmap> pages_{nullptr, Unmap{0}};
  bool from_file_ = false;
};

}  // namespace kiln

#endif  // KILN_JIT_EXECUTABLE_MEMORY_H_
