#include "kiln/storage/quant/nbits_blocks.h"

#include <cstring>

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
  if (layout_.bits == 8) std::memcpy(&span.codes, codes, block_bytes());
  for (int i = 0, count = layout_.bits == 4 ? block_bytes() : 0; i < count; ++i) {
    span.codes[2 * i] = std::to_integer<int>(codes[i]) % 16;
    span.codes[2 * i + 1] = std::to_integer<int>(codes[i]) / 16;
  }
  std::memcpy(&span.scale, scale, BytesOf(layout_.scale_type));
  if (layout_.has_offset()) std::memcpy(&span.offset, zero_point, BytesOf(layout_.offset_type));
  // An even block keeps its neighbour above it, which for a row's last is otherwise lost padding.
  if (zero_point_bits() == 4 && block % 2 == 1) span.offset[0] >>= 4;
}

void NBitsBlocks::Write(const ColumnSpan& span, int64_t row, int64_t block,
                        const Pointers<std::byte>& data) const {
  const auto [codes, scale, zero_point] = Locate(data, row, block);
  if (layout_.bits == 8) std::memcpy(codes, &span.codes, block_bytes());
  for (int i = 0, count = layout_.bits == 4 ? block_bytes() : 0; i < count; ++i)
    codes[i] = static_cast<std::byte>(span.codes[2 * i] | span.codes[2 * i + 1] << 4);
  std::memcpy(scale, &span.scale, BytesOf(layout_.scale_type));
  if (zero_point_bits() == 4 && block % 2 == 1)
    *zero_point = (*zero_point & std::byte{0x0F}) | span.offset[0] << 4;
  else if (layout_.has_offset())
    std::memcpy(zero_point, &span.offset, BytesOf(layout_.offset_type));
}

}  // namespace kiln
