#ifndef KILN_OPS_FRONTENDS_PYTHON_TORCH_HOST_H_
#define KILN_OPS_FRONTENDS_PYTHON_TORCH_HOST_H_

// How kiln.torch's tensors cross into Kiln and back.
//
// A small language model makes hundreds of calls for each token, and streams its weights through
// the caches between them, so every line of Python runs cold. A layer therefore makes one native
// call, which reads its tensors and allocates its result. The module does not link against PyTorch:
// it calls the few functions that kiln.torch hands it.

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "kiln/ops/frontends/python/boundary.h"

namespace kiln::python {

// The tensors of one call. It must be destroyed with the GIL held.
class TorchCall {
 public:
  TorchCall();

  // For as many of PyTorch's threads as the calling thread may use.
  const HostContext& host() const { return *host_; }

  TensorView Read(const char* name, nb::handle tensor);
  TensorView ReadMask(const char* name, nb::handle tensor);
  // The tensor must be an ordinary one, without lazy negation.
  MutableView Writable(nb::handle tensor);
  // Makes `result()`, a contiguous tensor of the type of `like`.
  MutableView Allocate(nb::handle like, absl::Span<const int64_t> shape);
  const nb::object& result() const { return result_; }

 private:
  const HostContext* host_;
  nb::object result_;  // During shutdown, PyTorch needs a tensor to outlive its capsule.
  Arrays arrays_;
};

using TorchShape = absl::InlinedVector<int64_t, kMaxRank + 1>;

inline TorchShape TorchShapeOf(const TensorView& view) {
  return {view.layout().shape().begin(), view.layout().shape().end()};
}

}  // namespace kiln::python

#endif  // KILN_OPS_FRONTENDS_PYTHON_TORCH_HOST_H_
