#include "kiln/bench/check/winograd_reference.h"

#include <array>
#include <cmath>

#include "kiln/core/kernel/product_kind.h"
#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/conv/conv_shape.h"

namespace kiln {
namespace {

using std::fma;
using GridLine = std::array<float, 8>;
using TileGrid = std::array<GridLine, 8>;

// The points are 0, 1, -1 and infinity for a tile of 2; 0, 5/8, -5/8, 3/2, -3/2 and infinity for 4;
// and 0, 1, -1, 2, -2, 1/2, -1/2 and infinity for 6.
GridLine FilterLine(int tile, const GridLine& g) {
  const auto at = [&](float p, double distances) {
    return static_cast<float>(1 / distances) * fma(p, g[1], fma(p * p, g[2], g[0]));
  };
  if (tile == 2) return {-g[0], at(1, 2), at(-1, 2), g[2]};
  if (tile == 4) {
    constexpr double kNear = -2975.0 / 2048;
    constexpr double kFar = 1071.0 / 128;
    return {static_cast<float>(256.0 / 225) * g[0],
            at(0.625F, kNear),
            at(-0.625F, kNear),
            at(1.5F, kFar),
            at(-1.5F, kFar),
            g[2]};
  }
  return {-g[0],      at(1, -4.5),       at(-1, -4.5),       at(2, 90),
          at(-2, 90), at(0.5F, 1.40625), at(-0.5F, 1.40625), g[2]};
}

GridLine InputLine(int tile, const GridLine& d) {
  if (tile == 2) return {d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]};
  if (tile == 4) {
    const auto end = [&](int i) {
      return fma(225.0F / 256, d[i], fma(-169.0F / 64, d[i + 2], d[i + 4]));
    };
    const auto at = [&](float p, float a) {
      return fma(p, fma(a, d[1], d[3]), fma(a, d[2], d[4]));
    };
    return {end(0),
            at(0.625F, -2.25F),
            at(-0.625F, -2.25F),
            at(1.5F, -0.390625F),
            at(-1.5F, -0.390625F),
            end(1)};
  }
  const auto end = [&](int i) {
    return fma(5.25F, d[i + 2], fma(-5.25F, d[i + 4], d[i + 6])) - d[i];
  };
  const auto at = [&](float p, float a, float b) {
    return fma(p, fma(b, d[1], fma(a, d[3], d[5])), fma(b, d[2], fma(a, d[4], d[6])));
  };
  return {end(0),
          at(1, -4.25F, 1),
          at(-1, -4.25F, 1),
          at(2, -1.25F, 0.25F),
          at(-2, -1.25F, 0.25F),
          at(0.5F, -5, 4),
          at(-0.5F, -5, 4),
          end(1)};
}

GridLine OutputLine(int tile, const GridLine& m) {
  const std::array<float, 3> points =
      tile == 4 ? std::array{0.625F, 1.5F, 0.0F} : std::array{1.0F, 2.0F, 0.5F};
  GridLine y = {m[0]};
  y[tile - 1] = m[tile + 1];
  for (int i = 1; i < tile; i += 2) {
    float power = 1;
    for (int k = 0; k < tile; ++k, power *= points[i / 2])
      y[k] = fma(power, k % 2 == 0 ? m[i] + m[i + 1] : m[i] - m[i + 1], y[k]);
  }
  return y;
}

// Down each column, and then along each row.
template <auto kLine>
TileGrid TransformedGrid(int tile, TileGrid grid) {
  for (int col = 0; col < tile + 2; ++col) {
    GridLine column;
    for (size_t row = 0; row < column.size(); ++row) column[row] = grid[row][col];
    column = kLine(tile, column);
    for (size_t row = 0; row < column.size(); ++row) grid[row][col] = column[row];
  }
  for (int row = 0; row < tile + 2; ++row) grid[row] = kLine(tile, grid[row]);
  return grid;
}

// Zero where it is outside the tensor.
TileGrid GridAt(const TensorView& view, const ConvAxes& axes, int side, int64_t index,
                int64_t channel, int64_t top, int64_t left) {
  const int down = axes.first_spatial;
  TileGrid grid = {};
  for (int64_t y = std::max<int64_t>(0, top); y < std::min(top + side, view.extent(down)); ++y) {
    for (int64_t x = std::max<int64_t>(0, left); x < std::min(left + side, view.extent(down + 1));
         ++x) {
      grid[y - top][x - left] = static_cast<float>(
          ReadElement(view.data(), view.dtype(),
                      index * view.stride(0) + channel * view.stride(axes.channel) +
                          y * view.stride(down) + x * view.stride(down + 1)));
    }
  }
  return grid;
}

// Element by element, in the order of any product's sums.
TileGrid SumOverChannels(const TileGrid* inputs, const TileGrid* weights, int64_t channels) {
  TileGrid total = {};
  for (int64_t first = 0; first < channels; first += kRunDepth) {
    for (size_t row = 0; row < total.size(); ++row) {
      GridLine sums = {};
      for (int64_t c = first; c < std::min(channels, first + kRunDepth); ++c) {
        for (size_t col = 0; col < sums.size(); ++col)
          sums[col] = fma(inputs[c][row][col], weights[c][row][col], sums[col]);
      }
      for (size_t col = 0; col < sums.size(); ++col) total[row][col] += sums[col];
    }
  }
  return total;
}

}  // namespace

std::vector<float> WinogradReferenceSums(const TensorView& input, const TensorView& filter,
                                         const Layout& output, const ConvOptions& options,
                                         int tile) {
  const ConvAxes axes(filter.rank(), options.order);
  const int64_t channels = filter.extent(axes.channel);
  const int64_t outputs = filter.extent(0);
  const int64_t height = output.extents[axes.first_spatial];
  const int64_t width = output.extents[axes.first_spatial + 1];
  std::vector<TileGrid> weights(outputs * channels);
  std::vector<TileGrid> inputs(input.extent(axes.channel));
  std::vector<float> sums(input.extent(0) * height * width * outputs);
  const auto compute_tile = [&](int64_t image, int64_t top, int64_t left) {
    for (int64_t c = 0; c < std::ssize(inputs); ++c) {
      inputs[c] = TransformedGrid<InputLine>(
          tile, GridAt(input, axes, tile + 2, image, c, top - options.pad_before[0],
                       left - options.pad_before[1]));
    }
    for (int64_t out = 0; out < outputs; ++out) {
      const int64_t group = out / (outputs / options.groups);
      const TileGrid pixels = TransformedGrid<OutputLine>(
          tile, SumOverChannels(&inputs[group * channels], &weights[out * channels], channels));
      for (int64_t y = top; y < std::min(height, top + tile); ++y) {
        for (int64_t x = left; x < std::min(width, left + tile); ++x)
          sums[((image * height + y) * width + x) * outputs + out] = pixels[y - top][x - left];
      }
    }
  };
  RunVectorized([&](auto /*target*/) {  // For its FMA instruction.
    for (int64_t i = 0; i < std::ssize(weights); ++i)
      weights[i] = TransformedGrid<FilterLine>(
          tile, GridAt(filter, axes, 3, i / channels, i % channels, 0, 0));
    for (int64_t image = 0; image < input.extent(0); ++image) {
      for (int64_t top = 0; top < height; top += tile) {
        for (int64_t left = 0; left < width; left += tile) compute_tile(image, top, left);
      }
    }
  });
  return sums;
}

}  // namespace kiln
