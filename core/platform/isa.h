#ifndef KILN_CORE_PLATFORM_ISA_H_
#define KILN_CORE_PLATFORM_ISA_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kiln/core/base/api.h"

namespace kiln {

// Each name denotes a set of CPU features, not a rung on one ladder: a CPU may have avx512vnni
// without avxvnni, or the reverse.
enum class Isa : uint8_t {
  kPortable,
  kAvx2,
  kAvxVnni,
  kAvx512,
  kAvx512Vnni,
  kAvx512Bf16,
  kAmx,
  kNeon,
  kDotprod,
  kI8mm,
};

// The name that KILN_ISA takes, or "unknown". Parsing ignores case.
KILN_API const char* IsaName(Isa isa);
KILN_API absl::StatusOr<Isa> ParseIsa(absl::string_view name);

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_ISA_H_
