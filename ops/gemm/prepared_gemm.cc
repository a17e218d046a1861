#include "kiln/ops/gemm/prepared_gemm.h"

#include <algorithm>
#include <utility>

#include "kiln/ops/gemm/row_col_terms.h"
#include "kiln/storage/input/row_locator.h"

namespace kiln {
namespace {

// A line more than it needs, so that panels do not all fall in the same cache sets.
int64_t Staggered(int64_t bytes) { return bytes % 1024 == 0 ? bytes + kCacheLineBytes : bytes; }

int64_t ScratchPanelBytes(const PanelFormat& format, int64_t depth) {
  return Staggered(format.PanelLength(depth) * BytesOf(format.dtype));
}

}  // namespace

ScratchLayout::ScratchLayout(const Schedule& schedule, int64_t depth) {
  const auto reserve = [&](int64_t size) {
    return std::exchange(bytes, bytes + RoundUp(size, kCacheLineBytes));
  };
  const int64_t block_depth = std::min(depth, schedule.depth_block);
  const TileKey& tile = schedule.tile;
  if (schedule.left == Access::kScratch) {
    left_panel_bytes = tile.blocks.empty() ? ScratchPanelBytes(schedule.left_format, block_depth)
                                           : Staggered(tile.activations().RowBytes(block_depth));
    left = reserve(CeilDiv(schedule.chunk_rows, schedule.left_format.width) * left_panel_bytes);
  }
  if (schedule.staged_bytes > 0) left = reserve(schedule.staged_bytes);
  if (schedule.right == Access::kScratch) {
    right_panel_bytes = ScratchPanelBytes(schedule.right_format, block_depth);
    right_bytes = schedule.block_cols / kPanelWidth * right_panel_bytes;
    right = reserve(right_bytes);
  }
  if (tile.decoding == TileKey::Decoding::kFromScratch)
    decoded = reserve(tile.DecodedBytes(RoundUp(block_depth, tile.blocks.span_depth())));
  sums_outlive_call = depth > schedule.depth_block;
  const int64_t sums_bytes = sums_outlive_call ? schedule.block_rows * schedule.block_cols * 4
                                               : int64_t{tile.rows} * tile.sums_row_bytes();
  // Only a depth block shorter than a run leaves an open run beside a total.
  open_run_bytes = schedule.depth_block < kRunDepth ? sums_bytes : 0;
  sums = reserve(sums_bytes + open_run_bytes);
  if (!tile.kernel_family().yields_floats()) line_terms = reserve(LineTerms::Bytes(schedule));
  const int64_t most_segments = (tile.gathered ? block_depth : block_depth / kRunDepth) + 2;
  segments = reserve(most_segments * int64_t{sizeof(Segment)});
  if (tile.gathered) {
    gathered_rows = reserve(schedule.chunk_rows * int64_t{sizeof(GatheredRow)});
    row_groups = reserve(schedule.chunk_rows * int64_t{sizeof(RowLocator::Group)});
  }
}

void Program::Prepare(const Problem& problem, const Schedule& planned) {
  schedule = planned;
  scratch = ScratchLayout(schedule, problem.depth);
  row_blocks =
      CeilDiv((schedule.transposed ? problem.right : problem.left).lines, schedule.block_rows);
  col_blocks =
      CeilDiv((schedule.transposed ? problem.left : problem.right).lines, schedule.block_cols);
  for (auto& by_strip : kernels) {
    for (std::atomic<const TileKernel*>& kernel : by_strip)
      kernel.store(nullptr, std::memory_order_relaxed);
  }
}

}  // namespace kiln
