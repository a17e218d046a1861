#ifndef KILN_CORE_PORTABLE_TARGET_H_
#define KILN_CORE_PORTABLE_TARGET_H_

namespace kiln {

// Runs `body` compiled for the vectors and the FMA that this CPU has. Baseline x86-64 has no FMA,
// and would call the C library for each one; other 64-bit architectures have both from the start.
#if defined(__x86_64__)
template <typename Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void RunWithAvx2(const Body& body) {
  body();
}

template <typename Body>
void RunVectorized(const Body& body) {
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    RunWithAvx2(body);
  else
    body();
}
#else
template <typename Body>
void RunVectorized(const Body& body) {
  body();
}
#endif

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_TARGET_H_
