#ifndef KILN_OPS_GEMM_GEMM_LOOP_H_
#define KILN_OPS_GEMM_GEMM_LOOP_H_

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/gemm/prepared_gemm.h"
#include "kiln/ops/gemm/recorded_call.h"
#include "kiln/ops/planner/schedule.h"
#include "kiln/storage/image/staged_image.h"
#include "kiln/storage/input/row_locator.h"

namespace kiln {

// Kiln's one loop nest, as drawn at Schedule. A runner belongs to one task.
class BlockRunner {
 public:
  // With `dry`, it looks up every kernel and packer but touches no operand.
  BlockRunner(const Product& product, const Program& program, KernelProvider& kernels,
              std::byte* scratch, bool dry = false);

  void NoteIn(Replay& replay) { replay_ = &replay; }
  absl::Status Run(int64_t block);

 private:
  // Lines of a side, where kernels can read them.
  struct Fetched {
    const std::byte* data;
    int64_t panel_bytes;  // To the next panel or, for a side without panels, the next line.
    int64_t step_bytes;
  };

  absl::Status Fetch(const Side& side, Access access, const PanelFormat& format, Range lines,
                     PanelTarget scratch, Fetched& fetched);
  Range StageImage(Range rows, Range cols);
  void RunChunk(Range rows, Range cols);
  void BeginStrip(int64_t col, Range rows, Range cols);
  void DecodeStrip();
  void RunGroup(int64_t first, int64_t count);
  void RunTilesOf(int64_t rows, int64_t tiles, int64_t first, Fetched a);
  int64_t BytesOfAPerColumn() const;
  TileKey KeyOf(int64_t rows) const;
  const TileKernel& KernelOf(int64_t rows);
  void ListSegments(const RowLocator* locator, int64_t pattern);
  void AimPrefetch(Range strip, Range cols, int64_t rows);

  const Product& product_;
  const Program& program_;
  const Schedule& schedule_;
  KernelProvider& kernels_;
  std::byte* scratch_;
  bool dry_;
  Replay* replay_ = nullptr;

  Side left_;
  Side right_;
  Range depth_;
  Fetched a_;
  Fetched b_;
  std::pair<Range, Range> staged_for_;  // The lines and channels that band_ was copied for.
  StagedImage::Band band_;
  int64_t left_width_ = 1;  // Rows in a panel of A.
  int64_t chunk_first_row_ = 0;
  int64_t block_first_row_ = 0;
  int64_t strip_cols_ = 0;
  int64_t strips_ = 1;  // That a call covers.
  bool strip_decoded_ = false;
  std::byte* strip_sums_ = nullptr;  // Of the chunk's first row.
  int64_t prefetch_bytes_per_tile_ = 0;
  // As Program::kernels: those that memory was too short for. They stay compiled-in for this task,
  // so that whichever kernel suspends a sum also resumes it.
  std::bitset<2 * (kMaxTileRows + size_t{1})> delayed_kernels_;
  TileArgs args_;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_GEMM_LOOP_H_
