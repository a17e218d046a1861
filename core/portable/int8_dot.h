#ifndef KILN_CORE_PORTABLE_INT8_DOT_H_
#define KILN_CORE_PORTABLE_INT8_DOT_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kiln/core/format/quant_layout.h"

namespace kiln {

// A vector whose every word stands for four depths of an 8-bit operand, widened to 16 bits so that
// no product saturates. `Target` is one of portable_target.h.
template <typename Target>
struct Quads {
  using Words = typename Target::Words;
  using Halves = typename Target::Halves;

  // From a vector's worth of bytes.
  template <typename Byte>
  void Widen(const void* bytes) {
    Halves packed;
    std::memcpy(&packed, bytes, sizeof(packed));
    if constexpr (std::is_signed_v<Byte>) {
      even = packed << 8 >> 8;
      odd = packed >> 8;
    } else {
      even = packed & 0xFF;
      odd = packed >> 8 & 0xFF;
    }
  }

  // The same four elements of A in every word. A 16-bit A has its even depths first.
  template <typename A>
  void Broadcast(const std::byte* a) {
    uint32_t word;
    std::memcpy(&word, a, 4);
    const Words first = Words{} + word;
    if constexpr (sizeof(A) == 1) {
      Widen<A>(&first);
    } else {
      std::memcpy(&word, a + 4, 4);
      even = reinterpret_cast<Halves>(first);
      odd = reinterpret_cast<Halves>(Words{} + word);
    }
  }

  Halves even;  // Depths 0 and 2.
  Halves odd;
};

// One step of a panel of 8-bit weights.
template <typename Target>
struct PanelQuads {
  static constexpr int kVectorBytes = sizeof(typename Target::Words);
  static constexpr int kVectors = kPanelStepBytes / kVectorBytes;
  using Sums = std::array<typename Target::Words, kVectors>;

  // Each weight is its byte less `zero`.
  template <typename Byte>
  void Widen(const void* step, int16_t zero) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      vectors[v].template Widen<Byte>(static_cast<const std::byte*>(step) + v * kVectorBytes);
      vectors[v].even -= zero;
      vectors[v].odd -= zero;
    }
  }

  // Adds each column's dot product with the four elements at `a`.
  template <typename A>
  void AddDots(const std::byte* a, Sums& sums) const {
    Quads<Target> row;
    row.template Broadcast<A>(a);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      Target::AddPairProducts(sums[v], row.even, vectors[v].even);
      Target::AddPairProducts(sums[v], row.odd, vectors[v].odd);
    }
  }

  std::array<Quads<Target>, kVectors> vectors;
};

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_INT8_DOT_H_
