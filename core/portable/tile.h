#ifndef KILN_CORE_PORTABLE_TILE_H_
#define KILN_CORE_PORTABLE_TILE_H_

#include "kiln/core/kernel/tile_abi.h"

namespace kiln {

// Does for `key` what `kernel` lacks, in compiled-in code with the same bits: the epilogue, and the
// sums too if it has no function. `args` must have segments and sums even if the key needs neither.
void RunTilesWithPortableHelp(const TileKernel& kernel, const TileKey& key, const TileArgs& args);

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_TILE_H_
