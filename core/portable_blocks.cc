#include "kiln/core/portable_blocks.h"

#include <array>
#include <cmath>
#include <cstring>

#include "kiln/core/block_decoder.h"
#include "kiln/core/portable_target.h"

namespace kiln {
namespace {

using Floats = BlockDecoder::Columns<float>;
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
              const Floats& scales, const Floats& offsets, Floats& total) {
  std::array<int16_t, kMaxBlockDepth> codes{};
  if (layout.code_type == DType::kI16) std::memcpy(&codes, a, layout.scale_at());
  for (int k = 0; k < layout.block_depth && layout.code_type == DType::kI8; ++k)
    codes[k / 4 * 4 + k % 2 * 2 + k / 2 % 2] = static_cast<int16_t>(std::to_integer<int8_t>(a[k]));
  BlockDecoder::Columns<int32_t> dots{};
  for (int j = 0; j < kPanelWidth; ++j) {
    for (int k = 0; k < kMaxBlockDepth; ++k) dots[j] += codes[k] * weights[j][k];
  }
  const float scale = LoadFloat(a + layout.scale_at());
  for (int j = 0; j < kPanelWidth; ++j)
    total[j] = std::fma(static_cast<float>(dots[j]) * scales[j], scale, total[j]);
  if (!layout.has_offset_factor) return;
  const float factor = LoadFloat(a + layout.offset_factor_at());
  for (int j = 0; j < kPanelWidth; ++j) total[j] = std::fma(offsets[j], factor, total[j]);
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
  for (int64_t step = 0; step < args.segments->steps; step += key.unroll) {
    block.Advance();
    DecodeWeights(block, key.blocks, weights);
    Floats offsets = block.minimum;
    for (int j = 0; j < kPanelWidth && key.blocks.offset == BlockLayout::Offset::kZeroPoint; ++j)
      offsets[j] = block.zero[j] * block.scale[j];
    for (int row = 0; row < key.rows; ++row)
      AddBlock(activations, a + row * args.a_row_bytes, weights, block.scale, offsets, totals[row]);
    a += activations.block_bytes();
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
