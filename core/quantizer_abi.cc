#include "kiln/core/quantizer_abi.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "absl/strings/str_format.h"
#include "kiln/core/block_layout.h"
#include "kiln/core/float16.h"
#include "kiln/core/portable_target.h"

namespace kiln {
namespace {

static_assert(std::has_unique_object_representations_v<QuantizerKey>);

using Block = std::array<float, kMaxBlockDepth>;

template <typename T>
Block ReadBlock(const std::byte* source, int64_t count) {
  std::array<T, kMaxBlockDepth> stored{};
  std::memcpy(&stored, source, count * sizeof(T));
  if constexpr (std::is_same_v<T, float>) {
    return stored;
  } else {
    Block values;
    for (int i = 0; i < kMaxBlockDepth; ++i) values[i] = ToFloat(stored[i]);
    return values;
  }
}

void QuantizeBlock(const ActivationLayout& layout, const Block& values, std::byte* block) {
  // Without its sign, a float's bits order as its magnitude does, with NaN above all.
  int32_t bits = 0;
  for (const float value : values) bits = std::max(bits, std::bit_cast<int32_t>(value) & INT32_MAX);
  const auto largest = std::bit_cast<float>(bits);
  const float scale = std::isfinite(largest) ? largest / 127 : NAN;
  std::array<int16_t, kMaxBlockDepth> codes{};
  if (const float multiplier = 127 / largest; std::isfinite(multiplier) && std::isfinite(largest)) {
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves no bits for a fraction.
    for (int i = 0; i < kMaxBlockDepth; ++i)
      codes[i] = static_cast<int16_t>(values[i] * multiplier + kRounder - kRounder);
  }
  std::array<int32_t, 2> sums{};
  for (int i = 0; i < layout.block_depth; ++i) {
    sums[i / 2 % 2] += codes[i];
    if (layout.code_type == DType::kI8)
      block[i] = static_cast<std::byte>(codes[i]);
    else
      std::memcpy(block + 2 * (i / 4 * 4 + i % 2 * 2 + i / 2 % 2), &codes[i], 2);
  }
  const int32_t factor = layout.start_factor;
  const int32_t start = layout.paired_start ? (sums[0] * factor & 0xFFFF) | sums[1] * factor << 16
                                            : (sums[0] + sums[1]) * factor;
  const float offset_factor = static_cast<float>(-sums[0] - sums[1]) * scale;
  std::memcpy(block + layout.scale_at(), &scale, 4);
  if (factor != 0) std::memcpy(block + layout.start_at(), &start, 4);
  if (layout.has_offset_factor) std::memcpy(block + layout.offset_factor_at(), &offset_factor, 4);
}

}  // namespace

std::string QuantizerKey::ToString() const {
  return absl::StrFormat("quantiser %s -> %s, blocks of %d, tail %d", DTypeName(source),
                         DTypeName(layout.code_type), layout.block_depth, depth_tail);
}

void QuantizePortably(const QuantizerKey& key, const PackArgs& args) {
  const ActivationLayout layout = key.layout;
  RunVectorized([&] {
    for (int64_t row = 0; row < args.panels; ++row) {
      std::byte* block = args.packed + row * args.packed_panel_bytes;
      for (int64_t k = 0; k < args.depth; k += layout.block_depth, block += layout.block_bytes()) {
        const std::byte* source =
            args.source + row * args.source_panel_bytes + k * BytesOf(key.source);
        const int64_t count = std::min<int64_t>(layout.block_depth, args.depth - k);
        if (key.source == DType::kF32)
          QuantizeBlock(layout, ReadBlock<float>(source, count), block);
        if (key.source == DType::kF16)
          QuantizeBlock(layout, ReadBlock<Float16>(source, count), block);
        if (key.source == DType::kBF16)
          QuantizeBlock(layout, ReadBlock<BFloat16>(source, count), block);
      }
    }
  });
}

}  // namespace kiln
