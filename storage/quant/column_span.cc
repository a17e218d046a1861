#include "kiln/storage/quant/column_span.h"

#include <cstring>

#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

// The width is a constant so that the loop over pieces unrolls.
template <int kBits>
void LoadColumnCodes(const QuantLayout& layout, const std::byte* span, int column, uint8_t* codes) {
  static constexpr CodePacking kPacking = CodePackingOf(kBits);
  const int group_blocks = layout.group_blocks();
  const int group_depth = group_blocks * layout.block_depth;
  for (int block = 0; block < layout.span_blocks; block += group_blocks) {
    const std::byte* words = span + layout.CodesAt(block) + 4 * column;
    for (int k = 0; k < group_depth; k += 4 * kPacking.steps) {
      std::array<uint32_t, kPacking.steps> steps{};
#pragma GCC unroll 12
      for (const CodePacking::Piece& piece : kPacking.pieces) {
        uint32_t word;
        std::memcpy(&word, words + piece.word * kPanelStepBytes, 4);
        steps[piece.step] |= word >> piece.shift & piece.mask();
      }
      std::memcpy(codes, &steps, sizeof(steps));
      codes += sizeof(steps);
      words += kPacking.words * kPanelStepBytes;
    }
  }
}

}  // namespace

void ColumnSpan::Load(const QuantLayout& layout, const std::byte* span, int column) {
  const int scale_bytes = BytesOf(layout.scale_type);
  const int offset_bytes = BytesOf(layout.offset_type);
  std::memcpy(&scale, span + column * scale_bytes, scale_bytes);
  if (layout.has_offset())
    std::memcpy(&offset, span + layout.offsets_at() + column * offset_bytes, offset_bytes);
  const bool nibbles = layout.block_scales == QuantLayout::BlockScales::kNibbles;
  for (int block = 0; block < layout.span_blocks && layout.has_block_scales(); ++block) {
    const std::byte scale_byte = span[layout.BlockScaleAt(block) + column];
    block_scales[block] = static_cast<int8_t>(nibbles ? scale_byte & std::byte{0x0F} : scale_byte);
    if (layout.offset != QuantLayout::Offset::kMinimum) continue;
    block_minimums[block] =
        std::to_integer<uint8_t>(span[layout.MinimumAt(block) + column] >> (nibbles ? 4 : 0));
  }
  WithCodeBits(layout,
               [&](auto bits) { LoadColumnCodes<bits>(layout, span, column, codes.data()); });
}

void ColumnSpan::Store(const QuantLayout& layout, std::byte* span, int column) const {
  // A copy, which the stores cannot be taken to change.
  WithCodeBits(layout, [=, this](auto bits) { StoreWithBits<bits>(layout, span, column); });
}

float ColumnSpan::SpanScale(const QuantLayout& layout) const {
  if (layout.scale_type == QuantLayout::kExponent)
    return ScaleOfExponent(std::to_integer<uint8_t>(scale[0]));
  return static_cast<float>(ReadElement(scale.data(), layout.scale_type, 0));
}

ColumnSpan::Terms ColumnSpan::TermsOf(const QuantLayout& layout, int block) const {
  Terms terms = {SpanScale(layout), 0, 0};
  if (layout.has_block_scales()) terms.scale *= static_cast<float>(block_scales[block]);
  const auto stored_offset = [&] {
    return static_cast<float>(IsFloat(layout.offset_type)
                                  ? ReadElement(offset.data(), layout.offset_type, 0)
                                  : std::to_integer<int>(offset[0]) % (1 << layout.bits));
  };
  switch (layout.offset) {
    case QuantLayout::Offset::kNone:
      terms.zero = layout.zero;
      break;
    case QuantLayout::Offset::kMinimum:
      terms.minimum = stored_offset() * static_cast<float>(block_minimums[block]);
      break;
    case QuantLayout::Offset::kZeroPoint:
      terms.zero = stored_offset();
      break;
    case QuantLayout::Offset::kAdded:
      terms.minimum = -stored_offset();
      break;
  }
  return terms;
}

}  // namespace kiln
