#include "kiln/ops/frontends/llama/activations.h"

#include "kiln/ops/frontends/llama/buffer_type.h"
#include "kiln/ops/frontends/llama/ggml_library.h"
#include "kiln/ops/frontends/llama/tensor_views.h"

namespace kiln::llama {
namespace {

// Left in the counter of ggml's thread pool while the work buffer holds quantised rows. ggml zeroes
// that whenever it starts a graph, so rows from an earlier run are never taken for this one's.
constexpr int kQuantizedMark = -0x4B494C4E;

const WeightFormat& FormatOf(const ggml_tensor& node) {
  return MatricesOf(*node.src[0])[0]->weight_format();
}

int64_t RowCountOf(const ggml_tensor& tensor) { return tensor.ne[1] * tensor.ne[2] * tensor.ne[3]; }

// Each thread quantises one row sooner than it could wait for another to.
bool QuantizesTogether(const ggml_tensor& node) {
  if (node.op != GGML_OP_MUL_MAT && node.op != GGML_OP_MUL_MAT_ID) return false;
  const bool one_product = node.op == GGML_OP_MUL_MAT_ID || MatricesOf(*node.src[0]).size() == 1;
  return RowCountOf(*node.src[1]) > 1 && one_product && !FloatTypeOf(node.src[0]->type) &&
         MayQuantizeActivations(node) && RowsOf(*node.src[1]);
}

// As for V and K, or gate and up. Any other node in between may have used the work buffer.
bool AreQuantizedAlready(const QuantizedActivations& rows, const ggml_tensor& node,
                         const Worker& worker) {
  const ggml_tensor* const previous = worker.previous;
  return ggml.ggml_threadpool_chunk_add(worker.params.threadpool, 0) == kQuantizedMark &&
         previous != nullptr && previous->src[1] == node.src[1] && QuantizesTogether(*previous) &&
         rows.Suits(SerialContext(), FormatOf(*previous));
}

}  // namespace

bool MayQuantizeActivations(const ggml_tensor& node) {
  const ggml_prec least = ggml.ggml_prec_get_src(&node, 1);
  return least != GGML_PREC_F32 && least != GGML_PREC_BF16 && least != GGML_PREC_F16;
}

int64_t ActivationBytes(const ggml_tensor& node, int /*threads*/) {
  if (!QuantizesTogether(node)) return 0;
  const ggml_tensor& source = *node.src[1];
  return QuantizedActivations::Bytes(SerialContext(), FormatOf(node), RowCountOf(source),
                                     source.ne[0])
      .value_or(0);  // Wrapping them will report the error.
}

absl::StatusOr<Input> SharedActivations(const ggml_tensor& node, const Worker& worker) {
  const MutableView floats = *RowsOf(*node.src[1]);
  if (!QuantizesTogether(node)) return Input(floats);
  const absl::StatusOr<QuantizedActivations> rows = QuantizedActivations::Wrap(
      SerialContext(), FormatOf(node), floats.rows(), floats.cols(), worker.work());
  if (!rows.ok()) return rows.status();
  if (!AreQuantizedAlready(*rows, node, worker)) {
    if (absl::Status status = rows->Quantize(SerialContext(), floats, worker.share()); !status.ok())
      return status;
    worker.Barrier();
    if (worker.params.ith == 0)
      ggml.ggml_threadpool_chunk_set(worker.params.threadpool, kQuantizedMark);
  }
  return static_cast<const Input&>(*rows);
}

}  // namespace kiln::llama
