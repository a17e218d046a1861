#include "kiln/ops/conv/winograd/winograd_variant.h"

#include <algorithm>

#include "kiln/ops/conv/conv_shape.h"

namespace kiln {
namespace {

// With fewer, the transforms' vectors are mostly empty.
constexpr int64_t kLeastWinogradChannels = 8;
// Narrower groups have kernels that fill vectors across groups.
constexpr int64_t kLeastWinogradGroup = 24;
// Keeps the sizes of transformed filters and of scratch far from overflow.
constexpr int64_t kMostWinogradChannels = 1 << 16;

// Times are in multiply-adds of the microkernel. They were measured on Zen 5 with AVX-512, with
// four layers taking turns.

// To transform one element of a grid.
constexpr double kTransformTime = 8;

// To multiply one weight by all of an image's tiles. Few tiles wait for the weights, and the more
// so the further off the cache that can hold them.
double TimeForEachWeight(double weights, double tiles) {
  if (weights <= 1 << 18) return std::max(tiles, 6.0) + 2;
  if (weights <= 1 << 22) return std::max(tiles, 12.0) + 4;
  return std::max(tiles, 24.0) + 8;
}

}  // namespace

int WinogradTileFor(DType image, const Layout& filter, const Layout& output,
                    const ConvOptions& options) {
  if (!options.fast_math || filter.rank != 4 || !IsFloat(image) || !IsFloat(filter.dtype) ||
      output.HasZeroExtent())
    return 0;
  const ConvAxes axes(filter.rank, options.order);
  for (int i = 0; i < 2; ++i) {
    if (filter.extents[axes.first_spatial + i] != 3 || options.strides[i] != 1 ||
        options.dilations[i] != 1)
      return 0;
  }
  const auto sides = {filter.extents[axes.channel], filter.extents[0] / options.groups};
  if (std::min(sides) < (options.groups > 1 ? kLeastWinogradGroup : kLeastWinogradChannels) ||
      std::max(sides) > kMostWinogradChannels)
    return 0;

  const auto channels = static_cast<double>(sides.begin()[0]);
  const auto outputs = static_cast<double>(sides.begin()[1]);
  const auto time = [&](int tile) {
    const int side = std::max(tile, 1);
    const double tiles = static_cast<double>(CeilDiv(output.extents[axes.first_spatial], side)) *
                         static_cast<double>(CeilDiv(output.extents[axes.first_spatial + 1], side));
    const double products = (side + 2) * (side + 2);
    const double weights = products * channels * outputs;
    return weights * TimeForEachWeight(weights, tiles) +
           (tile == 0 ? 0 : tiles * products * (channels + outputs) * kTransformTime);
  };
  return std::ranges::min({0, 2, 4, 6}, {}, time);
}

}  // namespace kiln
