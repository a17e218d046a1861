#ifndef KILN_OPS_CONV_SLIDING_SLIDING_PASSES_H_
#define KILN_OPS_CONV_SLIDING_SLIDING_PASSES_H_

#include <cstdint>

#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/ops/conv/sliding/sliding_call.h"
#include "kiln/storage/image/image_box.h"

namespace kiln {

// Along one axis, neighbouring tiles of one size that meet the padding in the same way.
struct TileRun {
  // The longest that starts these outputs, if they are cut evenly into tiles of at most `most`.
  static TileRun First(const Window& window, Range outputs, int64_t most, int64_t most_tiles);

  int64_t end() const { return first + tiles * size; }

  int64_t first;  // Output.
  int64_t size;
  int64_t tiles;
  // The positions that are not padding, counted from a tile's first. It starts and ends at ones
  // that the tile reads, so that tiles that skip the same taps have the same range.
  Range real;
};

// Lists the passes of the tiles at plane `z` of the output, and fits the key to them. The list has
// room for a pass for each depth, one for each run, and its end.
void ListPasses(const SlidingCall& call, const PixelMap& input, int64_t z, const TileRun& rows,
                const TileRun& columns, SlidingKey& key, SlidingPass* passes);

}  // namespace kiln

#endif  // KILN_OPS_CONV_SLIDING_SLIDING_PASSES_H_
