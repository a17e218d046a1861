#include <cfenv>
#include <cstdlib>
#include <functional>
#include <latch>
#include <optional>
#include <thread>

#include "absl/strings/str_format.h"
#include "kiln/bench/check/reference.h"
#include "kiln/bench/check/self_check.h"
#include "kiln/core/platform/worker_thread.h"
#include "kiln/ops/runtime/thread_pool.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/fixtures.h"
#include "kiln/tests/support/guarded_buffer.h"

namespace kiln {
namespace {

using enum DType;
using ::testing::HasSubstr;

// The matrix of `view` that NumPy would pair with matrix (i, j) of a batch of rank 4.
TensorView MatrixOfBatch(TensorView view, int64_t i, int64_t j) {
  if (view.rank() == 4) view = ValueOf(view.Indexed(0, i % view.extent(0)));
  return view.rank() == 3 ? ValueOf(view.Indexed(0, j % view.extent(0))) : view;
}

class MatMulTest : public IsaTest {
 protected:
  Values Reference(const TensorView& a, const TensorView& w, const MatMulOptions& options = {}) {
    const MutableView c = Make(SumType(a.dtype()), {a.rows(), w.cols()});
    ReferenceMatMul(a, w, c, options);
    return Elements(c);
  }
};
KILN_ON_EACH_ISA(MatMulTest);

TEST_P(MatMulTest, BatchAxesBroadcastAsInNumPy) {
  const std::vector<std::vector<int64_t>> batches = {{}, {3}, {2, 1}, {1, 3}, {2, 3}};
  const auto random = [&](DType type, std::vector<int64_t> extents, int64_t rows, int64_t cols) {
    extents.insert(extents.end(), {rows, cols});
    return Random(type, extents);
  };
  for (const auto& a_batch : batches) {
    for (const auto& w_batch : batches) {
      for (const auto& [type, m] : {std::pair{kF32, 1}, {kF32, 5}, {kU8, 1}, {kU8, 5}}) {
        const MutableView a = random(type, a_batch, m, 9);
        const MutableView w = random(type, w_batch, 9, 18);
        const MutableView per_row = random(SumType(type), batches[Between(0, 4)], m, 1);
        const MutableView a_zero = random(kU8, a_batch, m, 1);
        const MutableView w_zero = random(kU8, w_batch, 1, 18);
        const auto options = [&](auto pick) {
          MatMulOptions made = {.epilogue = Epilogue().Add(pick(per_row))};
          if (!IsFloat(a.dtype())) made.quantization = {pick(a_zero), pick(w_zero)};
          return made;
        };
        SCOPED_TRACE(a.layout().ToString() + " x " + w.layout().ToString());
        const MutableView c = Make(SumType(type), {2, 3, m, 18});
        ASSERT_THAT(Multiply(context_, w.rank() == 2, a, w, c, options(std::identity())), IsOk());
        for (int i = 0; i < 6; ++i) {
          const auto pick = [&](const TensorView& x) { return MatrixOfBatch(x, i / 3, i % 3); };
          ASSERT_TRUE(Holds(pick(c), Reference(pick(a), pick(w), options(pick)))) << i;
        }
      }
    }
  }
}

TEST_P(MatMulTest, ChunksThatLookAheadMatchTheReference) {
  constexpr int64_t kCols = 70, kDepth = 35;
  const int64_t rows = HostCpu().l2_bytes / 4 / kDepth + 1;
  const MutableView a = Random(kF32, {rows, kDepth});
  const MutableView w = Random(kF32, {kDepth, kCols});
  const MatMulOptions options = {.epilogue = Epilogue().Add(Random(kF32, {rows, kCols})).Relu()};
  const MutableView c = Make(kF32, {rows, kCols});
  ASSERT_THAT(Multiply(context_, /*prepacked=*/true, a, w, c, options), IsOk());
  EXPECT_TRUE(Holds(c, Reference(a, w, options)));
}

TEST_P(MatMulTest, AnEmptyOutputTouchesNothing) {
  const auto null = [](DType type, Extents extents) {
    return MutableView(nullptr, Layout::Strided(type, extents, {}));
  };
  for (const DType type : {kF32, kU8}) {
    const DType sum = SumType(type);
    for (const bool packed : {false, true}) {
      EXPECT_THAT(
          Multiply(context_, packed, null(type, {0, 4}), Make(type, {4, 3}), null(sum, {0, 3})),
          IsOk());
      EXPECT_THAT(Multiply(context_, packed, Make(type, {2, 4}), null(type, {4, 0}),
                           null(sum, {2, 0}), {.epilogue = Epilogue().Bias(null(sum, {0}))}),
                  IsOk());
      EXPECT_THAT(Multiply(context_, packed, null(type, {0, 2, 4}), Make(type, {4, 3}),
                           null(sum, {0, 2, 3})),
                  IsOk());
      EXPECT_THAT(
          Multiply(context_, packed, null(type, {0, 0}), null(type, {0, 0}), null(sum, {0, 0})),
          IsOk());
    }
  }
}

TEST_P(MatMulTest, AlphaZeroReadsNeitherOperand) {
  const GuardedBuffer page(4096);
  const auto* forbidden = reinterpret_cast<const float*>(page.data() + page.size());
  for (const int64_t m : {1, 7}) {
    for (const auto& [beta, result] : {std::pair{0.0F, 1.0}, {1.0F, 4.0}, {-2.0F, -5.0}}) {
      const MutableView c = Make(kF32, {m, 19}, {beta == 0 ? NAN : 3.0});
      ASSERT_THAT(MatMul(context_, View(forbidden, m, 9), View(forbidden, 9, 19), c,
                         {.alpha = 0, .beta = beta, .epilogue = Epilogue().Add(1.0)}),
                  IsOk());
      EXPECT_TRUE(Holds(c, {result}));
    }
  }
}

TEST_P(MatMulTest, BetaZeroDoesNotReadTheOutputBetweenRuns) {
  for (const bool packed : {false, true}) {
    const MutableView c = Make(kF32, {7, 19}, {NAN});
    ASSERT_THAT(Multiply(context_, packed, Make(kF32, {7, 600}, {1}), Make(kF32, {600, 19}, {1}), c,
                         {.alpha = 0.5}),
                IsOk());
    EXPECT_TRUE(Holds(c, {300}));
  }
}

TEST_P(MatMulTest, DisjointPartsOfOneArrayAreAllowed) {
  const auto check = [&](const MutableView& a, const MutableView& w, const MutableView& c) {
    const Values inputs[] = {Elements(a), Elements(w)};
    const Values expected = Reference(a, w);
    EXPECT_THAT(MatMul(context_, a, w, c), IsOk());
    EXPECT_TRUE(Holds(c, expected));
    EXPECT_TRUE(Holds(a, inputs[0]) && Holds(w, inputs[1]));
  };
  const MutableView all = Random(kF32, {19, 57});
  const auto cols = [&](Range range, int step) { return ValueOf(all.Sliced(1, range, step)); };
  check(cols({0, 19}, 1), cols({38, 57}, 1), cols({19, 38}, 1));
  check(cols({0, 57}, 3), cols({2, 57}, 3), cols({1, 57}, 3));
  check(cols({0, 19}, -1), cols({0, 19}, 1).Transposed(), cols({19, 38}, -1).Transposed());
}

// The order of sums, written out a second time, and its distance from double precision.
TEST_P(MatMulTest, SumsInRunsOf256AndStaysNearDoublePrecision) {
  for (const int64_t depth : {1, 255, 256, 257, 1500}) {
    const MutableView a = Random(kF32, {2, depth});
    const MutableView w = Random(kF32, {depth, 5});
    const MutableView old = Random(kF32, {2, 5});
    const MatMulOptions options = {.alpha = 0.3F, .beta = -1.7F};
    Values expected;
    for (int64_t i = 0; i < 10; ++i) {
      float total = 0, run = 0;
      double precise = 0, magnitude = 0;
      for (int64_t k = 0; k < depth; ++k) {
        const double x = At(a, i / 5, k), y = At(w, k, i % 5);
        run = std::fmaf(static_cast<float>(x), static_cast<float>(y), run);
        if (k % 256 == 255 || k == depth - 1) total += std::exchange(run, 0);
        precise += x * y;
        magnitude += std::abs(x * y);
      }
      EXPECT_NEAR(total, precise, 4 * 0x1p-24 * magnitude);
      expected.push_back(std::fmaf(options.beta, static_cast<float>(At(old, i / 5, i % 5)),
                                   options.alpha * total));
    }
    const MutableView c = Make(kF32, {2, 5}, Elements(old));
    ASSERT_THAT(MatMul(context_, a, w, c, options), IsOk());
    EXPECT_TRUE(Holds(c, expected));
    ReferenceMatMul(a, w, old, options);
    EXPECT_TRUE(Holds(old, expected));
  }
}

TEST_P(MatMulTest, TheCallersRoundingModeChangesNothingAndIsKept) {
  const MutableView w = Random(kF32, {40, 19});
  const MutableView a = Random(kF32, {5, 40});
  for (const MatMulOptions& options :
       {MatMulOptions{.alpha = 0.3F}, MatMulOptions{.epilogue = Epilogue().Sigmoid()}}) {
    const Values expected = Reference(a, w, options);
    for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
      const MutableView c = Make(kF32, {5, 19});
      std::fesetround(mode);
      const absl::Status status = Multiply(context_, mode == FE_UPWARD, a, w, c, options);
      EXPECT_EQ(std::fegetround(), mode);
      std::fesetround(FE_TONEAREST);
      EXPECT_THAT(status, IsOk());
      EXPECT_TRUE(Holds(c, expected));
    }
  }
}

TEST_P(MatMulTest, APlanOutlivesAllThatItWasMadeFrom) {
  std::optional<MatMulPlan> plan;
  {
    const Context context({.threads = 2, .isa = GetParam()});
    const MutableView w = Make(kF32, {3, 2}, {2});
    const MutableView bias = Make(kF32, {2}, {10, 20});
    plan = ValueOf(
        PlanMatMul(context, ValueOf(PackWeights(context, w)), {.epilogue = Epilogue().Bias(bias)}));
    Assign(w, {NAN});
    Assign(bias, {NAN});
  }
  const MutableView c = Make(kF32, {4, 2});
  ASSERT_THAT(plan->Run(Make(kF32, {4, 3}, {1}), c), IsOk());
  EXPECT_TRUE(Holds(c, {16, 26}));
  EXPECT_THAT(plan->Describe(4), HasSubstr("4x2x3"));
  EXPECT_EQ(ValueOf(plan->Describe(View<float>(nullptr, 4, 3), c)).summary, plan->Describe(4));
  EXPECT_THAT(plan->Describe(View<float>(nullptr, 4, 5), c), FailsWith("A needs 3 columns"));
}

TEST_P(MatMulTest, AVectorOfTheWrongLengthIsRefusedAtPlanning) {
  const PackedWeights weights = ValueOf(PackWeights(context_, Make(kI8, {3, 2})));
  EXPECT_THAT(PlanMatMul(context_, weights, {.epilogue = Epilogue().Bias(Make(kI32, {3}))}),
              FailsWith("one for each of the 2 columns"));
  EXPECT_THAT(PlanMatMul(context_, weights, {.quantization = {.w_zero_point = Make(kI8, {3})}}),
              FailsWith("w_zero_point is i8[3]"));
  EXPECT_THAT(PlanMatMul(context_, weights, {.epilogue = Epilogue().Bias(Make(kI32, {1}))}),
              IsOk());
}

using MatMulNativeTest = MatMulTest;
KILN_ON_EACH_ISA(MatMulNativeTest);

TEST_P(MatMulNativeTest, ARowsBitsDependOnNothingAroundIt) {
  ThreadPool pool(5);
  const Context five({.executor = &pool, .isa = GetParam()});
  for (const auto& [n, k] : {std::pair{1, 2100}, {3, 700}, {150, 530}}) {
    for (const DType w_type : {kF32, kI8}) {
      const MutableView row = Random(kF32, {1, k});
      const MutableView w = Random(w_type, {k, n});
      const MutableView w_by_columns = Assign(Make(w_type, {n, k}).Transposed(), Elements(w));
      const MatMulOptions options = {.epilogue = Epilogue().Bias(Random(kF32, {n})).Gelu(),
                                     .quantization = {.quantize_activations = w_type == kI8}};
      const Values expected = Reference(row, w, options);
      for (const int64_t m : {1, 2, 5, 8, 17, 33, 300}) {
        const MutableView a = m % 2 == 0 ? Random(kF32, {m, k}) : Random(kF32, {k, m}).Transposed();
        const int64_t positions[] = {0, m / 2, m - 1};
        for (const int64_t i : positions) Assign(ValueOf(a.Indexed(0, i)), Elements(row));
        for (int route = 0; route < 8; ++route) {
          const MutableView c = Make(kF32, {m, n});
          ASSERT_THAT(Multiply(route & 1 ? five : context_, route & 2, a,
                               route & 4 ? w : w_by_columns, c, options),
                      IsOk());
          for (const int64_t i : positions)
            ASSERT_TRUE(Holds(ValueOf(c.Indexed(0, i)), expected)) << m << ", route " << route;
        }
      }
    }
  }
}

// A host that runs tasks last to first on the calling thread, and does work of its own in between.
class ReversingExecutor final : public Executor {
 public:
  int concurrency() const override { return 4; }
  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override {
    most_tasks = std::max(most_tasks, count);
    for (int i = 0; i < count; ++i) {
      if (const auto work = std::exchange(own_work, nullptr)) work();
      task(reversed ? count - 1 - i : i);
    }
  }

