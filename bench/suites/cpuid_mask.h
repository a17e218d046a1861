#ifndef KILN_BENCH_SUITES_CPUID_MASK_H_
#define KILN_BENCH_SUITES_CPUID_MASK_H_

// Caps the peers that have no setting for it. In a process that starts with this variable set, the
// CPUID instruction denies everything beyond AVX2, provided that the system can trap it.

namespace kiln::bench {

inline constexpr const char* kMaskCpuidVariable = "KILN_BENCH_MASK_CPUID";

bool CpuidIsMasked();

}  // namespace kiln::bench

#endif  // KILN_BENCH_SUITES_CPUID_MASK_H_
