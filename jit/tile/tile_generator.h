#ifndef KILN_JIT_TILE_TILE_GENERATOR_H_
#define KILN_JIT_TILE_TILE_GENERATOR_H_

#include "absl/status/statusor.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

// The one generator of tile kernels, for every family. The code is a TileFunction.
absl::StatusOr<Code> GenerateTile(const TileKey& key, bool with_listing = false);

}  // namespace kiln

#endif  // KILN_JIT_TILE_TILE_GENERATOR_H_
