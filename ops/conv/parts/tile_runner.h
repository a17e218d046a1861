#ifndef KILN_OPS_CONV_PARTS_TILE_RUNNER_H_
#define KILN_OPS_CONV_PARTS_TILE_RUNNER_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/core/kernel/tile_abi.h"

namespace kiln {

// Calls the microkernels of one key, in whatever sizes a task needs, and remembers the last few.
class TileRunner {
 public:
  // The key's rows are the most that a tile may have.
  TileRunner(const TileKey& key, KernelProvider& kernels) : key_(key), kernels_(kernels) {}

  // One call, of args.tiles tiles.
  void RunTiles(int64_t rows, int64_t cols, const TileArgs& args);
  // Runs down a strip in tiles of nearly equal height, and moves `args` past them. From one tile to
  // the next, the prefetches move on by `prefetch_bytes`.
  void RunStrip(int64_t rows, int64_t cols, TileArgs& args, int64_t prefetch_bytes = 0);

 private:
  struct Known {
    int64_t rows = 0;
    int64_t cols = 0;
    const TileKernel* kernel = nullptr;
  };

  TileKey KeyOf(int64_t rows, int64_t cols) const;

  const TileKey key_;
  KernelProvider& kernels_;
  std::array<Known, 16> known_;
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_PARTS_TILE_RUNNER_H_
