#include "kiln/core/portable_blocks.h"

#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "kiln/core/block_decoder.h"
#include "kiln/core/portable_target.h"

namespace kiln {
namespace {

using Floats = BlockDecoder::Columns<float>;
using Integers = BlockDecoder::Columns<int32_t>;
// Each column's codes less the format's zero, with its depths side by side for a dot instruction.
using Weights = BlockDecoder::Columns<std::array<int16_t, kMaxBlockDepth>>;

float LoadFloat(const std::byte* address) {
  float value;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

// In the order of a 16-bit A, whose even depths come first.
void DecodeWeights(const BlockDecoder& block, const BlockLayout& layout, Weights& weights) {
  for (int step = 0; step < layout.block_depth / 4; ++step) {
    const auto codes = block.Codes(step);
    for (int j = 0; j < kPanelWidth; ++j) {
      const std::array<uint32_t, 2> halves = {codes[j] & 0x00FF00FF, codes[j] >> 8 & 0x00FF00FF};
      std::memcpy(&weights[j][4 * step], &halves, sizeof(halves));
    }
  }
  for (auto& column : weights) {
    for (int16_t& code : column) code = static_cast<int16_t>(code - layout.zero);
  }
}

void AddBlock(const ActivationLayout& layout, const std::byte* a, const Weights& weights,
              const BlockDecoder::Columns<int8_t>& scales, Integers& sums) {
  std::array<int16_t, kMaxBlockDepth> codes{};
  if (layout.code_type == DType::kI16) std::memcpy(&codes, a, layout.scale_at());
  for (int k = 0; k < layout.block_depth && layout.code_type == DType::kI8; ++k)
    codes[k / 4 * 4 + k % 2 * 2 + k / 2 % 2] =
        static_cast<int16_t>((std::to_integer<int>(a[k]) ^ 128) - 128);
  Integers dots{};
  for (int j = 0; j < kPanelWidth; ++j) {
    for (int k = 0; k < kMaxBlockDepth; ++k) dots[j] += codes[k] * weights[j][k];
  }
  for (int j = 0; j < kPanelWidth; ++j) sums[j] += dots[j] * scales[j];
}

// `a` is the row's span, and `offsets` has an entry for each of its blocks.
void AddSpan(const ActivationLayout& layout, const std::byte* a, const Integers& sums,
             const Floats& scales, const Floats* offsets, Floats& total) {
  const float scale = LoadFloat(a + layout.scale_at());
  for (int j = 0; j < kPanelWidth; ++j)
    total[j] = std::fma(static_cast<float>(sums[j]) * scales[j], scale, total[j]);
  for (int64_t i = 0; i < layout.span_blocks && layout.has_offset_factor; ++i) {
    const float factor = LoadFloat(a + i * layout.block_bytes() + layout.offset_factor_at());
    for (int j = 0; j < kPanelWidth; ++j) total[j] = std::fma(offsets[i][j], factor, total[j]);
  }
}

void SumPanel(const TileKey& key, const TileArgs& args, int64_t panel) {
  const ActivationLayout activations = key.activations();
  const auto sums = [&](int64_t row) {
    return args.sums + row * key.sums_row_bytes() + panel * kPanelStepBytes;
  };
  std::array<Floats, kMaxTileRows> totals{};
  for (int row = 0; row < key.rows && (args.segments->flags & Segment::kResume) != 0; ++row)
    std::memcpy(&totals[row], sums(row), sizeof(Floats));
  BlockDecoder block(key.blocks, args.b + panel * args.b_panel_bytes);
  Weights weights{};
  const std::byte* a = args.a;
  std::array<Integers, kMaxTileRows> span_sums{};
  std::array<Floats, kMaxSpanBlocks> offsets{};
  const int64_t span_blocks = activations.span_blocks;
  for (int64_t step = 0; step < args.segments->steps; step += span_blocks * key.unroll) {
    for (int64_t i = 0; i < span_blocks; ++i) {
      block.Advance();
      DecodeWeights(block, key.blocks, weights);
      offsets[i] = block.minimum;
      for (int j = 0; j < kPanelWidth && key.blocks.offset == BlockLayout::Offset::kZeroPoint; ++j)
        offsets[i][j] = block.zero[j] * block.scale[j];
      for (int row = 0; row < key.rows; ++row) {
        AddBlock(activations, a + row * args.a_row_bytes + i * activations.block_bytes(), weights,
                 block.block_scale, span_sums[row]);
      }
    }
    for (int row = 0; row < key.rows; ++row) {
      AddSpan(activations, a + row * args.a_row_bytes, std::exchange(span_sums[row], {}),
              block.span_scale, offsets.data(), totals[row]);
    }
    a += span_blocks * activations.block_bytes();
  }
  for (int row = 0; row < key.rows; ++row) std::memcpy(sums(row), &totals[row], sizeof(Floats));
}

}  // namespace

void SumBlockTile(const TileKey& key, const TileArgs& args) {
  RunVectorized([&] {
    for (int panel = 0; panel < key.panels(); ++panel) SumPanel(key, args, panel);
  });
}

}  // namespace kiln
