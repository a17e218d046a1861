#include "kiln/core/platform/huge_pages.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

namespace kiln {
namespace {

bool IsMapped(std::byte* page) { return msync(page, getpagesize(), MS_ASYNC) == 0; }

TEST(HugePagesNativeTest, NeighboursKeepTheirBytesAndAFreedOneGoesBackToTheSystem) {
  constexpr int64_t kBytes = 3 * kHugePageBytes / 4 + 1;
  static_assert(SuitsSharedHugePages(kBytes));
  std::vector<std::shared_ptr<std::byte>> parts(30);  // More than a slab holds.
  int adjacent = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i] = AllocateOnSharedHugePages(kBytes);
    ASSERT_NE(parts[i], nullptr);
    std::fill_n(parts[i].get(), kBytes, static_cast<std::byte>(i));
    const auto gap = [&] { return parts[i].get() - parts[i - 1].get() - kBytes; };
    adjacent += i > 0 && gap() >= 0 && gap() < getpagesize() ? 1 : 0;
  }
  EXPECT_GE(adjacent, 27);
  for (size_t i = 0; i < parts.size(); i += 2) {
    std::byte* const freed = parts[i].get();
    parts[i].reset();
    EXPECT_FALSE(IsMapped(freed));
    const std::byte* const kept = parts[i + 1].get();
    EXPECT_EQ(std::count(kept, kept + kBytes, static_cast<std::byte>(i + 1)), kBytes);
  }
}

}  // namespace
}  // namespace kiln
