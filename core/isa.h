#ifndef KILN_CORE_ISA_H_
#define KILN_CORE_ISA_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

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

// Within one architecture, the later is preferred.
inline constexpr Isa kAllIsas[] = {Isa::kPortable,   Isa::kAvx2,       Isa::kAvxVnni, Isa::kAvx512,
                                   Isa::kAvx512Vnni, Isa::kAvx512Bf16, Isa::kAmx,     Isa::kNeon,
                                   Isa::kDotprod,    Isa::kI8mm};

// The name that KILN_ISA takes.
const char* IsaName(Isa isa);
absl::StatusOr<Isa> ParseIsa(absl::string_view name);

// Whether all that `part` denotes is in `whole`. Every ISA includes kPortable.
bool Includes(Isa whole, Isa part);

}  // namespace kiln

#endif  // KILN_CORE_ISA_H_
