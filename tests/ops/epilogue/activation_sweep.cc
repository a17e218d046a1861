// Runs every finite f32 through each fused activation, on the ISA that KILN_ISA selects, and prints
// the worst error against double precision. Fails if one passes the tolerance.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "kiln/kiln.h"
#include "kiln/tests/ops/epilogue/activations.h"

namespace kiln {
namespace {

// Divides the floats of one exponent, so a batch is evenly spaced.
constexpr uint32_t kBatch = 4096;
// The definition is evaluated at every kSpan-th float and interpolated in between, which is far
// faster. A span is at most 2^-17 of |x|, so for these functions that adds an error below 1e-10.
constexpr uint32_t kSpan = 64;

struct Worst {
  double error = 0;
  float x = 0;
};

// The results for the kSpan floats from the bit pattern `first`.
void CheckSpan(const Activation& activation, uint32_t first, const float* results, Worst& worst) {
  const double begin = activation.exact(std::bit_cast<float>(first));
  const double slope =
      (activation.exact(std::bit_cast<float>(first + kSpan - 1)) - begin) / (kSpan - 1);
  const double allowed = worst.error * std::max(1.0, std::abs(begin) - kSpan * std::abs(slope));
  for (uint32_t i = 0; i < kSpan; ++i) {
    if (std::abs(results[i] - (begin + slope * i)) <= allowed) continue;
    const float x = std::bit_cast<float>(first + i);
    const double error = Activation::Error(results[i], activation.exact(x));
    if (error > worst.error) worst = {error, x};
  }
}

absl::StatusOr<Worst> Sweep(const Context& context, const Activation& activation) {
  std::vector<uint32_t> patterns(kBatch);
  std::vector<float> results(kBatch);
  // The inputs enter as a residual on an empty product, since multiplying denormals is slow.
  const float* none = nullptr;
  MatMulOptions options;
  options.epilogue.Add(TensorView(patterns.data(), View(none, kBatch / 64, 64).layout()));
  (options.epilogue.*activation.append)();
  Worst worst;
  // Inputs near 1 come first. They have the largest errors, so few later ones need a closer look.
  for (uint64_t done = 0; done < uint64_t{1} << 32; done += kBatch) {
    const auto first = static_cast<uint32_t>(std::bit_cast<uint32_t>(1.0F) + done);
    if (!std::isfinite(std::bit_cast<float>(first))) continue;
    for (uint32_t i = 0; i < kBatch; ++i) patterns[i] = first + i;
    absl::Status status = MatMul(context, View(none, kBatch / 64, 0), View(none, 0, 64),
                                 View(results.data(), kBatch / 64, 64), options);
    if (!status.ok()) return status;
    for (uint32_t i = 0; i < kBatch; i += kSpan)
      CheckSpan(activation, first + i, &results[i], worst);
  }
  return worst;
}

}  // namespace
}  // namespace kiln

int main() {
  const kiln::Context context({.threads = 1});
  std::printf("isa: %s\n", kiln::IsaName(context.info().isa));
  bool passed = true;
  for (const kiln::Activation& activation : kiln::kActivations) {
    const absl::StatusOr<kiln::Worst> worst = kiln::Sweep(context, activation);
    if (!worst.ok()) {
      std::fprintf(stderr, "%s\n", worst.status().ToString().c_str());
      return 1;
    }
    std::printf("%-10s worst error %.3g * max(1, |result|), at %.9g\n", activation.name,
                worst->error, worst->x);
    std::fflush(stdout);
    passed &= worst->error <= kiln::Activation::kTolerance;
  }
  return passed && context.cache_stats().failures == 0 ? 0 : 1;
}
