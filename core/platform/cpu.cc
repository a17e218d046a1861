#include "kiln/core/platform/cpu.h"

#include <cpuinfo.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/made_once.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace kiln {
namespace {

// An ISA counts only on top of all that it includes: hypervisors mask features one by one.
[[maybe_unused]] void AddIf(bool has_own_features, Isa isa, IsaSet& isas) {
  const auto is_missing = [&](Isa part) {
    return part != isa && Includes(isa, part) && !isas.Has(part);
  };
  if (has_own_features && std::ranges::none_of(kAllIsas, is_missing)) isas.Add(isa);
}

#if defined(__x86_64__)

struct CpuidLeaf {
  uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// All zero if the CPU lacks the leaf.
CpuidLeaf Cpuid(uint32_t leaf, uint32_t subleaf) {
  CpuidLeaf result;
  __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

bool Bit(uint32_t word, int index) { return (word >> index & 1) != 0; }

bool OsSavesTiles() {
  if (!Bit(Cpuid(1, 0).ecx, 27)) return false;  // Without OSXSAVE, xgetbv faults.
  uint32_t xcr0 = 0;
  asm volatile("xgetbv" : "=a"(xcr0) : "c"(0) : "edx");
  return Bit(xcr0, 17) && Bit(xcr0, 18);
}

bool AskForTiles() {
  constexpr int kRequestComponent = 0x1023;  // ARCH_REQ_XCOMP_PERM, which old headers lack.
  constexpr int kTileData = 18;
  return HostCpu().isas.Has(Isa::kAmx) &&
         syscall(SYS_arch_prctl, kRequestComponent, kTileData) == 0;
}

IsaSet DetectIsas(bool cpuinfo_works) {
  IsaSet isas;
  // Both sources also check that the operating system saves the registers.
  if (cpuinfo_works) {
    AddIf(cpuinfo_has_x86_avx2() && cpuinfo_has_x86_fma3() && cpuinfo_has_x86_f16c(), Isa::kAvx2,
          isas);
    AddIf(cpuinfo_has_x86_avx512f() && cpuinfo_has_x86_avx512bw() && cpuinfo_has_x86_avx512dq() &&
              cpuinfo_has_x86_avx512vl(),
          Isa::kAvx512, isas);
  } else {
    __builtin_cpu_init();
    const bool f16c = Bit(Cpuid(1, 0).ecx, 29);
    AddIf(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c, Isa::kAvx2,
          isas);
    AddIf(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"),
          Isa::kAvx512, isas);
  }
  // Debian's cpuinfo predates some of these extensions, so all are read from CPUID.
  const CpuidLeaf features = Cpuid(7, 0);
  const CpuidLeaf more_features = features.eax >= 1 ? Cpuid(7, 1) : CpuidLeaf{};
  AddIf(Bit(more_features.eax, 4), Isa::kAvxVnni, isas);
  AddIf(Bit(features.ecx, 11), Isa::kAvx512Vnni, isas);
  AddIf(Bit(more_features.eax, 5), Isa::kAvx512Bf16, isas);
  AddIf(Bit(features.edx, 22) && Bit(features.edx, 24) && Bit(features.edx, 25) && OsSavesTiles(),
        Isa::kAmx, isas);
  return isas;
}

Microarchitecture DetectMicroarchitecture() {
  const uint32_t signature = Cpuid(1, 0).eax;
  const uint32_t family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
  const uint32_t vendor = Cpuid(0, 0).ebx;
  if (vendor == signature_AMD_ebx && family >= 0x1A) return Microarchitecture::kZen5;
  return vendor == signature_INTEL_ebx ? Microarchitecture::kIntel : Microarchitecture::kGeneric;
}

#elif defined(__aarch64__)

// The kernel's capability words hold what every core has and the kernel supports. cpuinfo adds
// nothing to them, and Debian's lacks i8mm.
IsaSet DetectIsas(bool /*cpuinfo_works*/) {
  IsaSet isas;
  AddIf((getauxval(AT_HWCAP) & HWCAP_ASIMD) != 0, Isa::kNeon, isas);
  AddIf((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, Isa::kDotprod, isas);
  constexpr uint64_t kArmV86 = HWCAP2_I8MM | HWCAP2_BF16;
  AddIf((getauxval(AT_HWCAP2) & kArmV86) == kArmV86, Isa::kI8mm, isas);
  return isas;
}

#else

IsaSet DetectIsas(bool /*cpuinfo_works*/) { return {}; }

#endif

int64_t BytesOf(const cpuinfo_cache* cache) { return cache == nullptr ? 0 : cache->size; }

bool CanOpen(const char* path) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file >= 0) close(file);
  return file >= 0;
}

CpuFacts DetectCpu() {
  // cpuinfo fails for good where /proc or /sys is hidden or no descriptor is free, and then its
  // getters abort. If it could not open /proc it would also print.
  const bool cpuinfo_works = CanOpen("/proc/cpuinfo") && cpuinfo_initialize();
  CpuFacts cpu{.isas = DetectIsas(cpuinfo_works)};
#if defined(__x86_64__)
  cpu.microarchitecture = DetectMicroarchitecture();
#endif
  if (cpuinfo_works) {
    if (const cpuinfo_package* package = cpuinfo_get_package(0)) cpu.name = package->name;
    cpu.l1_bytes = BytesOf(cpuinfo_get_l1d_cache(0));
    cpu.l2_bytes = BytesOf(cpuinfo_get_l2_cache(0));
    cpu.l3_bytes = BytesOf(cpuinfo_get_l3_cache(0));
    cpu.cores = static_cast<int>(cpuinfo_get_cores_count());
  } else {
    // On x86 the C library has these from CPUID. Elsewhere they may be zero.
    cpu.l1_bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE);
    cpu.l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    cpu.l3_bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
    cpu.cores = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  }
  return WithDefaults(std::move(cpu));
}

Isa BestOf(IsaSet isas) {
  Isa best = Isa::kPortable;
  for (const Isa isa : kAllIsas) {
    if (isas.Has(isa)) best = isa;
  }
  return best;
}

}  // namespace

