#ifndef KILN_OPS_GEMM_OPERAND_READER_H_
#define KILN_OPS_GEMM_OPERAND_READER_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/planner/schedule.h"
#include "kiln/storage/input/gemm_operand.h"
#include "kiln/storage/input/row_locator.h"

namespace kiln {

// A cache block of an operand, where microkernels can read it.
struct FetchedBlock {
  const std::byte* data = nullptr;
  int panel_lines = 1;      // One if the operand has no panels.
  int64_t panel_bytes = 0;  // From one panel to the next.
  int64_t step_bytes = 0;
  // If not null, it tells where each row lies, as an offset from `data`.
  const RowLocator* locator = nullptr;
  int64_t lines = 0;  // The first so many of those asked for, and at least one.

  // What the reader last left in scratch, so that it need not copy the same again.
  struct Held {
    Range asked_lines;
    Range channels;  // Of an image. For a matrix, its depth.
    StagedImage::Band band;
    int64_t origin = 0;
  } held;
};

// Gets cache blocks of an operand for the loop nest, by pointing at them or by making them in
// scratch. A new way to read one, such as a transform of an image, is an Access and a reader.
class OperandReader {
 public:
  // A cache block, and what will read it.
  struct Block {
    Range lines;
    Range depth;
    const PanelFormat& format;  // For Access::kPacking.
    const TileKey& tile;
  };
  struct ScratchSize {
    int64_t panel_bytes = 0;
    int64_t bytes = 0;
  };
  struct Means {
    PanelTarget scratch;
    KernelProvider& kernels;
    bool query_only = false;  // Looks up every packer, but touches no operand.
    bool converted = false;   // The scratch holds the block already.
  };

  static const OperandReader& For(Access access);

  // Enough for any block that is no larger.
  virtual ScratchSize Scratch(const OperandShape& /*operand*/, const Block& /*largest*/) const {
    return {};
  }
  // `fetched` comes with all the lines that were asked for, and otherwise as the last call left it.
  virtual absl::Status Fetch(const GemmOperand& operand, const Block& block, const Means& means,
                             FetchedBlock& fetched) const = 0;

 protected:
  ~OperandReader() = default;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_OPERAND_READER_H_
