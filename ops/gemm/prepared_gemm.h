#ifndef KILN_OPS_GEMM_PREPARED_GEMM_H_
#define KILN_OPS_GEMM_PREPARED_GEMM_H_

#include <array>
#include <atomic>
#include <cstdint>

#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/planner/schedule.h"

namespace kiln {

// Where each part of a task's scratch lies. Its size follows from the blocking alone.
struct ScratchLayout {
  ScratchLayout() = default;
  ScratchLayout(const Schedule& schedule, int64_t depth);

  int64_t left = 0;
  int64_t left_panel_bytes = 0;
  int64_t right = 0;
  int64_t right_bytes = 0;
  int64_t right_panel_bytes = 0;
  int64_t decoded = 0;
  int64_t sums = 0;
  bool sums_outlive_call = false;  // Whether there is more than one depth block.
  int64_t open_run_bytes = 0;
  int64_t line_terms = 0;
  int64_t segments = 0;
  int64_t gathered_rows = 0;
  int64_t row_groups = 0;
  int64_t bytes = 0;
};

// A schedule, made ready to run.
struct Program {
  // Starts over for this product, whose sides are not yet transposed.
  void Prepare(const Problem& problem, const Schedule& planned);

  Schedule schedule;
  ScratchLayout scratch;
  int64_t row_blocks = 0;
  int64_t col_blocks = 0;
  // By rows, then full or last strip; a decoder has no rows. Found at first use, by whichever task
  // gets there.
  mutable std::array<std::array<std::atomic<const TileKernel*>, 2>, kMaxTileRows + 1> kernels;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_PREPARED_GEMM_H_
