// Converts between ggml's blocks and Kiln's panels. The table of weight types describes each block
// as bit planes, and the templates here turn a description into straight-line code for either
// direction, which moves eight elements at a time. A block goes through a ColumnSpan on the stack.

#include "kiln/storage/quant/ggml_blocks.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "kiln/core/format/weight_type_table.h"
#include "kiln/storage/quant/bit_fields.h"

namespace kiln {
namespace {

template <SpanField kField, typename Span>
auto* FieldOf(Span& span) {
  if constexpr (kField == SpanField::kScale)
    return span.scale.data();
  else if constexpr (kField == SpanField::kOffset)
    return span.offset.data();
  else if constexpr (kField == SpanField::kBlockScales)
    return span.block_scales.data();
  else if constexpr (kField == SpanField::kBlockMinimums)
    return span.block_minimums.data();
  else
    return span.codes.data();
}

template <WeightType kType, size_t kIndex>
struct PlaneMover {
  static constexpr BitPlane kPlane = RowOf(kType).ggml.planes[kIndex];
  static constexpr int kCount = kPlane.bits == 0 ? 0 : kPlane.CountIn(RowOf(kType).layout);
  // Whether neighbouring elements share a byte. If not, they lie in neighbouring bytes.
  static constexpr bool kAdjacent = kPlane.stride == 1 && kPlane.bits < 8;
  static constexpr int kAtOnce = kAdjacent ? 8 : std::min(8, kPlane.stride);
  static constexpr int kBlockBytes = kAdjacent ? kPlane.bits : kAtOnce;
  static constexpr uint64_t kMask = LowBitsOfEach(8, kPlane.bits);
  static_assert(kCount % kAtOnce == 0 && (kAdjacent || kPlane.stride % kAtOnce == 0));

  static void Read(const std::byte* block, ColumnSpan& span) {
    auto* const elements = FieldOf<kPlane.field>(span) + kPlane.first;
#pragma GCC unroll 32
    for (int i = 0; i < kCount; i += kAtOnce) {
      uint64_t bits = LoadBytes<kBlockBytes>(block + kPlane.ByteOf(i));
      bits = kAdjacent ? SpreadToBytes<kPlane.bits>(bits) : bits >> kPlane.ShiftOf(i) & kMask;
      if (kPlane.element_bit != 0)
        bits = bits << kPlane.element_bit | LoadBytes<kAtOnce>(elements + i);
      StoreBytes<kAtOnce>(bits, elements + i);
    }
  }

  // Into a block that started as zeros.
  static void Write(const ColumnSpan& span, std::byte* block) {
    const auto* const elements = FieldOf<kPlane.field>(span) + kPlane.first;
    for (int i = 0; i < kCount; i += kAtOnce) {
      std::byte* const bytes = block + kPlane.ByteOf(i);
      uint64_t bits = LoadBytes<kAtOnce>(elements + i) >> kPlane.element_bit & kMask;
      bits = kAdjacent ? GatherFromBytes<kPlane.bits>(bits) : bits << kPlane.ShiftOf(i);
      StoreBytes<kBlockBytes>(bits | LoadBytes<kBlockBytes>(bytes), bytes);
    }
  }
};

template <WeightType kType, typename Planes = std::make_index_sequence<GgmlCodec().planes.size()>>
struct BlockConverter;

template <WeightType kType, size_t... kPlanes>
struct BlockConverter<kType, std::index_sequence<kPlanes...>> {
  static constexpr QuantLayout kLayout = RowOf(kType).layout;
  static constexpr GgmlCodec kCodec = RowOf(kType).ggml;

  static void AddBiases(ColumnSpan& span, int sign) {
    for (int i = 0; i < kLayout.span_depth() && kCodec.code_bias != 0; ++i)
      span.codes[i] += sign * kCodec.code_bias;
    for (int i = 0; i < kLayout.span_blocks && kCodec.block_scale_bias != 0; ++i)
      span.block_scales[i] =
          static_cast<int8_t>(span.block_scales[i] + sign * kCodec.block_scale_bias);
  }

  // It goes down the columns side by side, so that each span of the panel is written only once.
  [[gnu::flatten]] static void Import(const std::byte* rows, int64_t row_bytes, int columns,
                                      std::byte* panel) {
    ColumnSpan span{};
    for (int64_t at = 0; at < row_bytes; at += kCodec.block_bytes, panel += kLayout.span_bytes()) {
      for (int column = 0; column < columns; ++column) {
        (PlaneMover<kType, kPlanes>::Read(rows + column * row_bytes + at, span), ...);
        AddBiases(span, 1);
        span.StoreWithBits<kLayout.bits>(kLayout, panel, column);
      }
    }
  }

  static void Export(ColumnSpan span, std::byte* block) {
    AddBiases(span, -1);
    std::memset(block, 0, kCodec.block_bytes);
    (PlaneMover<kType, kPlanes>::Write(span, block), ...);
  }
};

// Calls use(the type's BlockConverter).
template <size_t kIndex = 0, typename Use>
void WithBlockConverter(WeightType type, const Use& use) {
  if constexpr (kIndex == kWeightTypes.size()) {
    std::abort();
  } else {
    constexpr WeightTypeRow kRow = kWeightTypes[kIndex];
    if constexpr (!kRow.layout.empty() && kRow.ggml.id >= 0) {
      if (type == kRow.type) return use(BlockConverter<kRow.type>());
    }
    WithBlockConverter<kIndex + 1>(type, use);
  }
}

}  // namespace

void ImportGgmlPanel(WeightType type, const std::byte* rows, int64_t row_bytes, int columns,
                     std::byte* panel) {
  WithBlockConverter(type, [&]<typename Converter>(Converter /*converter*/) {
    Converter::Import(rows, row_bytes, columns, panel);
  });
}

void WriteGgmlBlock(WeightType type, const ColumnSpan& span, std::byte* block) {
  WithBlockConverter(
      type, [&]<typename Converter>(Converter /*converter*/) { Converter::Export(span, block); });
}

}  // namespace kiln
