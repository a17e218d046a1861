// The commands that read no file.

#include <kiln/kiln.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/cli/array.h"
#include "kiln/bench/cli/commands.h"
#include "kiln/bench/harness/matmul_shape.h"
#include "kiln/bench/harness/product_type.h"
#include "kiln/core/status_macros.h"
#include "kiln/ops/self_check.h"

namespace kiln::cli {
namespace {

// A view with a shape and no elements, which is all that ExplainMatMul needs.
MutableView Placeholder(DType dtype, int64_t batch, int64_t rows, int64_t cols) {
  return {nullptr, batch == 1 ? Layout::Strided(dtype, {rows, cols}, {})
                              : Layout::Strided(dtype, {batch, rows, cols}, {})};
}

absl::StatusOr<Explanation> Explain(const Context& context, const DumpArguments& arguments) {
  KILN_ASSIGN_OR_RETURN(const bench::MatMulShape shape, bench::ParseMatMulShape(arguments.shape));
  KILN_ASSIGN_OR_RETURN(const bench::ProductType type, bench::ParseProductType(arguments.type));
  const auto [m, n, k, batch] = shape;
  const MutableView a = Placeholder(type.a, batch, m, k);
  const MutableView c = Placeholder(type.c(), batch, m, n);
  if (!arguments.prepacked && type.packed == WeightType::kAuto) {
    const MutableView w = arguments.transpose_w ? Placeholder(type.w, batch, n, k).Transposed()
                                                : Placeholder(type.w, batch, k, n);
    return ExplainMatMul(context, a, w, c, type.options());
  }
  const WeightFormat format = ResolveWeightFormat({.type = type.packed}, type.w);
  KILN_ASSIGN_OR_RETURN(const int64_t bytes, PackedWeightsBytes(format, n, k));
  KILN_ASSIGN_OR_RETURN(const Array memory, Array::Allocate(DType::kU8, {bytes}));
  std::memset(memory.data.get(), 0, bytes);
  KILN_ASSIGN_OR_RETURN(
      const PackedWeights weights,
      PackedWeights::Wrap(format, n, k, absl::MakeSpan(memory.data.get(), bytes)));
  return ExplainMatMul(context, a, weights, c, type.options());
}

// The first feed-forward layer of GPT-2, on 128 tokens.
struct DemoLayer {
  static constexpr int64_t kM = 128;
  static constexpr int64_t kN = 3072;
  static constexpr int64_t kK = 768;

  DemoLayer() {
    std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same demo every time.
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

absl::Status RunInfo(const Context& context) {
  const ContextInfo info = context.info();
  absl::PrintF("version: %s\ncpu: %s\ncores: %d\n", Version(), info.cpu, info.cores);
  absl::PrintF("caches: L1 %d KiB, L2 %d KiB, L3 %d KiB\n", info.l1_bytes >> 10,
               info.l2_bytes >> 10, info.l3_bytes >> 10);
  absl::PrintF("isa: %s\nwhy: %s\nthreads: %d\n", IsaName(info.isa), info.isa_reason, info.threads);
  return absl::OkStatus();
}

absl::Status RunDump(const Context& context, const DumpArguments& arguments) {
  KILN_ASSIGN_OR_RETURN(const Explanation explanation, Explain(context, arguments));
  absl::PrintF("%s\n\n%s", absl::StripTrailingAsciiWhitespace(explanation.summary),
               explanation.listing);
  return absl::OkStatus();
}

absl::Status RunCheck(const Context& context, const SelfCheckOptions& options) {
  absl::PrintF("isa: %s\n", IsaName(context.info().isa));
  if (options.seven_bit) absl::PrintF("list: seven-bit, whose 8-bit operands stay in 0..127\n");
  std::fflush(stdout);  // If a kernel crashes, this line is the clue.
  KILN_ASSIGN_OR_RETURN(const SelfCheckReport report, SelfCheck(context, options));
  int failures = 0;
  for (const SelfCheckReport::Family& family : report.families) {
    if (family.failure.empty()) {
      absl::PrintF("%s: ok, %d problems\n", family.name, family.problems);
    } else {
      absl::PrintF("%s: FAILED: %s\n", family.name, family.failure);
      ++failures;
    }
  }
  absl::PrintF("digest: %016x\n", report.digest);
  if (failures == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("%d of %d kernel families differ from the reference",
                                             failures, report.families.size()));
}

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
  absl::PrintF("generated: %d kernel(s) in %.0f us\n", stats.misses,
               static_cast<double>(stats.compile_nanoseconds) / 1e3);
  std::ranges::sort(seconds);
  const double median = seconds[seconds.size() / 2];
  absl::PrintF("speed: %.1f GFLOP/s (%.2f ms, the median of %d calls)\n",
               2.0 * kM * kN * kK / median / 1e9, median * 1e3, seconds.size());
  return absl::OkStatus();
}

}  // namespace kiln::cli
