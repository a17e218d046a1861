#include "kiln/storage/quant/column_span.h"

#include <cstring>

#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

// Calls move(field, offset in the span, bytes) for each field but the codes.
template <typename Span, typename Move>
void ForEachField(Span& fields, const QuantLayout& layout, int column, Move move) {
  const int scale_bytes = BytesOf(layout.scale_type);
  const int offset_bytes = BytesOf(layout.offset_type);
  move(&fields.scale, column * scale_bytes, scale_bytes);
  if (layout.has_offset())
    move(&fields.offset, layout.offsets_at() + column * offset_bytes, offset_bytes);
  for (int block = 0; block < layout.span_blocks; ++block) {
    const int first = layout.header_bytes() + block * layout.block_bytes() + column;
    if (layout.block_scales) move(&fields.block_scales[block], first, 1);
    if (layout.offset == QuantLayout::Offset::kMinimum)
      move(&fields.block_minimums[block], first + layout.minimums_at(), 1);
  }
}

// Calls move(first code, offset in the span of its first word) for each group that shares words.
template <typename Move>
void ForEachGroup(const QuantLayout& layout, const CodePacking& packing, int column, Move move) {
  const int block_bytes = layout.block_bytes();
  const int first = layout.header_bytes() + layout.codes_at() + 4 * column;
  for (int block = 0; block < layout.span_blocks; ++block) {
    int offset = first + block * block_bytes;
    for (int k = 0; k < layout.block_depth; k += 4 * packing.steps) {
      move(block * layout.block_depth + k, offset);
      offset += packing.words * kPanelStepBytes;
    }
  }
}

// The width is a constant so that the loops over pieces unroll.
template <int kBits>
struct Codes {
  static constexpr CodePacking kPacking = CodePackingOf(kBits);

  static void Load(const QuantLayout& layout, const std::byte* span, int column, uint8_t* codes) {
    ForEachGroup(layout, kPacking, column, [&](int k, int offset) {
      std::array<uint32_t, kPacking.steps> steps{};
#pragma GCC unroll 8
      for (const CodePacking::Piece& piece : kPacking.pieces) {
        uint32_t word;
        std::memcpy(&word, span + offset + piece.word * kPanelStepBytes, 4);
        steps[piece.step] |= word >> piece.shift & piece.mask;
      }
      std::memcpy(codes + k, &steps, sizeof(steps));
    });
  }

  static void Store(const QuantLayout& layout, std::byte* span, int column, const uint8_t* codes) {
    ForEachGroup(layout, kPacking, column, [&](int k, int offset) {
      std::array<uint32_t, kPacking.steps> steps;
      std::array<uint32_t, kPacking.words> words{};
      std::memcpy(&steps, codes + k, sizeof(steps));
#pragma GCC unroll 8
      for (const CodePacking::Piece& piece : kPacking.pieces)
        words[piece.word] |= (steps[piece.step] & piece.mask) << piece.shift;
      for (int i = 0; i < kPacking.words; ++i)
        std::memcpy(span + offset + i * kPanelStepBytes, &words[i], 4);
    });
  }
};

template <typename Use>
void WithCodes(int bits, Use use) {
  if (bits == 4) use(Codes<4>());
  if (bits == 6) use(Codes<6>());
  if (bits == 8) use(Codes<8>());
}

}  // namespace

void ColumnSpan::Load(const QuantLayout& layout, const std::byte* span, int column) {
  ForEachField(*this, layout, column,
               [&](void* field, int at, int bytes) { std::memcpy(field, span + at, bytes); });
  WithCodes(layout.bits, [&](auto width) { width.Load(layout, span, column, codes.data()); });
}

void ColumnSpan::Store(const QuantLayout& layout, std::byte* span, int column) const {
  ForEachField(*this, layout, column,
               [&](const void* field, int at, int bytes) { std::memcpy(span + at, field, bytes); });
  WithCodes(layout.bits, [&](auto width) { width.Store(layout, span, column, codes.data()); });
}

ColumnSpan::Terms ColumnSpan::TermsOf(const QuantLayout& layout, int block) const {
  Terms terms = {static_cast<float>(ReadElement(scale.data(), layout.scale_type, 0)),
                 static_cast<float>(layout.zero), 0};
  if (layout.block_scales) terms.scale *= static_cast<float>(block_scales[block]);
  if (!layout.has_offset()) return terms;
  const auto value = static_cast<float>(IsFloat(layout.offset_type)
                                            ? ReadElement(offset.data(), layout.offset_type, 0)
                                            : std::to_integer<int>(offset[0]) % (1 << layout.bits));
  if (layout.offset == QuantLayout::Offset::kMinimum)
    terms.minimum = value * static_cast<float>(block_minimums[block]);
  else
    terms.zero = value;
  return terms;
}

}  // namespace kiln
