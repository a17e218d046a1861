#ifndef KILN_CORE_FORMAT_GGML_CODEC_H_
#define KILN_CORE_FORMAT_GGML_CODEC_H_

// Where the fields of one of ggml's blocks lie, as data. One of its blocks is one column's span.
// storage/quant/ggml_blocks.cc compiles an importer and an exporter from each description.

#include <array>
#include <cstdint>

#include "kiln/core/format/quant_layout.h"

namespace kiln {

// Each is an array of bytes. A float is the bytes of its representation.
enum class SpanField : uint8_t { kScale, kOffset, kBlockScales, kBlockMinimums, kCodes };

constexpr int ElementsOf(SpanField field, const internal::QuantLayout& layout) {
  switch (field) {
    case SpanField::kScale:
      return BytesOf(layout.scale_type);
    case SpanField::kOffset:
      return layout.has_offset() ? BytesOf(layout.offset_type) : 0;
    case SpanField::kBlockScales:
      return layout.has_block_scales() ? layout.span_blocks : 0;
    case SpanField::kBlockMinimums:
      return layout.offset == internal::QuantLayout::Offset::kMinimum ? layout.span_blocks : 0;
    case SpanField::kCodes:
      break;
  }
  return layout.span_depth();
}

// Some bits of each element of a field. The first `stride` elements take the low bits of as many
// bytes, and the next take the bits above those. When the bytes are full, the next ones start. With
// bits = 4 and stride = 2, elements a to h lie as
//
//     | c a | d b | g e | h f |
struct BitPlane {
  SpanField field = SpanField::kScale;
  int at = 0;    // The first byte in the block.
  int bits = 0;  // Zero after the last plane.
  int stride = 1;
  int element_bit = 0;  // The lowest of the element's bits that it holds.
  int block_bit = 0;    // The lowest of the byte's bits that it takes.
  int first = 0;        // It may cover only some of the elements.
  int count = 0;        // Zero means all.

  constexpr int CountIn(const internal::QuantLayout& layout) const {
    return count != 0 ? count : ElementsOf(field, layout);
  }
  // Of element `first + i`.
  constexpr int ByteOf(int i) const { return at + i / stride / (8 / bits) * stride + i % stride; }
  constexpr int ShiftOf(int i) const { return block_bit + i / stride % (8 / bits) * bits; }
};

struct GgmlCodec {
  int id = -1;  // In enum ggml_type. Negative for a type that ggml lacks.
  int block_bytes = 0;
  // An element's lower bits come before its higher ones.
  std::array<BitPlane, 10> planes = {};
  // Added, modulo 256, to what the block holds.
  int code_bias = 0;
  int block_scale_bias = 0;
  int largest_code = 0;  // That a quantiser may write, if it is less than the bits allow.

  // Of the field's first element.
  constexpr int BitsOf(SpanField field) const {
    int bits = 0;
    for (const BitPlane& plane : planes)
      bits += plane.field == field && plane.first == 0 ? plane.bits : 0;
    return bits;
  }
};

}  // namespace kiln

#endif  // KILN_CORE_FORMAT_GGML_CODEC_H_
