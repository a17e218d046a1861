#ifndef KILN_JIT_TILE_SOFTMAX_GENERATOR_H_
#define KILN_JIT_TILE_SOFTMAX_GENERATOR_H_

#include "absl/status/statusor.h"
#include "kiln/core/kernel/softmax_abi.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

absl::StatusOr<Code> GenerateSoftmax(Isa isa, SoftmaxKey key, bool with_listing = false);

}  // namespace kiln

#endif  // KILN_JIT_TILE_SOFTMAX_GENERATOR_H_
