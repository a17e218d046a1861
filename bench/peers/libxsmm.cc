// For the interface of version 1. Packages of version 2 need a newer C library than Debian 12's.

#include <libxsmm.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kiln/bench/peers/peers.h"

namespace kiln::bench {
namespace {

constexpr const char* kLibxsmm = "libxsmm";
// It has no cache blocking, and is meant for nothing larger.
constexpr int64_t kLongestSide = 128;

// libxsmm is column-major, so it computes the transpose of C from those of W and A.
Contenders LibxsmmMatMul(MatMulProblem& problem) {
  const auto [m, n, k, batch] = problem.shape();
  const MatMulMode& mode = problem.mode();
  if (std::max({m, n, k}) > kLongestSide || mode.blas_only || mode.order != WeightOrder::kKxN) {
    return std::vector<Contender>{};
  }
  const float beta = 0;
  const int prefetch = LIBXSMM_GEMM_PREFETCH_NONE;
  const libxsmm_smmfunction kernel = libxsmm_smmdispatch(
      static_cast<int>(n), static_cast<int>(m), static_cast<int>(k), /*lda=*/nullptr,
      /*ldb=*/nullptr, /*ldc=*/nullptr, /*alpha=*/nullptr, &beta, /*flags=*/nullptr, &prefetch);
  if (kernel == nullptr) return std::vector<Contender>{};
  const auto call = [&problem, kernel, weights = problem.Weights(WeightOrder::kKxN)] {
    const auto [m, n, k, batch] = problem.shape();
    const float* w = weights[problem.NextCopy()];
    for (int64_t item = 0; item < batch; ++item) {
      kernel(w + item * k * n, problem.a() + item * m * k, problem.c() + item * m * n);
    }
    return absl::OkStatus();
  };
  return std::vector<Contender>{{kLibxsmm, "a kernel dispatched beforehand, on one thread", call}};
}

}  // namespace

Peer Libxsmm() {
  libxsmm_init();
  return {.name = kLibxsmm,
          .version = absl::StrCat("libxsmm ", LIBXSMM_VERSION, " ", libxsmm_get_target_arch()),
          .matmul = LibxsmmMatMul};
}

}  // namespace kiln::bench
