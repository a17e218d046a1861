#ifndef KILN_CORE_KERNEL_SLIDING_ABI_H_
#define KILN_CORE_KERNEL_SLIDING_ABI_H_

// The contract of a sliding kernel, generated or compiled in. It convolves an image whose groups
// have few channels, where a matrix product would leave most lanes empty.
//
// A *block* is one vector of output channels, from as many whole groups as fit. Each lane takes the
// input channels of its own group, one after another, so no group ever meets another's values. With
// groups of two, in eight lanes:
//
//     a pixel's inputs    a0 a1 b0 b1 c0 c1 d0 d1
//     first channel       a0 a0 b0 b0 c0 c0 d0 d0   times a vector of weights
//     second channel      a1 a1 b1 b1 c1 c1 d1 d1   times the next
//
// A *tile* is a few rows and columns of output pixels of one block, with an accumulator for each.
// A call covers a row of tiles, and at each tile a range of blocks. Each tile runs the same list of
// *passes* over the filter, and every output sums in the order of the im2col product.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "kiln/core/kernel/tile_abi.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

// Each has a bit in SlidingPass::pixels.
inline constexpr int kMaxSlidingPixels = 28;
// The most input channels of a group.
inline constexpr int kMaxSlidingInputs = 64;

// A sliding kernel's whole specification. It has no padding, so it is compared and hashed as bytes.
struct SlidingKey {
  // Output o meets tap t at position o * stride + t * dilation of the tile's input.
  struct Axis {
    int32_t outputs = 1;
    int32_t taps = 1;  // Of the window: the part of the filter that one pass covers.
    int32_t stride = 1;
    int32_t dilation = 1;
    // The window skips positions outside first..end - 1, which are padding.
    int32_t first = 0;
    int32_t end = 1;

    int64_t Position(int64_t output, int64_t tap) const { return output * stride + tap * dilation; }
    bool IsReal(int64_t output, int64_t tap) const {
      return Position(output, tap) >= first && Position(output, tap) < end;
    }
    friend bool operator==(const Axis&, const Axis&) = default;
  };

  enum class Job : uint8_t {
    kConvolve,
    // Finishes sums that lie pixel by pixel, for an output that lies channel by channel. Its tile
    // is y.outputs channels by `cols` pixels, and the epilogue's rows are the channels.
    kTranspose,
  };

  Axis y;
  Axis x;
  int32_t pixel_bytes = 0;  // From one position of x to the next.
  Job job = Job::kConvolve;
  uint8_t family = 0;  // The f32 family of the ISA, as an index into KernelFamilies().
  DType image = DType::kF32;
  uint8_t groups = 1;  // In the block.
  uint8_t group_inputs = 1;
  uint8_t cols = 1;  // The block's output channels.
  // The order of the window's products. With zero, each input is used up at once, by all the rows.
  // Otherwise the filter's rows go in turn, and each stretch of this many columns shares its
  // inputs.
  uint8_t stretch = 0;
  bool integer = false;     // The sums are exact, and become i32.
  bool zero_point = false;  // SlidingArgs::zero_point is taken off each input.
  bool has_runs = false;    // A pass may be kCloseRun.
  bool has_steps = false;   // A pass may be kStep.
  std::array<uint8_t, 3> unused = {};
  EpilogueKey epilogue;

  const KernelFamily& kernel_family() const { return KernelFamilies()[family]; }
  int lanes() const { return kernel_family().lanes; }
  int pixels() const { return y.outputs * x.outputs; }
  int inputs() const { return groups * group_inputs; }
  // Which of the block's inputs a lane multiplies, at this channel of its group.
  int InputOf(int lane, int channel) const {
    return groups == 1 ? channel : lane / (cols / groups) * group_inputs + channel;
  }
  // A microkernel's key that has this epilogue, for a tile of so many rows.
  TileKey EpilogueTile(int rows) const;
  std::string ToString() const;
};

struct SlidingPass {
  static constexpr int32_t kWindow = 1;    // All the key's taps, with all the channels of each.
  static constexpr int32_t kStep = 2;      // One channel of one tap, for some of the pixels.
  static constexpr int32_t kCloseRun = 4;  // Adds the sums to the total, and restarts from zero.
  static constexpr int32_t kEnd = 8;

  int64_t kind;
  int64_t image_offset = 0;  // In bytes, to the first tap's first channel.
  int64_t filter_offset = 0;
  // For a step. The pixels have a bit each, row by row.
  int64_t channel = 0;
  int64_t pixels = 0;
};

struct SlidingArgs {
  // Only `matrices` counts. Each starts at the first pixel and channel of the call, and has a row
  // for each pixel along x.
  TileArgs output;
  // For each matrix: from the last pixel of a tile's row to the first of its next.
  std::array<int64_t, kMaxMatrices> wrap_bytes;

  const std::byte* image;  // Position (0, 0) of the first tile, which may be padding.
  int64_t image_row_bytes;
  int64_t image_tile_bytes;
  int64_t image_block_bytes;
  // For each block, a whole vector of f32 for each (tap, channel). Zero points are already off.
  const std::byte* filter;
  int64_t filter_block_bytes;
  const SlidingPass* passes;
  int64_t tiles;  // At least one of each.
  int64_t blocks;
  std::array<float, kPanelWidth> zero_point;  // It fills a vector, to save a register.
};

// For Job::kTranspose, `image` is the sums, of 32 bits each, with image_row_bytes from one pixel to
// the next. Tiles follow each other along the pixels, and blocks along the channels. The kernel may
// read up to three sums past a pixel's last.
using SlidingFunction = void (*)(const SlidingArgs*);

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_SLIDING_ABI_H_
