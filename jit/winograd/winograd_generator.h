#ifndef KILN_JIT_WINOGRAD_WINOGRAD_GENERATOR_H_
#define KILN_JIT_WINOGRAD_WINOGRAD_GENERATOR_H_

#include "absl/status/statusor.h"
#include "kiln/core/kernel/winograd_abi.h"
#include "kiln/jit/emit/emitter.h"

namespace kiln {

// Emits a function of WinogradArgs.
absl::StatusOr<Code> GenerateWinograd(const WinogradKey& key, bool with_listing = false);

}  // namespace kiln

#endif  // KILN_JIT_WINOGRAD_WINOGRAD_GENERATOR_H_
