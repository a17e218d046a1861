#ifndef KILN_OPS_PLANNER_SCHEDULE_H_
#define KILN_OPS_PLANNER_SCHEDULE_H_

// What the planner answers.

#include <array>
#include <cstdint>
#include <string>

#include "kiln/core/format/panel_format.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/planner/division.h"
#include "kiln/ops/planner/problem.h"

namespace kiln {

// How microkernels get at an operand. Each has an OperandReader.
enum class Access : uint8_t {
  // Where it lies.
  kStrided,
  kPanels,
  kQuantizedWeights,
  kQuantizedRows,
  kGathered,  // Through a pointer for each row.
  // In scratch, a cache block at a time.
  kPacking,     // Packed, extracted from other panels, or filled by a virtual input.
  kQuantizing,  // As quantised rows.
  kStaging,     // A band of an image's pixels, which is then gathered.
};

constexpr bool GathersRows(Access access) {
  return access == Access::kGathered || access == Access::kStaging;
}
// Whether each fetch converts all its values again.
constexpr bool Converts(Access access) {
  return access == Access::kPacking || access == Access::kQuantizing;
}

// How to run a problem. No choice here changes a result.
//
//   for each block of block_rows x block_cols (NC) outputs    of a task's region
//     for each depth_block (KC)                               fetch the RHS
//       for each chunk of chunk_rows (MC)                     fetch the LHS, which stays in L2
//         for each strip of tile.cols (NR)                    its RHS stays in L1 or L2
//           for each tile of up to tile.rows (MR)             inside the microkernel
struct Schedule {
  // A matrix whose rows each chunk prefetches for the next, if they turn out to lie end to end.
  struct Lookahead {
    static constexpr int kLhs = -1;

    int matrix = 0;         // Or one of the epilogue's.
    int64_t row_bytes = 0;  // Zero if there is none.
  };

  bool transposed = false;  // Everything below is about the transposed product.
  Access lhs = Access::kStrided;
  Access rhs = Access::kStrided;
  PanelFormat lhs_format;  // For Access::kPacking.
  PanelFormat rhs_format;
  TileKey tile;  // The largest; the others differ only in rows and cols.
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  int64_t chunk_rows = 0;
  int64_t depth_block = 0;
  TaskDivision division;
  // The tasks convert all the LHS together, before any of them multiplies.
  bool shared_lhs = false;
  // Every product of the batch takes a block's columns in turn, while their weights are in cache.
  bool columns_outermost = false;
  bool steals = false;  // A task that has finished takes blocks from the others' regions.
  // If positive, the RHS is prefetched this many bytes ahead of its use. If not, a strip ahead.
  int64_t prefetch_distance = 0;
  std::array<Lookahead, kMaxLookaheads> lookaheads{};

  bool looks_ahead() const { return lookaheads[0].row_bytes > 0; }
  std::string Describe(const Problem& problem) const;
};

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_SCHEDULE_H_
