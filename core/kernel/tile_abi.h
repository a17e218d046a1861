#ifndef KILN_CORE_KERNEL_TILE_ABI_H_
#define KILN_CORE_KERNEL_TILE_ABI_H_

// The contract of a microkernel, generated or compiled in. It computes a column of tiles of C:
//
//                    +-------+
//                    |   B   |  `cols` columns, from one or more panels
//                    +-------+
//      +---------+   +-------+
//      | A rows  |   | tile  |  `rows` rows each, TileArgs::tiles of them
//      | A rows  |   | tile  |
//      +---------+   +-------+
//
// or, if its key says `across`, a row of them. Depth is walked in steps of one depth group. A is
// the LHS and B the RHS, which is the caller's W unless the planner has transposed the product.

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "kiln/core/kernel/epilogue_op.h"
#include "kiln/core/kernel/kernel_family.h"
#include "kiln/core/kernel/pack_abi.h"
#include "kiln/core/kernel/quantizer_abi.h"
#include "kiln/core/kernel/softmax_abi.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln {

inline constexpr int kMaxEpilogueSteps = 24;
// The output, and the operands of the steps.
inline constexpr int kMaxMatrices = 28;
// Enough for the LHS, the output and a residual.
inline constexpr int kMaxLookaheads = 3;

// How the output, or an operand of a step, lies in memory. Its strides are arguments.
struct MatrixShape {
  enum class Spacing : uint8_t { kSame, kAdjacent, kStrided };

  DType dtype = DType::kF32;
  Spacing rows = Spacing::kSame;
  Spacing columns = Spacing::kSame;

  bool rows_differ() const { return rows != Spacing::kSame; }
  bool has_contiguous_f32_columns() const {
    return dtype == DType::kF32 && rows == Spacing::kAdjacent && columns == Spacing::kStrided;
  }
};

// Element (i, j) is at data + i * row_bytes + j * col_bytes.
struct MatrixRef {
  const std::byte* data;
  int64_t row_bytes;
  int64_t col_bytes;
};

// An epilogue's structure, without its values.
struct EpilogueKey {
  struct Step {
    EpilogueOp op = EpilogueOp::kAdd;
    uint8_t operands = 0;  // Takes this many of the matrices, in order.
  };

  uint8_t step_count = 0;
  uint8_t matrix_count = 0;  // Zero means no epilogue: finished sums go to TileArgs::sums.
  std::array<Step, kMaxEpilogueSteps> steps{};
  std::array<MatrixShape, kMaxMatrices> matrices{};  // The first is the output.

  friend bool operator==(const EpilogueKey& a, const EpilogueKey& b) {
    return std::memcmp(&a, &b, sizeof(a)) == 0;
  }
};

// How a family's kernels read A, to multiply it by such block-quantised weights.
ActivationLayout ActivationsFor(const KernelFamily& family, const QuantLayout& weights);
// What such kernels take off each level: instructions whose B is signed cannot take one above 127.
int LevelBias(const KernelFamily& family, const QuantLayout& weights);
// Their TileKey::unroll. A turn of the depth loop is one block, or two blocks of 16 from one span.
int QuantizedUnroll(const QuantLayout& weights);
// That of BLayout::kExpanded, whose steps are single depths: one group of blocks.
inline int ExpandedUnroll(const QuantLayout& weights) {
  return weights.block_depth * (weights.empty() ? 1 : weights.group_blocks());
}

// AMX multiplies up to this many blocks ahead of the one that is being summed. So the scratch that
// holds A's rows, and a decoded strip, must be readable that far past its end.
inline constexpr int kBlocksAhead = 8;

// A microkernel's whole specification. It has no padding, so it is compared and hashed as bytes.
struct TileKey {
  // In place of a baked distance: the kernel takes it from its arguments.
  static constexpr int16_t kAtRunTime = 0;
  // Narrow weights are widened, or taken out of their nibbles, before they are multiplied. Where
  // many tiles read a strip of B, a kernel of no rows does that for them all, into scratch.
  enum class Decoding : uint8_t { kEveryTile, kToScratch, kFromScratch };

  enum class BLayout : uint8_t {
    kPanels,     // Packed, so it may be read in whole panels, past `cols`.
    kQuantized,  // Panels of block-quantised weights, as `quant` says. See QuantizedUnroll.
    // Panels that a family of f32 expands in its registers: block-quantised ones or, if `quant` is
    // empty, those of int8 weights whose values have the type b_stored.
    kExpanded,
    kRows,     // A plain f32 matrix with contiguous rows.
    kColumns,  // One with contiguous columns, which are transposed in registers.
    kDots,     // The same, but the tile's one row has, for each column, a row of A of its own.
  };

  uint8_t family = 0;  // An index into KernelFamilies().
  uint8_t rows = 0;
  uint8_t cols = 0;
  bool segmented = false;  // Walks TileArgs::segments. If not, the depth is one run from a and b.
  bool gathered = false;   // Takes its rows from TileArgs::gathered.
  bool suspends = false;   // May be left and taken up again in the middle of a run.
  BLayout b_layout = BLayout::kPanels;
  bool across = false;         // Each tile lies to the right of the last, not below it.
  uint8_t unroll = 4;          // Steps per turn of the depth loop.
  uint8_t prefetch_lines = 0;  // Of each panel of B, per turn and stream.
  // Each tile first prefetches its part of the output, and of the operands of that shape.
  bool prefetches_output = false;
  DType b_stored = DType::kF32;  // A family of f32 also reads panels of f16 and bf16.
  Decoding decoding = Decoding::kEveryTile;
  QuantLayout quant;