  bool reversed = false;
  int most_tasks = 0;
  std::function<void()> own_work;
};

TEST_P(MatMulNativeTest, AHostMayRunTasksInAnyOrderAndCallKilnBetweenThem) {
  for (const DType type : {kF32, kU8}) {
    const MutableView a = Random(type, {130, 300});
    const MutableView w = Random(type, {300, 130});
    const auto product = [&](const Context& context, bool packed, bool swapped) {
      const MutableView c = Make(SumType(type), {swapped ? 300 : 130, swapped ? 300 : 130});
      EXPECT_THAT(Multiply(context, packed, swapped ? w : a, swapped ? a : w, c), IsOk());
      return c;
    };
    const Values outer = Elements(product(context_, false, false));
    const Values inner = Elements(product(context_, false, true));
    for (const int threads : {0, 3, 9}) {
      ReversingExecutor host;
      const Context context({.executor = &host, .threads = threads, .isa = GetParam()});
      for (const bool reversed : {false, true}) {
        host.reversed = reversed;
        host.own_work = [&] { EXPECT_TRUE(Holds(product(context, true, true), inner)); };
        EXPECT_TRUE(Holds(product(context, reversed, false), outer));
        EXPECT_FALSE(host.own_work);
      }
      EXPECT_GT(host.most_tasks, 1);
      EXPECT_LE(host.most_tasks, threads == 3 ? 3 : 4);
    }
  }
}

TEST_P(MatMulNativeTest, RacingThreadsGenerateEachKernelOnce) {
  const auto run_shapes = [](const Context& context) {
    const std::vector<float> ones(40 * 40, 1);
    for (int64_t size = 1; size <= 40; ++size) {
      std::vector<float> c(size * size);
      EXPECT_THAT(Multiply(context, size % 2 == 0, View(ones.data(), size, size),
                           View(ones.data(), size, size), View(c.data(), size, size)),
                  IsOk());
      EXPECT_EQ(std::ranges::count(c, static_cast<float>(size)), size * size);
    }
  };
  const Context alone({.threads = 1, .isa = GetParam()});
  const Context shared({.threads = 1, .isa = GetParam()});
  run_shapes(alone);
  std::latch start(12);
  std::vector<std::jthread> threads(12);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      start.arrive_and_wait();
      run_shapes(shared);
    });
  }
  threads.clear();
  EXPECT_EQ(shared.cache_stats().kernels, alone.cache_stats().kernels);
  EXPECT_EQ(shared.cache_stats().code_bytes, alone.cache_stats().code_bytes);
  EXPECT_EQ(shared.cache_stats().hits > 0, GetParam() != Isa::kPortable);
}

