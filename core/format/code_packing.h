#ifndef KILN_CORE_FORMAT_CODE_PACKING_H_
#define KILN_CORE_FORMAT_CODE_PACKING_H_

// How the codes of block-quantised weights share words, and which integers they stand for.
//
// A kernel wants each code alone in a byte. So a packing never moves a code out of its byte of the
// word, and unpacking is a shift and a mask of the whole vector for each piece. As many codes as
// fit are kept in one piece, and the others are cut up to fill the bits that remain. A byte of each
// of the three words that hold four steps of 6-bit codes (digit = step):
//
//     | 3 3 0 0 0 0 0 0 |   | 3 3 1 1 1 1 1 1 |   | 3 3 2 2 2 2 2 2 |

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "kiln/core/format/quant_layout.h"

namespace kiln {

struct CodePacking {
  // A step's code is the OR of `word >> shift & mask` over its pieces.
  struct Piece {
    int step;
    int word;
    int shift;
    uint8_t byte_mask;  // Zero after the last piece.

    constexpr uint32_t mask() const { return byte_mask * 0x01010101U; }
  };

  int bits;
  int steps;  // This many steps share
  int words;  // this many words.
  std::array<Piece, 12> pieces;
};

// clang-format off
inline constexpr auto kCodePackings = std::to_array<CodePacking>({
  {2, 4, 1, {{{0, 0, 0, 0x03}, {1, 0, 2, 0x03}, {2, 0, 4, 0x03}, {3, 0, 6, 0x03}}}},
  {3, 8, 3, {{{0, 0, 0, 0x07}, {1, 0, 3, 0x07}, {2, 1, 0, 0x07},
              {3, 0, 6, 0x03}, {3, 1, 4, 0x04},
              {4, 1, 3, 0x07}, {5, 2, 0, 0x07}, {6, 2, 3, 0x07},
              {7, 2, 6, 0x03}, {7, 1, 5, 0x04}}}},
  {4, 2, 1, {{{0, 0, 0, 0x0F}, {1, 0, 4, 0x0F}}}},
  {5, 8, 5, {{{0, 0, 0, 0x1F}, {1, 1, 0, 0x1F}, {2, 2, 0, 0x1F}, {3, 3, 0, 0x1F}, {4, 4, 0, 0x1F},
              {5, 0, 5, 0x07}, {5, 3, 2, 0x18},
              {6, 1, 5, 0x07}, {6, 4, 2, 0x18},
              {7, 2, 5, 0x07}, {7, 3, 4, 0x08}, {7, 4, 3, 0x10}}}},
  {6, 4, 3, {{{0, 0, 0, 0x3F}, {1, 1, 0, 0x3F}, {2, 2, 0, 0x3F},
              {3, 0, 6, 0x03}, {3, 1, 4, 0x0C}, {3, 2, 2, 0x30}}}},
  {8, 1, 1, {{{0, 0, 0, 0xFF}}}},
});
// clang-format on

// A width without a packing is no constant expression, so a format that has one does not compile.
constexpr const CodePacking& CodePackingOf(int bits) {
  for (const CodePacking& packing : kCodePackings) {
    if (packing.bits == bits) return packing;
  }
  std::abort();
}

// Calls body(bits) with the width of the layout's codes as a compile-time constant.
template <size_t kIndex = 0, typename Body>
void WithCodeBits(const internal::QuantLayout& layout, const Body& body) {
  if constexpr (kIndex == kCodePackings.size())
    std::abort();
  else if (layout.bits == kCodePackings[kIndex].bits)
    body(std::integral_constant<int, kCodePackings[kIndex].bits>{});
  else
    WithCodeBits<kIndex + 1>(layout, body);
}

// What 4-bit codes stand for, if not themselves. Sixteen bytes fit one byte shuffle.
struct Codebook {
  constexpr explicit Codebook(const std::array<int, 16>& values) : zero(-std::ranges::min(values)) {
    for (size_t i = 0; i < values.size(); ++i) entries[i] = static_cast<uint8_t>(values[i] + zero);
    largest = std::ranges::max(values) + zero;
  }

  int zero;  // Added to the values, so that entries are unsigned as plain codes are.
  int largest = 0;
  std::array<uint8_t, 16> entries = {};
};

// In the order of CodebookId.
inline constexpr std::array kCodebooks = {
    Codebook({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}),
    Codebook({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}),
    // Twice the E2M1 floats.
    Codebook({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}),
};

constexpr const Codebook& CodebookOf(const internal::QuantLayout& layout) {
  return kCodebooks[layout.codebook];
}

// The level of a code is the unsigned integer that kernels multiply: the code, or its entry.
constexpr int LevelOf(const internal::QuantLayout& layout, int code) {
  return layout.has_codebook() ? CodebookOf(layout).entries[code] : code;
}
constexpr int LargestLevel(const internal::QuantLayout& layout) {
  return layout.has_codebook() ? CodebookOf(layout).largest : (1 << layout.bits) - 1;
}

}  // namespace kiln

#endif  // KILN_CORE_FORMAT_CODE_PACKING_H_
