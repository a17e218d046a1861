#ifndef KILN_OPS_PYTHON_BOUNDARY_H_
#define KILN_OPS_PYTHON_BOUNDARY_H_

// How arrays and errors cross between Python and Kiln.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "kiln/kiln.h"

namespace kiln::python {

namespace nb = nanobind;

// Raises the exception that suits an error, with its message.
void Check(const absl::Status& status);
template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Calls into Kiln, letting other Python threads run meanwhile.
template <typename Work>
auto WithoutGil(Work work) {
  return Check([&] {
    const nb::gil_scoped_release release;
    return work();
  }());
}

// Views of the arrays of one call, without a copy. It keeps their memory in place, and must be
// destroyed with the GIL held. `name` is the argument's, for messages.
class Arrays {
 public:
  TensorView Read(const char* name, nb::handle array);
  // A number or an array.
  Operand ReadOperand(const char* name, nb::handle value);
  // Views `out`, having first made it a NumPy array if it is None.
  MutableView Output(nb::object& out, DType dtype, absl::Span<const int64_t> shape);

 private:
  absl::InlinedVector<nb::ndarray<nb::ro>, 4> held_;
};

// Keeps a context's executor alive with it.
struct HostContext {
  std::shared_ptr<Executor> executor;
  Context context;
};

void DefineProducts(nb::module_& module);
void DefineTuning(nb::module_& module);
void DefineWeights(nb::module_& module);

}  // namespace kiln::python

#endif  // KILN_OPS_PYTHON_BOUNDARY_H_
