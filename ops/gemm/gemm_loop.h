#ifndef KILN_OPS_GEMM_GEMM_LOOP_H_
#define KILN_OPS_GEMM_GEMM_LOOP_H_

#include <bitset>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/gemm/operand_reader.h"
#include "kiln/ops/gemm/prepared_gemm.h"
#include "kiln/ops/gemm/row_col_terms.h"
#include "kiln/ops/runtime/scratch.h"

namespace kiln {

class RecordedCall;

// Kiln's one loop nest. It belongs to one task.
class GemmLoop {
 public:
  // With `query_only`, it looks up every microkernel and packer but touches no operand.
  GemmLoop(const GemmCall& call, const PreparedGemm& gemm, KernelProvider& kernels,
           std::byte* scratch, bool query_only = false);

  void RecordIn(RecordedCall& recording) { recording_ = &recording; }
  // For a schedule with a shared LHS, whose memory has ScratchLayout::shared.bytes. Every row must
  // have been converted, by any task, before the first block runs.
  void ShareLhsIn(std::byte* memory) { shared_ = memory; }
  absl::Status ConvertSharedLhs(int64_t product, Range rows);

  absl::Status RunBlock(const OutputBlock& block);

 private:
  void Locate(int64_t product);
  RowTerms RowTermsOf(Range block_rows) const;
  PanelTarget SharedLhsAt(int64_t row, int64_t depth) const;
  // Computes all the rows, or shortens `rows` to those that it has computed.
  absl::Status RunFirstRows(Range& rows, Range cols);
  absl::Status FetchRhs(Range cols, PanelTarget scratch);
  absl::Status FetchLhs(Range rows, const RowTerms& terms);
  void RunChunk(Range rows, Range cols);
  void BeginStrip(int64_t col, Range rows, Range cols);
  void DecodeStrip();
  void RunRows(int64_t first, int64_t count);
  void RunEvenTiles(int64_t first, int64_t count, const std::byte* a);
  void RunTiles(int64_t rows, int64_t tiles, int64_t first, const std::byte* a,
                int64_t a_tile_bytes);
  TileKey KeyOf(int64_t rows) const;
  const TileKernel& KernelOf(int64_t rows);
  void AimPrefetch(Range strip, Range cols, int64_t rows);
  void AimLookaheads(Range rows, Range cols);

  const GemmCall& call_;
  const PreparedGemm& gemm_;
  const Schedule& schedule_;
  const ScratchLayout& layout_;
  KernelProvider& kernels_;
  TaskScratch scratch_;
  bool query_only_;
  RecordedCall* recording_ = nullptr;
  std::byte* shared_ = nullptr;

  int64_t product_ = 0;  // The one at hand, within the batch.
  GemmOperand lhs_;
  GemmOperand rhs_;
  Range depth_;
  FetchedBlock a_;
  FetchedBlock b_;
  int64_t lhs_col_bytes_ = 0;  // For dot products: from one column's row of the LHS to the next's.
  int64_t chunk_first_row_ = 0;
  int64_t block_first_row_ = 0;
  int64_t strip_cols_ = 0;
  int64_t strips_ = 1;  // That one call of a microkernel covers.
  bool strip_decoded_ = false;
  std::byte* strip_sums_ = nullptr;  // Of the chunk's first row.
  int64_t prefetch_bytes_per_tile_ = 0;
  int64_t lookahead_turns_ = 0;  // Of one tile.
  // The microkernels that memory was too short for, by rows and strip. They stay compiled-in for
  // this task, so that whichever one suspends a sum also resumes it.
  std::bitset<2 * (kMaxTileRows + size_t{1})> delayed_kernels_;
  TileArgs args_;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_GEMM_LOOP_H_
