#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_FUSED_OUTPUT_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_FUSED_OUTPUT_H_

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"

namespace kiln::ort {

enum class ResultKind : uint8_t {
  kRows,   // A product's: the channels are the last axis.
  kImage,  // A convolution's: they are axis 1.
};

// The first output of a layer that has an epilogue, with the operands that the epilogue reads in
// each run. Fusion makes it.
struct FusedOutput {
  // Writes `y`, with these for the epilogue's PerCall slots. An image has the shape that Write was
  // given. Rows are in the same order, but may be arranged in any axes: see RowsLike.
  using Writer =
      absl::FunctionRef<void(const MutableView& y, absl::Span<const TensorView> operands)>;

  // Allocates the output for a result of this shape, and has it written unless it is empty.
  void Write(Call& call, const Shape& shape, Writer writer) const;

  ResultKind kind = ResultKind::kRows;
  std::vector<int> operands;  // The layer's input for each slot.
  // The shape that the result is given before it meets any of those.
  std::optional<Shape> reshaped;
};

// The matrix's rows, in the leading axes of `y`.
TensorView RowsLike(const TensorView& matrix, const MutableView& y);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_FUSED_OUTPUT_H_
