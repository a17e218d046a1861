#include "kiln/bench/suites/cpuid_mask.h"

#if defined(__x86_64__)

#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace kiln::bench {
namespace {

// The setting belongs to a thread, and new threads inherit it.
void TrapCpuid(bool trap) { syscall(SYS_arch_prctl, ARCH_SET_CPUID, trap ? 0 : 1); }

void AnswerCpuid(int /*signal*/, siginfo_t* info, void* context) {
  constexpr std::string_view kCpuid = "\x0F\xA2";
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* instruction = reinterpret_cast<const char*>(registers[REG_RIP]);
  if (info->si_code != SI_KERNEL || std::string_view(instruction, kCpuid.size()) != kCpuid) {
    std::signal(SIGSEGV, SIG_DFL);  // A real fault, which now happens again.
    return;
  }
  const auto leaf = static_cast<uint32_t>(registers[REG_RAX]);
  const auto subleaf = static_cast<uint32_t>(registers[REG_RCX]);
  uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;
  TrapCpuid(false);
  __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
  TrapCpuid(true);
  if (leaf == 7 && subleaf == 0) {
    ebx &=
        ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
    ecx &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_GFNI | bit_AVX512VNNI | bit_AVX512BITALG |
             bit_AVX512VPOPCNTDQ);
    edx &= ~(1U << 8 | 0xFU << 22);  // VP2INTERSECT, AMX and AVX-512 FP16.
  } else if (leaf == 7) {
    eax = ebx = ecx = edx = 0;  // AVX-VNNI, BF16, AVX10 and newer.
  }
  registers[REG_RAX] = eax;
  registers[REG_RBX] = ebx;
  registers[REG_RCX] = ecx;
  registers[REG_RDX] = edx;
  registers[REG_RIP] += kCpuid.size();
}

void MaskIfAsked(int /*argc*/, char** /*argv*/, char** environment) {
  for (; *environment != nullptr; ++environment) {
    if (!std::string_view(*environment).starts_with(kMaskCpuidVariable)) continue;
    struct sigaction action = {};
    action.sa_sigaction = AnswerCpuid;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, nullptr);
    TrapCpuid(true);
  }
}

// In a program, this runs before the constructors of shared libraries, some of which detect the
// CPU. A preloaded library cannot be so early, but is in time for all that Python imports.
[[gnu::used, gnu::section(KILN_START_SECTION)]] constexpr auto kAtStart = MaskIfAsked;

}  // namespace

bool CpuidIsMasked() { return syscall(SYS_arch_prctl, ARCH_GET_CPUID, 0) == 0; }

}  // namespace kiln::bench

#else

bool kiln::bench::CpuidIsMasked() { return false; }

#endif
