#include "kiln/ops/gemm/activation_quantizer.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kiln/core/base/status_macros.h"

namespace kiln {
namespace {

// Stays in L1 between being written and being quantised.
constexpr int64_t kStagedValues = 4096;
constexpr int kLeastStagedDepth = 256;

// The rows are contiguous floats.
void QuantizeContiguousRows(const StridedLines& rows, const ActivationLayout& layout,
                            PanelTarget target, KernelProvider& kernels) {
  const QuantizerKey key = {.layout = layout,
                            .source = rows.dtype,
                            .depth_tail = static_cast<uint16_t>(rows.depth % layout.span_depth())};
  const PackArgs args = {.source = rows.At(0, 0),
                         .source_panel_bytes = rows.line_stride * BytesOf(rows.dtype),
                         .packed = target.data,
                         .packed_panel_bytes = target.panel_bytes,
                         .panels = rows.lines,
                         .depth = rows.depth};
  if (const PackFunction quantize = kernels.FindQuantizer(key))
    quantize(&args);
  else
    QuantizePortably(key, args);
}

// From rows that are quantised already, whose layout differs only in that its codes are signed.
void CopyWithUnsignedCodes(const PackedView& source, Range rows, Range depth,
                           const ActivationLayout& layout, PanelTarget target) {
  using Sixteen = uint8_t __attribute__((vector_size(16)));
  const int64_t bytes = layout.RowBytes(depth.size());
  for (int64_t row = 0; row < rows.size(); ++row) {
    std::byte* const out = target.data + row * target.panel_bytes;
    const std::byte* const in =
        source.data + (rows.begin + row) * source.panel_bytes + layout.RowBytes(depth.begin);
    std::memcpy(out, in, bytes);
    for (int64_t block = 0; block < bytes; block += layout.block_bytes()) {
      for (int64_t at = block; at < block + layout.block_depth; at += sizeof(Sixteen)) {
        Sixteen codes;
        std::memcpy(&codes, in + at, sizeof(codes));
        codes ^= 0x80;
        std::memcpy(out + at, &codes, sizeof(codes));
      }
    }
  }
}

}  // namespace

absl::Status QuantizeRows(const GemmOperand& a, Range rows, Range depth,
                          const ActivationLayout& layout, PanelTarget target,
                          KernelProvider& kernels) {
  if (depth.empty()) return absl::OkStatus();
  if (a.kind == InputKind::kQuantized) {
    CopyWithUnsignedCodes(a.Packed(), rows, depth, layout, target);
    return absl::OkStatus();
  }
  if (a.kind == InputKind::kStrided && IsFloat(a.dtype) && a.depth_stride == 1) {
    QuantizeContiguousRows(a.Segment(rows, depth), layout, target, kernels);
    return absl::OkStatus();
  }
  alignas(kCacheLineBytes) std::array<std::byte, 4 * kStagedValues> staged;
  const int64_t staged_depth = std::max(kLeastStagedDepth, layout.span_depth());
  const int64_t staged_rows = kStagedValues / staged_depth;
  for (int64_t row = rows.begin; row < rows.end; row += staged_rows) {
    for (int64_t k = depth.begin; k < depth.end; k += staged_depth) {
      const Range some_rows = {row, std::min(rows.end, row + staged_rows)};
      const Range some_depth = {k, std::min(depth.end, k + staged_depth)};
      const int64_t stride = some_depth.size();
      KILN_RETURN_IF_ERROR(a.Fill(
          {PanelFormat(), some_rows, some_depth, {staged.data(), 4 * stride}, Packer(kernels)}));
      std::byte* out = target.data + (row - rows.begin) * target.panel_bytes;
      QuantizeContiguousRows({DType::kF32, staged.data(), 0, some_rows.size(), stride, stride, 1},
                             layout, {out + layout.RowBytes(k - depth.begin), target.panel_bytes},
                             kernels);
    }
  }
  return absl::OkStatus();
}

}  // namespace kiln
