// Threads that share all that they may. These tests are meant for the sanitizers.

#include <atomic>
#include <vector>

#include "kiln/kiln.h"
#include "kiln/ops/runtime/thread_pool.h"
#include "kiln/tests/stress/callers.h"
#include "kiln/tests/support/isas.h"

namespace kiln {
namespace {

// The portable back end is the one whose loads and stores the sanitizers can see.
TEST(RaceTest, CallersShareAContextAsItGeneratesKernelsAndRunsOutOfBudget) {
  for (const Isa isa : RunnableBackEnds()) {
    const Context context({.threads = 3, .isa = isa, .code_budget_bytes = 256 << 10});
    // Each pair of callers wants the same kernels at the same time.
    OnThreads(4, [&](int caller) {
      RunRandomProblems(context, /*seed=*/caller / 2, /*count=*/42, /*max_work=*/4000);
      EXPECT_EQ(context.cache_stats().failures, 0);
    });
  }
}

class CountingPool final : public Executor {
 public:
  int concurrency() const override { return pool_.concurrency(); }
  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override {
    dispatches.fetch_add(1, std::memory_order_relaxed);
    pool_.ParallelFor(count, task);
  }

  std::atomic<int> dispatches = 0;

 private:
  ThreadPool pool_{3};
};

// A layer of ones that is just large enough to be shared among threads.
class RaceLayerTest : public testing::Test {
 protected:
  static constexpr int64_t kM = 24, kN = 1024, kK = 256;

  MatMulPlan PlanOn(const Context& context, WeightType type) const {
    return ValueOf(
        PlanMatMul(context, ValueOf(PackWeights(context, View(ones_.data(), kK, kN), {type}))));
  }
  TensorView a() const { return View(ones_.data(), kM, kK); }
  static void ExpectSums(absl::FunctionRef<absl::Status(const MutableView&)> run) {
    std::vector<float> c(kM * kN);
    EXPECT_THAT(run(View(c.data(), kM, kN)), IsOk());
    EXPECT_NEAR(c[0], kK, 1);
    EXPECT_EQ(std::ranges::count(c, c[0]), kM * kN);
  }

