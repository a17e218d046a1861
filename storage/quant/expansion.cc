#include "kiln/storage/quant/expansion.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kiln/core/format/quant_formats.h"
#include "kiln/core/portable/panel_expansion.h"
#include "kiln/core/tensor/element.h"

namespace kiln {
void ExpandBlocks(const PackedView& packed, Range panels, Range depth, PanelTarget target) {
  const int64_t skipped = depth.begin % packed.quant.span_depth();
  const std::byte* first = packed.data + packed.quant.PanelBytes(depth.begin - skipped);
  for (int64_t i = 0; i < panels.size(); ++i) {
    ExpandQuantPanel(packed.quant, first + (panels.begin + i) * packed.panel_bytes, skipped,
                     depth.size(), target.data + i * target.panel_bytes);
  }
}

bool HoldsInt8Weights(const PackedView& packed) {
  const PanelFormat& format = packed.format;
  return format.dtype == DType::kI8 && format.width == kPanelWidth && format.depth_group == 4 &&
         format.order == CellOrder::kWidthMajor && format.slab_depth == 0 &&
         format.shift == (packed.source_dtype == DType::kU8 ? 128 : 0);
}

void ExpandBytes(const PackedView& packed, Range panels, Range depth, PanelTarget target) {
  const std::byte* first = packed.data + depth.begin * kPanelWidth;
  for (int64_t i = 0; i < panels.size(); ++i) {
    ExpandBytePanel(packed.format.shift != 0 ? DType::kU8 : DType::kI8,
                    first + (panels.begin + i) * packed.panel_bytes, depth.size(),
                    target.data + i * target.panel_bytes);
  }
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
