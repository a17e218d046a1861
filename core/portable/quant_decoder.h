#ifndef KILN_CORE_PORTABLE_QUANT_DECODER_H_
#define KILN_CORE_PORTABLE_QUANT_DECODER_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kiln/core/format/quant_formats.h"
#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/float16.h"

namespace kiln {

// Walks a panel's blocks for compiled-in code. It is all inline, in loops over the 16 columns, so
// that the compiler turns it into the vectors of its caller's target.
template <int kBits>
class QuantDecoder {
 public:
  // `span` is where the first span to be read lies.
  QuantDecoder(const QuantLayout& layout, const std::byte* span) : layout_(layout), next_(span) {
    zero.fill(layout.zero);
    block_scale.fill(1);
  }

  // Moves to the first block, and then to each next one.
  void Advance() {
    if (blocks_left_ == 0) ReadHeader();
    --blocks_left_;
    block_ = next_;
    next_ += layout_.block_bytes();
    if (!layout_.block_scales) return;
    const auto factors = Read<int8_t>(block_);
    for (int j = 0; j < kPanelWidth; ++j) {
      block_scale[j] = int32_t{factors[j]};
      scale[j] = span_scale[j] * static_cast<float>(factors[j]);
    }
    if (layout_.offset != QuantLayout::Offset::kMinimum) return;
    const auto counts = Read<uint8_t>(block_ + layout_.minimums_at());
    for (int j = 0; j < kPanelWidth; ++j) minimum[j] = offset_[j] * static_cast<float>(counts[j]);
  }

  // Calls visit(step, codes) for each four depths of the block. A code is a byte of its word.
  template <typename Visit>
  void ForEachStep(const Visit& visit) const {
    static constexpr CodePacking kPacking = CodePackingOf(kBits);
    const std::byte* words = block_ + layout_.codes_at();
    for (int first = 0; first < layout_.block_depth / 4; first += kPacking.steps) {
#pragma GCC unroll 4
      for (int step = 0; step < kPacking.steps; ++step) {
        Columns<uint32_t> codes{};
#pragma GCC unroll 6
        for (const CodePacking::Piece& piece : kPacking.pieces) {
          if (piece.mask == 0 || piece.step != step) continue;
          const auto word = Read<uint32_t>(words + piece.word * kPanelStepBytes);
#pragma GCC unroll 16
          for (int j = 0; j < kPanelWidth; ++j) codes[j] |= word[j] >> piece.shift & piece.mask;
        }
        visit(first + step, codes);
      }
      words += kPacking.words * kPanelStepBytes;
    }
  }

  // A weight of the block is (code - zero) * scale - minimum.
  Columns<float> scale{};
  Columns<float> zero{};
  Columns<float> minimum{};
  // The factors of its scale.
  Columns<float> span_scale{};
  Columns<int32_t> block_scale{};

 private:
  // Copying the whole array would go through the stack, in pieces narrower than a vector.
  template <typename T>
  static Columns<T> Read(const std::byte* address) {
    Columns<T> values;
#pragma GCC unroll 16
    for (size_t j = 0; j < kPanelWidth; ++j)
      std::memcpy(&values[j], address + j * sizeof(T), sizeof(T));
    return values;
  }

  template <typename T, typename Convert>
  static Columns<float> ReadAs(const std::byte* address, Convert convert) {
    const auto stored = Read<T>(address);
    Columns<float> values;
    for (int j = 0; j < kPanelWidth; ++j) values[j] = convert(stored[j]);
    return values;
  }

  Columns<float> ReadFloats(const std::byte* address, DType type) const {
    if (type == DType::kF32) return Read<float>(address);
    if (type == DType::kF16)
      return ReadAs<uint16_t>(address, [](uint16_t bits) { return ToFloat(Float16{bits}); });
    if (type == DType::kBF16)
      return ReadAs<uint16_t>(address, [](uint16_t bits) { return ToFloat(BFloat16{bits}); });
    const int mask = (1 << kBits) - 1;
    return ReadAs<uint8_t>(address, [=](uint8_t bits) { return static_cast<float>(bits & mask); });
  }

  void ReadHeader() {
    scale = span_scale = ReadFloats(next_, layout_.scale_type);
    if (layout_.has_offset())
      offset_ = ReadFloats(next_ + layout_.offsets_at(), layout_.offset_type);
    if (layout_.offset == QuantLayout::Offset::kZeroPoint) zero = offset_;
    next_ += layout_.header_bytes();
    blocks_left_ = layout_.span_blocks;
  }

  const QuantLayout layout_;
  const std::byte* next_;
  const std::byte* block_ = nullptr;
  int blocks_left_ = 0;
  Columns<float> offset_{};
};

// Calls body(bits) with the width of the layout's codes as a constant.
template <typename Body>
void WithCodeBits(const QuantLayout& layout, const Body& body) {
  if (layout.bits == 4)
    body(std::integral_constant<int, 4>{});
  else if (layout.bits == 6)
    body(std::integral_constant<int, 6>{});
  else
    body(std::integral_constant<int, 8>{});
}

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_QUANT_DECODER_H_
