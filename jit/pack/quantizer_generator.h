#ifndef KILN_JIT_PACK_QUANTIZER_GENERATOR_H_
#define KILN_JIT_PACK_QUANTIZER_GENERATOR_H_

#include "absl/status/statusor.h"
#include "kiln/core/kernel/quantizer_abi.h"
#include "kiln/core/platform/isa.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

// The code of a PackFunction that does what QuantizePortably does.
absl::StatusOr<Code> GenerateQuantizer(Isa isa, const QuantizerKey& key, bool with_listing = false);

}  // namespace kiln

#endif  // KILN_JIT_PACK_QUANTIZER_GENERATOR_H_
