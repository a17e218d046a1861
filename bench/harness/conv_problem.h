#ifndef KILN_BENCH_HARNESS_CONV_PROBLEM_H_
#define KILN_BENCH_HARNESS_CONV_PROBLEM_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "kiln/bench/harness/contest.h"
#include "kiln/bench/harness/conv_shape.h"
#include "kiln/bench/harness/product_type.h"

namespace kiln::bench {

// The operands that all contenders share. Values are uniform: in -1..1, or over a byte's range.
class ConvProblem {
 public:
  // `cold` asks contenders to rotate over enough copies of the filter that it comes from DRAM.
  // Otherwise they rotate over `layers` copies, as a chain of such layers would.
  // Whatever the order `in_memory` of the image and the output, their views have channels last.
  ConvProblem(const ConvShape& shape, const ProductType& type, bool cold,
              ChannelOrder in_memory = ChannelOrder::kLast, size_t layers = 1);

  const ConvShape& shape() const { return shape_; }
  const ProductType& type() const { return type_; }
  const MutableView& image() const { return image_; }
  const MutableView& filter() const { return filter_; }
  const MutableView& output() const { return output_; }
  ChannelOrder in_memory() const { return in_memory_; }
  bool cold() const { return cold_; }
  size_t copies() const { return copies_; }
  // Which copy of the filter a call must use.
  size_t NextCopy() { return copy_ = copy_ + 1 == copies_ ? 0 : copy_ + 1; }

  // Calls the contender and holds all of the output against double precision. Integer sums must be
  // exact.
  absl::Status Check(const Contender& contender) const;

 private:
  MutableView RandomOperand(DType dtype, const std::vector<int64_t>& extents,
                            ChannelOrder in_memory);
  void ComputeExpected();

  ConvShape shape_;
  ProductType type_;
  bool cold_;
  ChannelOrder in_memory_;
  size_t copies_ = 1;
  size_t copy_ = 0;
  std::vector<std::shared_ptr<std::byte>> memory_;
  MutableView image_;
  MutableView filter_;
  MutableView output_;
  std::vector<double> expected_;
};

// A contest without contenders, which keeps the problem alive. Taps on the padding count as work,
// so one who skips them may pass the limit.
Contest ContestOn(const std::shared_ptr<ConvProblem>& problem);

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_CONV_PROBLEM_H_