  const std::vector<float> ones_ = std::vector<float>(kK * kN, 1);
  CountingPool pool_;
};

TEST_F(RaceLayerTest, CallersShareAPlanAndAPoolWholeInSharesAndInGroups) {
  for (const auto& [isa, type] : {std::pair{Isa::kPortable, WeightType::kF32},
                                  {Context::Default().info().isa, WeightType::kQ4_0}}) {
    const MatMulPlan plan = PlanOn(Context({.executor = &pool_, .isa = isa}), type);
    pool_.dispatches = 0;
    OnThreads(2, [&](int) { ExpectSums([&](auto& c) { return plan.Run(a(), c); }); });
    EXPECT_GE(pool_.dispatches, 2);  // Converting A together takes one more for each call.
    ExpectSums([&](auto& c) {
      OnThreads(3, [&](int i) { EXPECT_THAT(plan.Run(a(), c, {}, {i, 3}), IsOk()); });
      return absl::OkStatus();
    });
    ExpectSums([&](auto& c) {
      const auto group = [&](Range rows) {
        return MatMulGroup{&plan, *a().Sliced(0, rows), *c.Sliced(0, rows)};
      };
      return MatMulGroups({group({0, 5}), group({5, kM})});
    });
  }
}

TEST_F(RaceLayerTest, OneThreadRecordsAndTunesWhileAnotherCalls) {
  const Context context({.threads = 3});
  const MatMulPlan plan = PlanOn(context, WeightType::kF32);
  const auto run = [&] { ExpectSums([&](auto& c) { return plan.Run(a(), c); }); };
  const std::jthread caller([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) run();
  });
  StartRecording(context);
  run();
  EXPECT_EQ(ValueOf(Tune(context, StopRecording(context), {.seconds = 0.3})).size(), 1);
}

TEST_F(RaceLayerTest, SharesQuantiseRowsTogetherAndCallersRouteThemToExperts) {
  for (const Isa isa : {Isa::kPortable, Context::Default().info().isa}) {
    const Context context({.executor = &pool_, .isa = isa});
    const PackedWeights w = PlanOn(context, WeightType::kQ5_K).weights();
    std::vector<std::byte> memory(
        ValueOf(QuantizedActivations::Bytes(context, w.weight_format(), kM, kK)));
    const QuantizedActivations rows = ValueOf(
        QuantizedActivations::Wrap(context, w.weight_format(), kM, kK, absl::MakeSpan(memory)));
    OnThreads(3, [&](int i) { EXPECT_THAT(rows.Quantize(context, a(), {i, 3}), IsOk()); });
    std::vector<int32_t> ids(kM);
    for (int i = 0; i < kM; ++i) ids[i] = i % 3;
    const auto route = [&](const MutableView& c, const Resources& resources) {
      return MatMulExperts(context, rows, {&w, &w, &w}, View(ids.data(), kM, 1),
                           {c.data(), Layout::Strided(c.dtype(), {kM, 1, kN}, {})}, {}, resources);
    };
    OnThreads(2, [&](int) { ExpectSums([&](auto& c) { return route(c, {}); }); });
    ExpectSums([&](auto& c) {
      OnThreads(3, [&](int i) { EXPECT_THAT(route(c, {i, 3}), IsOk()); });
      return absl::OkStatus();
    });
  }
}

// Each operation has just enough work for several tasks. Every output is a sum of ones.
TEST_F(RaceLayerTest, CallersShareTheFirstRunsOfConvolutionsAndAttention) {
  const auto ones = [&](absl::Span<const int64_t> shape) { return ViewNd(ones_.data(), shape); };
  const auto race = [&](absl::Span<const int64_t> shape, float sum, auto run) {
    pool_.dispatches = 0;
    OnThreads(3, [&](int) {
      std::vector<float> y(*Layout::Strided(DType::kF32, shape, {}).ElementCount());
      EXPECT_THAT(run(ViewNd(y.data(), shape)), IsOk());
      EXPECT_THAT(y, testing::Each(testing::FloatNear(sum, sum / 1000)));
    });
    EXPECT_GE(pool_.dispatches, 3) << "for the sum " << sum;
  };
  for (const Isa isa : {Isa::kPortable, Context::Default().info().isa}) {
    const Context context({.executor = &pool_, .isa = isa});
    const TensorView image = ones({1, 50, 50, 32});
    const auto convolve = [&](const auto& plan, absl::Span<const int64_t> shape, float sum) {
      race(shape, sum, [&](const MutableView& y) { return plan.Run(image, y); });
    };
    // Whichever caller comes first transforms this filter.
    convolve(ValueOf(PlanConv(context, ones({32, 3, 3, 32}), {.fast_math = true})), {1, 48, 48, 32},
             288);
    convolve(ValueOf(PlanConv(context, ones({32, 5, 5, 1}), {.groups = 32})), {1, 46, 46, 32}, 25);
    convolve(ValueOf(PlanConvTranspose(context, ones({32, 2, 2, 16}), {.strides = {2, 2}})),
             {1, 100, 100, 16}, 32);
    convolve(
        ValueOf(PlanConvTranspose(context, ones({32, 2, 2, 4}), {.strides = {2, 2}, .groups = 8})),
        {1, 100, 100, 32}, 4);
    const AttentionPlan attention = ValueOf(PlanAttention(context, {.causal = true}));
    const TensorView heads = ones({4, 96, 32});
    race({4, 96, 32}, 1,
         [&](const MutableView& y) { return attention.Run({heads, heads, heads}, y); });
  }
}

TEST(RaceTest, WorkersHandOverTheirWritesWhetherSpinningOrAsleep) {
  for (int life = 0; life < 10; ++life) {
    ThreadPool pool(4);
    OnThreads(2, [&](int) {
      std::vector<int> runs(5);
      for (int call = 0; call < 100; ++call) {
        pool.ParallelFor(5, [&](int i) { ++runs[i]; });
        if (call % 10 == 0) std::this_thread::sleep_for(std::chrono::microseconds(3 * call));
      }
      EXPECT_EQ(runs, std::vector<int>(5, 100));
    });
  }
}

}  // namespace
}  // namespace kiln
