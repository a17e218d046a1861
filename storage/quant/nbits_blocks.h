#ifndef KILN_STORAGE_QUANT_NBITS_BLOCKS_H_
#define KILN_STORAGE_QUANT_NBITS_BLOCKS_H_

#include <cstddef>
#include <cstdint>

#include "kiln/core/format/quant_formats.h"
#include "kiln/storage/quant/column_span.h"

namespace kiln {

// ONNX Runtime's MatMulNBits: three arrays, each with a row for each column of W. One of its blocks
// is one column's span.
class NBitsBlocks {
 public:
  template <typename Byte>
  struct Pointers {
    Byte* codes;
    Byte* scales;
    Byte* zero_points;
  };

  NBitsBlocks(const WeightFormat& format, int64_t depth)
      : layout_(QuantLayoutOf(format)), blocks_(CeilDiv(depth, format.block_size)) {}

  int64_t code_row_bytes() const { return blocks_ * block_bytes(); }
  int64_t scale_row_bytes() const { return blocks_ * BytesOf(layout_.scale_type); }
  int64_t zero_point_row_bytes() const { return CeilDiv(blocks_ * zero_point_bits(), 8); }

  // Each undoes the other exactly, unused codes and zero points included, provided that a row's
  // blocks are written in order.
  void Read(const Pointers<const std::byte>& data, int64_t row, int64_t block,
            ColumnSpan& span) const;
  void Write(const ColumnSpan& span, int64_t row, int64_t block,
             const Pointers<std::byte>& data) const;

 private:
  int block_bytes() const { return layout_.span_depth() * layout_.bits / 8; }
  int zero_point_bits() const;
  template <typename Byte>
  Pointers<Byte> Locate(const Pointers<Byte>& data, int64_t row, int64_t block) const;

  QuantLayout layout_;
  int64_t blocks_;  // In a row.
};

}  // namespace kiln

#endif  // KILN_STORAGE_QUANT_NBITS_BLOCKS_H_
