#ifndef KILN_CORE_PORTABLE_TARGET_H_
#define KILN_CORE_PORTABLE_TARGET_H_

// The targets that compiled-in loops are built for. Baseline x86-64 has no FMA, and would call the
// C library for each one; other 64-bit architectures have vectors and FMA from the start.

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kiln/core/format/quant_formats.h"

namespace kiln {

// A value for each column of a panel. Loops over one have a fixed length, and so become vectors.
template <typename T>
using Columns = std::array<T, kPanelWidth>;

// A target has vector types, and the operations on them that compilers do not find by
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

  // Replaces each byte, which is below 16, by that entry of the table.
  static void LookUp(Columns<uint32_t>& words, const std::array<uint8_t, 16>& table) {
    auto* const bytes = reinterpret_cast<uint8_t*>(words.data());
    for (size_t i = 0; i < sizeof(words); ++i) bytes[i] = table[bytes[i]];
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

  [[gnu::target("avx2")]] static void LookUp(Columns<uint32_t>& words,
                                             const std::array<uint8_t, 16>& table) {
    using Bytes = char __attribute__((vector_size(32)));
    using Quads = int64_t __attribute__((vector_size(32)));
    std::array<int64_t, 2> halves;
    std::memcpy(&halves, &table, sizeof(table));
    const auto entries = reinterpret_cast<Bytes>(Quads{halves[0], halves[1], halves[0], halves[1]});
#pragma GCC unroll 2
    for (size_t first = 0; first < words.size(); first += sizeof(Bytes) / 4) {
      Bytes indices;
      std::memcpy(&indices, &words[first], sizeof(indices));
      indices = __builtin_ia32_pshufb256(entries, indices);
      std::memcpy(&words[first], &indices, sizeof(indices));
    }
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
