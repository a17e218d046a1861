#ifndef KILN_CORE_PORTABLE_TARGET_H_
#define KILN_CORE_PORTABLE_TARGET_H_

// The targets that compiled-in loops are built for. Baseline x86-64 has no FMA, and would call the
// C library for each one; other 64-bit architectures have vectors and FMA from the start.

#include <array>
#include <cstdint>

#include "kiln/core/format/quant_layout.h"

namespace kiln {

// A value for each column of a panel. Loops over one have a fixed length, and so become vectors.
template <typename T>
using Columns = std::array<T, kPanelWidth>;

// A target has vector types, and the one operation on them that compilers do not find by
// themselves.
struct BaselineTarget {
  using Words = uint32_t __attribute__((vector_size(16)));
  using Halves = int16_t __attribute__((vector_size(16)));

  // Adds to each word of `sums` the dot product of the two halves there in `a` and `b`.
  static void AddPairProducts(Words& sums, const Halves& a, const Halves& b) {
#if defined(__x86_64__)
    sums += reinterpret_cast<Words>(__builtin_ia32_pmaddwd128(a, b));
#else
    using Signed = int32_t __attribute__((vector_size(16)));
    const auto x = reinterpret_cast<Signed>(a);
    const auto y = reinterpret_cast<Signed>(b);
    sums += reinterpret_cast<Words>((x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16));
#endif
  }
};

#if defined(__x86_64__)
struct Avx2Target {
  using Words = uint32_t __attribute__((vector_size(32)));
  using Halves = int16_t __attribute__((vector_size(32)));

  [[gnu::target("avx2")]] static void AddPairProducts(Words& sums, const Halves& a,
                                                      const Halves& b) {
    sums += reinterpret_cast<Words>(__builtin_ia32_pmaddwd256(a, b));
  }
};

template <typename Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void RunWithAvx2(const Body& body) {
  body(Avx2Target{});
}
#endif

// Runs body(target), compiled for the best target that this CPU has.
template <typename Body>
void RunVectorized(const Body& body) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return RunWithAvx2(body);
#endif
  body(BaselineTarget{});
}

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_TARGET_H_
