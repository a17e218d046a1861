#include "kiln/bench/conv_problem.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "absl/strings/str_format.h"
#include "kiln/bench/random_values.h"
#include "kiln/core/status_macros.h"

namespace kiln::bench {

ConvProblem::ConvProblem(const SquareConv& shape)
    : shape_(shape),
      image_(RandomFloats(shape.side * shape.side * shape.in_channels, 1)),
      filter_(RandomFloats(shape.out_channels * shape.depth(), 2)),
      output_(Allocate<float>(shape.output_count())) {}

double ConvProblem::Expected(int64_t y, int64_t x, int64_t channel) const {
  const auto [side, in_channels, out_channels, filter_side, stride, groups] = shape_;
  const int64_t count = shape_.group_channels();
  const float* group = image() + channel / (out_channels / groups) * count;
  double sum = 0;
  for (int64_t tap = 0; tap < filter_side * filter_side; ++tap) {
    const int64_t row = y * stride + tap / filter_side - shape_.padding();
    const int64_t col = x * stride + tap % filter_side - shape_.padding();
    if (std::min(row, col) < 0 || std::max(row, col) >= side) continue;
    const float* weights = filter() + channel * shape_.depth() + tap * count;
    sum =
        std::inner_product(weights, weights + count, group + (row * side + col) * in_channels, sum);
  }
  return sum;
}

absl::Status ConvProblem::Check(const Contender& contender) const {
  std::fill_n(output(), shape_.output_count(), std::numeric_limits<float>::quiet_NaN());
  KILN_RETURN_IF_ERROR(contender.call());
  const double tolerance = 1e-5 * std::sqrt(static_cast<double>(shape_.depth()));
  for (int64_t i = 0; i < shape_.output_count(); ++i) {
    const int64_t pixel = i / shape_.out_channels;
    const double expected =
        Expected(pixel / shape_.out_side(), pixel % shape_.out_side(), i % shape_.out_channels);
    if (std::abs(output()[i] - expected) <= tolerance) continue;
    return absl::InternalError(
        absl::StrFormat("output %d is %g, not %g", i, output()[i], expected));
  }
  return absl::OkStatus();
}

}  // namespace kiln::bench
