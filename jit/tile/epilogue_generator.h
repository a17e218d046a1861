#ifndef KILN_JIT_TILE_EPILOGUE_GENERATOR_H_
#define KILN_JIT_TILE_EPILOGUE_GENERATOR_H_

#include "kiln/core/kernel/tile_abi.h"
#include "kiln/jit/emit/emitter.h"
#include "kiln/jit/tile/tile_frame.h"

namespace kiln {

// Where a kernel keeps the current tile's place in the output.
struct TilePlace {
  Address row;  // Its first row or, if it is gathered, the address of its first GatheredRow.
  Address col;
  // If not zero, the rows are lines of an image with this many pixels each. `wrap_bytes` is then an
  // array with each matrix's distance from the end of one line to the start of the next.
  int line_rows = 0;
  Address wrap_bytes = {};
};

// Emits the key's epilogue on a tile's finished sums, and the store to the output.
void EmitEpilogue(Emitter& e, const TileKey& key, const Accumulators& acc, TilePlace place);

// Prefetches the tile's part of each of the epilogue's matrices that has contiguous rows.
void EmitEpiloguePrefetch(Emitter& e, const TileKey& key, TilePlace place);

}  // namespace kiln

#endif  // KILN_JIT_TILE_EPILOGUE_GENERATOR_H_
