#ifndef KILN_OPS_CONV_CONV_SHAPE_H_
#define KILN_OPS_CONV_CONV_SHAPE_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kiln/ops/conv/conv.h"
#include "kiln/storage/image/image_patches.h"

namespace kiln {

// Which axis is which, in an image or a filter. Axis 0 is the batch or the output channel.
struct ConvAxes {
  ConvAxes(int rank, ChannelOrder order)
      : spatial_count(rank - 2),
        channel(order == ChannelOrder::kLast ? rank - 1 : 1),
        first_spatial(order == ChannelOrder::kLast ? 1 : 2) {}

  int spatial_count;
  int channel;
  int first_spatial;
};

// Checks all that can be known without an image.
absl::Status CheckFilter(const Layout& filter, const ConvOptions& options);

// Checks an image against the filter, and describes its patches.
absl::StatusOr<ImagePatches::Geometry> PatchesOfImage(const TensorView& input, const Layout& filter,
                                                      const ConvOptions& options);

// A checked filter as a matrix with a line for each output channel: it is its own only patch.
ImagePatches::Geometry PatchesOfFilter(const TensorView& filter, ChannelOrder order);

// The extents of the output, in a layout without strides.
Layout OutputShape(const ImagePatches::Geometry& patches, const Layout& filter, ChannelOrder order);

}  // namespace kiln

#endif  // KILN_OPS_CONV_CONV_SHAPE_H_
