// ggml's questions to an extra buffer type: which weights it wants, and then, for every node of
// every graph, how much work memory it needs and whether it has computed it.

#include <algorithm>
#include <utility>

#include "kiln/ops/frontends/llama/buffer_type.h"
#include "kiln/ops/frontends/llama/ggml_library.h"
#include "kiln/ops/frontends/llama/model_buffer.h"
#include "kiln/ops/frontends/llama/operation.h"

// The plug-in does not link the library that defines these.
ggml::cpu::tensor_traits::~tensor_traits() = default;
ggml::cpu::extra_buffer_type::~extra_buffer_type() = default;

namespace kiln::llama {
namespace {

constexpr const Operation* kOperations[] = {&kMulMat, &kMulMatId, &kGetRows, &kFlashAttention};
constexpr size_t kWorkAlignment = 64;

const Operation* OperationFor(const ggml_tensor& node) {
  for (const Operation* operation : kOperations) {
    if (operation->op == node.op) return operation->takes(node) ? operation : nullptr;
  }
  return nullptr;
}

// The loader asks about a weight with a sample node, and the weight in an empty buffer.
bool IsOffered(const ggml_tensor* tensor) {
  const ggml_backend_buffer* const buffer = tensor != nullptr ? tensor->buffer : nullptr;
  return buffer != nullptr && buffer->buft == &buffer_type && buffer->size == 0 &&
         buffer->usage != GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

bool WantsWeightOf(const ggml_tensor& node) {
  const ggml_tensor* const weight = node.src[0];
  // A tied head shares the embeddings' tensor only if both uses choose the same buffer type.
  return IsOffered(weight) && Weight::CanPack(*weight) &&
         (node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID ||
          (node.op == GGML_OP_GET_ROWS && weight->name == kEmbeddingsName));
}

// Gives ggml the data of the weights that it will touch at this node.
void RestoreWeightsOf(const ggml_tensor& node, bool taken) {
  if (ggml_op_is_empty(node.op)) return;
  if (Weight* const written = WeightBehind(&node)) AbortOnError(written->MakeWritable(), node);
  for (const ggml_tensor* const& source : node.src) {
    Weight* const read = WeightBehind(source);
    const bool as_packed = taken && &source == node.src && !MatricesOf(*source).empty();
    if (read != nullptr && !as_packed) AbortOnError(read->Restore(), *source);
  }
}

class KilnDispatcher final : public ::ggml::cpu::extra_buffer_type, ::ggml::cpu::tensor_traits {
 public:
  // Once a weight has been placed any node will do, since its data can be restored.
  bool supports_op(ggml_backend_dev_t, const ggml_tensor* node) override {
    return std::ranges::none_of(node->src, IsOffered) || WantsWeightOf(*node);
  }

  tensor_traits* get_tensor_traits(const ggml_tensor*) override { return this; }

 private:
  bool work_size(int threads, const ggml_tensor* node, size_t& size) override {
    const Operation* const operation = OperationFor(*node);
    RestoreWeightsOf(*node, operation != nullptr);
    if (operation != nullptr) size = kWorkAlignment + operation->work_bytes(*node, threads);
    return operation != nullptr;
  }

  bool compute_forward(ggml_compute_params* params, ggml_tensor* node) override {
    thread_local const ggml_tensor* previous = nullptr;
    const Operation* const operation = OperationFor(*node);
    const Worker worker = {*params, std::exchange(previous, operation != nullptr ? node : nullptr)};
    if (operation == nullptr) return false;
    if (Weight* const weight = WeightBehind(node->src[0]);
        weight != nullptr && weight->writable() && !weight->matrices().empty()) {
      if (params->ith == 0) AbortOnError(weight->Refresh(SerialContext()), *node);
      worker.Barrier();
    }
    AbortOnError(operation->run(*node, worker), *node);
    return true;
  }
};

}  // namespace

absl::Span<std::byte> Worker::work() const {
  return absl::MakeSpan(static_cast<std::byte*>(params.wdata), params.wsize)
      .subspan(std::min(params.wsize, -reinterpret_cast<uintptr_t>(params.wdata) % kWorkAlignment));
}

void Worker::Barrier() const { ggml.ggml_barrier(params.threadpool); }

// These two are never destroyed, since a program may compute while it exits.
::ggml::cpu::extra_buffer_type& Dispatcher() {
  static auto* const dispatcher = new KilnDispatcher;
  return *dispatcher;
}

const Context& SerialContext() {
  static const auto* const context = new Context({.threads = 1});
  return *context;
}

}  // namespace kiln::llama
