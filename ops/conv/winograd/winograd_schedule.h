#ifndef KILN_OPS_CONV_WINOGRAD_WINOGRAD_SCHEDULE_H_
#define KILN_OPS_CONV_WINOGRAD_WINOGRAD_SCHEDULE_H_

#include <cstdint>

#include "kiln/ops/conv/parts/work_units.h"
#include "kiln/ops/conv/winograd/winograd_conv.h"

namespace kiln {

// How one call of Winograd's method is cut up. Nothing here changes a bit of the result. A unit of
// work is a stretch of the tiles, numbered over (image, row, column), for some of one group's
// output channels.
struct WinogradSchedule {
  // An image that cannot be read or written in place goes through scratch in pieces of at most so
  // many tiles of one row, and so many channels.
  static constexpr int64_t kMostCopiedTiles = 20;
  static constexpr int64_t kCopiedChannels = 32;

  struct Unit {
    int64_t group = -1;
    Range tiles;
    Range cols;
  };

  WinogradSchedule(const Engine& engine, const WinogradCall& call, int shares);

  int64_t tiles() const { return call.image.extents[0] * tiles_down * tiles_across; }
  Unit UnitAt(int64_t index) const;

  const WinogradCall& call;
  int64_t tiles_down;
  int64_t tiles_across;
  bool fuses;  // Whether the output transform can run the epilogue, and write the output itself.
  bool prefetches_pixels = false;
  TileKey product;
  // Units are made of whole steps of so many tiles, and of so many columns.
  int64_t tile_step = 1;
  int64_t col_step = 0;
  int64_t tile_pieces = 1;
  int64_t col_pieces = 1;
  WorkUnits units;

  // Each plane of a unit's transformed inputs, and of their products, has a row for each tile.
  struct Planes {
    int64_t offset;  // In a task's scratch, as are those below.
    int64_t plane_bytes;
    int64_t row_bytes;
  };
  Planes inputs = {};
  Planes products = {};
  struct {
    int64_t segments, tile_sums, filter, filter_panel, pixels;
  } scratch = {};

 private:
  void CutIntoUnits(const Engine& engine, int shares);
  void ChooseProduct(const KernelFamily& family);
  void LayOutScratch();
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_WINOGRAD_WINOGRAD_SCHEDULE_H_
