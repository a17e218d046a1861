#include "kiln/tests/support/guarded_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

#include "kiln/core/base/arithmetic.h"

namespace kiln {

GuardedBuffer::GuardedBuffer(int64_t bytes, Guard guard) : size_(bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t usable = RoundUp(bytes, page);
  mapping_bytes_ = usable + 2 * page;
  void* mapping =
      mmap(nullptr, mapping_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<std::byte*>(mapping);
  // qemu refuses an empty range.
  if (usable > 0 && mprotect(mapping_ + page, usable, PROT_READ | PROT_WRITE) != 0) {
    throw std::bad_alloc();
  }
  data_ = mapping_ + page + (guard == Guard::kAfter ? usable - bytes : 0);
}

GuardedBuffer::~GuardedBuffer() { munmap(mapping_, mapping_bytes_); }

}  // namespace kiln
