#ifndef KILN_JIT_TILE_DOT_RECIPE_H_
#define KILN_JIT_TILE_DOT_RECIPE_H_

#include <memory>
#include <vector>

#include "kiln/jit/tile/tile_frame.h"

namespace kiln {

// Emits the arithmetic of the depth loop: what varies with the instruction and the input types.
class DotRecipe {
 public:
  virtual ~DotRecipe() = default;

  // Emits acc += A[:, step] * B[step, :]. It is called for step = 0 .. steps - 1 in each turn of
  // the loop, and may do the work of later steps of that turn early.
  virtual void EmitStep(int step, int steps) = 0;
  // Around the depth loop of a segment, for recipes that keep their sums in another arrangement.
  virtual void BeginSegment() {}
  virtual void EndSegment() {}
};

// For instructions that multiply and add apart: adds the products of `a` with each vector of `b`
// to a row's sums, as Emitter::MultiplyPairs makes them. It overwrites `a`.
void AddProducts(TileFrame& frame, int row, const std::vector<ScopedVec>& b, Vec a, DType type,
                 bool first_step);

// The family's own multiplications. For block-quantised weights, NewQuantRecipe wraps them.
std::unique_ptr<DotRecipe> NewDotRecipe(TileFrame& frame);
std::unique_ptr<DotRecipe> NewQuantRecipe(TileFrame& frame);
// For BLayout::kExpanded. `work` holds the address of the segment in BeginSegment, and at the start
// of each turn one less than the steps that remain.
std::unique_ptr<DotRecipe> NewExpandingRecipe(TileFrame& frame, Gp work);

}  // namespace kiln

#endif  // KILN_JIT_TILE_DOT_RECIPE_H_
