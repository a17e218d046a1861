#ifndef KILN_TESTS_SUPPORT_GUARDED_BUFFER_H_
#define KILN_TESTS_SUPPORT_GUARDED_BUFFER_H_

#include <cstddef>
#include <cstdint>

namespace kiln {

// Memory that touches an inaccessible page at one end. Sanitizers cannot see into generated code,
// but a stray access there faults.
class GuardedBuffer {
 public:
  enum class Guard : uint8_t { kBefore, kAfter };

  explicit GuardedBuffer(int64_t bytes, Guard guard = Guard::kAfter);
  GuardedBuffer(const GuardedBuffer&) = delete;
  GuardedBuffer& operator=(const GuardedBuffer&) = delete;
  ~GuardedBuffer();

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

 private:
  std::byte* mapping_;
  int64_t mapping_bytes_;
  std::byte* data_;
  int64_t size_;
};

}  // namespace kiln

#endif  // KILN_TESTS_SUPPORT_GUARDED_BUFFER_H_
