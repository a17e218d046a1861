// MUL_MAT: node[.., M, N] = src[1][.., M, K] x src[0][.., N, K] transposed. Along the outer axes,
// each matrix of the weight serves a run of consecutive matrices of activations.

#include "kiln/ops/frontends/llama/activations.h"
#include "kiln/ops/frontends/llama/buffer_type.h"
#include "kiln/ops/frontends/llama/operation.h"
#include "kiln/ops/frontends/llama/tensor_views.h"

namespace kiln::llama {
namespace {

bool TakesMulMat(const ggml_tensor& node) {
  // With the hint, ggml does a fast transform and never reads the weight.
  return !MatricesOf(*node.src[0]).empty() && FloatTypeOf(node.src[1]->type) &&
         node.type == GGML_TYPE_F32 && node.op_params[1] != GGML_HINT_SRC0_IS_HADAMARD;
}

const MatMulOptions& OptionsOf(const ggml_tensor& node) {
  static const auto* const usual = new MatMulOptions;
  static const auto* const precise =
      new MatMulOptions{.quantization = {.quantize_activations = false}};
  return MayQuantizeActivations(node) ? *usual : *precise;
}

// The threads take whole matrices as far as those go round, and share the rest.
absl::Status RunBatch(const ggml_tensor& node, const Worker& worker) {
  const ggml_tensor& weight = *node.src[0];
  const Resources share = worker.share();
  const int64_t count = node.ne[2] * node.ne[3];
  for (int64_t i = 0; i < count; ++i) {
    const bool whole = i < count - count % share.shares;
    if (whole && i % share.shares != share.share) continue;
    const int64_t i2 = i % node.ne[2];
    const int64_t i3 = i / node.ne[2];
    const int64_t matrix =
        i3 * weight.ne[3] / node.ne[3] * weight.ne[2] + i2 * weight.ne[2] / node.ne[2];
    const absl::Status status =
        MatMul(SerialContext(), AxesOf(*node.src[1], 2, i2, i3), *MatricesOf(weight)[matrix],
               AxesOf(node, 2, i2, i3), OptionsOf(node), whole ? Resources{.shares = 1} : share);
    if (!status.ok()) return status;
  }
  return absl::OkStatus();
}

absl::Status RunMulMat(const ggml_tensor& node, const Worker& worker) {
  const absl::Span<const PackedWeights* const> matrices = MatricesOf(*node.src[0]);
  if (matrices.size() > 1 || !RowsOf(*node.src[1])) return RunBatch(node, worker);
  const absl::StatusOr<Input> a = SharedActivations(node, worker);
  if (!a.ok()) return a.status();
  // ggml makes every product's result contiguous.
  return MatMul(SerialContext(), *a, *matrices[0], *RowsOf(node), OptionsOf(node), worker.share());
}

}  // namespace

const Operation kMulMat = {GGML_OP_MUL_MAT, TakesMulMat, ActivationBytes, RunMulMat};

}  // namespace kiln::llama
