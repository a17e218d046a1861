#ifndef KILN_OPS_FRONTENDS_PYTHON_BOUNDARY_H_
#define KILN_OPS_FRONTENDS_PYTHON_BOUNDARY_H_

// How arrays and errors cross between Python and Kiln.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kiln/kiln.h"
#include "kiln/ops/frontends/python/interpreter.h"

namespace kiln::python {

[[noreturn]] void Raise(PyObject* type, absl::string_view message);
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
    const ReleasedGil released;
    return work();
  }());
}

inline std::string TextOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

template <typename Values>
nb::list ListOf(const Values& values) {
  nb::list list;
  for (const auto& value : values) list.append(value);
  return list;
}

// The same elements with an axis of extent 1 added, in front of the last `axes_after`.
template <typename AnyView>
AnyView WithAxis(const AnyView& view, int axes_after) {
  Layout layout = view.layout();
  const int axis = layout.rank++ - axes_after;
  for (auto* values : {&layout.extents, &layout.strides}) {
    std::shift_right(values->begin() + axis, values->end(), 1);
    (*values)[axis] = 1;
  }
  return {view.data(), layout};
}

// Raises unless the view is contiguous.
absl::Span<const std::byte> BytesOfView(const char* name, const TensorView& view);

using ByteArray = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;
// Shares the memory. The array is writable, as PyTorch wants, even if the memory is not.
ByteArray ArrayOfBytes(absl::Span<const std::byte> bytes, std::shared_ptr<const void> owner);

// Views of the arrays of one call, without a copy. It keeps their memory in place, and must be
// destroyed with the GIL held. For messages, `name` is the argument's, and `alternative` says what
// else it may be.
class Arrays {
 public:
  TensorView Read(const char* name, nb::handle array, const char* alternative = "");
  // An array of numbers, or of booleans, which are read as u8.
  TensorView ReadMask(const char* name, nb::handle array);
  // A number or an array.
  Operand ReadOperand(const char* name, nb::handle value);
  // Views `out`, having first made it a NumPy array if it is None.
  MutableView Output(nb::object& out, DType dtype, absl::Span<const int64_t> shape);

  // Runs the call that writes the outputs, without the GIL.
  void Write(absl::FunctionRef<absl::Status()> call);

 private:
  // Nothing if `array` is no array of numbers, or is to be written and can't be.
  std::optional<TensorView> Import(const char* name, nb::handle array, bool for_writing);
  nb::object ResolveTensor(nb::handle array, bool for_writing);

  absl::InlinedVector<nb::ndarray<nb::ro>, 4> held_;
  std::vector<nb::object> negated_outputs_;
};

// Keeps a context's executor alive with it.
struct HostContext {
  std::shared_ptr<Executor> executor;
  Context context;
};

// Looks up what calls need of NumPy, since nothing can be imported late in shutdown.
void ImportNumPy();

void DefineAttention(nb::module_& module);
void DefineConv(nb::module_& module);
void DefineFiles(nb::module_& module);
void DefineMatMul(nb::module_& module);
void DefineTorchElementwise(nb::module_& module);
void DefineTorchHost(nb::module_& module);
void DefineTorchProducts(nb::module_& module);
void DefineTuning(nb::module_& module);
void DefineWeights(nb::module_& module);

}  // namespace kiln::python

#endif  // KILN_OPS_FRONTENDS_PYTHON_BOUNDARY_H_
