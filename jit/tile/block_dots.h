#ifndef KILN_JIT_TILE_BLOCK_DOTS_H_
#define KILN_JIT_TILE_BLOCK_DOTS_H_

#include <optional>

#include "kiln/jit/emit/registers.h"

namespace kiln {

// Makes the exact dot products of a block of quantised weights outside the tile's accumulators, a
// vector of columns at a time. The accumulators are then free to keep the running sums, which would
// otherwise wait on the stack. In a strip's decoder, which has no rows, Multiply only decodes.
class BlockDots {
 public:
  virtual ~BlockDots() = default;

  virtual void BeginSegment() {}
  virtual void BeginBlock() = 0;
  // It leaves at least three registers free. Each row's dot products are then taken once, by one of
  // the next two.
  virtual void Multiply(int vector) = 0;
  // As f32. For spans of one block.
  virtual ScopedVec TakeFloats(int row) = 0;
  // sum += dot products * scale, in i32. For longer spans.
  virtual void AddTo(Vec sum, int row, std::optional<Vec> scale) = 0;
  virtual void EndBlock() = 0;
};

}  // namespace kiln

#endif  // KILN_JIT_TILE_BLOCK_DOTS_H_
