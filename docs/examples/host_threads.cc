// An engine whose threads are already running: each does its share of a layer, in its own scratch.

#include <kiln/kiln.h>

#include <algorithm>
#include <cstddef>
#include <iostream>
#include <thread>
#include <vector>

int main() {
  constexpr int kThreads = 2, kM = 8, kN = 512, kK = 256;
  const std::vector<float> w(kK * kN, 0.5), x(kM * kK, 2);
  std::vector<float> y(kM * kN);
  const kiln::TensorView input = kiln::View(x.data(), kM, kK);
  const kiln::MutableView output = kiln::View(y.data(), kM, kN);

  // At load time. With one thread, the context never starts any of its own.
  const kiln::Context context({.threads = 1});
  const kiln::PackedWeights weights =
      kiln::PackWeights(context, kiln::View(w.data(), kK, kN)).value();
  const kiln::MatMulPlan layer = kiln::PlanMatMul(context, weights).value();
  const int64_t scratch_bytes = layer.ScratchBytes(input, output, {}, kThreads).value();

  const auto worker = [&](int share) {
    std::vector<std::byte> scratch(scratch_bytes);
    const kiln::Resources resources = {share, kThreads, absl::MakeSpan(scratch)};
    absl::Status status = layer.WarmUp(input, output, {}, resources);
    // For each request. The engine's own barrier comes next.
    status.Update(layer.Run(input, output, {}, resources));
    if (!status.ok()) std::cerr << status << "\n";
  };
  std::thread other(worker, 1);
  worker(0);
  other.join();

  std::cout << y.front() << " ... " << y.back() << "\n";
  return std::ranges::count(y, kK) == kM * kN ? 0 : 1;
}
