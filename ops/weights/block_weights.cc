#include "kiln/ops/weights/block_weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/ops/weights/weight_packing.h"
#include "kiln/storage/packed/packer.h"
#include "kiln/storage/quant/column_span.h"
#include "kiln/storage/quant/ggml_blocks.h"
#include "kiln/storage/quant/nbits_blocks.h"
#include "kiln/storage/quant/span_quantizer.h"
#include "kiln/storage/tensor/block_quantized_storage.h"

namespace kiln {
namespace {

// Calls write(first column, number of columns, the panel's bytes), which returns a status.
template <typename Write>
absl::Status WritePanels(const PackedView& packed, Range panels, Write write) {
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    std::byte* out = const_cast<std::byte*>(packed.data) + panel * packed.panel_bytes;
    const int64_t columns = std::min<int64_t>(kPanelWidth, packed.lines - panel * kPanelWidth);
    if (columns < kPanelWidth) std::fill_n(out, packed.panel_bytes, std::byte{0});
    KILN_RETURN_IF_ERROR(write(panel * kPanelWidth, static_cast<int>(columns), out));
  }
  return absl::OkStatus();
}

// Fills the panels from read(column, index of the span, ColumnSpan&), which returns a status. It
// goes down the 16 columns side by side.
template <typename Read>
absl::Status WriteSpans(const PackedView& packed, Range panels, Read read) {
  const QuantLayout layout = packed.quant;
  const int64_t spans = CeilDiv(packed.depth, layout.span_depth());
  ColumnSpan span{};
  return WritePanels(packed, panels, [&](int64_t first, int columns, std::byte* out) {
    for (int64_t index = 0; index < spans; ++index, out += layout.span_bytes()) {
      for (int column = 0; column < columns; ++column) {
        KILN_RETURN_IF_ERROR(read(first + column, index, span));
        span.Store(layout, out, column);
      }
    }
    return absl::OkStatus();
  });
}

// Calls write(column, index of the span, const ColumnSpan&), with each column's spans in order.
template <typename Write>
void ReadSpans(const PackedView& packed, Write write) {
  const QuantLayout layout = packed.quant;
  if (packed.depth == 0) return;  // There may be countless empty columns.
  ColumnSpan span{};
  for (int64_t column = 0; column < packed.lines; ++column) {
    const std::byte* panel = packed.data + column / kPanelWidth * packed.panel_bytes;
    for (int64_t index = 0; index * layout.span_depth() < packed.depth; ++index) {
      span.Load(layout, panel + index * layout.span_bytes(),
                static_cast<int>(column % kPanelWidth));
      write(column, index, span);
    }
  }
}

TensorView ViewOfBytes(absl::Span<const std::byte> bytes) {
  return {bytes.data(), {DType::kU8, 1, {}, {std::ssize(bytes)}, {1}}};
}

absl::Status CheckBuffer(const char* name, absl::Span<const std::byte> buffer, int64_t expected,
                         const WeightFormat& format, int64_t n, int64_t k) {
  if (std::ssize(buffer) == expected && (buffer.data() != nullptr || expected == 0))
    return absl::OkStatus();
  return absl::InvalidArgumentError(StringPrintf(
      "The %s of %s weights with N = %d and K = %d take %d bytes, but the buffer %s.", name,
      format.ToString(), n, k, expected,
      std::ssize(buffer) == expected ? "is null" : StringPrintf("has %d", buffer.size())));
}

absl::Status CheckBlocks(absl::Span<const std::byte> blocks, WeightType type, int64_t n,
                         int64_t k) {
  KILN_ASSIGN_OR_RETURN(const int64_t bytes, BlockBytes(type, n, k));
  return CheckBuffer("blocks", blocks, bytes, {type}, n, k);
}

absl::Status CheckNBits(const NBitsWeights& w) {
  KILN_ASSIGN_OR_RETURN(const NBitsBuffers<int64_t> bytes, NBitsBytes(w.format, w.n, w.k));
  KILN_RETURN_IF_ERROR(CheckBuffer("codes", w.data.codes, bytes.codes, w.format, w.n, w.k));
  KILN_RETURN_IF_ERROR(CheckBuffer("scales", w.data.scales, bytes.scales, w.format, w.n, w.k));
  return CheckBuffer("zero points", w.data.zero_points, bytes.zero_points, w.format, w.n, w.k);
}

}  // namespace

absl::StatusOr<int64_t> BlockBytes(WeightType type, int64_t n, int64_t k) {
  if (!HasGgmlBlocks(type)) {
    return absl::InvalidArgumentError(StringPrintf("%s is not one of ggml's block formats: %s.",
                                                   WeightTypeName(type),
                                                   WeightTypeNamesWhere(HasGgmlBlocks)));
  }
  KILN_RETURN_IF_ERROR(WeightFormat{type}.Validate(n, k));
  return n * (k / QuantLayoutOf({type}).span_depth()) * GgmlBlockBytes(type);
}

