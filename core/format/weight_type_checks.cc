// Compile-time checks of the table of weight types. There is no code here. If a check fails, the
// compiler names the row: "In instantiation of RowChecks<WeightType::...>".

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kiln/core/format/weight_type_table.h"

namespace kiln {
namespace {

// Marks `bits` as taken. False if one already was, or lies outside a byte.
constexpr bool Claim(int& taken, int bits) {
  return (std::exchange(taken, taken | bits) & bits) == 0 && bits <= 0xFF;
}

constexpr bool UsesEachBitOnce(const CodePacking& packing) {
  const QuantLayout layout = {.bits = static_cast<uint8_t>(packing.bits & 15)};
  std::array<int, 8> codes = {};
  std::array<int, 8> words = {};
  for (const CodePacking::Piece& piece : packing.pieces) {
    if (!Claim(codes[piece.step], piece.byte_mask) ||
        !Claim(words[piece.word], piece.byte_mask << piece.shift))
      return false;
  }
  return packing.steps == layout.sharing_steps() && packing.words == layout.shared_words() &&
         std::count(&codes[0], &codes[0] + packing.steps, (1 << packing.bits) - 1) ==
             packing.steps &&
         std::count(&words[0], &words[0] + packing.words, 0xFF) == packing.words;
}
static_assert(std::ranges::all_of(kCodePackings, UsesEachBitOnce));

// Whether the planes pair each bit of ggml's block with one bit of a field, and fill the fields.
constexpr bool IsLossless(const GgmlCodec& codec, const QuantLayout& layout) {
  constexpr int kFields = static_cast<int>(SpanField::kCodes) + 1;
  std::array<int, kLongestSpan * 2> block = {};
  std::array<std::array<int, kLongestSpan>, kFields> fields = {};
  for (const BitPlane& plane : codec.planes) {
    const int mask = (1 << plane.bits) - 1;
    for (int i = 0; plane.bits != 0 && i < plane.CountIn(layout); ++i) {
      int& element = fields[static_cast<int>(plane.field)][plane.first + i];
      if (element != (1 << plane.element_bit) - 1 || !Claim(element, mask << plane.element_bit) ||
          !Claim(block[plane.ByteOf(i)], mask << plane.ShiftOf(i)))
        return false;
    }
  }
  const int block_field_bits = layout.block_scales == QuantLayout::BlockScales::kNibbles ? 4 : 8;
  for (int index = 0; index < kFields; ++index) {
    const auto field = static_cast<SpanField>(index);
    const int bits = codec.BitsOf(field);
    const int count = ElementsOf(field, layout);
    const bool of_blocks = field == SpanField::kBlockScales || field == SpanField::kBlockMinimums;
    const bool fits = of_blocks ? bits >= 1 && bits <= block_field_bits
                                : bits == (field == SpanField::kCodes ? layout.bits : 8);
    for (int i = 0; i < kLongestSpan; ++i) {
      if (i < count ? !fits || fields[index][i] != (1 << bits) - 1 : fields[index][i] != 0)
        return false;
    }
  }
  for (int i = 0; i < std::ssize(block); ++i) {
    if (block[i] != (i < codec.block_bytes ? 0xFF : 0)) return false;
  }
  return true;
}

template <WeightType kType>
struct RowChecks {
  static constexpr WeightTypeRow kRow = RowOf(kType);
  static constexpr QuantLayout kLayout = kRow.layout;
  static constexpr bool kPlain = kLayout.empty();
  static constexpr bool kNotGgml = kPlain || kRow.ggml.id < 0;

  static_assert(kRow.type == kType, "Rows must be in the order of the enumeration.");
  static_assert(kRow.ggml.id < 0 ||
                    std::ranges::count_if(
                        kWeightTypes,
                        [](const auto& row) { return row.ggml.id == kRow.ggml.id; }) == 1,
                "Two rows have one id of ggml's.");
  static_assert(kPlain || std::ranges::count(kCodePackings, kLayout.bits, &CodePacking::bits) == 1,
                "kCodePackings lacks this width.");
  static_assert(std::has_single_bit(kLayout.block_depth) && kLayout.block_depth >= 16 &&
                    kLayout.block_depth <= kMaxBlockDepth,
                "A block has 16, 32 or 64 weights.");
  static_assert(kPlain ||
                    (std::has_single_bit(kLayout.span_blocks) &&
                     kLayout.span_blocks >= kLayout.group_blocks() &&
                     kLayout.span_blocks <= kMaxSpanBlocks && kLayout.span_depth() <= kLongestSpan),
                "A span is a power of two of whole groups, within the limits.");
  static_assert(!kLayout.has_codebook() ||
                    (kLayout.bits == 4 && kLayout.zero == CodebookOf(kLayout).zero &&
                     !kLayout.has_offset()),
                "A codebook needs 4-bit codes, its own zero, and no offset.");
  static_assert(LargestLevel(kLayout) <= UINT8_MAX && kLayout.zero <= LargestLevel(kLayout),
                "Levels must fit a byte, and the zero must lie among them.");
  static_assert(LargestBlockDot(kLayout) * kMaxSpanBlocks * 128 <= INT32_MAX,
                "A span's sum could overflow 32 bits.");
  static_assert(IsFloat(kLayout.scale_type) || kLayout.scale_type == QuantLayout::kExponent,
                "A scale is a float or an exponent.");
  static_assert(!kLayout.has_block_scales() ||
                    (kLayout.span_blocks > 1 && kLayout.scale_type == DType::kF16 &&
                     (!kLayout.has_offset() || kLayout.offset == QuantLayout::Offset::kMinimum)),
                "Block scales need several blocks, an f16 scale, and no offset but a minimum.");
  static_assert(kLayout.offset == QuantLayout::Offset::kMinimum
                    ? kLayout.has_block_scales()
                    : kLayout.block_scales != QuantLayout::BlockScales::kNibbles,
                "Block minimums need block scales, and nibbles need both.");
  static_assert(kNotGgml || IsLossless(kRow.ggml, kLayout),
                "The planes must cover each bit of ggml's block, and of each field, once.");
  static_assert(kNotGgml || kLayout.span_bytes() * 100 <= kPanelWidth * kRow.ggml.block_bytes * 105,
                "Packed weights may be at most 5% larger than their source.");
};

// Asking anything of a RowChecks makes the compiler run its checks.
template <size_t... kIndices>
constexpr bool CheckRows(std::index_sequence<kIndices...> /*rows*/) {
  return (std::is_empty_v<RowChecks<static_cast<WeightType>(kIndices)>> && ...);
}
static_assert(CheckRows(std::make_index_sequence<kWeightTypes.size()>()));

}  // namespace
}  // namespace kiln
