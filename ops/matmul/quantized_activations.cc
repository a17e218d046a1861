#include "kiln/ops/matmul/quantized_activations.h"

#include <algorithm>

#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/format/quant_formats.h"
#include "kiln/core/tensor/overlap.h"
#include "kiln/ops/gemm/activation_quantizer.h"
#include "kiln/ops/runtime/engine.h"
#include "kiln/ops/runtime/resource_checks.h"

namespace kiln {
namespace {

constexpr const char* kQuantizeCall = "QuantizedActivations";

absl::Status InvalidActivations(absl::string_view message) {
  return absl::InvalidArgumentError(StringPrintf("%s: %s", kQuantizeCall, message));
}

const KernelFamily& FamilyFor(const Context& context, const QuantLayout& weights) {
  return EngineOf(context).Family(KindOfQuantized(weights)).ForBlocks(weights, /*rows=*/1);
}

// Without data.
absl::StatusOr<PackedView> RowsFor(const Context& context, const WeightFormat& weights,
                                   int64_t rows, int64_t k) {
  KILN_RETURN_IF_ERROR(EngineOf(context).status());
  KILN_RETURN_IF_ERROR(weights.Validate(rows, k));
  const QuantLayout quant = QuantLayoutOf(weights);
  if (quant.empty()) {
    return InvalidActivations(StringPrintf(
        "they are for block-quantised weights, not %s. Pass A as it is.", weights.ToString()));
  }
  // An odd number of cache lines, so that a tile's rows fall in different cache sets.
  const int64_t lines =
      CeilDiv(ActivationsFor(FamilyFor(context, quant), quant).RowBytes(k), kCacheLineBytes) | 1;
  return PackedView{
      .lines = rows, .depth = k, .panel_bytes = lines * kCacheLineBytes, .quant = quant};
}

absl::Status CheckSource(const Input& a, const GemmOperand& target) {
  const Layout& layout = a.layout();
  KILN_RETURN_IF_ERROR(layout.Validate());
  if (a.kind() == InputKind::kQuantized) return InvalidActivations("A is quantised already.");
  if (layout.rank != 2 || layout.extents[0] != target.lines || layout.extents[1] != target.depth) {
    return InvalidActivations(StringPrintf("A is %s, but they were made for %dx%d.",
                                           layout.ToString(), target.lines, target.depth));
  }
  if (layout.HasZeroExtent()) return absl::OkStatus();
  if (target.data == nullptr) return InvalidActivations("their memory is null.");
  if (a.kind() != InputKind::kStrided) return absl::OkStatus();
  if (a.data() == nullptr) return InvalidActivations("A is null.");
  const Layout bytes = {DType::kU8, 1, {}, {target.packed->data_bytes()}, {1}};
  if (FindOverlap(target.data, bytes, a.data(), layout) == Overlap::kNo) return absl::OkStatus();
  return InvalidActivations("A lies in their memory. Give them their own.");
}

}  // namespace

absl::StatusOr<int64_t> QuantizedActivations::Bytes(const Context& context,
                                                    const WeightFormat& weights, int64_t rows,
                                                    int64_t k) {
  KILN_ASSIGN_OR_RETURN(const PackedView view, RowsFor(context, weights, rows, k));
  return view.data_bytes();
}

absl::StatusOr<QuantizedActivations> QuantizedActivations::Wrap(const Context& context,
                                                                const WeightFormat& weights,
                                                                int64_t rows, int64_t k,
                                                                absl::Span<std::byte> memory) {
  KILN_ASSIGN_OR_RETURN(PackedView view, RowsFor(context, weights, rows, k));
  if (std::ssize(memory) < view.data_bytes()) {
    return InvalidActivations(StringPrintf("%dx%d for %s take %d bytes, but the memory has %d.",
                                           rows, k, weights.ToString(), view.data_bytes(),
                                           memory.size()));
  }
  view.data = memory.data();
  return QuantizedActivations(view, IndexOf(FamilyFor(context, view.quant)));
}

absl::Status QuantizedActivations::Quantize(const Context& context, const Input& a,
                                            const Resources& resources) const try {
  Engine& engine = EngineOf(context);
  const GemmOperand target = GemmOperandOf(input_, /*is_weights=*/false);
  KILN_RETURN_IF_ERROR(engine.status());
  KILN_RETURN_IF_ERROR(CheckShare(kQuantizeCall, resources.share, resources.shares));
  KILN_RETURN_IF_ERROR(CheckSource(a, target));
  const GemmOperand source = GemmOperandOf(a, /*is_weights=*/false);
  const ActivationLayout layout = ActivationsOf(target);
  const auto quantize = [&](Range some) {
    if (some.empty()) return absl::OkStatus();
    auto* const first = const_cast<std::byte*>(target.data) + some.begin * row_bytes();
    return QuantizeRows(source, some, {0, k()}, layout, {first, row_bytes()}, engine.cache());
  };
  if (resources.shares == 0)
    return engine.RunRanges(rows(), rows() * k() * BytesOf(source.dtype), quantize);
  return engine.RunTasks(1, [&](int) {
    return quantize({rows() * resources.share / resources.shares,
                     rows() * (resources.share + 1) / resources.shares});
  });
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

bool QuantizedActivations::Suits(const Context& context, const WeightFormat& weights) const {
  const absl::StatusOr<PackedView> wanted = RowsFor(context, weights, rows(), k());
  return wanted.ok() && ActivationsFor(FamilyFor(context, wanted->quant), wanted->quant) ==
                            ActivationsOf(GemmOperandOf(input_, /*is_weights=*/false));
}

absl::StatusOr<QuantizedActivations> QuantizedActivations::Rows(Range some) const {
  if (some.begin < 0 || some.begin > some.end || some.end > rows()) {
    return absl::OutOfRangeError(StringPrintf("%s: there are %d rows, and none from %d to %d.",
                                              kQuantizeCall, rows(), some.begin, some.end));
  }
  PackedView view = input_.packed_;
  view.lines = some.size();
  if (view.data != nullptr) view.data += some.begin * row_bytes();
  return QuantizedActivations(view, input_.family_);
}

}  // namespace kiln
