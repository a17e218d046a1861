#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_PRODUCT_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_PRODUCT_H_

// What the layers that multiply rows by packed weights have in common.

#include <cstdint>

#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"
#include "kiln/ops/frontends/onnxruntime/layers/fused_output.h"

namespace kiln::ort {

// Writes a[..., K] x W[K, N], through the plan's epilogue, to the layer's first output. With
// `is_transposed`, `a` is [K, M]. `own` fills the slots that Fusion::OwnSlot gave.
void RunProduct(Call& call, const MatMulPlan& plan, const FusedOutput& output, const Array& a,
                bool is_transposed = false, absl::Span<const TensorView> own = {});

// For Call::Share.
int64_t WorkOfProduct(int64_t rows, const PackedWeights& weights);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYERS_PRODUCT_H_
