#include "kiln/storage/quant/nbits_blocks.h"

#include <cstring>

#include "kiln/storage/quant/bit_fields.h"

namespace kiln {

int NBitsBlocks::zero_point_bits() const {
  if (!layout_.has_offset()) return 0;
  return IsFloat(layout_.offset_type) ? BitsOf(layout_.offset_type) : layout_.bits;
}

template <typename Byte>
NBitsBlocks::Pointers<Byte> NBitsBlocks::Locate(const Pointers<Byte>& data, int64_t row,
                                                int64_t block) const {
  return {data.codes + row * code_row_bytes() + block * block_bytes(),
          data.scales + row * scale_row_bytes() + block * BytesOf(layout_.scale_type),
          data.zero_points + row * zero_point_row_bytes() + block * zero_point_bits() / 8};
}

void NBitsBlocks::Read(const Pointers<const std::byte>& data, int64_t row, int64_t block,
                       ColumnSpan& span) const {
  const auto [codes, scale, zero_point] = Locate(data, row, block);
  WithCodeBits(layout_, [&, from = codes, depth = layout_.span_depth()](auto bits) {
    for (int k = 0; k < depth; k += 8)
      StoreBytes<8>(SpreadToBytes<bits>(LoadBytes<bits>(from + k / 8 * bits)), &span.codes[k]);
  });
  std::memcpy(&span.scale, scale, BytesOf(layout_.scale_type));
  if (layout_.has_offset()) std::memcpy(&span.offset, zero_point, BytesOf(layout_.offset_type));
  // The bits above a zero point stay with it. After a row's last they are padding, which an export
  // must give back.
  span.offset[0] >>= block * zero_point_bits() % 8;
}

void NBitsBlocks::Write(const ColumnSpan& span, int64_t row, int64_t block,
                        const Pointers<std::byte>& data) const {
  const auto [codes, scale, zero_point] = Locate(data, row, block);
  WithCodeBits(layout_, [&, to = codes, depth = layout_.span_depth()](auto bits) {
    for (int k = 0; k < depth; k += 8)
      StoreBytes<bits>(GatherFromBytes<bits>(LoadBytes<8>(&span.codes[k])), to + k / 8 * bits);
  });
  std::memcpy(scale, &span.scale, BytesOf(layout_.scale_type));
  if (const int64_t shift = block * zero_point_bits() % 8; shift != 0)
    *zero_point = (*zero_point & ~(std::byte{0xFF} << shift)) | span.offset[0] << shift;
  else if (layout_.has_offset())
    std::memcpy(zero_point, &span.offset, BytesOf(layout_.offset_type));
}

}  // namespace kiln
