#include "kiln/bench/harness/matmul_problem.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_format.h"
#include "kiln/bench/harness/memory.h"
#include "kiln/bench/harness/random_values.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::bench {
namespace {

std::vector<double> Multiply(const float* matrix, int64_t rows, const std::vector<double>& vector) {
  std::vector<double> product(rows);
  for (double& sum : product) {
    for (const double factor : vector) sum += *matrix++ * factor;
  }
  return product;
}

std::shared_ptr<float> Transposes(const float* from, int64_t batch, int64_t rows, int64_t cols) {
  auto transposes = Allocate<float>(batch * rows * cols);
  for (int64_t item = 0; item < batch; ++item) {
    float* to = transposes.get() + item * rows * cols;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) to[col * rows + row] = *from++;
    }
  }
  return transposes;
}

}  // namespace

MatMulProblem::MatMulProblem(const MatMulShape& shape, const MatMulMode& mode)
    : shape_(shape),
      mode_(mode),
      copies_(mode.cold ? ColdCopies(weight_count() * sizeof(float)) : 1),
      a_(RandomFloats(shape.batch * shape.m * shape.k, 1)),
      stored_a_(mode.transposed_a ? Transposes(a_.get(), shape.batch, shape.m, shape.k) : a_),
      w_(RandomFloats(weight_count(), 2)),
      c_(Allocate<float>(shape.batch * shape.m * shape.n)) {}

std::vector<WeightOrder> MatMulProblem::orders() const {
  if (mode_.prepacked) return {WeightOrder::kKxN, WeightOrder::kNxK};
  return {mode_.order};
}

std::vector<float*> MatMulProblem::Weights(WeightOrder order) {
  const auto [m, n, k, batch] = shape_;
  const int64_t stride = (weight_count() + 15) / 16 * 16;  // Each copy starts a cache line.
  std::shared_ptr<float>& memory = copies_by_order_[static_cast<size_t>(order)];
  if (memory == nullptr) {
    memory = Allocate<float>(static_cast<int64_t>(copies_) * stride);
    const auto source = order == WeightOrder::kKxN ? w_ : Transposes(w_.get(), batch, k, n);
    for (size_t copy = 0; copy < copies_; ++copy) {
      std::copy_n(source.get(), weight_count(), memory.get() + copy * stride);
    }
  }
  std::vector<float*> copies(copies_);
  for (size_t copy = 0; copy < copies_; ++copy) copies[copy] = memory.get() + copy * stride;
  return copies;
}

// Freivalds' test: with x a vector of random signs, Cx = A(Wx) involves every element of C and
// takes only quadratic time.
absl::Status MatMulProblem::Check(const Contender& contender) {
  const auto [m, n, k, batch] = shape_;
  std::fill_n(c(), batch * m * n, std::numeric_limits<float>::quiet_NaN());
  KILN_RETURN_IF_ERROR(contender.call());

  std::vector<double> signs(n);
  const auto draws = RandomFloats(n, 3);
  for (int64_t col = 0; col < n; ++col) signs[col] = draws.get()[col] < 0 ? -1 : 1;
  // An element of Cx sums N * K products, so its size is about the root of that.
  const double tolerance = 1e-5 * std::sqrt(static_cast<double>(n * k));
  for (int64_t item = 0; item < batch; ++item) {
    const std::vector<double> actual = Multiply(c() + item * m * n, m, signs);
    const std::vector<double> expected =
        Multiply(a_.get() + item * m * k, m, Multiply(w_.get() + item * k * n, k, signs));
    for (int64_t row = 0; row < m; ++row) {
      if (std::abs(actual[row] - expected[row]) <= tolerance) continue;
      return absl::InternalError(
          absl::StrFormat("row %d of matrix %d is wrong: a signed sum of it is %g, not %g", row,
                          item, actual[row], expected[row]));
    }
  }
  return absl::OkStatus();
}

Contest ContestOn(const std::shared_ptr<MatMulProblem>& problem) {
  const auto weights = static_cast<double>(problem->weight_count());
  return {.check = [problem](const Contender& one) { return problem->Check(one); },
          .operations = 2 * static_cast<double>(problem->shape().m) * weights,
          .bytes = weights * sizeof(float),
          .bytes_come_from_dram = problem->mode().cold};
}

}  // namespace kiln::bench