TEST_P(MatMulTest, TheCacheCountsItsWorkAndStopsGrowingAtItsBudget) {
  if (GetParam() == Isa::kPortable) GTEST_SKIP() << "the portable ISA generates nothing";
  const Context context({.threads = 1, .isa = GetParam(), .code_budget_bytes = 32 << 10});
  const auto run = [&](int64_t k) {
    const MutableView c = Make(kF32, {4, 16});
    EXPECT_THAT(MatMul(context, Make(kF32, {4, k}, {1}), Make(kF32, {k, 16}, {1}), c,
                       {.epilogue = Epilogue().Add(1.0)}),
                IsOk());
    EXPECT_TRUE(Holds(c, {static_cast<double>(k + 1)}));
    return context.cache_stats();
  };
  EXPECT_EQ(context.cache_stats().code_bytes, 0);
  const KernelCacheStats cold = run(20);
  EXPECT_GT(cold.kernels, 0);
  EXPECT_GT(cold.code_bytes, 0);
  EXPECT_GT(cold.compile_nanoseconds, 0);
  const KernelCacheStats warm = run(20);
  EXPECT_GT(warm.hits, cold.hits);
  EXPECT_EQ(warm.kernels, cold.kernels);
  EXPECT_EQ(warm.compile_nanoseconds, cold.compile_nanoseconds);
  for (int64_t k = 21; k < 160; ++k) run(k);
  const int64_t full = context.cache_stats().code_bytes;
  EXPECT_GE(full, 24 << 10);
  for (int64_t k = 160; k < 200; ++k) ASSERT_EQ(run(k).code_bytes, full) << k;
}

