// The compiled-in kernel for block-quantised weights, with the arithmetic of
// jit/tile/quant_recipe.cc. It takes one panel at a time. Each block is decoded once to 16-bit
// weights, which every row then multiplies; a span's integer sums are scaled when it ends.

#include "kiln/core/portable/quant_tile.h"

#include <array>
#include <cmath>
#include <cstring>

#include "kiln/core/portable/int8_dot.h"
#include "kiln/core/portable/quant_decoder.h"
#include "kiln/core/portable/target.h"

namespace kiln {
namespace {

using Floats = Columns<float>;
using Integers = Columns<int32_t>;
// A block's levels less the format's zero.
template <typename Target>
using Weights = std::array<PanelQuads<Target>, kMaxBlockDepth / 4>;

float LoadFloat(const std::byte* address) {
  float value;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

// sums = scales * the block's dot products, plus the old sums unless it starts a span.
template <typename A, typename Target>
void AddBlock(const std::byte* a, int steps, const Weights<Target>& weights, const Integers& scales,
              bool starts_span, Integers& sums) {
  using Words = typename Target::Words;
  typename PanelQuads<Target>::Sums dots{};
#pragma GCC unroll 2
  for (int step = 0; step < steps; ++step)
    weights[step].template AddDots<A>(a + 4 * sizeof(A) * step, dots);
#pragma GCC unroll 4
  for (size_t v = 0; v < dots.size(); ++v) {
    const size_t first = v * sizeof(Words) / 4;
    Words scale;
    Words earlier{};
    std::memcpy(&scale, &scales[first], sizeof(Words));
    if (!starts_span) std::memcpy(&earlier, &sums[first], sizeof(Words));
    const Words sum = earlier + dots[v] * scale;
    std::memcpy(&sums[first], &sum, sizeof(Words));
  }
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

template <typename Target, int kBits>
void SumPanel(const TileKey& key, const TileArgs& args, int64_t panel) {
  const ActivationLayout activations = key.activations();
  const auto sums = [&](int64_t row) {
    return args.sums + row * key.sums_row_bytes() + panel * kPanelStepBytes;
  };
  std::array<Floats, kMaxTileRows> totals{};
  for (int row = 0; row < key.rows && (args.segments->flags & Segment::kResume) != 0; ++row)
    std::memcpy(&totals[row], sums(row), sizeof(Floats));
  QuantDecoder<Target, kBits> block(key.quant, args.b + panel * args.b_panel_bytes);
  Weights<Target> weights;
  const std::byte* a = args.a;
  std::array<std::byte, kMaxBlockDepth> signed_codes{};
  std::array<Integers, kMaxTileRows> span_sums;
  std::array<Floats, kMaxSpanBlocks> offsets;
  const int steps = activations.block_depth / 4;
  const int64_t span_blocks = activations.span_blocks;
  for (int64_t step = 0; step < args.segments->steps; step += span_blocks * steps) {
    for (int64_t i = 0; i < span_blocks; ++i) {
      block.Advance();
      block.ForEachStep([&](int at, const Columns<uint32_t>& codes) {
        weights[at].template Widen<uint8_t>(&codes, key.quant.zero);
      });
      if (key.quant.has_offset()) block.GetOffsets(offsets[i]);
      for (int row = 0; row < key.rows; ++row) {
        const std::byte* codes = a + row * args.a_row_bytes + i * activations.block_bytes();
        if (activations.code_type == DType::kU8) {
          for (int k = 0; k < activations.block_depth; ++k)
            signed_codes[k] = codes[k] ^ std::byte{0x80};
          codes = signed_codes.data();
        }
        if (activations.code_type == DType::kI16)
          AddBlock<int16_t>(codes, steps, weights, block.block_scale, i == 0, span_sums[row]);
        else
          AddBlock<int8_t>(codes, steps, weights, block.block_scale, i == 0, span_sums[row]);
      }
    }
    for (int row = 0; row < key.rows; ++row) {
      AddSpan(activations, a + row * args.a_row_bytes, span_sums[row], block.span_scale,
              offsets.data(), totals[row]);
    }
    a += span_blocks * activations.block_bytes();
  }
  for (int row = 0; row < key.rows; ++row) std::memcpy(sums(row), &totals[row], sizeof(Floats));
}

}  // namespace

void SumQuantTile(const TileKey& key, const TileArgs& args) {
  WithCodeBits(key.quant, [&](auto bits) {
    RunVectorized([&]<typename Target>(Target /*target*/) {
      for (int panel = 0; panel < key.panels(); ++panel) SumPanel<Target, bits>(key, args, panel);
    });
  });
}

}  // namespace kiln
