#ifndef KILN_BENCH_HARNESS_LAYER_PROBLEM_H_
#define KILN_BENCH_HARNESS_LAYER_PROBLEM_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/bench/harness/layer_weights.h"
#include "kiln/storage/tensor/view.h"

namespace kiln::bench {

// What a contender makes of each sum before it stores it.
struct Finish {
  DType dtype;
  std::function<double(double sum, int64_t col)> function;
  double tolerance = 0;  // Beyond that of the sum.
};

// Scales each sum by its column's factor, and rounds it to i8.
Finish RequantizedToS8(const std::function<float(int64_t col)>& scale_of);

// M rows through a layer of any type, whose weights contenders may prepare as they please. A and C
// are row-major. Float activations are bell-shaped, and integer ones uniform over their full range.
class LayerProblem {
 public:
  LayerProblem(std::shared_ptr<LayerWeights> weights, int64_t m);

  LayerWeights& weights() const { return *weights_; }
  int64_t m() const { return m_; }
  template <typename T>
  T* a() const {
    return reinterpret_cast<T*>(a_.get());
  }
  template <typename T>
  T* c() const {
    return reinterpret_cast<T*>(c_.get());
  }
  TensorView a_view() const;
  MutableView c_view(DType dtype) const;
  // Which copy of the weights a call must use.
  size_t NextCopy() { return copy_ = copy_ + 1 == weights_->copies ? 0 : copy_ + 1; }

  // Scales the sums of an integer product so that they fill most of i8.
  float RequantizationScale() const;

  // Calls the contender, and holds all of C against the product, in double precision, of A and the
  // decoded weights. Integer sums must be exact.
  absl::Status Check(const Contender& contender, const std::optional<Finish>& finish = {});
  // The same with the top bit of each u8 activation cleared, for one whose sums of pairs saturate.
  absl::Status CheckOnSevenBits(const Contender& contender);
  // Under each name, the least relative RMS error of the bare products checked.
  const std::map<std::string, double>& errors() const { return errors_; }

 private:
  void ComputeSums();

  std::shared_ptr<LayerWeights> weights_;
  int64_t m_;
  size_t copy_ = 0;
  std::shared_ptr<std::byte> a_;
  std::shared_ptr<std::byte> c_;
  std::vector<double> sums_;   // M x the weights' period.
  std::vector<double> norms_;  // Of A's rows.
  std::map<std::string, double> errors_;
};

// A contest without contenders, which keeps the problem alive.
Contest ContestOn(const std::shared_ptr<LayerProblem>& problem);

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_LAYER_PROBLEM_H_
