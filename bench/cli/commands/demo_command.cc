#include <kiln/kiln.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <random>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/cli/commands/commands.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

// The first feed-forward layer of GPT-2, on 128 tokens.
struct DemoLayer {
  static constexpr int64_t kM = 128;
  static constexpr int64_t kN = 3072;
  static constexpr int64_t kK = 768;

  DemoLayer() {
    std::minstd_rand random;
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (std::vector<float>* values : {&a, &w, &bias}) {
      std::ranges::generate(*values, [&] { return uniform(random); });
    }
  }

  // The largest error against double precision, relative to the largest result; NaN if any is.
  double Error() const {
    double error = 0;
    double largest = 0;
    for (int64_t row = 0; row < kM; ++row) {
      std::vector<double> sums(bias.begin(), bias.end());
      for (int64_t k = 0; k < kK; ++k) {
        const double factor = a[row * kK + k];
        for (int64_t col = 0; col < kN; ++col) sums[col] += factor * w[k * kN + col];
      }
      for (int64_t col = 0; col < kN; ++col) {
        const double difference = std::abs(c[row * kN + col] - sums[col]);
        if (std::isnan(difference)) return difference;
        error = std::max(error, difference);
        largest = std::max(largest, std::abs(sums[col]));
      }
    }
    return error / largest;
  }

  std::vector<float> a = std::vector<float>(kM * kK);
  std::vector<float> w = std::vector<float>(kK * kN);
  std::vector<float> bias = std::vector<float>(kN);
  std::vector<float> c = std::vector<float>(kM * kN);
};

}  // namespace

absl::Status RunDemo(const Context& context) {
  constexpr int64_t kM = DemoLayer::kM;
  constexpr int64_t kN = DemoLayer::kN;
  constexpr int64_t kK = DemoLayer::kK;
  constexpr double kTolerance = 1e-5;
  constexpr double kTimedSeconds = 0.5;

  DemoLayer layer;
  KILN_ASSIGN_OR_RETURN(const PackedWeights weights,
                        PackWeights(context, View(layer.w.data(), kK, kN)));
  KILN_ASSIGN_OR_RETURN(
      const MatMulPlan plan,
      PlanMatMul(context, weights, {.epilogue = Epilogue().Bias(View(layer.bias.data(), kN))}));
  const ContextInfo info = context.info();
  absl::PrintF("product: %dx%dx%d (MxNxK) in f32 with a bias, as in GPT-2's feed-forward layer\n",
               kM, kN, kK);
  absl::PrintF("machine: %s, %s, %d thread(s)\n", info.cpu, IsaName(info.isa), info.threads);
  absl::PrintF("kernel: %s\n", absl::StripTrailingAsciiWhitespace(plan.Describe(kM)));

  std::vector<double> seconds;
  for (double total = 0; total < kTimedSeconds;) {
    const auto start = std::chrono::steady_clock::now();
    KILN_RETURN_IF_ERROR(plan.Run(View(layer.a.data(), kM, kK), View(layer.c.data(), kM, kN)));
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    total += seconds.emplace_back(elapsed.count());
  }
  const double error = layer.Error();
  if (std::isnan(error) || error > kTolerance) {
    return absl::InternalError(absl::StrFormat(
        "the result is off by %.1e against double precision. Run kiln check", error));
  }
  absl::PrintF("check: ok, within %.1e of double precision, relative to the largest result\n",
               error);
  const KernelCacheStats stats = context.cache_stats();
  absl::PrintF("generated: %d kernel(s) in %.0f us\n", stats.kernels,
               static_cast<double>(stats.compile_nanoseconds) / 1e3);
  const double median = bench::Median(seconds);
  absl::PrintF("speed: %.1f GFLOP/s (%.2f ms, the median of %d calls)\n",
               2.0 * kM * kN * kK / median / 1e9, median * 1e3, seconds.size());
  return absl::OkStatus();
}

}  // namespace kiln::cli
