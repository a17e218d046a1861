// Turns sums that have a channel in each lane into vectors of pixels, and runs the epilogue on
// those. An output with channels first, and any residual that lies like it, then moves in whole
// vectors. Each slice of a register is loaded with four channels of one pixel, so all that is left
// is to transpose squares of four within the slices.

#include "kiln/jit/sliding/transpose_generator.h"

#include <cstddef>
#include <vector>

#include "kiln/jit/tile/epilogue_generator.h"
#include "kiln/jit/tile/tile_frame.h"

namespace kiln {
namespace {

constexpr int kSquareSide = kSliceBytes / 4;

// Leaves `pixel` at the next tile.
void LoadTransposed(Emitter& e, const SlidingKey& key, Gp pixel, Gp pixel_bytes,
                    const Accumulators& acc) {
  for (int lane = 0; lane < key.cols; ++lane) {
    for (int first = 0; first < acc.rows(); first += kSquareSide) {
      const Vec d = acc(first + lane % kSquareSide, 0);
      const Address source = {pixel, int64_t{4} * first};
      if (lane < kSquareSide)
        e.Load(d, source, kSliceBytes);
      else
        e.InsertSlice(d, lane / kSquareSide, source);
    }
    e.Add(pixel, pixel_bytes);
  }
  const std::vector<ScopedVec> pairs = e.TakeVecs(kSquareSide);
  for (int first = 0; first < acc.rows(); first += kSquareSide) {
    for (int lane = key.cols; lane < kSquareSide; ++lane) e.Zero(acc(first + lane, 0));
    for (int i = 0; i < kSquareSide; ++i)
      e.Zip(pairs[i], acc(first + i % 2 * 2, 0), acc(first + i % 2 * 2 + 1, 0), 4, i >= 2);
    for (int i = 0; i < kSquareSide; ++i)
      e.Zip(acc(first + i, 0), pairs[i / 2 * 2], pairs[i / 2 * 2 + 1], 8, i % 2 == 1);
  }
}

}  // namespace

void EmitTransposingEpilogue(Emitter& e, const SlidingKey& key) {
  const int channels = key.y.outputs;
  const ScopedGp blocks_left = e.TakeGp();
  const ScopedGp tiles_left = e.TakeGp();
  const ScopedGp block = e.TakeGp();
  const ScopedGp pixel = e.TakeGp();
  const ScopedGp pixel_bytes = e.TakeGp();
  const ScopedGp row = e.TakeGp();
  const ScopedGp col = e.TakeGp();
  const TilePlace place = {e.NewLocal(8), e.NewLocal(8)};
  e.Load(blocks_left, e.Argument(offsetof(SlidingArgs, blocks)));
  e.Add(blocks_left, int64_t{-1});
  e.Load(block, e.Argument(offsetof(SlidingArgs, image)));
  e.Load(pixel_bytes, e.Argument(offsetof(SlidingArgs, image_row_bytes)));
  e.Set(row, int64_t{0});

  const Label next_block = e.NewLabel();
  const Label next_tile = e.NewLabel();
  e.Bind(next_block);
  e.Store(place.row, row);
  e.Load(tiles_left, e.Argument(offsetof(SlidingArgs, tiles)));
  e.Add(tiles_left, int64_t{-1});
  e.Set(pixel, block);
  e.Set(col, int64_t{0});
  e.BindLoop(next_tile);
  e.Store(place.col, col);
  LoadTransposed(e, key, pixel, pixel_bytes,
                 Accumulators(e, static_cast<int>(RoundUp(channels, kSquareSide)), key.cols));
  // Accumulators take the highest free registers in order, so these are the first of those.
  EmitEpilogue(e, key.EpilogueTile(channels), Accumulators(e, channels, key.cols), place);
  e.Add(col, int64_t{key.cols});
  e.SubtractAndJump(tiles_left, 1, /*negative=*/false, next_tile);
  e.Add(block, int64_t{4} * channels);
  e.Add(row, int64_t{channels});
  e.SubtractAndJump(blocks_left, 1, /*negative=*/false, next_block);
}

}  // namespace kiln
