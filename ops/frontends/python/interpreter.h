#ifndef KILN_OPS_FRONTENDS_PYTHON_INTERPRETER_H_
#define KILN_OPS_FRONTENDS_PYTHON_INTERPRETER_H_

// Leaving and entering the interpreter, in ways that are safe while it shuts down.
//
// Once shutdown has begun, Python before 3.14 ends any other thread that asks for the GIL, with
// pthread_exit. That unwinds the stack: destructors release Python objects without the GIL, and the
// first noexcept frame or catch-all aborts the process. So such a thread is parked instead, until
// the process ends, as later Pythons do themselves. Whatever its call refers to stays alive.
//
// Running any Python code may ask for the GIL, so the binding does that only through this file.

#include <nanobind/nanobind.h>

#include <initializer_list>

namespace kiln::python {

namespace nb = nanobind;

// Lets other Python threads run for as long as it lives.
class ReleasedGil {
 public:
  ReleasedGil() { Release(); }
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() { Retake(); }

  // A callback on the same thread goes between these two.
  void Retake();
  void Release() { state_ = PyEval_SaveThread(); }

 private:
  PyThreadState* state_ = nullptr;
};

nb::object CallPython(nb::handle callable, std::initializer_list<nb::handle> arguments = {});
// None if the object has no such attribute.
nb::object AttributeOf(nb::handle object, const char* name);
// Quicker, for a name that is a Python string. Raises if the object has no such attribute.
nb::object GetAttribute(nb::handle object, nb::handle name);

// nanobind and PyTorch have noexcept frames of their own that take the GIL, and those end in
// std::terminate. This has that park the thread too, from Python's atexit on.
void ParkTerminatedThreadsAtExit();

}  // namespace kiln::python

#endif  // KILN_OPS_FRONTENDS_PYTHON_INTERPRETER_H_
