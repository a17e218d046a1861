#ifndef KILN_CORE_PLATFORM_CPU_H_
#define KILN_CORE_PLATFORM_CPU_H_

#include <cstdint>
#include <optional>
#include <string>

#include "kiln/core/platform/isa_set.h"

namespace kiln {

inline constexpr int kCacheLineBytes = 64;

// The cores that the planner tells apart.
enum class Microarchitecture : uint8_t { kGeneric, kZen5, kIntel };

struct CpuFacts {
  std::string name;
  IsaSet isas;           // Those that both the CPU and the operating system support.
  int64_t l1_bytes = 0;  // Data cache of one core. None of the three is zero after detection.
  int64_t l2_bytes = 0;
  int64_t l3_bytes = 0;
  int cores = 1;
  Microarchitecture microarchitecture = Microarchitecture::kGeneric;
};

// Detected once.
const CpuFacts& HostCpu();

// Whether the CPU has PCLMULQDQ, on x86-64, or the CRC32 instructions, on AArch64.
bool HasChecksumInstructions();

struct IsaChoice {
  Isa isa = Isa::kPortable;  // The most capable of `usable`.
  IsaSet usable;
  std::string reason;
};

// What may be used of `cpu` under an optional cap. A pure function.
IsaChoice SelectIsa(const CpuFacts& cpu, std::optional<Isa> cap);

// `cpu`, with a modest default for each fact that detection left empty. A pure function.
CpuFacts WithDefaults(CpuFacts cpu);

// Asks the kernel, once, to let this process use AMX tiles. Call it only when about to use them:
// the permission enlarges every signal frame.
bool RequestAmxPermission();

// `choice`, given the answer to that request: a refusal leaves the best ISA without AMX. A pure
// function.
IsaChoice ApplyAmxPermission(IsaChoice choice, bool granted);

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_CPU_H_
