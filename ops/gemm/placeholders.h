#ifndef KILN_OPS_GEMM_PLACEHOLDERS_H_
#define KILN_OPS_GEMM_PLACEHOLDERS_H_

#include <algorithm>
#include <new>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/ops/runtime/resources.h"
#include "kiln/storage/input/input.h"
#include "kiln/storage/tensor/blob.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// Owns the tensors of a warm-up. That is a real run, so nothing is left for the first call to do:
// no kernel or packer to generate, no thread to start, and no page of weights or scratch to fetch.
class Placeholders {
 public:
  // A tensor of zeros.
  absl::StatusOr<MutableView> Make(const Layout& layout);
  // The view itself or, if it is null, zeros.
  absl::StatusOr<TensorView> For(const TensorView& view);
  absl::StatusOr<Input> For(const Input& input);
  // Null operands become ones, which are valid both as scales and as zero points.
  absl::StatusOr<std::vector<TensorView>> ForOperands(absl::Span<const TensorView> views);

 private:
  std::vector<Blob> memory_;
};

// Hands `use` the operands, with a placeholder for each that is null.
template <typename Use>
auto WithOperandValues(absl::Span<const TensorView> operands, Use use)
    -> std::invoke_result_t<Use, absl::Span<const TensorView>> try {
  if (std::ranges::count(operands, nullptr, &TensorView::data) == 0) return use(operands);
  Placeholders placeholders;
  KILN_ASSIGN_OR_RETURN(const auto values, placeholders.ForOperands(operands));
  return use(values);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

// Runs a plan once, and leaves `output` as it is.
template <typename Plan, typename Source>
absl::Status WarmUpPlan(const Plan& plan, const Source& input, const MutableView& output,
                        absl::Span<const TensorView> operands, const Resources& resources) {
  return WithOperandValues(operands, [&](absl::Span<const TensorView> values) -> absl::Status {
    Placeholders placeholders;
    KILN_ASSIGN_OR_RETURN(const Source source, placeholders.For(input));
    KILN_ASSIGN_OR_RETURN(const MutableView result, placeholders.Make(output.layout()));
    return plan.Run(source, result, values, resources);
  });
}

}  // namespace kiln

#endif  // KILN_OPS_GEMM_PLACEHOLDERS_H_
