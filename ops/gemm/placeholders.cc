#include "kiln/ops/gemm/placeholders.h"

#include <utility>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/tensor/element.h"

namespace kiln {

absl::StatusOr<MutableView> Placeholders::Make(const Layout& layout) {
  KILN_ASSIGN_OR_RETURN(const LayoutSpan span, layout.Span());
  KILN_ASSIGN_OR_RETURN(Blob blob, Blob::Zeros(span.bytes.size()));
  std::byte* const first = blob.data() - span.bytes.begin;
  memory_.push_back(std::move(blob));
  return MutableView(first, layout);
}

absl::StatusOr<TensorView> Placeholders::For(const TensorView& view) {
  if (view.data() != nullptr) return view;
  KILN_ASSIGN_OR_RETURN(const MutableView zeros, Make(view.layout()));
  return zeros;
}

absl::StatusOr<Input> Placeholders::For(const Input& input) {
  if (input.kind() != InputKind::kStrided) return input;
  KILN_RETURN_IF_ERROR(input.layout().Validate());
  if (input.layout().rank < 2) return input;  // For Run to refuse.
  KILN_ASSIGN_OR_RETURN(const TensorView view, For(TensorView(input.data(), input.layout())));
  return view;
}

absl::StatusOr<std::vector<TensorView>> Placeholders::ForOperands(
    absl::Span<const TensorView> views) {
  std::vector<TensorView> operands(views.begin(), views.end());
  for (TensorView& operand : operands) {
    if (operand.data() != nullptr) continue;
    KILN_ASSIGN_OR_RETURN(const MutableView ones, Make(operand.layout()));
    const Range elements = ones.layout().Span()->elements;
    for (int64_t i = elements.begin; i < elements.end; ++i)
      WriteElement(ones.data(), ones.dtype(), i, 1);
    operand = ones;
  }
  return operands;
}

}  // namespace kiln
