#include "kiln/ops/frontends/onnxruntime/layers/product.h"

#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace kiln::ort {

void RunProduct(Call& call, const MatMulPlan& plan, const FusedOutput& output, const Array& a,
                bool is_transposed, absl::Span<const TensorView> own) {
  const PackedWeights& weights = plan.weights();
  Shape shape = a.shape;
  if (is_transposed && a.rank() == 2) std::swap(shape[0], shape[1]);
  if (shape.empty() || shape.back() != weights.k() || (is_transposed && a.rank() != 2)) {
    throw std::runtime_error(absl::StrCat("cannot multiply ", ShapeText(shape), " by ",
                                          ShapeText({weights.k(), weights.n()})));
  }
  const int64_t rows = ElementsIn(absl::MakeSpan(shape).first(shape.size() - 1));
  const TensorView matrix = is_transposed ? a.view().Transposed() : a.Reshaped({rows, weights.k()});
  shape.back() = weights.n();
  output.Write(call, shape, [&](const MutableView& y, absl::Span<const TensorView> operands) {
    const TensorView x = RowsLike(matrix, y);
    absl::InlinedVector<TensorView, 4> slots(own.begin(), own.end());
    slots.insert(slots.end(), operands.begin(), operands.end());
    call.Share(WorkOfProduct(rows, weights),
               [&](const Resources& share) { return plan.Run(x, y, slots, share); });
  });
}

int64_t WorkOfProduct(int64_t rows, const PackedWeights& weights) {
  return rows * weights.n() * weights.k() + kWorkPerByte * std::ssize(weights.bytes());
}

}  // namespace kiln::ort
