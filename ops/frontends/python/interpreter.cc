#include "kiln/ops/frontends/python/interpreter.h"

#include <cxxabi.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <optional>
#include <thread>

#include "absl/container/inlined_vector.h"
#include "kiln/core/platform/code/cxx_runtime.h"

namespace kiln::python {
namespace {

[[noreturn]] void ParkThread() {
  while (true) std::this_thread::sleep_for(std::chrono::hours(1));
}

// `call` must own nothing that has a destructor.
template <typename Call>
auto CallOrPark(Call call) {
  try {
    return call();
  } catch (const abi::__forced_unwind&) {
    ParkThread();
  }
}

// Python clears this as it starts to end other threads. Py_IsFinalizing is not in 3.12's stable
// ABI.
bool IsFinalizing() { return Py_IsInitialized() == 0; }

std::atomic<std::thread::id> finalizing_thread;

// A frame calls the terminate handler of the C++ library that it was linked with. In the wheel,
// PyTorch's is not Kiln's.
enum class Owner : uint8_t { kKiln, kOthers };

template <Owner>
class TerminateHandler {
 public:
  static void Install(const CxxRuntime& runtime) {
    current_exception_ = runtime.current_exception;
    const std::terminate_handler previous = runtime.set_terminate(ParkOrTerminate);
    if (previous != ParkOrTerminate) next_ = previous;
  }

 private:
  [[noreturn]] static void ParkOrTerminate() {
    // The unwinding of pthread_exit is no C++ exception, so there is no current one.
    if (IsFinalizing() && std::this_thread::get_id() != finalizing_thread &&
        current_exception_.load()() == nullptr) {
      ParkThread();
    }
    if (const std::terminate_handler next = next_) next();
    std::abort();
  }

  static inline std::atomic<std::exception_ptr (*)()> current_exception_;
  static inline std::atomic<std::terminate_handler> next_;
};

void InstallTerminateHandlers() {
  finalizing_thread = std::this_thread::get_id();
  TerminateHandler<Owner::kKiln>::Install(CxxRuntime());
  if (const std::optional<CxxRuntime> other = OtherCxxRuntime())
    TerminateHandler<Owner::kOthers>::Install(*other);
}

}  // namespace

void ReleasedGil::Retake() {
  CallOrPark([&] { PyEval_RestoreThread(state_); });
}

nb::object CallPython(nb::handle callable, std::initializer_list<nb::handle> arguments) {
  absl::InlinedVector<PyObject*, 2> pointers;
  for (const nb::handle argument : arguments) pointers.push_back(argument.ptr());
  PyObject* const result = CallOrPark([&] {
    return PyObject_Vectorcall(callable.ptr(), pointers.data(), pointers.size(), nullptr);
  });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object AttributeOf(nb::handle object, const char* name) {
  PyObject* const value = CallOrPark([&] { return PyObject_GetAttrString(object.ptr(), name); });
  if (value != nullptr) return nb::steal(value);
  if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return nb::none();
}

nb::object GetAttribute(nb::handle object, nb::handle name) {
  PyObject* const value = CallOrPark([&] { return PyObject_GetAttr(object.ptr(), name.ptr()); });
  if (value == nullptr) throw nb::python_error();
  return nb::steal(value);
}

void ParkTerminatedThreadsAtExit() {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(InstallTerminateHandlers));
}

}  // namespace kiln::python
