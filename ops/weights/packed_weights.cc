#include "kiln/ops/weights/packed_weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/weights/weight_packing.h"
#include "kiln/storage/packed/packer.h"

namespace kiln {
namespace {

// Whether some panels of f16 or bf16 hold an infinity.
bool HasInfinity(const PackedView& packed, Range panels) {
  const uint16_t infinity = packed.format.dtype == DType::kF16 ? 0x7C00 : 0x7F80;
  std::array<uint16_t, kPanelWidth> found = {};
  for (int64_t at = panels.begin * packed.panel_bytes; at < panels.end * packed.panel_bytes;
       at += sizeof found) {
    std::array<uint16_t, kPanelWidth> values;
    std::memcpy(&values, packed.data + at, sizeof values);
    for (int i = 0; i < kPanelWidth; ++i) found[i] |= (values[i] & 0x7FFF) == infinity ? 1 : 0;
  }
  return std::ranges::count(found, 1) > 0;
}

// Fails if a finite value of W became an infinity in these panels.
absl::Status CheckNarrowing(const TensorView& w, const PackedView& packed, Range panels) {
  const DType type = packed.format.dtype;
  if (BitsOf(type) != 16 || type == w.dtype() || !HasInfinity(packed, panels))
    return absl::OkStatus();
  const double least_overflow = type == DType::kF16 ? 65520 : 0x1.FFp127;
  for (int64_t col = panels.begin * kPanelWidth; col < std::min(w.cols(), panels.end * kPanelWidth);
       ++col) {
    for (int64_t row = 0; row < w.rows(); ++row) {
      const double value = ReadElement(w.data(), w.dtype(), row * w.stride(0) + col * w.stride(1));
      if (!std::isfinite(value) || std::abs(value) < least_overflow) continue;
      return absl::InvalidArgumentError(
          StringPrintf("PackWeights: W[%d, %d] is %g, which is too large for %s. Use %s.", row, col,
                       value, DTypeName(type), type == DType::kF16 ? "bf16 or f32" : "f32"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PackedWeights> PackedWeights::Wrap(const WeightFormat& format, int64_t n, int64_t k,
                                                  absl::Span<const std::byte> data,
                                                  std::shared_ptr<const void> owner) {
  KILN_ASSIGN_OR_RETURN(const PackedView view, PackedViewOf(format, n, k, data.data()));
  if (std::ssize(data) != view.total_bytes() ||
      reinterpret_cast<uintptr_t>(data.data()) % 16 != 0 ||
      (data.data() == nullptr && !data.empty())) {
    return absl::InvalidArgumentError(StringPrintf(
        "Packed %s weights with N = %d and K = %d take %d bytes aligned to 16, but got %d bytes at "
        "%p.",
        format.ToString(), n, k, view.total_bytes(), data.size(), data.data()));
  }
  return PackedWeights({view, std::move(owner)}, Normalized(format));
}

absl::StatusOr<PackedWeights> PackedWeights::Columns(Range columns) const {
  const int64_t width = format().width;
  const auto is_edge = [&](int64_t col) { return col == n() || col % width == 0; };
  if (columns.begin < 0 || columns.begin > columns.end || columns.end > n() ||
      !is_edge(columns.begin) || !is_edge(columns.end) || format().slab_depth != 0) {
    return absl::OutOfRangeError(StringPrintf(
        "Columns %d..%d are not whole panels of weights with N = %d. Each end must be a multiple "
        "of %d, or N.",
        columns.begin, columns.end, n(), width));
  }
  PackedView part = view();
  part.lines = columns.size();
  part.data += columns.begin / width * part.panel_bytes;
  if (part.sums != nullptr) part.sums += columns.begin;
  return PackedWeights({part, owner()}, weight_format_);
}

absl::StatusOr<int64_t> PackedWeightsBytes(const WeightFormat& format, int64_t n, int64_t k) {
  KILN_ASSIGN_OR_RETURN(const PackedView view, PackedViewOf(format, n, k, nullptr));
  return view.total_bytes();
}

absl::StatusOr<PackedWeights> PackWeights(const Context& context, const TensorView& w,
                                          const WeightFormat& format,
                                          const WeightPlacement& placement) try {
  KILN_RETURN_IF_ERROR(w.layout().Validate());
  if (w.rank() != 2) {
    return absl::InvalidArgumentError(
        StringPrintf("PackWeights: W is %s, but must be one KxN matrix.", w.layout().ToString()));
  }
  const WeightFormat resolved = ResolveWeightFormat(format, w.dtype());
  KILN_RETURN_IF_ERROR(resolved.Validate(w.cols(), w.rows()));
  if (!QuantLayoutOf(resolved).empty()) return QuantizeWeights(context, w, resolved, placement);
  return PackPanelsOfWeights(
      context, resolved, w.cols(), w.rows(), placement, {w},
      [&](const PackedView& packed, Range panels) {
        Packer(context.packers())
            .PackPanels(StridedLines::OfRows(w.Transposed()), packed.format, packed.lines, panels,
                        const_cast<std::byte*>(packed.data), const_cast<int32_t*>(packed.sums));
        return CheckNarrowing(w, packed, panels);
      });
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