using MatMulPlanningTest = TensorsTest;

TEST_F(MatMulPlanningTest, SixtyFourProblemsTakeTurnsAndArePlannedOnce) {
  const Context context({.threads = 1, .isa = Isa::kPortable});
  const auto plans_of_a_round = [&] {
    testing::internal::CaptureStderr();
    for (int64_t m = 1; m <= 32; ++m) {
      for (const DType type : {kF32, kF16}) {
        EXPECT_THAT(MatMul(context, Make(type, {m, 3}), Make(type, {3, 5}), Make(kF32, {m, 5}),
                           {.epilogue = Epilogue().Relu()}),
                    IsOk());
      }
    }
    return std::ranges::count(testing::internal::GetCapturedStderr(), '\n');
  };
  setenv("KILN_VERBOSE", "1", 1);
  EXPECT_EQ(plans_of_a_round(), 64);
  EXPECT_EQ(plans_of_a_round(), 0);
  unsetenv("KILN_VERBOSE");
}

using MatMulRefusalTest = TensorsTest;

TEST_F(MatMulRefusalTest, NamesEachMistakeAndWritesNothing) {
  const MutableView a = Make(kF32, {2, 4});
  const MutableView w = Make(kF32, {4, 3});
  const MutableView all = Make(kF32, {8, 3});
  const MutableView c = ValueOf(all.Sliced(0, {0, 2}));
  const auto in_c = [&](DType type, Extents extents, Extents strides = {}, int offset = 0) {
    return MutableView(all.data() + 4 * offset, Layout::Strided(type, extents, strides));
  };
  const auto with = [&](const Epilogue& steps) { return MatMul(a, w, c, {.epilogue = steps}); };
  Epilogue endless;
  for (int i = 0; i < 100; ++i) endless.Relu();
  const std::pair<absl::Status, const char*> refusals[] = {
      {MatMul(a, w.Transposed(), c), "A is 2x4 but the weights are 3x4"},
      {MatMul(a, w.Transposed(), c), "pass their transpose"},
      {Multiply(Context::Default(), true, a, w.Transposed(), c), "pack their transpose"},
      {Multiply(Context::Default(), true, a, w.Transposed(), c), "A needs 3 columns"},
      {MatMul(a, w, c.Transposed()), "C is 3x2, but 2x4 times 4x3 needs it to be 2x3"},
      {MatMul(Make(kF32, {4}), w, c), "A is f32[4]/(1), but needs at least two axes"},
      {MatMul(a, TensorView(), c), "W is"},
      {MatMul(Make(kF32, {2, 2, 4}), w, c), "the batch axes of A, f32[2,2,4]"},
      {MatMul(a, Make(kF32, {2, 4, 3}), in_c(kF32, {3, 2, 3})), "the batch axes of W"},
      {MatMul(TensorView(nullptr, a.layout()), w, c), "A is null"},
      {MatMul(a, TensorView(nullptr, w.layout()), c), "W is null"},
      {MatMul(a, w, {nullptr, c.layout()}), "the output is null"},
      {MatMul(a, w, in_c(kF32, {2, -3})), "MatMul: C: "},
      {MatMul(a, w, in_c(kF32, {2, 3}, {INT64_MAX, 1})), "MatMul: C: "},
      {MatMul(a, w, in_c(kF32, {2, 3}, {0, 1})), "several results in one place"},
      {MatMul(a, w, in_c(kF32, {2, 3}, {2, 1})), "several results in one place"},
      {MatMul(in_c(kF32, {2, 4}, {}, 5), w, c), "shares elements with A"},
      {MatMul(a, in_c(kF32, {4, 3}, {-3, 1}, 14), c), "shares elements with W"},
      {MatMul(a, w, in_c(kI32, {2, 3})), "the output is i32, but the result is a float"},
      {MatMul(a, w, c, {.quantization = {.a_zero_point = 1.0}}), "f32 times f32 is a float"},
      {with(Epilogue().Bias(Make(kF32, {2}))), "A bias needs 3 values"},
      {with(Epilogue().Add(Make(kF32, {2, 2, 3}))), "does not broadcast"},
      {with(Epilogue().Bias(TensorView(nullptr, Layout::Strided(kF32, {3}, {})))), "is null"},
      {with(Epilogue().Bias(in_c(kF32, {3}))), "shares elements with an operand of the epilogue"},
      {with(Epilogue().Add(in_c(kF32, {2, 3}, {1, 2}))), "shares elements"},
      {with(Epilogue().Add(PerCall{0})), "need 1 per-call operand, but the call has 0"},
      {with(Epilogue().Requantize({Rounding::kDouble})), "cannot work on f32"},
      {with(endless), "longer than the limit"},
      {PackWeights(Context::Default(), Make(kF32, {2, 4, 3})).status(), "one KxN matrix"},
      {PackWeights(Context::Default(), w, {WeightType::kInt8}).status(), "cannot be held as int8"},
      {PackWeights(Context::Default(), w, {}, {.memory = {all.data(), 96}}).status(),
       "needs 256 bytes"},
      {PackWeights(Context::Default(), w, {WeightType::kInt8}).status(), "use q8_0"},
      {PackMatrixInto(Context::Default(), w, {}, {nullptr, 4096}).status(), "needs 48 bytes"},
      {PanelFormat().ValidateSource(static_cast<DType>(99)), "every unknown value"},
      {MatMul(Context({.isa = static_cast<Isa>(99)}), a, w, c), "99 is not an Isa"},
      {MatMul(Context({.threads = -1}), a, w, c), "threads is -1"},
      {MatMul(Context({.code_budget_bytes = -1}), a, w, c), "code_budget_bytes is -1"},
  };
  for (const auto& [status, message] : refusals) EXPECT_THAT(status, FailsWith(message));
  EXPECT_TRUE(Holds(all, {77}));
  EXPECT_THAT(MatMul(a, Make(kF32, {5, 3}), c).ToString(), testing::EndsWith("A needs 5 columns."));
}