  uint8_t prefetch_streams = 1;
  // Per turn, from TileArgs::prefetch_list. Not with prefetch_lines.
  int16_t listed_prefetches = 0;
  // Per turn, from each of TileArgs::lookaheads. Not with either of those.
  std::array<int16_t, kMaxLookaheads> lookahead_lines{};
  // The baked k: every segment has this many. Required unless segmented.
  int16_t steps = kAtRunTime;
  int16_t a_row_bytes = kAtRunTime;
  int16_t a_step_bytes = kAtRunTime;
  int16_t b_panel_bytes = kAtRunTime;
  int16_t b_step_bytes = kAtRunTime;
  EpilogueKey epilogue;

  const KernelFamily& kernel_family() const { return KernelFamilies()[family]; }
  const KindTraits& traits() const { return TraitsOf(kernel_family().kind); }
  bool quantized() const { return b_layout == BLayout::kQuantized; }
  bool expands() const { return b_layout == BLayout::kExpanded; }
  bool transposes() const { return b_layout == BLayout::kColumns || b_layout == BLayout::kDots; }
  int panels() const { return (cols + kPanelWidth - 1) / kPanelWidth; }
  // TileArgs::sums holds a tile row by row, this far apart.
  int sums_row_bytes() const { return panels() * kPanelWidth * 4; }
  // Whether a decoder has work to do, and the tile has a register left to point at its output.
  bool CanDecodeOnce() const;
  // How far the kernel moves through a plain row of A, or a panel of B, for this much depth.
  int64_t BytesOfA(int64_t depth) const;
  int64_t BytesOfB(int64_t depth) const;
  // Of TileArgs::decoded, for this much depth.
  int64_t DecodedBytes(int64_t depth) const;
  // Of TileArgs::decoded itself, which a kernel may read past that depth.
  int64_t DecodedCapacity(int64_t depth) const;
  ActivationLayout activations() const { return ActivationsFor(kernel_family(), quant); }
  std::string ToString() const;
};

// A stretch of depth that is evenly spaced in both operands. The flags say what happens to the
// accumulators, in this order, and so fix the order of sums however the depth is cut up.
struct Segment {
  // kResume and kSuspend need a key that `suspends`.
  static constexpr int32_t kResume = 1;     // Before the first segment: load the open run.
  static constexpr int32_t kAddTotal = 2;   // Add the total of the earlier runs.
  static constexpr int32_t kFinish = 4;     // Run the epilogue, and end the tile.
  static constexpr int32_t kSaveTotal = 8;  // Store as the new total, and restart from zero.
  static constexpr int32_t kSuspend = 16;   // Store as the open run.
  static constexpr int32_t kLast = 32;      // End the tile. The last segment always has it.
  // For BLayout::kExpanded: b_offset leads to a span of two runs, and this is the second.
  static constexpr int32_t kMidSpan = 64;

  int64_t a_offset;  // In bytes.
  int64_t b_offset;
  int64_t steps;
  int64_t flags;
};

struct GatheredRow {
  int64_t a_offset;  // In bytes.
  int64_t row;       // Of the output.
};

struct TileArgs {
  // Memory that is prefetched in order. It moves on after each whole turn of the depth loop.
  struct Lookahead {
    const std::byte* next;
    int64_t turn_bytes;
  };

  const std::byte* a;
  int64_t a_row_bytes;
  int64_t a_step_bytes;
  int64_t a_tile_bytes;
  const GatheredRow* gathered;

  const std::byte* b;
  int64_t b_panel_bytes;
  int64_t b_step_bytes;
  int64_t b_tile_bytes;  // If `across`.
  int64_t b_col_bytes;   // If the kernel transposes B.
  // For each step, one or two rows of 32-bit lanes as wide as the panels. A block of quantised
  // weights ends with a row of scales, one of offsets if it has them, and for AMX one from which
  // its sums start.
  std::byte* decoded;

  const Segment* segments;
  int64_t tiles;  // At least one.
  int64_t row;    // Where the first tile lies in the output and the epilogue's operands.
  int64_t col;

  std::byte* sums;          // The totals of the first tile.
  int64_t sums_tile_bytes;  // To those of the next; zero if they need not outlive the call.
  int64_t open_run_bytes;   // From a tile's totals to its open run.

  // B is prefetched at an offset from where it is being read, which changes after each turn of the
  // depth loop and after each tile. That spreads the next slice evenly over the tiles of this one.
  // A slice is fetched as several streams, because memory serves those faster than one.
  int64_t prefetch_offset;
  int64_t prefetch_stream_bytes;
  int64_t prefetch_turn_bytes;
  int64_t prefetch_tile_bytes;
  // For memory that does not lie like B: the offsets of its lines, from the address
  // prefetch_offset.
  const int64_t* prefetch_list;
  std::array<Lookahead, kMaxLookaheads> lookaheads;

  std::array<MatrixRef, kMaxMatrices> matrices;
};

using TileFunction = void (*)(const TileArgs*);

// What serves a key. It may be less than the key asks for; portable code makes up the difference.
struct TileKernel {
  TileFunction function = nullptr;  // Null leaves the sums to the compiled-in kernel.
  bool has_epilogue = false;
  bool segmented = false;
};

class KernelProvider : public PackerProvider {
 public:
  // The result lasts as long as the provider.
  virtual const TileKernel& FindTile(const TileKey& key) = 0;
  // These two are null where there is no generated one.
  virtual PackFunction FindQuantizer(const QuantizerKey& key) = 0;
  virtual SoftmaxFunction FindSoftmax(SoftmaxKey key) = 0;
};

}  // namespace kiln

#endif  // KILN_CORE_KERNEL_TILE_ABI_H_
