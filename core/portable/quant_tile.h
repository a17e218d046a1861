#ifndef KILN_CORE_PORTABLE_QUANT_TILE_H_
#define KILN_CORE_PORTABLE_QUANT_TILE_H_

#include "kiln/core/kernel/tile_abi.h"

namespace kiln {

// The sums of one tile of block-quantised weights in compiled-in code, left at TileArgs::sums.
void SumQuantTile(const TileKey& key, const TileArgs& args);

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_QUANT_TILE_H_
