#include "kiln/ops/gemm/prepared_gemm.h"

#include <algorithm>
#include <utility>

#include "kiln/core/base/status_macros.h"
#include "kiln/ops/gemm/gemm_loop.h"
#include "kiln/ops/gemm/row_col_terms.h"
#include "kiln/ops/gemm/segments.h"

namespace kiln {

ScratchLayout::ScratchLayout(const Problem& problem, const Schedule& schedule) {
  const auto reserve = [&](int64_t size) {
    return std::exchange(bytes, bytes + RoundUp(size, kCacheLineBytes));
  };
  const TileKey& tile = schedule.tile;
  const Range depth = {0, std::min(problem.depth, schedule.depth_block)};
  const Range cols = {0, schedule.block_cols};
  lhs.size =
      OperandReader::For(schedule.lhs)
          .Scratch(problem.lhs, {{0, schedule.chunk_rows}, depth, cols, schedule.lhs_format, tile});
  lhs.offset = reserve(lhs.size.bytes);
  rhs.size = OperandReader::For(schedule.rhs)
                 .Scratch(problem.rhs, {cols, depth, cols, schedule.rhs_format, tile});
  rhs.offset = reserve(rhs.size.bytes);
  if (tile.decoding == TileKey::Decoding::kFromScratch)
    decoded = reserve(tile.DecodedBytes(RoundUp(depth.size(), tile.quant.span_depth())));

  sums_outlive_call = problem.depth > schedule.depth_block;
  const int64_t sums_bytes = sums_outlive_call ? schedule.block_rows * schedule.block_cols * 4
                                               : int64_t{tile.rows} * tile.sums_row_bytes();
  // Only a depth block shorter than a run leaves an open run beside a total.
  open_run_bytes = schedule.depth_block < kRunDepth ? sums_bytes : 0;
  sums = reserve(sums_bytes + open_run_bytes);
  if (tile.traits().row_col_terms) row_col_terms = reserve(RowColTerms::Bytes(schedule));
  segments = reserve(MostSegments(tile, depth.size()) * int64_t{sizeof(Segment)});
  if (tile.gathered) {
    gathered_rows = reserve(schedule.chunk_rows * int64_t{sizeof(GatheredRow)});
    row_groups = reserve(schedule.chunk_rows * int64_t{sizeof(RowLocator::Group)});
  }
}

void PreparedGemm::Prepare(const Problem& problem, const Schedule& schedule) {
  const Problem oriented = schedule.transposed ? problem.Transposed() : problem;
  schedule_ = schedule;
  scratch_ = ScratchLayout(oriented, schedule);
  batch_ = problem.batch;
  row_blocks_ = CeilDiv(oriented.lhs.lines, schedule.block_rows);
  col_blocks_ = CeilDiv(oriented.rhs.lines, schedule.block_cols);
  for (std::atomic<const TileKernel*>& kernel : kernels_)
    kernel.store(nullptr, std::memory_order_relaxed);
}

absl::Status PreparedGemm::Run(const GemmCall& call, Range blocks, KernelProvider& kernels,
                               std::byte* scratch) const {
  GemmLoop loop(call, *this, kernels, scratch);
  for (int64_t block = blocks.begin; block < blocks.end; ++block)
    KILN_RETURN_IF_ERROR(loop.RunBlock(block));
  return absl::OkStatus();
}

}  // namespace kiln
