#ifndef KILN_JIT_PACK_PACK_GENERATOR_H_
#define KILN_JIT_PACK_PACK_GENERATOR_H_

#include "absl/status/statusor.h"
#include "kiln/core/kernel/pack_abi.h"
#include "kiln/core/platform/isa.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

// The one generator of packers, for every panel format and source. The code is a PackFunction.
absl::StatusOr<Code> GeneratePacker(Isa isa, const PackKey& key, bool with_listing = false);

}  // namespace kiln

#endif  // KILN_JIT_PACK_PACK_GENERATOR_H_
