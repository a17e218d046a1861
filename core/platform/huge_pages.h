#ifndef KILN_CORE_PLATFORM_HUGE_PAGES_H_
#define KILN_CORE_PLATFORM_HUGE_PAGES_H_

#include <cstddef>
#include <cstdint>
#include <memory>

namespace kiln {

inline constexpr int64_t kHugePageBytes = int64_t{2} << 20;

// Asks for huge pages behind the memory, which must be aligned to one. A refusal is harmless.
void AdviseHugePages(std::byte* data, int64_t bytes);

// The sizes that are worth putting on shared huge pages. Smaller ones gain too little to repay
// clearing one, and larger ones nearly fill their own.
constexpr bool SuitsSharedHugePages(int64_t bytes) {
  return bytes >= kHugePageBytes / 16 && bytes <= 8 * kHugePageBytes;
}

// Memory of such a size, which nothing has touched. It starts at a page, and lies just after the
// last that was asked for, on huge pages that they share. Each gives its own part back to the
// system when it is freed. Null if the system refuses.
std::shared_ptr<std::byte> AllocateOnSharedHugePages(int64_t bytes);

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_HUGE_PAGES_H_
