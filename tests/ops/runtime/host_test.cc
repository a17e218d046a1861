// Hosts that restrict Kiln or leave it in an awkward state. Each test sets up the real condition.

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cfenv>
#include <cstddef>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <thread>

#include "kiln/bench/check/seeded_problem.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/ops/runtime/thread_pool.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/restrictions.h"

namespace kiln {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// Products and convolutions of every kind, which must have the reference's bits. The larger ones
// are shared among threads.
void ExpectSeededProblemsPass(const Context& context, uint64_t seed = 1, int rounds = 6,
                              SeededProblem problem = {}) {
  std::vector<std::vector<std::byte>> memory;
  SeededValues random(seed, [&](int64_t bytes) { return memory.emplace_back(bytes).data(); });
  for (int round = 0; round < rounds; ++round) {
    using enum ProductKind;
    for (const ProductKind kind : {kF32, kInt8, kNarrowBlocks, kByteBlocks}) {
      problem.kind = kind;
      problem.max_work = round % 3 == 2 ? 10000000 : 20000;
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
    EXPECT_GT(context.cache_stats().kernels, 0);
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
  if (!PassesInChild([] { _exit(DenyWriteExecute() ? 0 : 1); }))
    GTEST_SKIP() << "this kernel lacks PR_SET_MDWE";
  EXPECT_TRUE(PassesInChild([] {
    ASSERT_TRUE(DenyWriteExecute());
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

class SmallStackNativeTest : public IsaTest {};
KILN_ON_EACH_ISA(SmallStackNativeTest);

TEST_P(SmallStackNativeTest, RunsOnStacksOf128KiB) {
  EXPECT_TRUE(PassesInChild([&] {
    ASSERT_TRUE(SetStackBytes(128 << 10));
    std::thread([&] {
      // The C library may hand out a larger stack that an earlier thread left.
      pthread_attr_t attributes;
      size_t bytes = 0;
      ASSERT_EQ(pthread_getattr_np(pthread_self(), &attributes), 0);
      pthread_attr_getstacksize(&attributes, &bytes);
      ASSERT_EQ(bytes, 128 << 10);
      ExpectSeededProblemsPass(context_);
    }).join();
  }));
}

class HostNativeTest : public TensorsTest {
 protected:
  const Context context_{{.threads = 2}};
};

TEST_F(HostNativeTest, RunsWhereNoThreadCanBeCreated) {
  EXPECT_TRUE(PassesInChild([&] {
    ASSERT_TRUE(RefuseThreads());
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
    // The child wants the very kernels that the parent's threads were generating, and new ones.
    EXPECT_TRUE(PassesInChild([&] {
      const int64_t generated = context_.cache_stats().kernels;
      const uint64_t next = next_seed;
      for (const uint64_t seed : {next - 2, next - 1, next})
        ExpectSeededProblemsPass(context_, seed, /*rounds=*/2);
      EXPECT_EQ(context_.cache_stats().kernels > generated, context_.info().isa != Isa::kPortable);
    }));
  }
}

void SquareTwo(const Context& context) {
  const float two = 2;
  float four = 0;
  ASSERT_THAT(MatMul(context, View(&two, 1, 1), View(&two, 1, 1), View(&four, 1, 1)), IsOk());
  EXPECT_EQ(four, 4);
}

TEST_F(HostNativeTest, ForksWhileAnotherThreadRecords) {
  std::atomic<int> rounds = 0;
  const std::jthread recorder([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++rounds) {
      StartRecording(context_);
      SquareTwo(context_);
      StopRecording(context_);
    }
  });
  while (rounds == 0) std::this_thread::yield();
  for (int i = 0; i < 100; ++i) ASSERT_TRUE(PassesInChild([&] { StopRecording(context_); }));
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

bool FlushesDenormals() {
  const volatile float denormal = 1e-40F;
  return denormal * 0x1p100F == 0;
}

// Runs `work` with denormals flushed and directed rounding, and expects it to leave them so.
void InForeignFpMode(int turn, absl::FunctionRef<void()> work) {
  const int rounding = std::array{FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}[turn % 3];
  const FpModeGuard flush(/*flush_denormals=*/true);
  std::fesetround(rounding);
  work();
  EXPECT_EQ(std::fegetround(), rounding);
  EXPECT_TRUE(FlushesDenormals());
  std::fesetround(FE_TONEAREST);
}

TEST_F(HostNativeTest, AWorkersFpModeChangesNothingAndIsKept) {
  std::atomic<int> tasks = 0;
  WrappingExecutor executor([&](absl::FunctionRef<void()> task) {
    InForeignFpMode(tasks++, [&] {
      std::feclearexcept(FE_ALL_EXCEPT);
      task();
      EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), 0);
    });
  });
  const MutableView w = Random(DType::kF32, {300, 300});
  for (const MutableView& a : {w, Make(DType::kF32, {300, 300}, {1e-40F})}) {
    const MutableView expected = Make(DType::kF32, {300, 300});
    const MutableView c = Make(DType::kF32, {300, 300});
    const MatMulOptions options = {.epilogue = Epilogue().Gelu()};
    ASSERT_THAT(MatMul(context_, a, w, expected, options), IsOk());
    ASSERT_THAT(MatMul(Context({.executor = &executor}), a, w, c, options), IsOk());
    EXPECT_NE(At(c, 0, 0), 0);
    EXPECT_TRUE(Holds(c, Elements(expected)));
  }
  EXPECT_GE(tasks, 6);
}

TEST_F(HostNativeTest, EveryWorkerFlushesDenormalsOnRequestAndThenStops) {
  std::atomic<int> tasks = 0;
  WrappingExecutor executor([&](absl::FunctionRef<void()> task) {
    task();
    ++tasks;
    EXPECT_FALSE(FlushesDenormals());
  });
  const MutableView a = Make(DType::kF32, {130, 300}, {0x1p100});
  const MutableView w = Make(DType::kF32, {300, 130}, {1e-40F});
  for (const bool prepacked : {false, true}) {
    const MutableView c = Make(DType::kF32, {130, 130});
    ASSERT_THAT(
        Multiply(Context({.executor = &executor, .flush_denormals = true}), prepacked, a, w, c),
        IsOk());
    EXPECT_TRUE(Holds(c, {0}));
  }
  EXPECT_GE(tasks, 6);
}

// Kiln's own workers start during these calls, and so inherit the mode.
TEST_F(HostNativeTest, TheCallersFpModeChangesNoKindOfCall) {
  int calls = 0;
  const auto invoke = [&](SeededProblem::Call call) {
    absl::Status status;
    InForeignFpMode(calls++, [&] { status = call(); });
    return status;
  };
  ExpectSeededProblemsPass(context_, /*seed=*/2, /*rounds=*/12, {.invoke = invoke});
}

TEST_F(HostNativeTest, TheCallersFpModeChangesNoScalarAndNoPackedWeight) {
  const MutableView bytes = Random(DType::kU8, {32, 32});
  const MutableView floats = Random(DType::kF32, {32, 32});
  const MutableView ones = Make(DType::kF32, {32, 32}, {1});
  const MutableView scales = Make(DType::kF32, {32}, {0.3, 0.7, 1e-40F, 0.011});
  const auto results = [&](absl::FunctionRef<void(absl::FunctionRef<void()>)> around) {
    std::vector<Values> all;
    const auto add = [&](DType type, absl::FunctionRef<absl::Status(const MutableView&)> call) {
      const MutableView c = Make(type, {32, 32});
      around([&] { EXPECT_THAT(call(c), IsOk()); });
      all.push_back(Elements(c));
    };
    for (const bool prepacked : {false, true}) {
      const auto product = [&](const TensorView& a, const std::function<MatMulOptions()>& options) {
        add(DType::kF32,
            [&](auto& c) { return Multiply(context_, prepacked, a, a, c, options()); });
      };
      product(floats, [] { return MatMulOptions{.epilogue = Epilogue().Multiply(0.1).Add(0.7)}; });
      product(ones, [] { return MatMulOptions{.alpha = 1e-40F}; });
      product(ones, [] { return MatMulOptions{.alpha = 3e-40F}; });
      product(ones, [] { return MatMulOptions{.alpha = 0, .beta = 1e-40F}; });
      product(bytes, [&] { return MatMulOptions{.epilogue = Epilogue().Dequantize(scales)}; });
      product(bytes, [] { return MatMulOptions{.epilogue = Epilogue().Dequantize(0.1)}; });
      for (const Rounding rounding : {Rounding::kDouble, Rounding::kSingle, Rounding::kFloat}) {
        add(DType::kU16, [&](auto& c) {
          return Multiply(context_, prepacked, bytes, bytes, c,
                          {.epilogue = Epilogue().Requantize({rounding, 0.1, scales, 0.9})});
        });
      }
    }
    for (const WeightType type : {WeightType::kF16, WeightType::kQ4_0, WeightType::kNBits8}) {
      add(DType::kF32,
          [&](auto& c) { return ValueOf(PackWeights(context_, floats, {type})).Unpack(c); });
    }
    add(DType::kF16, [&](auto& c) { return Relayout(floats, c); });
    add(DType::kI8, [&](auto& c) { return Relayout(floats, c); });
    return all;
  };
  const std::vector<Values> expected = results([](auto work) { work(); });
  for (int mode = 0; mode < 3; ++mode) {
    const std::vector<Values> actual = results([&](auto work) { InForeignFpMode(mode, work); });
    for (size_t i = 0; i < actual.size(); ++i)
      EXPECT_TRUE(actual[i] == expected[i]) << "call " << i;
  }
}

TEST_F(HostNativeTest, EachOfAHostsTasksMayCallKilnOnTheSamePool) {
  ThreadPool pool(3);
  const Context context({.executor = &pool});
  const MutableView ones = Make(DType::kF32, {130, 130}, {1});
  const MutableView c = Make(DType::kF32, {3, 130, 130});
  pool.ParallelFor(3, [&](int i) {
    EXPECT_THAT(MatMul(context, ones, ones, ValueOf(c.Indexed(0, i))), IsOk());
  });
  EXPECT_TRUE(Holds(c, {130}));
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
