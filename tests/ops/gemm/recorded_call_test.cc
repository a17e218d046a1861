// A small call that is repeated skips its checks and planning. None of that may show.

#include <cfenv>

#include "kiln/bench/check/reference.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/ops/gemm/plan_cache.h"
#include "kiln/tests/support/fixtures.h"

namespace kiln {
namespace {

class ReplayTest : public IsaTest {
 protected:
  MutableView Matrix(DType type, int64_t rows, int64_t cols, bool transposed) {
    return transposed ? Random(type, {cols, rows}).Transposed() : Random(type, {rows, cols});
  }
};
KILN_ON_EACH_BACK_END(ReplayTest);

TEST_P(ReplayTest, RepeatedCallsOnOtherMemoryMatchTheReference) {
  for (int problem = 0; problem < 120; ++problem) {
    const int64_t m = Between(1, problem % 8 == 0 ? 50 : 9);
    const int64_t n = Between(1, problem % 5 == 0 ? 100 : 20);
    const int64_t k = problem % 11 == 0 ? Between(250, 800) : Between(1, 20);
    const DType w_type = problem % 7 == 0 ? DType::kF16 : DType::kF32;
    const int64_t transposes = Between(0, 7);
    const bool planned = problem % 2 == 0;
    MatMulOptions options = {.alpha = problem % 3 == 0 ? 0.5F : 1,
                             .beta = problem % 4 < 2 ? 0 : 3.0F};
    if (problem % 6 < 2) options.epilogue.Bias(Random(DType::kF32, {n})).Clamp(-0.75, 2.5);
    TensorView w = Matrix(w_type, k, n, (transposes & 1) != 0);
    const MatMulPlan plan =
        ValueOf(PlanMatMul(context_, ValueOf(PackWeights(context_, w)), options));
    for (int round = 0; round < 4; ++round) {
      if (!planned) w = Matrix(w_type, k, n, (transposes & 1) != 0);
      if (!planned && round == 3) options.alpha = -2;
      const TensorView a =
          Matrix(problem % 9 == 0 ? DType::kBF16 : DType::kF32, m, k, (transposes & 2) != 0);
      const MutableView c = Matrix(DType::kF32, m, n, (transposes & 4) != 0);
      const MutableView expected = Make(DType::kF32, {m, n}, Elements(c));
      ReferenceMatMul(a, w, expected, options);
      std::fesetround(FE_UPWARD);
      const absl::Status status = planned ? plan.Run(a, c) : MatMul(context_, a, w, c, options);
      std::fesetround(FE_TONEAREST);
      ASSERT_THAT(status, IsOk());
      ASSERT_TRUE(Holds(c, Elements(expected))) << "problem " << problem << ", round " << round;
    }
  }
}

// Such a kernel reads its depth from scratch, which the calls in between overwrite.
TEST_P(ReplayTest, CallsThatShareAKernelKeepTheirOwnDepths) {
  const Context context({.threads = 1, .isa = GetParam(), .code_budget_bytes = 4 << 10});
  for (int round = 0; round < 2; ++round) {
    for (int64_t k = 1; k <= 24; ++k) {
      const MutableView c = Make(DType::kF32, {2, 4});
      ASSERT_THAT(
          MatMul(context, Make(DType::kF32, {2, k}, {1}), Make(DType::kF32, {k, 4}, {1}), c),
          IsOk());
      ASSERT_TRUE(Holds(c, {static_cast<double>(k)})) << "round " << round;
    }
  }
  EXPECT_LT(context.cache_stats().kernels, 24);
}

TEST_P(ReplayTest, ARepeatedCallRunsFromItsRecording) {
  if (GetParam() == Isa::kPortable) GTEST_SKIP() << "only generated kernels are recorded";
  const MutableView a = Random(DType::kF32, {4, 4});
  const MutableView c = Random(DType::kF32, {4, 4});
  const MatMulOptions relu = {.epilogue = Epilogue().Relu()};
  const MatMulPlan plan = ValueOf(PlanMatMul(context_, ValueOf(PackWeights(context_, a)), relu));
  const auto is_repeated = [&](absl::FunctionRef<absl::Status()> call) {
    EXPECT_THAT(call(), IsOk());
    const int64_t before = Borrowed<PlanCache>::Idle()->repeated_calls();
    EXPECT_THAT(call(), IsOk());
    return Borrowed<PlanCache>::Idle()->repeated_calls() > before;
  };
  EXPECT_TRUE(is_repeated([&] { return MatMul(context_, a, a, c); }));
  EXPECT_TRUE(is_repeated([&] { return MatMul(context_, a, a.Transposed(), c); }));
  EXPECT_TRUE(is_repeated([&] { return MatMul(context_, a, a, c, {.alpha = 2, .beta = 1}); }));
  EXPECT_TRUE(is_repeated([&] { return plan.Run(a, c); }));
  const MutableView halves = Random(DType::kF16, {4, 4});
  EXPECT_TRUE(is_repeated([&] { return MatMul(context_, halves, halves, c); }));
  // Only a plan's epilogue is known to stay the same.
  EXPECT_FALSE(is_repeated([&] { return MatMul(context_, a, a, c, relu); }));
}

TEST_P(ReplayTest, ARecordingGoesWithItsPlan) {
  const MutableView c = Make(DType::kF32, {2, 3});
  const auto multiply = [&](int64_t k) {
    ASSERT_THAT(MatMul(context_, Make(DType::kF16, {2, k}, {1}), Make(DType::kF16, {k, 3}, {1}), c),
                IsOk());
    ASSERT_TRUE(Holds(c, {static_cast<double>(k)}));
  };
  for (int round = 0; round < 2; ++round) {
    for (int64_t k = 1; k < static_cast<int64_t>(PlanCache::kCapacity) + 9; ++k) {
      multiply(k);
      multiply(1 + k / 2);
    }
  }
}

TEST_P(ReplayTest, ARepeatedCallIsStillRefusedWhenItIsWrong) {
  const MutableView a = Random(DType::kF32, {4, 4});
  const MutableView w = Random(DType::kF32, {4, 4});
  const MutableView c = Random(DType::kF32, {4, 4});
  const auto after_a_good_one = [&](const Input& x, const Input& y, const MutableView& z,
                                    const MatMulOptions& options = {}) {
    EXPECT_THAT(MatMul(context_, a, w, c), IsOk());
    return MatMul(context_, x, y, z, options);
  };
  const MutableView null(nullptr, a.layout());
  EXPECT_THAT(after_a_good_one(a, w, a), FailsWith("shares elements with A"));
  EXPECT_THAT(after_a_good_one(a, w, w), FailsWith("shares elements with W"));
  EXPECT_THAT(after_a_good_one(null, w, c), FailsWith("A is null"));
  EXPECT_THAT(after_a_good_one(a, null, c), FailsWith("W is null"));
  EXPECT_THAT(after_a_good_one(a, w, null), FailsWith("output is null"));
  EXPECT_THAT(after_a_good_one(a, w, Make(DType::kI32, {4, 4})), FailsWith("the output is i32"));
  EXPECT_THAT(after_a_good_one(a, w, c, {.quantization = {.a_zero_point = 1}}),
              testing::Not(IsOk()));
}

}  // namespace
}  // namespace kiln
