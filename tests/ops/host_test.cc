// Hosts that restrict Kiln or leave it in an awkward state. Each test sets up the real condition.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <atomic>
#include <cfenv>
#include <cstddef>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <thread>

#include "kiln/ops/seeded_problem.h"
#include "kiln/tests/ops/fixtures.h"
#include "kiln/tests/support/child_process.h"

namespace kiln {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// Products and convolutions of every kind, which must have the reference's bits. The larger ones
// are shared among threads.
void ExpectSeededProblemsPass(const Context& context, uint64_t seed = 1, int rounds = 6) {
  std::vector<std::vector<std::byte>> memory;
  SeededValues random(seed, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); });
  for (int round = 0; round < rounds; ++round) {
    using enum ProductKind;
    for (const ProductKind kind : {kF32, kDepthwiseF32, kInt8, kNarrowBlocks, kByteBlocks}) {
      const SeededProblem problem = {kind, round % 3 == 2 ? 10000000 : 20000};
      ASSERT_THAT(problem.Run(random, context).status, IsOk());
      memory.clear();
    }
  }
}

std::string FileText(const char* path) {
  std::string text;
  std::getline(std::ifstream(path), text, '\0');
  return text;
}

// From now on, mmap and mprotect fail in this thread and its new ones if they ask for all of
// `protection`.
bool RefuseMappings(uint32_t protection) {
  sock_filter program[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mmap, 1, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mprotect, 0, 4),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_STMT(BPF_ALU | BPF_AND | BPF_K, protection),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, protection, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EACCES),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog filter = {std::size(program), program};
  return prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

class CodePolicyNativeTest : public testing::Test {
 protected:
  void SetUp() override {
    if (Context::Default().info().isa == Isa::kPortable) GTEST_SKIP() << "no JIT on this CPU";
    if (!PassesInChild([] { _exit(RefuseMappings(PROT_EXEC) ? 0 : 1); }))
      GTEST_SKIP() << "this kernel lacks seccomp filters";
  }

  static void ExpectGeneratedCodeRuns() {
    const Context context({.threads = 3});
    ExpectSeededProblemsPass(context);
    EXPECT_GT(context.cache_stats().misses, 0);
    EXPECT_EQ(context.cache_stats().failures, 0);
    EXPECT_THAT(FileText("/proc/self/maps"), Not(HasSubstr(" rwx")));
  }
};

TEST_F(CodePolicyNativeTest, NeverAsksForAWritableAndExecutablePage) {
  EXPECT_TRUE(PassesInChild([] {
    ASSERT_TRUE(RefuseMappings(PROT_WRITE | PROT_EXEC));
    ExpectGeneratedCodeRuns();
  }));
}

TEST_F(CodePolicyNativeTest, GeneratesCodeUnderMemoryDenyWriteExecute) {
  constexpr int kSetMdwe = 65;  // PR_SET_MDWE, from Linux 6.3.
  constexpr int kGetMdwe = 66;
  if (prctl(kGetMdwe, 0L, 0L, 0L, 0L) < 0) GTEST_SKIP() << "this kernel lacks PR_SET_MDWE";
  EXPECT_TRUE(PassesInChild([] {
    ASSERT_EQ(prctl(kSetMdwe, 1L, 0L, 0L, 0L), 0);
    ExpectGeneratedCodeRuns();
  }));
}

TEST_F(CodePolicyNativeTest, PortableKernelsServeWhereNoCodeMayBeMapped) {
  EXPECT_TRUE(PassesInChild([] {
    const Context earlier({.threads = 3});
    ASSERT_TRUE(RefuseMappings(PROT_EXEC));
    ExpectSeededProblemsPass(earlier);
    EXPECT_GT(earlier.cache_stats().failures, 0);

    const Context later({.threads = 3});
    EXPECT_EQ(later.info().isa, Isa::kPortable);
    EXPECT_THAT(later.info().isa_reason, HasSubstr("cannot make generated code executable"));
    ExpectSeededProblemsPass(later);
  }));
}

// For every thread that is created from now on, Kiln's workers included.
void SetStackBytes(size_t bytes) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  ASSERT_EQ(pthread_attr_setstacksize(&attributes, bytes), 0);
  ASSERT_EQ(pthread_setattr_default_np(&attributes), 0);
}

class SmallStackNativeTest : public IsaTest {};
KILN_ON_EACH_ISA(SmallStackNativeTest);

