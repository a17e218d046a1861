#ifndef KILN_CORE_FORMAT_QUANT_LAYOUT_H_
#define KILN_CORE_FORMAT_QUANT_LAYOUT_H_

// The one layout of block-quantised weights, whichever format they came from.
//
// A block is 16, 32 or 64 weights of a column that have one scale. A span is a super-block: the
// blocks that share a floating-point scale. A panel is a run of spans, in which every field has one
// entry for each of its 16 columns:
//
//     span:   | scale | offset? | group | group | ...
//     group:  | block scales? | block minimums? | codes |
//
// The codes are unsigned and lie in 32-bit words, a word for each column and a byte for each of
// four depths. Four depths are a step. Codes of fewer than 8 bits share their words with those of
// other steps, as code_packing.h says. A group is one block, or two if one would not fill whole
// words. With q the code or its entry in the codebook, and s = scale * block scale, a weight is
//
//     (q - zero) * s                        Offset::kNone
//     q * s - offset * block minimum        Offset::kMinimum
//     (q - offset) * s                      Offset::kZeroPoint
//     q * s + offset                        Offset::kAdded

#include <bit>
#include <cstdint>

#include "kiln/core/base/arithmetic.h"
#include "kiln/core/tensor/dtype.h"

namespace kiln::internal {

// Packed weights are this many columns wide on every ISA. One step through a panel of 32-bit words
// is one cache line.
inline constexpr int kPanelWidth = 16;
inline constexpr int kPanelStepBytes = 64;

// Indexes kCodebooks.
enum CodebookId : uint8_t { kNoCodebook, kNonLinear4, kFloat4 };

// It has no padding, so that keys can hold it. Its size is part of the ABI.
struct QuantLayout {
  enum class Offset : uint8_t { kNone, kMinimum, kZeroPoint, kAdded };
  enum class BlockScales : uint8_t {
    kNone,
    kBytes,    // An i8 scale, and a u8 minimum if there is one.
    kNibbles,  // One byte: an unsigned scale in its low half, and the minimum in its high half.
  };
  // As a scale_type: a byte e that stands for 2^(e - 128).
  static constexpr DType kExponent = DType::kU8;

  uint8_t bits : 4 = 0;                // Of a code. Zero for weights that are not block-quantised.
  uint8_t codebook : 4 = kNoCodebook;  // g++ 12 mishandles a bit-field of an enumeration here.
  uint8_t block_depth = 32;
  uint8_t span_blocks = 1;
  // Dot products are taken with q - zero. A format with a minimum has no zero of its own, but may
  // name one to keep its sums small; the kernels then make up for it in the offset term.
  uint8_t zero = 0;
  DType scale_type = DType::kF16;
  Offset offset = Offset::kNone;
  DType offset_type = DType::kF16;  // Only the low `bits` bits of an integer count.
  BlockScales block_scales = BlockScales::kNone;

  constexpr bool empty() const { return bits == 0; }
  constexpr bool has_codebook() const { return codebook != kNoCodebook; }
  constexpr bool has_offset() const { return offset != Offset::kNone; }
  constexpr bool has_minimum() const {
    return offset == Offset::kMinimum || offset == Offset::kAdded;
  }
  constexpr bool has_block_scales() const { return block_scales != BlockScales::kNone; }
  constexpr int span_depth() const { return span_blocks * block_depth; }
  constexpr int block_steps() const { return block_depth / 4; }

  // The fewest steps whose codes fill whole words, and how many words those are.
  constexpr int sharing_steps() const { return 8 >> std::countr_zero(bits | 8U); }
  constexpr int shared_words() const { return sharing_steps() * bits / 8; }
  constexpr int group_blocks() const { return sharing_steps() > block_steps() ? 2 : 1; }

  constexpr int header_bytes() const {
    return offsets_at() + (has_offset() ? kPanelWidth * BytesOf(offset_type) : 0);
  }
  // A block's share of its group.
  constexpr int block_bytes() const {
    return block_field_bytes() + kPanelWidth * block_depth * bits / 8;
  }
  constexpr int span_bytes() const { return header_bytes() + span_blocks * block_bytes(); }
  constexpr int64_t PanelBytes(int64_t depth) const {
    return CeilDiv(depth, span_depth()) * span_bytes();
  }

  // Where column 0 has each field, in bytes from the start of the span. The scales come first.
  constexpr int offsets_at() const { return kPanelWidth * BytesOf(scale_type); }
  constexpr int BlockScaleAt(int block) const {
    return GroupAt(block) + (block & (group_blocks() - 1)) * kPanelWidth;
  }
  constexpr int MinimumAt(int block) const {
    return BlockScaleAt(block) + (has_minimum_bytes() ? group_blocks() * kPanelWidth : 0);
  }
  // The first word of the block's group. The others follow, kPanelStepBytes apart.
  constexpr int CodesAt(int block) const {
    return GroupAt(block) + group_blocks() * block_field_bytes();
  }
  // Where a block's first step comes among those of its group.
  constexpr int FirstStepOf(int block) const {
    return (block & (group_blocks() - 1)) * block_steps();
  }

  friend bool operator==(const QuantLayout&, const QuantLayout&) = default;

 private:
  constexpr bool has_minimum_bytes() const {
    return offset == Offset::kMinimum && block_scales == BlockScales::kBytes;
  }
  constexpr int block_field_bytes() const {
    return (has_block_scales() ? kPanelWidth : 0) + (has_minimum_bytes() ? kPanelWidth : 0);
  }
  constexpr int GroupAt(int block) const {
    return header_bytes() + (block & -group_blocks()) * block_bytes();
  }
};

static_assert(sizeof(QuantLayout) == 8);

}  // namespace kiln::internal

#endif  // KILN_CORE_FORMAT_QUANT_LAYOUT_H_
