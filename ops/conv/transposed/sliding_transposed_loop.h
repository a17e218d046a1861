#ifndef KILN_OPS_CONV_TRANSPOSED_SLIDING_TRANSPOSED_LOOP_H_
#define KILN_OPS_CONV_TRANSPOSED_SLIDING_TRANSPOSED_LOOP_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/ops/conv/parts/image_batch.h"
#include "kiln/ops/conv/parts/pixel_writer.h"
#include "kiln/ops/conv/parts/work_units.h"
#include "kiln/ops/conv/transposed/sliding_transposed.h"

namespace kiln {

// How one call is cut up. A unit of work is a box of one image's output, for some blocks. A box is
// whole *cells*, each one stride long on every axis, and is one cell deep.
struct SlidingTransposedSchedule {
  // What a kernel's key has that differs within a call.
  struct Variety {
    int64_t y_taps, x_taps, pixels, groups;

    friend bool operator==(const Variety&, const Variety&) = default;
  };

  SlidingTransposedSchedule(const Engine& engine, const SlidingTransposed& filter,
                            const TransposedCall& call, int shares);

  SlidingKey KeyOf(const Variety& variety) const;
  Description Describe(const Engine& engine) const;

  const SlidingTransposed& filter;
  const GemmCall& pixels;
  ImageBatch input;
  ImageBatch output;
  bool buffered;  // Whether sums go through a PixelWriter.
  std::array<int64_t, 4> cells = {};
  std::array<int64_t, 4> boxes = {};
  int64_t block_pieces = 1;
  int64_t copy_width = 0;  // The channels of a pixel in the copy of a unit's inputs.
  int64_t tile_pixels = 0;
  WorkUnits units;

  // Offsets in a task's scratch.
  struct {
    int64_t passes, blocks, copy, sums;
  } scratch = {};
};

// Runs the units of one task.
class SlidingTransposedLoop {
 public:
  SlidingTransposedLoop(const SlidingTransposedSchedule& schedule, KernelCache& kernels,
                        std::byte* scratch);

  void Run(int64_t unit_index);

 private:
  using Variety = SlidingTransposedSchedule::Variety;
  struct KnownKernel {
    Variety variety;
    SlidingFunction function;
  };

  // A phase along x, within the box. Its tiles have two sizes.
  struct RowPhase {
    TransposedAxis::Phase taps;
    int64_t taps_before;
    int64_t small_tile, large_tiles, small_tiles;
  };

  RowPhase RowPhaseAt(int64_t first) const;
  void CopyInputs();
  void RunRow(int64_t z, int64_t y);
  // Runs args_ on the unit's blocks, for `tiles` tiles from this pixel of the row on.
  void RunTiles(Variety variety, int64_t tiles, int64_t x, const std::byte* image,
                const std::byte* weights);
  void WriteSums();
  int64_t PixelAt(int64_t z, int64_t y) const;

  const SlidingTransposedSchedule& schedule_;
  const SlidingTransposed& filter_;
  const TransposedShape& shape_;
  KernelCache& kernels_;
  std::byte* scratch_;
  std::optional<PixelWriter> writer_;

  PixelBox box_;
  PixelBox inputs_;                            // Under the box, with the padding.
  std::array<RowPhase, 8> first_phases_ = {};  // Finding one takes many divisions.
  Range blocks_;
  Range groups_;
  const std::byte* weights_ = nullptr;  // Of the unit's first block.
  std::array<MatrixRef, kMaxMatrices> row_ =
      {};  // At the row's first pixel and channel in the unit.
  int matrix_count_;
  std::array<KnownKernel, 16> known_ = {};
  size_t known_count_ = 0;
  SlidingArgs args_ = {};
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_TRANSPOSED_SLIDING_TRANSPOSED_LOOP_H_
