#include "kiln/ops/frontends/python/interpreter.h"

#include <cxxabi.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <thread>

#include "absl/container/inlined_vector.h"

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

bool IsFinalizing() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsFinalizing() != 0;
#else
  return _Py_IsFinalizing() != 0;
#endif
}

std::atomic<std::thread::id> finalizing_thread;
std::atomic<std::terminate_handler> next_terminate_handler;

[[noreturn]] void ParkOrTerminate() {
  // The unwinding of pthread_exit is no C++ exception, so there is no current one.
  if (IsFinalizing() && std::this_thread::get_id() != finalizing_thread &&
      std::current_exception() == nullptr) {
    ParkThread();
  }
  if (const std::terminate_handler next = next_terminate_handler) next();
  std::abort();
}

void InstallTerminateHandler() {
  finalizing_thread = std::this_thread::get_id();
  const std::terminate_handler previous = std::set_terminate(ParkOrTerminate);
  if (previous != ParkOrTerminate) next_terminate_handler = previous;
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

void ParkTerminatedThreadsAtExit() {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(InstallTerminateHandler));
}

}  // namespace kiln::python
