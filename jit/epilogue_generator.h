#ifndef KILN_JIT_EPILOGUE_GENERATOR_H_
#define KILN_JIT_EPILOGUE_GENERATOR_H_

#include "kiln/core/tile_abi.h"
#include "kiln/jit/emitter.h"
#include "kiln/jit/tile_frame.h"

namespace kiln {

// Emits the key's epilogue on a tile's finished sums, and the store to the output. `position` is a
// local that holds the tile's first row or, if the key is gathered, its first GatheredRow's
// address.
void EmitEpilogue(Emitter& e, const TileKey& key, const Accumulators& acc, Address position);

}  // namespace kiln

#endif  // KILN_JIT_EPILOGUE_GENERATOR_H_
