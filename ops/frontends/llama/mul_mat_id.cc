// MUL_MAT_ID: src[0] is a stack of experts, src[1] the tokens, and src[2] each token's experts.

#include "kiln/ops/frontends/llama/activations.h"
#include "kiln/ops/frontends/llama/buffer_type.h"
#include "kiln/ops/frontends/llama/operation.h"
#include "kiln/ops/frontends/llama/tensor_views.h"

namespace kiln::llama {
namespace {

bool TakesMulMatId(const ggml_tensor& node) {
  if (MatricesOf(*node.src[0]).empty() || !FloatTypeOf(node.src[1]->type)) return false;
  const std::optional<MutableView> rows = RowsOf(*node.src[1]);
  return rows && rows->stride(1) == 1 && node.type == GGML_TYPE_F32;
}

absl::Status RunMulMatId(const ggml_tensor& node, const Worker& worker) {
  const absl::StatusOr<Input> a = SharedActivations(node, worker);
  if (!a.ok()) return a.status();
  return MatMulExperts(SerialContext(), *a, MatricesOf(*node.src[0]), AxesOf(*node.src[2], 2),
                       AxesOf(node, 3), {MayQuantizeActivations(node)}, worker.share());
}

}  // namespace

const Operation kMulMatId = {GGML_OP_MUL_MAT_ID, TakesMulMatId, ActivationBytes, RunMulMatId};

}  // namespace kiln::llama
