#ifndef KILN_OPS_FRONTENDS_LLAMA_OPERATION_H_
#define KILN_OPS_FRONTENDS_LLAMA_OPERATION_H_

// The operations that Kiln takes from ggml's CPU back end. Each has a file of its own, and an entry
// here and in dispatcher.cc.

#include <cstddef>
#include <cstdint>

#include "ggml-cpu/traits.h"
#include "kiln/kiln.h"

namespace kiln::llama {

// One of ggml's threads, at one node. All of them run each node, and a barrier follows it.
struct Worker {
  Resources share() const { return {params.ith, params.nth}; }
  // The graph's work buffer, which the threads have in common. It is aligned to 64 bytes.
  absl::Span<std::byte> work() const;
  // Returns once every thread has called it.
  void Barrier() const;

  const ggml_compute_params& params;
  // The node that this thread ran just before, if Kiln took it. It may be of a graph that is gone.
  const ggml_tensor* previous;
};

struct Operation {
  ggml_op op;
  // ggml runs the nodes that this refuses. It must give one answer to the planner and to every
  // thread, and so cannot depend on the tensors' data.
  bool (*takes)(const ggml_tensor& node);
  // Of Worker::work(). It is asked before each run of a graph, so for each token.
  int64_t (*work_bytes)(const ggml_tensor& node, int threads);
  absl::Status (*run)(const ggml_tensor& node, const Worker& worker);
};

extern const Operation kMulMat;
extern const Operation kMulMatId;
extern const Operation kGetRows;
extern const Operation kFlashAttention;

// What ggml asks about every node.
::ggml::cpu::extra_buffer_type& Dispatcher();

// The context of every operation. It has no threads, and follows KILN_ISA and KILN_TUNING.
const Context& SerialContext();

}  // namespace kiln::llama

#endif  // KILN_OPS_FRONTENDS_LLAMA_OPERATION_H_
