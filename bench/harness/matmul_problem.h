#ifndef KILN_BENCH_HARNESS_MATMUL_PROBLEM_H_
#define KILN_BENCH_HARNESS_MATMUL_PROBLEM_H_

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/bench/harness/matmul_shape.h"

namespace kiln::bench {

enum class WeightOrder : uint8_t { kKxN, kNxK };

constexpr const char* OrderName(WeightOrder order) {
  return order == WeightOrder::kKxN ? "KxN" : "NxK";
}

struct MatMulMode {
  // Contenders may rearrange the weights beforehand as they please.
  bool prepacked = false;
  WeightOrder order = WeightOrder::kKxN;
  // Calls rotate over enough copies of the weights that they come from DRAM.
  bool cold = false;
  // Only a BLAS is a rival. Then A may be stored KxM.
  bool blas_only = false;
  bool transposed_a = false;

  friend bool operator==(const MatMulMode&, const MatMulMode&) = default;
};

// The f32 operands that all contenders share. C is row-major and batches are contiguous.
class MatMulProblem {
 public:
  MatMulProblem(const MatMulShape& shape, const MatMulMode& mode);

  const MatMulShape& shape() const { return shape_; }
  const MatMulMode& mode() const { return mode_; }
  float* a() const { return stored_a_.get(); }
  float* c() const { return c_.get(); }
  int64_t weight_count() const { return shape_.batch * shape_.k * shape_.n; }

  // The orders in which a contender may take plain weights.
  std::vector<WeightOrder> orders() const;
  // Every copy of the weights. A contender that packs them keeps as many packed copies.
  std::vector<float*> Weights(WeightOrder order);
  // Which copy a call must use.
  size_t NextCopy() { return copy_ = copy_ + 1 == copies_ ? 0 : copy_ + 1; }

  // Calls the contender and holds all of C against double precision.
  absl::Status Check(const Contender& contender);

 private:
  MatMulShape shape_;
  MatMulMode mode_;
  size_t copies_;
  size_t copy_ = 0;
  std::shared_ptr<float> a_;  // MxK.
  std::shared_ptr<float> stored_a_;
  std::shared_ptr<float> w_;  // KxN.
  std::shared_ptr<float> c_;
  std::array<std::shared_ptr<float>, 2> copies_by_order_;
};

// A contest without contenders, which keeps the problem alive.
Contest ContestOn(const std::shared_ptr<MatMulProblem>& problem);

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_MATMUL_PROBLEM_H_
