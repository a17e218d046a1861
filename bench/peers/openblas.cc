#include <cblas.h>

#include "absl/strings/str_cat.h"
#include "kiln/bench/peers/peers.h"

namespace kiln::bench {
namespace {

constexpr const char* kOpenBlas = "openblas";

void Multiply(int m, int n, int k, bool transposed_a, WeightOrder order, const float* a,
              const float* w, float* c) {
  const bool kxn = order == WeightOrder::kKxN;
  const int a_cols = transposed_a ? m : k;
  const int w_cols = kxn ? n : k;
  const CBLAS_TRANSPOSE a_form = transposed_a ? CblasTrans : CblasNoTrans;
  if (m == 1) {
    cblas_sgemv(CblasRowMajor, kxn ? CblasTrans : CblasNoTrans, kxn ? k : n, w_cols, 1, w, w_cols,
                a, 1, 0, c, 1);
  } else if (n == 1) {
    cblas_sgemv(CblasRowMajor, a_form, transposed_a ? k : m, a_cols, 1, a, a_cols, w, 1, 0, c, 1);
  } else {
    cblas_sgemm(CblasRowMajor, a_form, kxn ? CblasNoTrans : CblasTrans, m, n, k, 1, a, a_cols, w,
                w_cols, 0, c, n);
  }
}

// OpenBLAS can't keep weights packed, so the most that it can prepare is their order.
Contenders OpenBlasMatMul(MatMulProblem& problem) {
  std::vector<Contender> contenders;
  for (const WeightOrder order : problem.orders()) {
    const auto call = [&problem, order, weights = problem.Weights(order)] {
      const auto [m, n, k, batch] = problem.shape();
      const float* w = weights[problem.NextCopy()];
      for (int64_t item = 0; item < batch; ++item) {
        Multiply(static_cast<int>(m), static_cast<int>(n), static_cast<int>(k),
                 problem.mode().transposed_a, order, problem.a() + item * m * k, w + item * k * n,
                 problem.c() + item * m * n);
      }
      return absl::OkStatus();
    };
    const char* routine = problem.shape().m == 1 || problem.shape().n == 1 ? "sgemv " : "sgemm ";
    contenders.push_back({kOpenBlas, absl::StrCat(routine, OrderName(order)), call});
  }
  return contenders;
}

}  // namespace

Peer OpenBlas() {
  return {.name = kOpenBlas, .version = openblas_get_config(), .matmul = OpenBlasMatMul};
}

}  // namespace kiln::bench