TEST(ContextNativeTest, TheEnvironmentSetsWhatTheOptionsLeaveOpen) {
  EXPECT_TRUE(PassesInChild([] {
    setenv("KILN_THREADS", "1", 1);
    for (const Isa isa : RunnableIsas()) {
      setenv("KILN_ISA", IsaName(isa), 1);
      EXPECT_EQ(Context().info().isa, isa);
      EXPECT_EQ(Context({.isa = Isa::kPortable}).info().isa, Isa::kPortable);
    }
    EXPECT_EQ(Context().info().threads, 1);
    EXPECT_EQ(Context({.threads = 2}).info().threads, 2);
    EXPECT_EQ(Context({.threads = kMaxThreads}).info().threads, 2 * AllowedCpus());
    for (const char* text : {"0", "-2", "many", "2x", "99999999999"}) {
      setenv("KILN_THREADS", text, 1);
      EXPECT_THAT(Context().status(), FailsWith(absl::StrFormat("KILN_THREADS is \"%s\"", text)));
    }
    unsetenv("KILN_THREADS");
    setenv("KILN_ISA", "avx3", 1);
    const Context bad;
    Tensors tensors;
    const MutableView x = tensors.Make(kF32, {1, 1, 1});
    const MutableView matrix = tensors.Make(kF32, {1, 1});
    for (const absl::Status& status :
         {bad.status(), MatMul(bad, matrix, matrix, x), PackWeights(bad, matrix).status(),
          PlanConv(bad, x).status(), Conv(bad, x, x, tensors.Make(kF32, {1, 1, 1})),
          SelfCheck(bad).status()}) {
      EXPECT_THAT(status, testing::AllOf(FailsWith("KILN_ISA"), FailsWith("avx3")));
    }
  }));
}

TEST(SelfCheckNativeTest, EveryIsaPassesAndGivesOneDigest) {
  const uint64_t digest = ValueOf(SelfCheck(Context({.threads = 1, .isa = Isa::kPortable}))).digest;
  for (const Isa isa : RunnableIsas()) {
    const SelfCheckReport report = ValueOf(SelfCheck(Context({.threads = 2, .isa = isa})));
    EXPECT_EQ(report.digest, digest) << IsaName(isa);
    EXPECT_GE(report.families.size(), 3);
    for (const SelfCheckReport::Family& family : report.families)
      EXPECT_EQ(family.failure, "") << family.name;
  }
}

}  // namespace
}  // namespace kiln
