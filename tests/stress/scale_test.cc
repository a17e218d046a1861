// How time and memory follow the size of a job, its values and its host.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <functional>
#include <iterator>
#include <vector>

#include "absl/strings/str_format.h"
#include "kiln/core/platform/worker_thread.h"
#include "kiln/kiln.h"
#include "kiln/ops/runtime/thread_pool.h"
#include "kiln/tests/stress/callers.h"
#include "kiln/tests/support/child_process.h"
#include "kiln/tests/support/restrictions.h"

namespace kiln {
namespace {

using Job = std::function<absl::Status()>;

// Of the shortest times, which other programs cannot lengthen. The jobs take turns, and get more of
// them while the ratio is above `hoped`.
double TimeRatio(const Job& job, const Job& baseline, double hoped) {
  std::array<double, 2> best = {INFINITY, INFINITY};
  for (int round = 0; round < 10 || (round < 300 && best[0] > hoped * best[1]); ++round) {
    for (int call = 0; call < 4; ++call) {
      const auto start = std::chrono::steady_clock::now();
      EXPECT_THAT((call < 2 ? job : baseline)(), IsOk());
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      best[call / 2] = std::min(best[call / 2], time.count());
    }
  }
  return best[0] / best[1];
}

struct Operands {
  Operands(DType type, const std::array<int64_t, 3>& mnk)
      : a(ValueOf(Tensor::Zeros(type, {mnk[0], mnk[2]}))),
        w(ValueOf(Tensor::Zeros(type, {mnk[2], mnk[1]}))),
        c(ValueOf(Tensor::Zeros(IsFloat(type) ? type : DType::kI32, {mnk[0], mnk[1]}))) {}

  Job OneShot(const Context& context) {
    return [=, this] { return MatMul(context, *a.View(), *w.View(), *c.MutableView()); };
  }
  Job Layer(const Context& context, WeightType type) {
    const MatMulPlan plan =
        ValueOf(PlanMatMul(context, ValueOf(PackWeights(context, *w.View(), {type}))));
    return [=, this] { return plan.Run(*a.View(), *c.MutableView()); };
  }

  Tensor a, w, c;
};

// On a new thread, which has no scratch yet.
int64_t ColdBytes(const Job& job) {
  const int64_t before = allocated_bytes;
  OnThreads(1, [&](int) { EXPECT_THAT(job(), IsOk()); });
  return allocated_bytes - before;
}

TEST(ScaleTest, TenTimesTheJobTakesAboutTenTimesTheTimeAndAtMostTheMemory) {
  const Context context({.threads = 1});
  using enum WeightType;
  for (const WeightType type : {kAuto, kF32, kInt8, kQ4_0}) {
    for (int axis = 0; axis < 3; ++axis) {
      SCOPED_TRACE(absl::StrFormat("%s, ten times %c", WeightTypeName(type), "MNK"[axis]));
      const DType dtype = type == kInt8 ? DType::kU8 : DType::kF32;
      std::array<int64_t, 3> shape = {64, 512, 512};
      Operands usual(dtype, shape);
      shape[axis] *= 10;
      Operands large(dtype, shape);
      const auto job = [&](Operands& operands) {
        return type == kAuto ? operands.OneShot(context) : operands.Layer(context, type);
      };
      // The larger job may leave a cache. What grew with the square would take 100 times as long.
      EXPECT_LT(TimeRatio(job(large), job(usual), 20), 20);
      EXPECT_LE(ColdBytes(job(large)), 10 * ColdBytes(job(usual)));
    }
  }
}

TEST(ScaleTest, EightThreadsForEachCoreAreAtMostAQuarterSlower) {
  EXPECT_TRUE(PassesInChild([] {
    // On more cores than one, a busy machine would seldom let a call have them all.
    ASSERT_TRUE(PinToOneCpu());
    const Context fitting({.threads = AvailableThreads()});
    ThreadPool hosts_pool(8);  // A context's own pool would stop at two.
    const Context crowded({.executor = &hosts_pool});
    for (const int64_t m : {1, 16, 128}) {
      Operands operands(DType::kF32, {m, 768, 768});
      for (const WeightType type : {WeightType::kF32, WeightType::kQ4_0}) {
        EXPECT_LE(TimeRatio(operands.Layer(crowded, type), operands.Layer(fitting, type), 1.25),
                  1.25)
            << m << " rows of " << WeightTypeName(type);
      }
    }
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}), 8);
  }));
}

TEST(ScaleTest, WithoutGeneratedCodeF32PrefillHasAtLeastHalfTheSpeedOfAvx2) {
  const Context avx2({.threads = 1, .isa = Isa::kAvx2});
  if (!avx2.status().ok() || avx2.info().isa != Isa::kAvx2) GTEST_SKIP() << "THIS CPU LACKS AVX2";
  const Context portable({.threads = 1, .isa = Isa::kPortable});
  Operands operands(DType::kF32, {128, 768, 768});
  EXPECT_LE(TimeRatio(operands.Layer(portable, WeightType::kF32),
                      operands.Layer(avx2, WeightType::kF32), 2),
            2);
}

TEST(ScaleTest, FlushedDenormalWeightsRunAtTheSpeedOfNormalOnes) {
  const Context flushing({.threads = 1, .flush_denormals = true});
  const Context exact({.threads = 1});
  double unflushed = 0;
  for (const int64_t m : {1, 64}) {
    Operands normal(DType::kF32, {m, 256, 256});
    Operands denormal(DType::kF32, {m, 256, 256});
    for (const auto& [operands, weight] : {std::pair{&normal, 1.0F}, {&denormal, 1e-40F}}) {
      std::fill_n(reinterpret_cast<float*>(operands->a.MutableView()->data()), m * 256, 0.7F);
      std::fill_n(reinterpret_cast<float*>(operands->w.MutableView()->data()), 256 * 256, weight);
    }
    const auto layer = [](Operands& operands, const Context& context) {
      return operands.Layer(context, WeightType::kF32);
    };
    EXPECT_LE(TimeRatio(layer(denormal, flushing), layer(normal, exact), 1.25), 1.25) << m;
    EXPECT_LE(TimeRatio(denormal.OneShot(flushing), normal.OneShot(exact), 1.25), 1.25) << m;
    unflushed =
        std::max(unflushed, TimeRatio(layer(denormal, exact), layer(normal, exact), INFINITY));
  }
  if (unflushed < 2) {
    GTEST_SKIP() << "THIS CPU CANNOT SHOW THAT FLUSHING HELPS: unflushed denormals take only "
                 << unflushed << " times as long";
  }
}

}  // namespace
}  // namespace kiln
