#include "kiln/tests/support/counted_allocations.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace kiln {
namespace {

// Any stronger order would synchronise the threads that allocate, and hide races from TSan.
int64_t AddRelaxed(std::atomic<int64_t>& counter, int64_t amount) {
  return counter.fetch_add(amount, std::memory_order_relaxed) + amount;
}

void* CountedAllocate(size_t bytes, size_t alignment) {
  bytes = std::max<size_t>(bytes, 1);
  void* memory = nullptr;
  if (AddRelaxed(allocations_left, -1) < 0 ||
      posix_memalign(&memory, std::max(alignment, alignof(std::max_align_t)), bytes) != 0)
    throw std::bad_alloc();
  AddRelaxed(live_allocations, 1);
  AddRelaxed(allocated_bytes, static_cast<int64_t>(bytes));
  bytes_allocated_by_this_thread += static_cast<int64_t>(bytes);
  return memory;
}

}  // namespace
}  // namespace kiln

// The array and nothrow forms call these. Once inlined, free would seem mismatched to the compiler.
void* operator new(size_t bytes) { return kiln::CountedAllocate(bytes, 1); }
void* operator new(size_t bytes, std::align_val_t alignment) {
  return kiln::CountedAllocate(bytes, static_cast<size_t>(alignment));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept {
  if (memory != nullptr) kiln::AddRelaxed(kiln::live_allocations, -1);
  std::free(memory);
}
void operator delete(void* memory, size_t) noexcept { operator delete(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { operator delete(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { operator delete(memory); }
