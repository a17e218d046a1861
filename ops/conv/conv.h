#ifndef KILN_OPS_CONV_CONV_H_
#define KILN_OPS_CONV_CONV_H_

#include <array>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/ops/epilogue/epilogue.h"
#include "kiln/ops/epilogue/quantization.h"
#include "kiln/ops/gemm/description.h"
#include "kiln/ops/runtime/context.h"
#include "kiln/ops/runtime/resources.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// The order of the axes. Strides are free in either, so any other layout is a permuted view.
enum class ChannelOrder : uint8_t {
  kLast,   // Images [N, spatial..., C]; filter [O, spatial..., C / groups].
  kFirst,  // Images [N, C, spatial...]; filter [O, C / groups, spatial...].
};

struct ConvOptions {
  ChannelOrder order = ChannelOrder::kLast;
  // One entry for each spatial axis, outermost first. The rest are ignored.
  std::array<int64_t, 3> strides = {1, 1, 1};
  std::array<int64_t, 3> dilations = {1, 1, 1};
  std::array<int64_t, 3> pad_before = {};
  std::array<int64_t, 3> pad_after = {};
  int64_t groups = 1;
  // A vector gives a value per output channel. Other operands broadcast against the output.
  Epilogue epilogue = {};
  // For 8-bit images and filters. The image's zero point is a scalar, and is what padding holds.
  Quantization quantization = {};
  // Lets 3x3 filters of floats at stride 1 use Winograd's method, which is faster and rounds
  // differently. The bits then depend on the image's size, but still not on the batch, the threads
  // or the ISA.
  bool fast_math = false;
};

// The output's extents, for images of one, two or three spatial axes.
KILN_API absl::StatusOr<std::vector<int64_t>> ConvOutputShape(const Layout& input,
                                                              const Layout& filter,
                                                              const ConvOptions& options = {});

// Cross-correlation, as in every inference engine. It never builds the im2col matrix or a padded
// image, yet for finite weights has the bits of MatMul on that matrix, with depth running over
// (tap, channel). The output may share no element with the input or the filter.
KILN_API absl::Status Conv(const Context& context, const TensorView& input,
                           const TensorView& filter, const MutableView& output,
                           const ConvOptions& options = {}, const Resources& resources = {});

// The least Resources::scratch for that call or, with `shares`, for any one of its shares. The data
// of the input, the filter and the output may be null.
KILN_API absl::StatusOr<int64_t> ConvScratchBytes(const Context& context, const TensorView& input,
                                                  const TensorView& filter,
                                                  const MutableView& output,
                                                  const ConvOptions& options = {}, int shares = 0);

// How a call would run, without running it. The data of the views may be null.
KILN_API absl::StatusOr<Description> DescribeConv(const Context& context, const TensorView& input,
                                                  const TensorView& filter,
                                                  const MutableView& output,
                                                  const ConvOptions& options = {});

// A packed filter with its options, ready for images of any size. Immutable, cheap to copy, and
// safe to run from many threads at once.
class ConvPlan {
 public:
  // `operands` are the views that PerCall slots stand for.
  KILN_API absl::Status Run(const TensorView& input, const MutableView& output,
                            absl::Span<const TensorView> operands = {},
                            const Resources& resources = {}) const;
  // These three are as for MatMulPlan. The data of the views may be null.
  KILN_API absl::StatusOr<int64_t> ScratchBytes(const TensorView& input, const MutableView& output,
                                                absl::Span<const TensorView> operands = {},
                                                int shares = 0) const;
  KILN_API absl::Status WarmUp(const TensorView& input, const MutableView& output,
                               absl::Span<const TensorView> operands = {},
                               const Resources& resources = {}) const;
  KILN_API absl::StatusOr<Description> Describe(const TensorView& input, const MutableView& output,
                                                absl::Span<const TensorView> operands = {}) const;

  // The same convolution with other padding, as "same" padding needs for images of another size. It
  // shares the packed filter, and is cheap enough to make for each run.
  KILN_API absl::StatusOr<ConvPlan> WithPadding(const std::array<int64_t, 3>& pad_before,
                                                const std::array<int64_t, 3>& pad_after) const;
  // The same with another epilogue and quantisation, for layers that have one filter in common.
  KILN_API absl::StatusOr<ConvPlan> WithEpilogue(const Epilogue& epilogue,
                                                 const Quantization& quantization = {}) const;

  // The memory that the packed filter takes. With fast_math, it grows when a run or a warm-up first
  // needs one of Winograd's three transformed filters.
  KILN_API int64_t packed_bytes() const;
  // Writes the filter's exact values back, to a tensor of its shape.
  KILN_API absl::Status UnpackFilter(const MutableView& filter) const;

 private:
  struct State;
  friend absl::StatusOr<ConvPlan> PlanConv(const Context&, const TensorView&, const ConvOptions&);
  explicit ConvPlan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

// The plan shares the context, and copies the filter and the values of the options' views. It
// refuses a vector of the wrong length; what depends on the images is checked by each run.
KILN_API absl::StatusOr<ConvPlan> PlanConv(const Context& context, const TensorView& filter,
                                           const ConvOptions& options = {});

}  // namespace kiln

#endif  // KILN_OPS_CONV_CONV_H_
