#ifndef KILN_CORE_FORMAT_QUANT_LAYOUT_H_
#define KILN_CORE_FORMAT_QUANT_LAYOUT_H_

// The one layout of block-quantised weights, whichever format they came from.
//
// A block is 16 or 32 depths with one scale, and a span is the blocks that share a header. A panel
// is a run of spans, in which every field has one entry for each of its 16 columns:
//
//     span:   | scale | offset? | block | block | ...
//     block:  | block scale? | block minimum? | codes |
//
// The codes are unsigned and lie in 32-bit words, a word for each column and a byte for each of
// four depths. Narrow codes of several such steps share their words as CodePacking says. With
// s = scale * block scale, a weight is one of
//
//     (code - zero) * s        code * s - offset * block minimum        (code - offset) * s

#include <array>
#include <cstdint>

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln::internal {

// Packed weights are this many columns wide on every ISA. One step through a panel of 32-bit words
// is one cache line.
inline constexpr int kPanelWidth = 16;
inline constexpr int kPanelStepBytes = 64;

inline constexpr int kMaxBlockDepth = 32;
inline constexpr int kMaxSpanDepth = 256;
inline constexpr int kMaxSpanBlocks = 16;

// How `steps` steps of codes share `words` words. In each byte, a step's code is the OR of
// `word >> shift & mask` over its pieces.
struct CodePacking {
  struct Piece {
    int step;
    int word;
    int shift;
    uint32_t mask;  // Zero after the last piece.
  };

  int steps;
  int words;
  std::array<Piece, 6> pieces;
};

constexpr CodePacking CodePackingOf(int bits) {
  if (bits == 4) return {2, 1, {{{0, 0, 0, 0x0F0F0F0F}, {1, 0, 4, 0x0F0F0F0F}}}};
  // Three steps in four cost one instruction, where planes of 4 and 2 bits would cost four.
  if (bits == 6) {
    return {4,
            3,
            {{{0, 0, 0, 0x3F3F3F3F},
              {1, 1, 0, 0x3F3F3F3F},
              {2, 2, 0, 0x3F3F3F3F},
              {3, 0, 6, 0x03030303},
              {3, 1, 4, 0x0C0C0C0C},
              {3, 2, 2, 0x30303030}}}};
  }
  return {1, 1, {{{0, 0, 0, 0xFFFFFFFF}}}};
}

// It has no padding, so that keys can hold it.
struct QuantLayout {
  enum class Offset : uint8_t { kNone, kMinimum, kZeroPoint };

  uint8_t bits = 0;  // Of a code. Zero for weights that are not block-quantised.
  uint8_t block_depth = kMaxBlockDepth;
  uint8_t span_blocks = 1;
  uint8_t zero = 0;
  DType scale_type = DType::kF16;
  Offset offset = Offset::kNone;
  DType offset_type = DType::kF16;  // Only the low `bits` bits of an integer count.
  bool block_scales = false;        // They are i8, and block minimums u8.

  constexpr bool empty() const { return bits == 0; }
  constexpr bool has_offset() const { return offset != Offset::kNone; }
  constexpr int span_depth() const { return span_blocks * block_depth; }

  // Positions in a span.
  constexpr int offsets_at() const { return kPanelWidth * BytesOf(scale_type); }
  constexpr int header_bytes() const {
    return offsets_at() + (has_offset() ? kPanelWidth * BytesOf(offset_type) : 0);
  }
  constexpr int span_bytes() const { return header_bytes() + span_blocks * block_bytes(); }
  // Positions in a block.
  constexpr int minimums_at() const { return block_scales ? kPanelWidth : 0; }
  constexpr int codes_at() const {
    return minimums_at() + (offset == Offset::kMinimum ? kPanelWidth : 0);
  }
  constexpr int block_bytes() const { return codes_at() + kPanelWidth * block_depth * bits / 8; }
  // Of a word of column 0, for any step of the group that shares it.
  constexpr int WordAt(int step, int word) const {
    const CodePacking packing = CodePackingOf(bits);
    return codes_at() + (step / packing.steps * packing.words + word) * kPanelStepBytes;
  }

  constexpr int64_t PanelBytes(int64_t depth) const {
    return CeilDiv(depth, span_depth()) * span_bytes();
  }

  friend bool operator==(const QuantLayout&, const QuantLayout&) = default;
};

}  // namespace kiln::internal

#endif  // KILN_CORE_FORMAT_QUANT_LAYOUT_H_
