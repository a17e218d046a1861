#ifndef KILN_STORAGE_QUANT_COLUMN_SPAN_H_
#define KILN_STORAGE_QUANT_COLUMN_SPAN_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kiln/core/format/quant_formats.h"

namespace kiln {

// One column's part of a span, a field for each quantity. Every outside format is read into this
// and written from it, so none of them knows the panel's layout.
struct ColumnSpan {
  using Element = std::array<std::byte, 4>;  // Of the type that the layout names.

  Element scale;
  Element offset;
  std::array<int8_t, kMaxSpanBlocks> block_scales;
  std::array<uint8_t, kMaxSpanBlocks> block_minimums;
  std::array<uint8_t, kLongestSpan> codes;

  // `span` is where the span lies in its panel, and `column` counts within the panel. Fields and
  // entries that the layout lacks are left alone.
  void Load(const QuantLayout& layout, const std::byte* span, int column);
  void Store(const QuantLayout& layout, std::byte* span, int column) const;
  // The same, inline, so that a caller whose layout is a constant gets code for that layout.
  template <int kBits>
  void StoreWithBits(const QuantLayout& layout, std::byte* span, int column) const;

  // A weight of the block is (LevelOf(code) - zero) * scale - minimum.
  struct Terms {
    float scale;
    float zero;
    float minimum;
  };
  Terms TermsOf(const QuantLayout& layout, int block) const;
  float SpanScale(const QuantLayout& layout) const;
};

template <int kBits>
void ColumnSpan::StoreWithBits(const QuantLayout& layout, std::byte* span, int column) const {
  static constexpr CodePacking kPacking = CodePackingOf(kBits);
  const int scale_bytes = BytesOf(layout.scale_type);
  const int offset_bytes = BytesOf(layout.offset_type);
  std::memcpy(span + column * scale_bytes, &scale, scale_bytes);
  if (layout.has_offset())
    std::memcpy(span + layout.offsets_at() + column * offset_bytes, &offset, offset_bytes);
  for (int block = 0; block < layout.span_blocks && layout.has_block_scales(); ++block) {
    std::byte& scale_byte = span[layout.BlockScaleAt(block) + column];
    scale_byte = static_cast<std::byte>(block_scales[block]);
    if (layout.block_scales == QuantLayout::BlockScales::kNibbles)
      scale_byte |= static_cast<std::byte>(block_minimums[block] << 4);
    else if (layout.offset == QuantLayout::Offset::kMinimum)
      span[layout.MinimumAt(block) + column] = static_cast<std::byte>(block_minimums[block]);
  }
  const int group_blocks = layout.group_blocks();
  const int group_depth = group_blocks * layout.block_depth;
  const uint8_t* next = codes.data();
  for (int block = 0; block < layout.span_blocks; block += group_blocks) {
    std::byte* out = span + layout.CodesAt(block) + 4 * column;
#pragma GCC unroll 4
    for (int k = 0; k < group_depth; k += 4 * kPacking.steps, next += 4 * kPacking.steps) {
      std::array<uint32_t, kPacking.words> words{};
#pragma GCC unroll 12
      for (const CodePacking::Piece& piece : kPacking.pieces) {
        uint32_t step;
        std::memcpy(&step, next + 4 * piece.step, 4);
        words[piece.word] |= (step & piece.mask()) << piece.shift;
      }
#pragma GCC unroll 5
      for (int i = 0; i < kPacking.words; ++i, out += kPanelStepBytes)
        std::memcpy(out, &words[i], 4);
    }
  }
}

}  // namespace kiln

#endif  // KILN_STORAGE_QUANT_COLUMN_SPAN_H_
