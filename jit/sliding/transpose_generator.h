#ifndef KILN_JIT_SLIDING_TRANSPOSE_GENERATOR_H_
#define KILN_JIT_SLIDING_TRANSPOSE_GENERATOR_H_

#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

// Emits the whole kernel of a SlidingKey::Job::kTranspose.
void EmitTransposingEpilogue(Emitter& e, const SlidingKey& key);

}  // namespace kiln

#endif  // KILN_JIT_SLIDING_TRANSPOSE_GENERATOR_H_
