#ifndef KILN_JIT_SLIDING_WINDOW_GENERATOR_H_
#define KILN_JIT_SLIDING_WINDOW_GENERATOR_H_

#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/jit/emit/emitter.h"
#include "kiln/jit/tile/tile_frame.h"

namespace kiln {

// What the passes of a sliding kernel work with.
struct PassFrame {
  Emitter& e;
  const SlidingKey& key;
  const Accumulators& acc;  // A row for each pixel.
  // With the pass's offsets added. A pass leaves them undefined.
  Gp image;
  Gp filter;
};

// Emits a SlidingPass::kWindow. It takes every free vector register.
void EmitWindowPass(const PassFrame& frame);
// Emits the SlidingPass::kStep that `pass` points at.
void EmitStepPass(const PassFrame& frame, Gp pass);

}  // namespace kiln

#endif  // KILN_JIT_SLIDING_WINDOW_GENERATOR_H_
