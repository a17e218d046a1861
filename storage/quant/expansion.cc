// Dequantises block-quantised weights, for Unpack and for products whose A stays in floats. It
// takes the 16 columns of a panel together, a block at a time, and writes one row of f32 for each
// depth.

#include "kiln/storage/quant/expansion.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kiln/core/format/quant_formats.h"
#include "kiln/core/portable/quant_decoder.h"
#include "kiln/core/portable/target.h"
#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

// Starts `skipped` depths into the span.
template <typename Target, int kBits, bool kHasMinimum>
void ExpandPanel(const QuantLayout& layout, const std::byte* span, int64_t skipped, int64_t depth,
                 std::byte* out) {
  QuantDecoder<Target, kBits> block(layout, span);
  for (int64_t k = 0; k < skipped; k += layout.block_depth) block.Advance();
  // Prefetches the depths that the caller will ask for next. The extra bit stands for the scales.
  const std::byte* next = span + layout.PanelBytes(depth);
  constexpr int kStepBytes = (kBits + 1) * kPanelStepBytes / 8;
  for (int64_t first = 0; first < depth; first += layout.block_depth) {
    block.Advance();
    const int count = static_cast<int>(std::min<int64_t>(layout.block_depth, depth - first));
    // Copies, which the stores below cannot be taken to change.
    const auto scale = block.scale;
    const auto zero = block.zero;
    const auto minimum = block.minimum;
    block.ForEachStep([&](int step, const Columns<uint32_t>& codes) {
      __builtin_prefetch(next, /*rw=*/0, /*locality=*/2);
      next += kStepBytes;
#pragma GCC unroll 4
      for (int byte = 0; byte < 4; ++byte, out += kPanelStepBytes) {
        if (4 * step + byte >= count) return;
#pragma GCC unroll 16
        for (int j = 0; j < kPanelWidth; ++j) {
          const auto code = static_cast<float>(static_cast<int32_t>(codes[j] >> 8 * byte & 0xFF));
          float weight = (code - zero[j]) * scale[j];
          if (kHasMinimum) weight -= minimum[j];
          std::memcpy(out + 4 * j, &weight, 4);
        }
      }
    });
  }
}

}  // namespace

void ExpandBlocks(const PackedView& packed, Range panels, Range depth, PanelTarget target) {
  const int64_t skipped = depth.begin % packed.quant.span_depth();
  const std::byte* first = packed.data + packed.quant.PanelBytes(depth.begin - skipped);
  WithCodeBits(packed.quant, [&](auto bits) {
    RunVectorized([&]<typename Target>(Target /*target*/) {
      for (int64_t i = 0; i < panels.size(); ++i) {
        const std::byte* span = first + (panels.begin + i) * packed.panel_bytes;
        std::byte* out = target.data + i * target.panel_bytes;
        if (packed.quant.has_minimum())
          ExpandPanel<Target, bits, true>(packed.quant, span, skipped, depth.size(), out);
        else
          ExpandPanel<Target, bits, false>(packed.quant, span, skipped, depth.size(), out);
      }
    });
  });
}

void UnpackQuantized(const PackedView& packed, Range lines, Range depth,
                     const MutableView& values) {
  constexpr int kDepthAtOnce = 256;
  std::array<std::array<float, kPanelWidth>, kDepthAtOnce> expanded;
  const int64_t line_stride = values.stride(0);
  const int64_t depth_stride = values.stride(1);
  for (int64_t panel = lines.begin / kPanelWidth; panel * kPanelWidth < lines.end; ++panel) {
    for (int64_t first = depth.begin - depth.begin % kDepthAtOnce; first < depth.end;
         first += kDepthAtOnce) {
      const int64_t end = std::min(depth.end, first + kDepthAtOnce);
      ExpandBlocks(packed, {panel, panel + 1}, {first, end},
                   {reinterpret_cast<std::byte*>(&expanded), 0});
      for (int64_t x = std::max(lines.begin, panel * kPanelWidth);
           x < std::min(lines.end, (panel + 1) * kPanelWidth); ++x) {
        for (int64_t k = std::max(first, depth.begin); k < end; ++k) {
          const float weight = expanded[k - first][x % kPanelWidth];
          const int64_t offset = (x - lines.begin) * line_stride + (k - depth.begin) * depth_stride;
          if (values.dtype() == DType::kF32)
            std::memcpy(values.data() + 4 * offset, &weight, 4);
          else
            WriteElement(values.data(), values.dtype(), offset, weight);
        }
      }
    }
  }
}

}  // namespace kiln
