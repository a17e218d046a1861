#ifndef KILN_BENCH_CONV_PROBLEM_H_
#define KILN_BENCH_CONV_PROBLEM_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "kiln/bench/contest.h"

namespace kiln::bench {

// One square image under a square filter, padded by half the filter on every side.
struct SquareConv {
  int64_t side;
  int64_t in_channels;
  int64_t out_channels;
  int64_t filter_side;
  int64_t stride = 1;
  int64_t groups = 1;

  int64_t padding() const { return filter_side / 2; }
  int64_t out_side() const { return (side + 2 * padding() - filter_side) / stride + 1; }
  int64_t group_channels() const { return in_channels / groups; }
  int64_t depth() const { return filter_side * filter_side * group_channels(); }
  int64_t output_count() const { return out_side() * out_side() * out_channels; }
};

// The f32 operands that all contenders share, with channels last.
class ConvProblem {
 public:
  explicit ConvProblem(const SquareConv& shape);

  const SquareConv& shape() const { return shape_; }
  float* image() const { return image_.get(); }
  float* filter() const { return filter_.get(); }
  float* output() const { return output_.get(); }

  // Calls the contender and holds all of the output against double precision.
  absl::Status Check(const Contender& contender) const;

 private:
  double Expected(int64_t y, int64_t x, int64_t channel) const;

  SquareConv shape_;
  std::shared_ptr<float> image_;
  std::shared_ptr<float> filter_;
  std::shared_ptr<float> output_;
};

}  // namespace kiln::bench

#endif  // KILN_BENCH_CONV_PROBLEM_H_