TEST_P(SmallStackNativeTest, RunsOnStacksOf128KiB) {
  EXPECT_TRUE(PassesInChild([&] {
    SetStackBytes(128 << 10);
    std::thread([&] { ExpectSeededProblemsPass(context_); }).join();
  }));
}

class HostNativeTest : public TensorsTest {
 protected:
  const Context context_{{.threads = 2}};
};

TEST_F(HostNativeTest, RunsWhereNoThreadCanBeCreated) {
  EXPECT_TRUE(PassesInChild([&] {
    SetStackBytes(size_t{1} << 60);
    const MutableView ones = Make(DType::kF32, {300, 300}, {1});
    const MutableView c = Make(DType::kF32, {300, 300});
    ASSERT_THAT(MatMul(context_, ones, ones, c), IsOk());
    EXPECT_TRUE(Holds(c, {300}));
    EXPECT_THAT(FileText("/proc/self/status"), HasSubstr("Threads:\t1\n"));
  }));
}

TEST_F(HostNativeTest, ForksWhileOtherThreadsMultiplyAndCompile) {
  std::atomic<uint64_t> next_seed = 100;
  const auto multiply = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) ExpectSeededProblemsPass(context_, next_seed++, /*rounds=*/2);
  };
  const std::jthread others[] = {std::jthread(multiply), std::jthread(multiply)};
  for (int i = 0; i < 4; ++i) {
    // The child wants the very kernels that the parent's threads were generating.
    EXPECT_TRUE(PassesInChild([&] {
      for (const uint64_t seed : {next_seed - 2, next_seed - 1})
        ExpectSeededProblemsPass(context_, seed, /*rounds=*/2);
    }));
  }
}

TEST_F(HostNativeTest, ExitsWithItsWorkersAlive) {
  EXPECT_TRUE(PassesInChild([&] {
    const MutableView a = Random(DType::kF32, {300, 300});
    ASSERT_THAT(MatMul(context_, a, a, Make(DType::kF32, {300, 300})), IsOk());
    ASSERT_THAT(FileText("/proc/self/status"), HasSubstr("Threads:\t2\n"));
    std::exit(0);
  }));
}

// Starts a thread for each task, which runs `around(task)`.
class WrappingExecutor final : public Executor {
 public:
  using Around = std::function<void(absl::FunctionRef<void()>)>;
  explicit WrappingExecutor(Around around) : around_(std::move(around)) {}

  int concurrency() const override { return 3; }
  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override {
    std::vector<std::jthread> threads;
    threads.reserve(count);
    for (int i = 0; i < count; ++i) threads.emplace_back([=, this] { around_([&] { task(i); }); });
    if (std::exchange(throws_next, false)) throw std::runtime_error("from the executor");
  }

  bool throws_next = false;

 private:
  Around around_;
};

TEST_F(HostNativeTest, AWorkersRoundingModeChangesNothingAndIsKept) {
  std::atomic<int> tasks = 0;
  WrappingExecutor executor([&](absl::FunctionRef<void()> task) {
    const int mode = std::array{FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}[tasks++ % 3];
    std::fesetround(mode);
    std::feclearexcept(FE_ALL_EXCEPT);
    task();
    EXPECT_EQ(std::fegetround(), mode);
    EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), 0);
  });
  const MutableView a = Random(DType::kF32, {300, 300});
  const MutableView expected = Make(DType::kF32, {300, 300});
  const MutableView c = Make(DType::kF32, {300, 300});
  const MatMulOptions options = {.epilogue = Epilogue().Gelu()};
  ASSERT_THAT(MatMul(context_, a, a, expected, options), IsOk());
  ASSERT_THAT(MatMul(Context({.executor = &executor}), a, a, c, options), IsOk());
  EXPECT_TRUE(Holds(c, Elements(expected)));
  EXPECT_GE(tasks, 3);
}

TEST_F(HostNativeTest, AnExecutorsExceptionReachesTheCallerAndHarmsNoLaterCall) {
  WrappingExecutor executor([](absl::FunctionRef<void()> task) { task(); });
  const Context context({.executor = &executor});
  const MutableView ones = Make(DType::kF32, {300, 300}, {1});
  executor.throws_next = true;
  EXPECT_THROW(MatMul(context, ones, ones, Make(DType::kF32, {300, 300})).IgnoreError(),
               std::runtime_error);
  const MutableView c = Make(DType::kF32, {300, 300});
  ASSERT_THAT(MatMul(context, ones, ones, c), IsOk());
  EXPECT_TRUE(Holds(c, {300}));
}

}  // namespace
}  // namespace kiln
