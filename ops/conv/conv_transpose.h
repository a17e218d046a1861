#ifndef KILN_OPS_CONV_CONV_TRANSPOSE_H_
#define KILN_OPS_CONV_CONV_TRANSPOSE_H_

#include <array>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/ops/conv/conv.h"

namespace kiln {

// Images are as for Conv. The filter is that of the convolution that is transposed, as in PyTorch
// and ONNX: [C, spatial..., O / groups] with channels last, and [C, O / groups, spatial...] with
// channels first.
struct ConvTransposeOptions {
  ChannelOrder order = ChannelOrder::kLast;
  // One entry for each spatial axis, outermost first. The rest are ignored.
  std::array<int64_t, 3> strides = {1, 1, 1};
  std::array<int64_t, 3> dilations = {1, 1, 1};
  std::array<int64_t, 3> pad_before = {};  // These two are cut off the output.
  std::array<int64_t, 3> pad_after = {};
  // Lengthens the output at its end, by less than the stride or the dilation.
  std::array<int64_t, 3> output_padding = {};
  int64_t groups = 1;
  // These two are as for Conv.
  Epilogue epilogue = {};
  Quantization quantization = {};
};

// The output's extents. On each spatial axis, that is
//     (input - 1) * stride + (taps - 1) * dilation + 1 - pad_before - pad_after + output_padding.
KILN_API absl::StatusOr<std::vector<int64_t>> ConvTransposeOutputShape(
    const Layout& input, const Layout& filter, const ConvTransposeOptions& options = {});

// Transposed convolution: input position i and tap t add to the output at
// i * stride + t * dilation - pad_before. Only those products are computed, and no zero is ever
// inserted. The output may share no element with the input or the filter.
KILN_API absl::Status ConvTranspose(const Context& context, const TensorView& input,
                                    const TensorView& filter, const MutableView& output,
                                    const ConvTransposeOptions& options = {},
                                    const Resources& resources = {});

// These two are as for Conv. The data of the views may be null.
KILN_API absl::StatusOr<int64_t> ConvTransposeScratchBytes(
    const Context& context, const TensorView& input, const TensorView& filter,
    const MutableView& output, const ConvTransposeOptions& options = {}, int shares = 0);
KILN_API absl::StatusOr<Description> DescribeConvTranspose(
    const Context& context, const TensorView& input, const TensorView& filter,
    const MutableView& output, const ConvTransposeOptions& options = {});

// A packed filter with its options, ready for images of any size. All is as for ConvPlan.
class ConvTransposePlan {
 public:
  KILN_API absl::Status Run(const TensorView& input, const MutableView& output,
                            absl::Span<const TensorView> operands = {},
                            const Resources& resources = {}) const;
  KILN_API absl::StatusOr<int64_t> ScratchBytes(const TensorView& input, const MutableView& output,
                                                absl::Span<const TensorView> operands = {},
                                                int shares = 0) const;
  KILN_API absl::Status WarmUp(const TensorView& input, const MutableView& output,
                               absl::Span<const TensorView> operands = {},
                               const Resources& resources = {}) const;
  KILN_API absl::StatusOr<Description> Describe(const TensorView& input, const MutableView& output,
                                                absl::Span<const TensorView> operands = {}) const;

  KILN_API int64_t packed_bytes() const;
  KILN_API absl::Status UnpackFilter(const MutableView& filter) const;

 private:
  struct State;
  friend absl::StatusOr<ConvTransposePlan> PlanConvTranspose(const Context&, const TensorView&,
                                                             const ConvTransposeOptions&);
  explicit ConvTransposePlan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

// As PlanConv.
KILN_API absl::StatusOr<ConvTransposePlan> PlanConvTranspose(
    const Context& context, const TensorView& filter, const ConvTransposeOptions& options = {});

}  // namespace kiln

#endif  // KILN_OPS_CONV_CONV_TRANSPOSE_H_
