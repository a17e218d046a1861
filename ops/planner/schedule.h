#ifndef KILN_OPS_PLANNER_SCHEDULE_H_
#define KILN_OPS_PLANNER_SCHEDULE_H_

// What the planner is asked, and what it answers.

#include <cstdint>
#include <string>

#include "kiln/core/format/panel_format.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/storage/image/staged_image.h"
#include "kiln/storage/input/gemm_operand.h"

namespace kiln {

// All that the planner is told of one side.
struct SideShape {
  InputKind kind = InputKind::kStrided;
  DType dtype = DType::kF32;
  // If packed without slabs: how, so that a kernel may read it as it is. Otherwise width is zero.
  struct Panels {
    DType dtype = DType::kF32;
    CellOrder order = CellOrder::kWidthMajor;
    bool sums = false;
    int width = 0;
    int depth_group = 0;
    int depth_multiple = 0;
    int shift = 0;
    friend bool operator==(const Panels&, const Panels&) = default;
  } panels;
  BlockLayout blocks;  // If not empty, `panels` is.
  int64_t lines = 0;
  int64_t line_stride = 0;   // If strided.
  int64_t depth_stride = 0;  // If strided. For a source with a locator, that of its stretches.
  bool has_locator = false;

  static SideShape Of(const Side& side);
  friend bool operator==(const SideShape&, const SideShape&) = default;
};

// A product's structure, without any address or value.
struct Problem {
  ProductKind kind = ProductKind::kF32;
  SideShape left;
  SideShape right;
  int64_t depth = 0;
  int64_t batch = 1;
  bool needs_left_sums = false;
  bool needs_right_sums = false;
  EpilogueKey epilogue;
  StagedImage::Size staged;  // If the left side is one.

  friend bool operator==(const Problem&, const Problem&) = default;
};

// How kernels get at a side.
enum class Access : uint8_t {
  kInPlace,   // A strided matrix, where it lies.
  kPanels,    // Prepacked panels, where they lie.
  kGathered,  // A virtual input's rows, where they lie.
  kScratch,   // Packed, extracted or filled into scratch, a block at a time.
};

// How to run a problem. No choice here changes a result.
//
//   for each block of block_rows x block_cols outputs          a task's unit of work
//     for each depth_block                                     fetch the right side
//       for each chunk of chunk_rows                           fetch the left side; stays in L2
//         for each strip of tile.cols                          stays in L1 or L2
//           for each tile of up to tile.rows                   inside the kernel
struct Schedule {
  bool transposed = false;  // Everything below is about the transposed product.
  Access left = Access::kInPlace;
  Access right = Access::kInPlace;
  PanelFormat left_format;  // In scratch.
  PanelFormat right_format;
  TileKey tile;  // The largest; the others differ only in rows and cols.
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  int64_t chunk_rows = 0;
  int64_t depth_block = 0;
  int64_t staged_bytes = 0;  // If the left side is gathered from a copy.
  int tasks = 1;
  // If positive, B is prefetched this far ahead of its use. If not, a strip ahead.
  int64_t prefetch_distance = 0;

  std::string Describe(const Problem& problem) const;
};

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_SCHEDULE_H_
