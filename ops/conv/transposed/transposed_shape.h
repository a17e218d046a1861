#ifndef KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_SHAPE_H_
#define KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_SHAPE_H_

// Along an axis, the outputs that are a whole number of strides apart form a *phase*. They all take
// the same taps, from consecutive inputs. With stride 2, four taps w and no padding:
//
//     y[2j]     = x[j - 1] * w[2] + x[j] * w[0]
//     y[2j + 1] = x[j - 1] * w[3] + x[j] * w[1]
//
// So each phase is an ordinary convolution at stride 1, with a reversed part of the filter, and
// every tap belongs to just one.

#include <array>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/ops/conv/conv_shape.h"
#include "kiln/ops/conv/conv_transpose.h"

namespace kiln {

inline constexpr const char* kConvTransposeName = "ConvTranspose";

struct TransposedAxis {
  // What an output position sums. Its k-th term is of the input first_input + k * input_step and
  // the tap last_tap - k * tap_step.
  struct Phase {
    int64_t index = 0;  // Its lowest tap.
    int64_t taps = 0;   // Zero if no tap meets this position.
    int64_t last_tap = 0;
    int64_t first_input = 0;  // It may lie outside the image.
  };

  int64_t OutputsFor(int64_t inputs) const { return (inputs - 1) * stride + outputs_of_one; }
  // How many phases have taps.
  int64_t phases() const { return taps < tap_step ? taps : tap_step; }
  int64_t TapsOf(int64_t phase) const { return CeilDiv(taps - phase, tap_step); }
  // The first output position of a phase that has taps.
  int64_t FirstOutputOf(int64_t phase) const;
  Phase PhaseAt(int64_t position) const;
  // The positions that these outputs read, on the image or off it.
  Range InputsUnder(Range outputs) const;
  // At most this many more than the outputs' count over the stride.
  int64_t overlap() const { return CeilDiv((taps - 1) * dilation, stride); }

  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_before = 0;
  int64_t outputs_of_one = 1;  // The output's extent for one input. It need not be positive.
  int64_t tap_step = 1;
  int64_t input_step = 1;
};

// All that is known without an image.
struct TransposedShape {
  static absl::StatusOr<TransposedShape> Of(const Layout& filter,
                                            const ConvTransposeOptions& options);

  // Checks an image, and gives the extents of its output, in a layout without strides.
  absl::StatusOr<Layout> OutputFor(const Layout& input) const;
  // Where one of `spatial` is among a tensor's axes. Those before first_spatial() are not there.
  int AxisOf(int spatial_axis) const { return axes.first_spatial + spatial_axis - first_spatial(); }
  int first_spatial() const { return 3 - axes.spatial_count; }
  int64_t taps() const { return spatial[0].taps * spatial[1].taps * spatial[2].taps; }
  // Of the first phase, which has the most.
  int64_t most_taps() const {
    return spatial[0].TapsOf(0) * spatial[1].TapsOf(0) * spatial[2].TapsOf(0);
  }

  // A packed filter has its taps in the order (phase, term of the phase). This many come before
  // those of a phase, which is given by its index on each axis.
  int64_t TapsBefore(const std::array<int64_t, 3>& phase) const;
  // Visits each tap's offset in a filter of this layout, and its place in that order.
  void ForEachTap(const Layout& layout, absl::FunctionRef<void(int64_t, int64_t)> visit) const;

  Layout filter;
  ConvAxes axes;
  std::array<TransposedAxis, 3> spatial;  // With fewer spatial axes, the first are trivial.
  int64_t groups;
  int64_t channels;  // These two are of one group.
  int64_t outputs;
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_SHAPE_H_
