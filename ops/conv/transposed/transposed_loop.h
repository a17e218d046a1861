#ifndef KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_LOOP_H_
#define KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_LOOP_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "kiln/ops/conv/parts/pixel_writer.h"
#include "kiln/ops/conv/parts/tile_runner.h"
#include "kiln/ops/conv/transposed/transposed_schedule.h"
#include "kiln/ops/runtime/scratch.h"

namespace kiln {

// Runs the units of one task of a dense transposed convolution.
class TransposedLoop {
 public:
  TransposedLoop(const DenseTransposed& filter, const TransposedCall& call,
                 const TransposedSchedule& schedule, KernelCache& kernels, std::byte* scratch);

  void Run(int64_t unit_index);

 private:
  using Position = std::array<int64_t, 4>;  // On the axes of a PixelBox.

  void FetchInput();
  // Of the group's output channels.
  void RunPhases(Range cols);
  void RunPhase(const Position& first, Range cols);
  void RunJoinedPhases();
  // Multiplies the patches by these columns of `filter`, from its depth of zero. With `first`, they
  // are a phase's, and go to its pixels. Otherwise they go to consecutive rows.
  void Multiply(const ImagePatches::Geometry& geometry, const Position* first, int64_t depth,
                const std::byte* filter, Range cols);
  void PlaceRows(const ImagePatches::Geometry& phase, const Position& first, int64_t count);
  void WriteSums(Range channels);

  const DenseTransposed& filter_;
  const TransposedShape& shape_;
  const GemmCall& pixels_;
  const TransposedSchedule& schedule_;
  KernelCache& kernels_;
  TaskScratch scratch_;
  TileRunner tiles_;
  std::optional<PixelWriter> writer_;

  TransposedSchedule::Unit unit_ = {.group = -1};
  const std::byte* panels_ = nullptr;  // The unit's.
  ImagePatches::Geometry image_;       // The inputs under the box, where they lie or are copied.
  Position first_input_ = {};
  // The box's first pixel among the rows that the microkernels write, and the rows to the next.
  int64_t first_row_ = 0;
  Position row_pitches_ = {};
  int64_t first_col_ = 0;  // Where they write the group's first channel.
  TileArgs args_ = {};
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_LOOP_H_
