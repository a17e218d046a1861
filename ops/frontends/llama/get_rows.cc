// GET_ROWS from a packed matrix, so that a tied head serves as the table of embeddings too.

#include "kiln/ops/frontends/llama/buffer_type.h"
#include "kiln/ops/frontends/llama/operation.h"
#include "kiln/ops/frontends/llama/tensor_views.h"

namespace kiln::llama {
namespace {

bool TakesGetRows(const ggml_tensor& node) {
  const ggml_tensor& ids = *node.src[1];
  return MatricesOf(*node.src[0]).size() == 1 && node.type == GGML_TYPE_F32 &&
         ids.nb[0] == sizeof(int32_t) && node.ne[2] * node.ne[3] == 1;
}

absl::Status RunGetRows(const ggml_tensor& node, const Worker& worker) {
  const Resources share = worker.share();
  const Range own = {node.ne[1] * share.share / share.shares,
                     node.ne[1] * (share.share + 1) / share.shares};
  if (own.empty()) return absl::OkStatus();
  const auto* const ids = static_cast<const int32_t*>(node.src[1]->data);
  return UnpackColumns(*MatricesOf(*node.src[0])[0], absl::MakeSpan(ids + own.begin, own.size()),
                       *AxesOf(node, 2).Sliced(0, own));
}

}  // namespace

const Operation kGetRows = {GGML_OP_GET_ROWS, TakesGetRows,
                            [](const ggml_tensor&, int) -> int64_t { return 0; }, RunGetRows};

}  // namespace kiln::llama
