#ifndef KILN_BENCH_HARNESS_CONV_SHAPE_H_
#define KILN_BENCH_HARNESS_CONV_SHAPE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kiln/ops/conv/conv.h"
#include "kiln/ops/conv/conv_transpose.h"

namespace kiln::bench {

// A convolution with channels last.
struct ConvShape {
  struct Axis {
    int64_t image = 1;
    int64_t filter = 1;
    int64_t stride = 1;
    int64_t dilation = 1;
    int64_t padding = 0;  // At each end.
    bool transposed = false;
    int64_t output_padding = 0;

    int64_t reach() const { return (filter - 1) * dilation + 1; }
    int64_t output() const {
      return transposed ? (image - 1) * stride + reach() - 2 * padding + output_padding
                        : (image + 2 * padding - reach()) / stride + 1;
    }
    // These two make the output the image's size, over the stride or, if transposed, times it.
    int64_t usual_padding() const;
    int64_t usual_output_padding() const;
  };

  std::vector<Axis> axes;  // One to three, outermost first.
  int64_t in_channels = 1;
  int64_t out_channels = 1;
  int64_t groups = 1;
  int64_t batch = 1;
  bool fast_math = false;

  bool transposed() const { return axes[0].transposed; }
  // One field of each axis.
  std::vector<int64_t> Each(int64_t Axis::* field) const;
  std::vector<int64_t> ImageExtents() const;
  std::vector<int64_t> FilterExtents() const;
  std::vector<int64_t> OutputExtents() const;
  // The most terms that an output sums.
  int64_t depth() const;
  // In all, by the direct method, and with those of the padding.
  double multiplications() const;
  ConvOptions options() const;
  ConvTransposeOptions transpose_options() const;
  // As ParseConvShape reads it, without the parts that have their default values.
  std::string ToString() const;
};

int64_t ProductOf(const std::vector<int64_t>& extents);

// Reads SPATIALxIN-OUT-kFILTER, such as "56x56x64-128-k3", followed by any of sSTRIDE, dDILATION,
// pPADDING, gGROUPS and nBATCH. The first four are a number, or one for each axis: "k1x7". Padding
// is half the filter's reach unless it is given. A "t" makes it transposed, with oOUTPUT_PADDING,
// and an "f" sets fast_math. No operand has so many bytes as to overflow.
absl::StatusOr<ConvShape> ParseConvShape(absl::string_view text);

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_CONV_SHAPE_H_
