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
  const auto lhs_size = [&](int64_t rows, Range some_depth) {
    return OperandReader::For(schedule.lhs)
        .Scratch(problem.lhs, {{0, rows}, some_depth, schedule.lhs_format, tile});
  };
  if (schedule.shared_lhs) {
    const OperandReader::ScratchSize whole = lhs_size(problem.lhs.lines, {0, problem.depth});
    shared = {whole.panel_bytes, RoundUp(whole.bytes, kCacheLineBytes)};
    shared.product_bytes =
        shared.terms + RoundUp(RowTerms::Bytes(problem.lhs.lines), kCacheLineBytes);
    shared.bytes = problem.batch * shared.product_bytes;
  } else {
    lhs.size = lhs_size(schedule.chunk_rows, depth);
  }
  lhs.offset = reserve(lhs.size.bytes);
  rhs.size = OperandReader::For(schedule.rhs)
                 .Scratch(problem.rhs, {cols, depth, schedule.rhs_format, tile});
  rhs.offset = reserve(rhs.size.bytes);
  if (tile.decoding == TileKey::Decoding::kFromScratch)
    decoded = reserve(tile.DecodedCapacity(depth.size()));

  sums_outlive_call = problem.depth > schedule.depth_block;
  const int64_t sums_bytes = sums_outlive_call ? schedule.block_rows * schedule.block_cols * 4
                                               : int64_t{tile.rows} * tile.sums_row_bytes();
  // Only a depth block shorter than a run leaves an open run beside a total.
  open_run_bytes = schedule.depth_block < kRunDepth ? sums_bytes : 0;
  sums = reserve(sums_bytes + open_run_bytes);
  if (tile.traits().row_col_terms) {
    row_terms = reserve(RowTerms::Bytes(schedule.block_rows));
    col_terms = reserve(ColumnTerms::Bytes(schedule.block_cols));
  }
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
  m_ = oriented.lhs.lines;
  n_ = oriented.rhs.lines;
  first_task_ = TaskBlocks(schedule, m_, n_, 0);
  for (std::atomic<const TileKernel*>& kernel : kernels_)
    kernel.store(nullptr, std::memory_order_relaxed);
}

absl::Status PreparedGemm::Run(const GemmCall& call, int task, KernelProvider& kernels,
                               std::byte* scratch) const {
  GemmLoop loop(call, *this, kernels, scratch);
  const TaskBlocks blocks = BlocksOf(task);
  for (int64_t i = 0; i < blocks.size(); ++i) KILN_RETURN_IF_ERROR(loop.RunBlock(blocks[i]));
  return absl::OkStatus();
}

}  // namespace kiln