absl::StatusOr<PackedWeights> PackBlocks(const Context& context, absl::Span<const std::byte> blocks,
                                         WeightType type, int64_t n, int64_t k,
                                         const WeightPlacement& placement) try {
  KILN_RETURN_IF_ERROR(CheckBlocks(blocks, type, n, k));
  const int64_t row_bytes = *BlockBytes(type, 1, k);
  const auto import_panel = [&](int64_t first, int columns, std::byte* panel) {
    ImportGgmlPanel(type, &blocks[first * row_bytes], row_bytes, columns, panel);
    return absl::OkStatus();
  };
  return PackPanelsOfWeights(context, {type}, n, k, placement, {ViewOfBytes(blocks)},
                             [&](const PackedView& packed, Range panels) {
                               return WritePanels(packed, panels, import_panel);
                             });
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<PackedWeights> PackBlocks(const Context& context, const Tensor& blocks,
                                         const WeightPlacement& placement) try {
  const auto* storage = blocks.storage().As<BlockQuantizedStorage>();
  const Layout& layout = blocks.layout();
  if (storage == nullptr || layout.rank != 2) {
    return absl::InvalidArgumentError(StringPrintf(
        "PackBlocks: the tensor is %s in %s, but must be NxK in block-quantised storage.",
        layout.ToString(), blocks.storage()->ToString()));
  }
  return PackBlocks(context, storage->blocks().bytes(), storage->format(), layout.extents[0],
                    layout.extents[1], placement);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::Status ExportBlocks(const PackedWeights& weights, absl::Span<std::byte> blocks) {
  const WeightType type = weights.weight_format().type;
  KILN_RETURN_IF_ERROR(CheckBlocks(blocks, type, weights.n(), weights.k()));
  std::byte* next = blocks.data();
  ReadSpans(weights.view(), [&](int64_t, int64_t, const ColumnSpan& span) {
    WriteGgmlBlock(type, span, next);
    next += GgmlBlockBytes(type);
  });
  return absl::OkStatus();
}

absl::StatusOr<NBitsBuffers<int64_t>> NBitsBytes(const WeightFormat& format, int64_t n, int64_t k) {
  if (!IsNBits(format.type)) {
    return absl::InvalidArgumentError(StringPrintf("%s is not a format of MatMulNBits: %s.",
                                                   WeightTypeName(format.type),
                                                   WeightTypeNamesWhere(IsNBits)));
  }
  KILN_RETURN_IF_ERROR(format.Validate(n, k));
  const NBitsBlocks blocks(format, k);
  return NBitsBuffers<int64_t>{n * blocks.code_row_bytes(), n * blocks.scale_row_bytes(),
                               n * blocks.zero_point_row_bytes()};
}

absl::StatusOr<PackedWeights> PackNBits(const Context& context, const NBitsWeights& weights,
                                        const WeightPlacement& placement) try {
  KILN_RETURN_IF_ERROR(CheckNBits(weights));
  const NBitsBlocks blocks(weights.format, weights.k);
  const auto& [codes, scales, zero_points] = weights.data;
  const NBitsBlocks::Pointers<const std::byte> data = {codes.data(), scales.data(),
                                                       zero_points.data()};
  const auto read = [&](int64_t column, int64_t index, ColumnSpan& span) {
    blocks.Read(data, column, index, span);
    return absl::OkStatus();
  };
  return PackPanelsOfWeights(
      context, weights.format, weights.n, weights.k, placement,
      {ViewOfBytes(codes), ViewOfBytes(scales), ViewOfBytes(zero_points)},
      [&](const PackedView& packed, Range panels) { return WriteSpans(packed, panels, read); });
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::Status ExportNBits(const PackedWeights& weights,
                         const NBitsBuffers<absl::Span<std::byte>>& data) {
  const WeightFormat& format = weights.weight_format();
  KILN_RETURN_IF_ERROR(
      CheckNBits({format, weights.n(), weights.k(), {data.codes, data.scales, data.zero_points}}));
  const NBitsBlocks blocks(format, weights.k());
  ReadSpans(weights.view(), [&](int64_t column, int64_t index, const ColumnSpan& span) {
    blocks.Write(span, column, index,
                 {data.codes.data(), data.scales.data(), data.zero_points.data()});
  });
  return absl::OkStatus();
}

absl::StatusOr<PackedWeights> QuantizeWeights(const Context& context, const TensorView& w,
                                              const WeightFormat& format,
                                              const WeightPlacement& placement) {
  const StridedLines source = StridedLines::OfRows(w.Transposed());
  const int64_t depth = QuantLayoutOf(format).span_depth();
  const auto write = [&](const PackedView& packed, Range panels) {
    // The generated packers bring in, as f32, what the next spans of a panel are made from.
    std::array<std::array<float, kPanelWidth>, kLongestSpan> staged;
    std::array<float, kLongestSpan> values;
    return WriteSpans(packed, panels, [&](int64_t column, int64_t index, ColumnSpan& span) {
      const int64_t first = index * depth;
      if (column % kPanelWidth == 0 && first % kLongestSpan == 0) {
        Packer(context.packers())
            .PackBlock(source.Segment({column, column + kPanelWidth},
                                      {first, std::min(source.depth, first + kLongestSpan)}),
                       {.width = kPanelWidth}, {reinterpret_cast<std::byte*>(&staged), 0});
      }
      for (int64_t i = 0; i < depth; ++i) {
        values[i] =
            first + i < source.depth ? staged[first % kLongestSpan + i][column % kPanelWidth] : 0;
        if (!std::isfinite(values[i])) {
          return absl::InvalidArgumentError(
              StringPrintf("PackWeights: W[%d, %d] is %g, which %s cannot hold.", first + i, column,
                           values[i], format.ToString()));
        }
      }
      if (QuantizeSpan(format, absl::MakeSpan(values).first(depth), span)) return absl::OkStatus();
      return absl::InvalidArgumentError(StringPrintf(
          "PackWeights: W[%d..%d, %d] is too large for the scales of %s. Scale the weights down, "
          "or use nbits8 with f32 scales.",
          first, first + depth, column, format.ToString()));
    });
  };
  return PackPanelsOfWeights(context, format, w.cols(), w.rows(), placement, {w}, write);
}

}  // namespace kiln
