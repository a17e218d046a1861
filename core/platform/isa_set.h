#ifndef KILN_CORE_PLATFORM_ISA_SET_H_
#define KILN_CORE_PLATFORM_ISA_SET_H_

#include <cstdint>
#include <iterator>

#include "kiln/core/platform/isa.h"

namespace kiln {

// Within one architecture, the later is preferred.
inline constexpr Isa kAllIsas[] = {Isa::kPortable,   Isa::kAvx2,       Isa::kAvxVnni, Isa::kAvx512,
                                   Isa::kAvx512Vnni, Isa::kAvx512Bf16, Isa::kAmx,     Isa::kNeon,
                                   Isa::kDotprod,    Isa::kI8mm};

constexpr bool IsKnown(Isa isa) { return static_cast<size_t>(isa) < std::size(kAllIsas); }

// Whether all that `part` denotes is in `whole`. Every ISA includes kPortable.
bool Includes(Isa whole, Isa part);

class IsaSet {
 public:
  constexpr bool Has(Isa isa) const { return (bits_ >> static_cast<int>(isa) & 1) != 0; }
  constexpr void Add(Isa isa) { bits_ |= 1U << static_cast<int>(isa); }
  constexpr void Remove(Isa isa) { bits_ &= ~(1U << static_cast<int>(isa)); }

 private:
  uint32_t bits_ = 1;  // kPortable runs everywhere.
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_ISA_SET_H_
