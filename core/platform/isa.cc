#include "kiln/core/platform/isa.h"

#include <iterator>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/platform/isa_set.h"

namespace kiln {
namespace {

struct IsaRow {
  const char* name;
  Isa base;  // The ISA is this one plus the features noted in its row.
};

// In the order of the enumeration.
constexpr IsaRow kIsaRows[] = {
    {"portable", Isa::kPortable},     {"avx2", Isa::kPortable},  // AVX2, FMA, F16C
    {"avxvnni", Isa::kAvx2},                                     // AVX-VNNI
    {"avx512", Isa::kAvx2},                                      // AVX-512 F, BW, DQ, VL
    {"avx512vnni", Isa::kAvx512},                                // AVX-512 VNNI
    {"avx512bf16", Isa::kAvx512Vnni},                            // AVX-512 BF16
    {"amx", Isa::kAvx512Bf16},                                   // AMX TILE, INT8, BF16
    {"neon", Isa::kPortable},                                    // Advanced SIMD
    {"dotprod", Isa::kNeon},                                     // sdot, udot
    {"i8mm", Isa::kDotprod},                                     // smmla, usdot, bfdot
};
static_assert(std::size(kIsaRows) == std::size(kAllIsas));

const IsaRow& RowOf(Isa isa) { return kIsaRows[static_cast<int>(isa)]; }

}  // namespace

const char* IsaName(Isa isa) { return IsKnown(isa) ? RowOf(isa).name : "unknown"; }

absl::StatusOr<Isa> ParseIsa(absl::string_view name) {
  std::string names;
  for (const Isa isa : kAllIsas) {
    if (absl::EqualsIgnoreCase(name, IsaName(isa))) return isa;
    absl::StrAppend(&names, names.empty() ? "" : ", ", IsaName(isa));
  }
  return absl::InvalidArgumentError(
      absl::StrCat("unknown ISA \"", absl::CEscape(name), "\"; use one of ", names));
}

bool Includes(Isa whole, Isa part) {
  while (whole != part && whole != Isa::kPortable) whole = RowOf(whole).base;
  return whole == part;
}

}  // namespace kiln
