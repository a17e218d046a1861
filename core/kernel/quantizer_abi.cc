// The compiled-in quantiser of activations, with the results of jit/pack/quantizer_generator.cc. It
// widens each span to f32 and finds its largest magnitude, and then rounds and sums each block.

#include "kiln/core/kernel/quantizer_abi.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "kiln/core/base/string_printf.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/float16.h"

namespace kiln {
namespace {

static_assert(std::has_unique_object_representations_v<QuantizerKey>);

// One longer than any span, so that the end of a span is an element.
using SpanValues = std::array<float, kLongestSpan + 1>;

// Returns the largest magnitude.
template <typename T>
float ReadSpan(const std::byte* source, int64_t count, int span_depth, SpanValues& values) {
  if constexpr (std::is_same_v<T, float>) {
    std::memcpy(&values, source, count * sizeof(T));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      T stored;
      std::memcpy(&stored, source + i * sizeof(T), sizeof(T));
      values[i] = ToFloat(stored);
    }
  }
  std::fill(&values[count], &values[span_depth], 0.0F);
  // Without its sign, a float's bits order as its magnitude does, with NaN above all.
  int32_t bits = 0;
  for (int first = 0; first < span_depth; first += kPanelWidth) {
    for (int i = 0; i < kPanelWidth; ++i)
      bits = std::max(bits, std::bit_cast<int32_t>(values[first + i]) & INT32_MAX);
  }
  return std::bit_cast<float>(bits);
}

void QuantizeBlock(const ActivationLayout& layout, const float* values, float largest,
                   std::byte* block) {
  const float scale = std::isfinite(largest) ? largest / 127 : NAN;
  std::array<int16_t, kMaxBlockDepth> codes{};
  if (const float multiplier = 127 / largest; std::isfinite(multiplier) && std::isfinite(largest)) {
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves no bits for a fraction.
    for (int first = 0; first < layout.block_depth; first += kPanelWidth) {
      for (int i = 0; i < kPanelWidth; ++i)  // A fixed length, so that it becomes vectors.
        codes[first + i] =
            static_cast<int16_t>(values[first + i] * multiplier + kRounder - kRounder);
    }
  }
  std::array<int32_t, 2> sums{};
  for (int i = 0; i < layout.block_depth; ++i) {
    sums[i / 2 % 2] += codes[i];
    if (BytesOf(layout.code_type) == 1)
      block[i] = static_cast<std::byte>(codes[i] + (IsSigned(layout.code_type) ? 0 : 128));
    else
      std::memcpy(block + 2 * (i / 4 * 4 + i % 2 * 2 + i / 2 % 2), &codes[i], 2);
  }
  const int32_t factor = layout.start_factor;
  int32_t start = (sums[0] + sums[1]) * factor;
  if (layout.start == ActivationLayout::Start::kPaired)
    start = (sums[0] * factor & 0xFFFF) | sums[1] * factor << 16;
  if (layout.start == ActivationLayout::Start::kSplit) start = (start + 0x8000) | -start << 16;
  const float offset_factor = static_cast<float>(-sums[0] - sums[1]) * scale;
  std::memcpy(block + layout.scale_at(), &scale, 4);
  if (factor != 0) std::memcpy(block + layout.start_at(), &start, 4);
  if (layout.has_offset_factor) std::memcpy(block + layout.offset_factor_at(), &offset_factor, 4);
}

}  // namespace

std::string QuantizerKey::ToString() const {
  return StringPrintf("quantiser %s -> %s, spans of %d, tail %d", DTypeName(source),
                      DTypeName(layout.code_type), layout.span_depth(), depth_tail);
}

void QuantizePortably(const QuantizerKey& key, const PackArgs& args) {
  const ActivationLayout layout = key.layout;
  const int span_depth = layout.span_depth();
  RunVectorized([&](auto /*target*/) {
    SpanValues values{};
    for (int64_t row = 0; row < args.panels; ++row) {
      std::byte* block = args.packed + row * args.packed_panel_bytes;
      for (int64_t k = 0; k < args.depth; k += span_depth) {
        const std::byte* source =
            args.source + row * args.source_panel_bytes + k * BytesOf(key.source);
        const int64_t count = std::min<int64_t>(span_depth, args.depth - k);
        float largest = 0;
        if (key.source == DType::kF32)
          largest = ReadSpan<float>(source, count, span_depth, values);
        else if (key.source == DType::kF16)
          largest = ReadSpan<Float16>(source, count, span_depth, values);
        else
          largest = ReadSpan<BFloat16>(source, count, span_depth, values);
        for (int first = 0; first < span_depth; first += layout.block_depth) {
          QuantizeBlock(layout, &values[first], largest, block);
          block += layout.block_bytes();
        }
      }
    }
  });
}

}  // namespace kiln
