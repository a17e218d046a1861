// A model's small matrices are each read once for a token. On ordinary pages, the processor would
// walk the page tables for every 4 KiB of them, which takes about as long as reading those does.

#include "kiln/core/platform/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/platform/fork_safe_lock.h"

namespace kiln {
namespace {

constexpr int64_t kSlabBytes = 16 * kHugePageBytes;

// What is left of the last slab. It is mapped, and belongs to no allocation.
struct SlabRest {
  bool Renew() {
    if (const int64_t left = std::exchange(bytes, 0); left > 0) munmap(data, left);
    void* const mapped = mmap(nullptr, kSlabBytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return false;
    const int64_t before = -reinterpret_cast<intptr_t>(mapped) & (kHugePageBytes - 1);
    data = static_cast<std::byte*>(mapped) + before;
    if (before > 0) munmap(mapped, before);
    munmap(data + kSlabBytes, kHugePageBytes - before);
    AdviseHugePages(data, kSlabBytes);
    bytes = kSlabBytes;
    return true;
  }

  ForkSafeLock lock;
  std::byte* data = nullptr;
  int64_t bytes = 0;
};

}  // namespace

void AdviseHugePages(std::byte* data, int64_t bytes) {
  madvise(data, bytes - bytes % kHugePageBytes, MADV_HUGEPAGE);
}

std::shared_ptr<std::byte> AllocateOnSharedHugePages(int64_t bytes) {
  static constinit SlabRest rest;
  bytes = RoundUp(bytes, getpagesize());
  const std::lock_guard lock(rest.lock);
  if (rest.bytes < bytes && !rest.Renew()) return nullptr;
  // A child that is forked between these two steps finds less left, never more.
  rest.bytes -= bytes;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return {std::exchange(rest.data, rest.data + bytes),
          [bytes](std::byte* data) { munmap(data, bytes); }};
}

}  // namespace kiln