const CpuFacts& HostCpu() { return MadeOnce<DetectCpu>(); }

bool HasChecksumInstructions() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("pclmul");
#elif defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
#else
  return false;
#endif
}

CpuFacts WithDefaults(CpuFacts cpu) {
  // Blocking for too small a cache costs little; for too large a one, a lot.
  if (cpu.name.empty()) cpu.name = "unknown CPU";
  if (cpu.l1_bytes <= 0) cpu.l1_bytes = int64_t{32} << 10;
  if (cpu.l2_bytes <= 0) cpu.l2_bytes = int64_t{256} << 10;
  if (cpu.l3_bytes <= 0) cpu.l3_bytes = std::max(cpu.l2_bytes, int64_t{2} << 20);
  cpu.cores = std::max(cpu.cores, 1);
  return cpu;
}

IsaChoice SelectIsa(const CpuFacts& cpu, std::optional<Isa> cap) {
  IsaChoice choice;
  for (const Isa isa : kAllIsas) {
    if (cpu.isas.Has(isa) && (!cap || Includes(*cap, isa))) choice.usable.Add(isa);
  }
  choice.isa = BestOf(choice.usable);
  if (!cap) {
    choice.reason = choice.isa == Isa::kPortable ? "this CPU has neither avx2 nor neon"
                                                 : "the best that this CPU supports";
  } else if (choice.isa == *cap) {
    choice.reason = absl::StrCat("capped at ", IsaName(*cap));
  } else {
    choice.reason = absl::StrCat("capped at ", IsaName(*cap), ", which this CPU lacks; ",
                                 IsaName(choice.isa), " is the best that both allow");
  }
  return choice;
}

bool RequestAmxPermission() {
#if defined(__x86_64__)
  return MadeOnce<AskForTiles>();
#else
  return false;
#endif
}

IsaChoice ApplyAmxPermission(IsaChoice choice, bool granted) {
  if (granted || !choice.usable.Has(Isa::kAmx)) return choice;
  choice.usable.Remove(Isa::kAmx);
  choice.isa = BestOf(choice.usable);
  choice.reason = absl::StrCat("the operating system refused permission to use amx; ",
                               IsaName(choice.isa), " is the best without it");
  return choice;
}

}  // namespace kiln
