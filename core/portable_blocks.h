#ifndef KILN_CORE_PORTABLE_BLOCKS_H_
#define KILN_CORE_PORTABLE_BLOCKS_H_

#include "kiln/core/tile_abi.h"

namespace kiln {

// The sums of one tile of block-quantised weights in compiled-in code, left at TileArgs::sums.
void SumBlockTile(const TileKey& key, const TileArgs& args);

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_BLOCKS_H_
