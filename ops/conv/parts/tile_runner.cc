#include "kiln/ops/conv/parts/tile_runner.h"

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/portable/tile.h"

namespace kiln {

TileKey TileRunner::KeyOf(int64_t rows, int64_t cols) const {
  TileKey key = key_;
  key.rows = static_cast<uint8_t>(rows);
  key.cols = static_cast<uint8_t>(cols);
  return key;
}

void TileRunner::RunTiles(int64_t rows, int64_t cols, const TileArgs& args) {
  Known& known = known_[static_cast<size_t>(2 * rows + (cols == key_.cols)) % known_.size()];
  if (known.rows != rows || known.cols != cols)
    known = {rows, cols, &kernels_.FindTile(KeyOf(rows, cols))};
  if (known.kernel->has_epilogue)
    known.kernel->function(&args);
  else
    RunTilesWithPortableHelp(*known.kernel, KeyOf(rows, cols), args);
}

void TileRunner::RunStrip(int64_t rows, int64_t cols, TileArgs& args, int64_t prefetch_bytes) {
  const auto run = [&](int64_t height, int64_t tiles) {
    if (tiles == 0) return;
    args.tiles = tiles;
    args.a_tile_bytes = height * args.a_row_bytes;
    RunTiles(height, cols, args);
    if (key_.gathered)
      args.gathered += height * tiles;
    else
      args.a += args.a_tile_bytes * tiles;
    args.row += height * tiles;
    args.prefetch_offset += prefetch_bytes * tiles;
  };
  const int64_t tiles = CeilDiv(rows, key_.rows);
  run(rows / tiles + 1, rows % tiles);
  run(rows / tiles, tiles - rows % tiles);
}

}  // namespace kiln
