#ifndef KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_SCHEDULE_H_
#define KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_SCHEDULE_H_

#include <array>
#include <cstdint>

#include "kiln/ops/conv/parts/image_batch.h"
#include "kiln/ops/conv/parts/work_units.h"
#include "kiln/ops/conv/transposed/dense_transposed.h"

namespace kiln {

// How one call of a dense transposed convolution is cut up. A unit of work is a box of the output,
// for some panels of one group's channels.
struct TransposedSchedule {
  struct Unit {
    int64_t box_index;
    PixelBox box;
    int64_t group;
    Range panels;
  };

  TransposedSchedule(const Engine& engine, const DenseTransposed& filter,
                     const TransposedCall& call, int shares);

  Unit UnitAt(int64_t index) const;
  Description Describe(const Engine& engine) const;

  const DenseTransposed& filter;
  ImageBatch input;
  ImageBatch output;
  // A *cell* is one stride of the output on each axis, and so has one position of each phase.
  std::array<int64_t, 4> cell_size = {1, 1, 1, 1};
  std::array<int64_t, 4> cells = {};
  std::array<int64_t, 4> boxes = {};
  int64_t col_pieces = 1;
  TileKey tile;
  int copy_width = 0;     // Channels in a panel of the image's copy. Zero if it is read in place.
  bool buffered = false;  // Whether sums go through a PixelWriter.
  WorkUnits units;

  // Offsets in a task's scratch.
  struct {
    int64_t rows, row_groups, segments, tile_sums, panels, copy, sums, cell_sums;
    int64_t copy_panel_bytes;
  } scratch = {};

 private:
  // Units are cut between strips of so many panels.
  int64_t strip_panels() const;
  void ChooseBoxes(const Engine& engine, const GemmCall& pixels, int shares);
  void LayOutScratch();
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_TRANSPOSED_TRANSPOSED_SCHEDULE_H_
