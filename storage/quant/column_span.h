#ifndef KILN_STORAGE_QUANT_COLUMN_SPAN_H_
#define KILN_STORAGE_QUANT_COLUMN_SPAN_H_

#include <array>
#include <cstddef>
#include <cstdint>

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
  std::array<uint8_t, kMaxSpanDepth> codes;

  // `span` is where the span lies in its panel, and `column` counts within the panel. Fields and
  // entries that the layout lacks are left alone.
  void Load(const QuantLayout& layout, const std::byte* span, int column);
  void Store(const QuantLayout& layout, std::byte* span, int column) const;

  // A weight of the block is (code - zero) * scale - minimum.
  struct Terms {
    float scale;
    float zero;
    float minimum;
  };
  Terms TermsOf(const QuantLayout& layout, int block) const;
};

}  // namespace kiln

#endif  // KILN_STORAGE_QUANT_COLUMN_SPAN_H_
