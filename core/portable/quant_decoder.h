#ifndef KILN_CORE_PORTABLE_QUANT_DECODER_H_
#define KILN_CORE_PORTABLE_QUANT_DECODER_H_

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kiln/core/format/quant_formats.h"
#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/float16.h"

namespace kiln {

// Walks a panel's blocks for compiled-in code. It is all inline, in loops over the 16 columns, so
// that the compiler turns it into the vectors of its caller's target.
template <typename Target, int kBits>
class QuantDecoder {
 public:
  // `span` is where the first span to be read lies.
  QuantDecoder(const QuantLayout& layout, const std::byte* span)
      : layout_(layout),
        span_bytes_(layout.span_bytes()),
        next_span_(span),
        block_(layout.span_blocks - 1) {
    zero.fill(layout.has_minimum() ? 0 : layout.zero);
    block_scale.fill(1);
    for (int block = 0; block < layout.span_blocks; ++block) {
      places_[block] = {layout.BlockScaleAt(block), layout.MinimumAt(block), layout.CodesAt(block),
                        layout.FirstStepOf(block)};
    }
  }

  // Moves to the first block, and then to each next one.
  void Advance() {
    if (++block_ == layout_.span_blocks) ReadHeader();
    if (!layout_.has_block_scales()) return;
    const bool nibbles = layout_.block_scales == QuantLayout::BlockScales::kNibbles;
    const int32_t scale_mask = nibbles ? 0x0F : -1;
    const auto factors = Read<int8_t>(span_ + places_[block_].scale);
    for (int j = 0; j < kPanelWidth; ++j) {
      block_scale[j] = int32_t{factors[j]} & scale_mask;
      scale[j] = span_scale[j] * static_cast<float>(block_scale[j]);
    }
    if (layout_.offset != QuantLayout::Offset::kMinimum) return;
    const int shift = nibbles ? 4 : 0;
    const auto counts = Read<uint8_t>(span_ + places_[block_].minimum);
    for (int j = 0; j < kPanelWidth; ++j)
      minimum[j] = offset_[j] * static_cast<float>(int32_t{counts[j]} >> shift);
  }

  // Calls visit(step, levels) for each four depths of the block. A level is a byte of its word.
  template <typename Visit>
  void ForEachStep(const Visit& visit) const {
    static constexpr CodePacking kPacking = CodePackingOf(kBits);
    const std::byte* words = span_ + places_[block_].codes;
    const int steps = layout_.block_steps();
    for (int first = -places_[block_].first_step; first < steps; first += kPacking.steps) {
#pragma GCC unroll 8
      for (int step = 0; step < kPacking.steps; ++step) {
        // Eight steps may be those of two blocks.
        if (kPacking.steps == 8 && (first + step < 0 || first + step >= steps)) continue;
        Columns<uint32_t> codes{};
#pragma GCC unroll 12
        for (const CodePacking::Piece& piece : kPacking.pieces) {
          if (piece.mask() == 0 || piece.step != step) continue;
          const auto word = Read<uint32_t>(words + piece.word * kPanelStepBytes);
#pragma GCC unroll 16
          for (int j = 0; j < kPanelWidth; ++j) codes[j] |= word[j] >> piece.shift & piece.mask();
        }
        if (kBits == 4 && layout_.has_codebook())
          Target::LookUp(codes, CodebookOf(layout_).entries);
        visit(first + step, codes);
      }
      words += kPacking.words * kPanelStepBytes;
    }
  }

  // For a layout with an offset: what is left to take off (level - the layout's zero) * scale.
  void GetOffsets(Columns<float>& offsets) const {
    const float centre = -static_cast<float>(layout_.zero);
    if (!layout_.has_minimum()) {
      for (int j = 0; j < kPanelWidth; ++j) offsets[j] = zero[j] * scale[j];
    } else if (layout_.zero != 0) {
      for (int j = 0; j < kPanelWidth; ++j) offsets[j] = std::fma(centre, scale[j], minimum[j]);
    } else {
      for (int j = 0; j < kPanelWidth; ++j) offsets[j] = minimum[j];
    }
  }

  // A weight of the block is (level - zero) * scale - minimum.
  Columns<float> scale{};
  Columns<float> zero{};
  Columns<float> minimum{};
  // The factors of its scale.
  Columns<float> span_scale{};
  Columns<int32_t> block_scale{};

 private:
  // Of a block, in its span.
  struct Places {
    int scale;
    int minimum;
    int codes;
    int first_step;
  };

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
    span_ = next_span_;
    next_span_ += span_bytes_;
    block_ = 0;
    scale = span_scale = layout_.scale_type == QuantLayout::kExponent
                             ? ReadAs<uint8_t>(span_, [](uint8_t e) { return ScaleOfExponent(e); })
                             : ReadFloats(span_, layout_.scale_type);
    if (layout_.has_offset())
      offset_ = ReadFloats(span_ + layout_.offsets_at(), layout_.offset_type);
    if (layout_.offset == QuantLayout::Offset::kZeroPoint) zero = offset_;
    if (layout_.offset != QuantLayout::Offset::kAdded) return;
    for (int j = 0; j < kPanelWidth; ++j) minimum[j] = -offset_[j];
  }

  const QuantLayout layout_;
  const int span_bytes_;
  std::array<Places, kMaxSpanBlocks> places_{};
  const std::byte* span_ = nullptr;
  const std::byte* next_span_;
  int block_;
  Columns<float> offset_{};
};

}  // namespace kiln

#endif  // KILN_CORE_PORTABLE_QUANT_DECODER_H_
