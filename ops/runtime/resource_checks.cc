#include "kiln/ops/runtime/resource_checks.h"

#include <algorithm>

#include "kiln/core/base/string_printf.h"
#include "kiln/core/tensor/overlap.h"
#include "kiln/ops/runtime/engine.h"

namespace kiln {

absl::Status CheckShare(const char* call, int share, int shares) {
  if (share >= 0 && shares >= 0 && share < std::max(shares, 1) && shares <= kMaxThreads)
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      StringPrintf("%s: there is no share %d of %d. Shares count from 0, and there can be %d.",
                   call, share, shares, kMaxThreads));
}

absl::Status CheckScratch(const char* call, const Resources& resources, int64_t needed) {
  if (std::ssize(resources.scratch) >= needed) return absl::OkStatus();
  return absl::InvalidArgumentError(
      StringPrintf("%s: the scratch has %d bytes, but this call needs %d. Ask for the size of "
                   "each shape: fewer rows can need more.",
                   call, resources.scratch.size(), needed));
}

absl::Status CheckPackingMemory(const char* call, absl::Span<const std::byte> memory, int64_t bytes,
                                int alignment, absl::Span<const TensorView> sources) {
  if (std::ssize(memory) < bytes || (memory.data() == nullptr && bytes > 0) ||
      reinterpret_cast<uintptr_t>(memory.data()) % alignment != 0) {
    return absl::InvalidArgumentError(
        StringPrintf("%s: the result needs %d bytes aligned to %d, but got %d bytes at %p.", call,
                     bytes, alignment, memory.size(), memory.data()));
  }
  for (const TensorView& source : sources) {
    if (FindOverlap(memory.data(), {DType::kU8, 1, {}, {bytes}, {1}}, source.data(),
                    source.layout()) != Overlap::kNo) {
      return absl::InvalidArgumentError(StringPrintf(
          "%s: the result's memory overlaps the source. Pack into separate memory.", call));
    }
  }
  return absl::OkStatus();
}

}  // namespace kiln
