#ifndef KILN_JIT_SLIDING_SLIDING_GENERATOR_H_
#define KILN_JIT_SLIDING_SLIDING_GENERATOR_H_

#include "absl/status/statusor.h"
#include "kiln/core/kernel/sliding_abi.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

absl::StatusOr<Code> GenerateSliding(const SlidingKey& key, bool with_listing = false);

}  // namespace kiln

#endif  // KILN_JIT_SLIDING_SLIDING_GENERATOR_H_
