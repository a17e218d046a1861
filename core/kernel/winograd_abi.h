#ifndef KILN_CORE_KERNEL_WINOGRAD_ABI_H_
#define KILN_CORE_KERNEL_WINOGRAD_ABI_H_

// The contract of Winograd's three transforms, generated or compiled in. F(m x m, 3 x 3) computes a
// tile of m x m outputs from (m + 2) x (m + 2) inputs, with one product for each of those:
//
//     outputs = A' [(G filter G') * (B' inputs B)] A         * is element by element
//
// Each transform turns one square grid into another, by running a program down each column and then
// along each row. An element of a grid is a vector of channels, so no lane ever meets another.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "kiln/core/kernel/tile_abi.h"

namespace kiln {

enum class WinogradStage : uint8_t { kFilter, kInput, kOutput };

inline constexpr int kMaxWinogradSide = 8;

// A transform of one column or row. Its inputs are the first values, and each step makes the next.
struct WinogradProgram {
  static constexpr int kMaxValues = 40;
  static constexpr int16_t kNone = -1;

  // fma(factor, the value `scaled`, the value `added`). Without `added`, it is a product.
  struct Step {
    float factor;
    int16_t scaled;
    int16_t added;
    int16_t output = kNone;  // Which one it is. No step reads an output.
  };

  int inputs = 0;
  int outputs = 0;
  int step_count = 0;
  std::array<Step, kMaxValues> steps = {};
};

// The one definition of a transform, for a tile of side 2, 4 or 6.
const WinogradProgram& WinogradProgramOf(WinogradStage stage, int tile);

// A kernel's whole specification. It has no padding, so it is compared and hashed as bytes.
struct WinogradKey {
  // The part of a grid that is in memory. The rest of a source is zero, and of a target is dropped.
  struct Part {
    uint8_t first_row = 0;
    uint8_t end_row = 0;
    uint8_t first_col = 0;
    uint8_t end_col = 0;

    friend bool operator==(const Part&, const Part&) = default;
  };

  WinogradStage stage = WinogradStage::kInput;
  uint8_t tile = 0;
  uint8_t family = 0;    // Of f32 microkernels, whose ISA and vectors it has.
  uint8_t channels = 0;  // In each vector.
  Part part;             // Of the target for kOutput, where it starts at zero. Else of the source.
  EpilogueKey epilogue;  // Only generated output transforms may have one.

  const KernelFamily& kernel_family() const { return KernelFamilies()[family]; }
  const WinogradProgram& program() const { return WinogradProgramOf(stage, tile); }
  Part source_part() const;
  Part target_part() const;
  std::string ToString() const;
};

struct WinogradArgs {
  struct Grid {
    std::byte* data;  // The first element of its part, for the first tile and channel.
    int64_t row_bytes;
    int64_t col_bytes;
    int64_t tile_bytes;
  };

  // With an epilogue, its `matrices`, `row` and `col` take the place of `target`. Each tile lies to
  // the right of the last. This comes first, so that an epilogue finds it as in a microkernel.
  TileArgs output;
  int64_t line_rows;  // From an output pixel's row in the matrices to that of the one below.

  Grid source;
  Grid target;
  int64_t tiles;    // At least one.
  int64_t vectors;  // At least one. They are adjacent in both grids.
};

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_WINOGRAD_ABI_H_
