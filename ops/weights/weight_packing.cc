#include "kiln/ops/weights/weight_packing.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/kernel/kernel_family.h"
#include "kiln/core/platform/huge_pages.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/resource_checks.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {
namespace {

absl::StatusOr<std::shared_ptr<std::byte>> AllocateWeights(int64_t bytes) {
  if (SuitsSharedHugePages(bytes)) {
    if (std::shared_ptr<std::byte> memory = AllocateOnSharedHugePages(bytes)) return memory;
  }
  KILN_ASSIGN_OR_RETURN(Blob blob, Blob::Allocate(bytes));
  const auto owner = std::make_shared<Blob>(std::move(blob));
  return std::shared_ptr<std::byte>(owner, owner->data());
}

}  // namespace

absl::StatusOr<PackedView> PackedViewOf(const WeightFormat& format, int64_t n, int64_t k,
                                        const std::byte* memory) {
  KILN_RETURN_IF_ERROR(format.Validate(n, k));
  if (format.type == WeightType::kInt8)
    return PackedView::At(memory, FormatOfWeights(ProductKind::kInt8, format.dtype), format.dtype,
                          n, k);
  DType stored = DType::kF32;
  if (format.type == WeightType::kF16) stored = DType::kF16;
  if (format.type == WeightType::kBF16) stored = DType::kBF16;
  KILN_ASSIGN_OR_RETURN(PackedView view,
                        PackedView::At(memory, FormatOfFloatWeights(stored), stored, n, k));
  view.quant = QuantLayoutOf(format);
  if (!view.quant.empty()) view.panel_bytes = view.quant.PanelBytes(k);
  return view;
}

absl::StatusOr<PackedWeights> PackPanelsOfWeights(const Context& context,
                                                  const WeightFormat& format, int64_t n, int64_t k,
                                                  const WeightPlacement& placement,
                                                  absl::Span<const TensorView> sources,
                                                  PanelWriter write) {
  Engine& engine = EngineOf(context);
  KILN_RETURN_IF_ERROR(engine.status());
  const int64_t total_cols = placement.total_cols == 0 ? n : placement.total_cols;
  KILN_ASSIGN_OR_RETURN(const int64_t bytes, PackedWeightsBytes(format, total_cols, k));
  absl::Span<std::byte> memory = placement.memory;
  std::shared_ptr<std::byte> owner;
  if (memory.data() == nullptr && memory.empty() && total_cols == n) {
    KILN_ASSIGN_OR_RETURN(owner, AllocateWeights(bytes));
    memory = absl::MakeSpan(owner.get(), bytes);
  }
  for (const TensorView& source : sources) {
    if (source.data() == nullptr && !source.layout().HasZeroExtent())
      return absl::InvalidArgumentError("PackWeights: the source is null.");
  }
  KILN_RETURN_IF_ERROR(CheckPackingMemory("PackWeights", memory, bytes, 64, sources));
  KILN_ASSIGN_OR_RETURN(const PackedWeights whole,
                        PackedWeights::Wrap(format, total_cols, k, memory.first(bytes), owner));
  const int64_t first = std::min(placement.first_col, total_cols + 1);
  KILN_ASSIGN_OR_RETURN(PackedWeights part, whole.Columns({first, first + n}));
  const PackedView& view = part.view();
  KILN_RETURN_IF_ERROR(engine.RunRanges(view.panels(), view.total_bytes(),
                                        [&](Range panels) { return write(view, panels); }));
  return part;
}

}  // namespace kiln
