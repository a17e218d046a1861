#ifndef KILN_CORE_PLATFORM_CODE_CXX_RUNTIME_H_
#define KILN_CORE_PLATFORM_CODE_CXX_RUNTIME_H_

#include <exception>
#include <optional>

namespace kiln {

// One copy of the C++ library, by default the one that Kiln is linked with. Each copy has its own
// terminate handler and its own exceptions in flight.
struct CxxRuntime {
  std::terminate_handler (*set_terminate)(std::terminate_handler) = std::set_terminate;
  std::exception_ptr (*current_exception)() = std::current_exception;
};

// The shared libstdc++, if the process has loaded it and Kiln has a private copy, as in the wheel.
std::optional<CxxRuntime> OtherCxxRuntime();

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_CODE_CXX_RUNTIME_H_
