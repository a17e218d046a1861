// Hosts that cannot be set up for real here. This program replaces parts of the C library, which a
// sanitizer would not survive, so it stands apart from the other tests.

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <vector>

#include "kiln/bench/check/seeded_problem.h"
#include "kiln/kiln.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/restrictions.h"
#include "kiln/tests/support/status_matchers.h"

namespace {

int64_t mocked_page_bytes = 0;
int64_t mallocs_before_failure = -1;  // Only that one fails.
int remaps_per_failure = 0;
enum class MemoryFiles : uint8_t { kAny, kOnlySealed, kBeforeSeals };
MemoryFiles memory_files = MemoryFiles::kAny;

}  // namespace

// NOLINTBEGIN: the C library chose these names and types.
extern "C" {

void* __libc_malloc(size_t bytes);

void* malloc(size_t bytes) noexcept {
  if (mallocs_before_failure < 0 || mallocs_before_failure-- > 0) return __libc_malloc(bytes);
  errno = ENOMEM;
  return nullptr;
}

long sysconf(int name) noexcept {
  return name == _SC_PAGESIZE && mocked_page_bytes != 0 ? mocked_page_bytes : __sysconf(name);
}

int memfd_create(const char* name, unsigned flags) noexcept {
  constexpr unsigned kNoExecSeal = 8;
  const bool sealed = (flags & kNoExecSeal) != 0;
  if (memory_files != (sealed ? MemoryFiles::kBeforeSeals : MemoryFiles::kOnlySealed))
    return static_cast<int>(syscall(SYS_memfd_create, name, flags));
  errno = sealed ? EINVAL : EACCES;
  return -1;
}

void* mremap(void* from, size_t bytes, size_t new_bytes, int flags, ...) noexcept {
  static int calls = 0;
  va_list arguments;
  va_start(arguments, flags);
  void* const to = (flags & MREMAP_FIXED) != 0 ? va_arg(arguments, void*) : nullptr;
  va_end(arguments);
  if (remaps_per_failure == 0 || ++calls % remaps_per_failure != 0)
    return reinterpret_cast<void*>(syscall(SYS_mremap, from, bytes, new_bytes, flags, to));
  errno = ENOMEM;
  return MAP_FAILED;
}
}
// NOLINTEND

namespace kiln {
namespace {

class MockedHostTest : public testing::Test {
 protected:
  void SetUp() override {
    if (Context::Default().info().isa == Isa::kPortable) GTEST_SKIP() << "NO JIT ON THIS CPU";
  }
};

// Runs problems of every kind, which must have the reference's bits. Returns the context's kernels.
int64_t KernelsAfterProblems(const Context& context, int rounds, int64_t max_work = 20000) {
  std::vector<std::vector<std::byte>> memory;
  for (int round = 0; round < rounds; ++round) {
    using enum ProductKind;
    SeededValues random(round, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); });
    for (const ProductKind kind : {kF32, kInt8, kNarrowBlocks, kByteBlocks})
      EXPECT_THAT((SeededProblem{kind, max_work}.Run(random, context).status), IsOk());
    memory.clear();
  }
  EXPECT_EQ(context.cache_stats().failures, 0);
  return context.cache_stats().kernels;
}

TEST_F(MockedHostTest, ABudgetHoldsAsManyKernelsWithPagesOf64KiB) {
  const ContextOptions options = {.threads = 1, .code_budget_bytes = 256 << 10};
  const Context usual(options);
  const int64_t kernels = KernelsAfterProblems(usual, 40);
  ASSERT_GE(usual.cache_stats().code_bytes, options.code_budget_bytes);
  mocked_page_bytes = 64 << 10;
  const Context large(options);
  EXPECT_EQ(KernelsAfterProblems(large, 40), kernels);
  EXPECT_EQ(large.cache_stats().code_bytes, usual.cache_stats().code_bytes);
  mocked_page_bytes = 0;
}

TEST_F(MockedHostTest, GeneratesCodeWhetherMemoryFilesMustBeSealedOrCannotBe) {
  if (!PassesInChild([] { _exit(DenyWriteExecute() ? 0 : 1); }))
    GTEST_SKIP() << "THIS KERNEL LACKS PR_SET_MDWE";
  for (const MemoryFiles allowed : {MemoryFiles::kOnlySealed, MemoryFiles::kBeforeSeals}) {
    EXPECT_TRUE(PassesInChild([&] {
      ASSERT_TRUE(DenyWriteExecute());
      memory_files = allowed;
      EXPECT_GT(KernelsAfterProblems(Context({.threads = 1}), 3), 0);
    }));
  }
}

// Within a call, some kernels and decoders are then generated and others are not.
TEST_F(MockedHostTest, EveryKernelComesBackAfterMappingsHaveFailed) {
  constexpr int kRounds = 12;  // So that the thread still remembers every problem's program.
  for (const int64_t max_work : {20000, 2000000}) {
    const int64_t kernels = KernelsAfterProblems(Context({.threads = 1}), kRounds, max_work);
    for (const int period : {1, 2, 3}) {
      const Context context({.threads = 1});
      remaps_per_failure = period;
      EXPECT_LT(KernelsAfterProblems(context, kRounds, max_work), kernels);
      remaps_per_failure = 0;
      const int64_t recovered = KernelsAfterProblems(context, kRounds, max_work);
      // A packer of whole blocks may have been generated to stand in for another.
      EXPECT_TRUE(period == 1 ? recovered == kernels : recovered >= kernels)
          << recovered << " of " << kernels << " with period " << period;
    }
  }
}

// Unlike operator new, malloc also serves the assembler.
TEST_F(MockedHostTest, EveryKernelComesBackAfterAnyMallocHasFailed) {
  constexpr int64_t kSize = 20;
  const std::vector<float> ones(kSize * kSize, 1);
  const TensorView a = View(ones.data(), kSize, kSize);
  const auto multiply = [&](const Context& context, int64_t mallocs, bool* failed = nullptr) {
    std::vector<float> c(ones.size());
    mallocs_before_failure = mallocs;
    const absl::Status status = MatMul(context, a, a.Transposed(), View(c.data(), kSize, kSize));
    const bool one_failed = std::exchange(mallocs_before_failure, -1) < 0;
    if (failed != nullptr) *failed = one_failed;
    EXPECT_THAT(status, IsOk());
    EXPECT_THAT(c, testing::Each(kSize));
    return context.cache_stats().kernels;
  };
  const int64_t kernels = multiply(Context({.threads = 1}), -1);
  int delays = 0;
  bool failed = true;
  for (int64_t mallocs = 0; failed; ++mallocs) {
    const Context context({.threads = 1});
    delays += multiply(context, mallocs, &failed) < kernels ? 1 : 0;
    EXPECT_GE(multiply(context, -1), kernels) << "after " << mallocs << " mallocs";
    EXPECT_EQ(context.cache_stats().failures, 0) << "after " << mallocs << " mallocs";
  }
  EXPECT_GT(delays, 0);
}

}  // namespace
}  // namespace kiln
