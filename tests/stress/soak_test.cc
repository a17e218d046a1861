#include <malloc.h>

#include <barrier>
#include <cstdio>
#include <cstdlib>

#include "kiln/jit/runtime/kernel_cache.h"
#include "kiln/tests/stress/callers.h"
#include "kiln/tests/support/resident_bytes.h"

namespace kiln {
namespace {

TEST(SoakTest, CodeAndMemoryLevelOffAndWarmCallsAllocateNothing) {
  // The short form has a small budget, so that it too spends most of its time beyond it.
  const char* wanted = std::getenv("KILN_SOAK_PROBLEMS");
  const int64_t problems = wanted != nullptr ? std::atoll(wanted) : 20000;
  const int64_t budget = wanted != nullptr ? ContextOptions().code_budget_bytes : 1 << 20;
  mallopt(M_MMAP_THRESHOLD, 128 << 10);  // Or the test's own freed operands would stay resident.
  const Context context({.threads = 3, .code_budget_bytes = budget});
  constexpr int kCallers = 4;
  constexpr int kStages = 4;
  std::array<int64_t, kStages> code{};
  std::array<int64_t, kStages> resident{};
  int stage = 0;
  // The callers last throughout, since what they keep between calls would go with them.
  std::barrier end_of_stage(kCallers, [&]() noexcept {
    code[stage] = context.cache_stats().code_bytes;
    resident[stage] = ResidentBytes();
    std::printf("stage %d: %ld KiB of code, %ld KiB resident\n", stage, code[stage] >> 10,
                resident[stage] >> 10);
    ++stage;
  });
  OnThreads(kCallers, [&](int caller) {
    const int64_t count = problems / kCallers / kStages;
    while (stage < kStages) {
      const int seed = 2 * (stage * kCallers + caller);
      RunRandomProblems(context, seed, count / 200, /*max_work=*/2000000);
      RunRandomProblems(context, seed + 1, count - count / 200, /*max_work=*/10000);
      end_of_stage.arrive_and_wait();
    }
  });
  EXPECT_EQ(context.cache_stats().failures, 0);
  // With reserve left, no tile has had to run on portable code.
  EXPECT_LT(code[3], budget + KernelCache::kReserveBytes);
  EXPECT_LE(code[3] - code[2], code[0] / 2);
  EXPECT_LE(resident[3] - resident[1], code[3] - code[1] + (8 << 20));
}

}  // namespace
}  // namespace kiln
