#include "kiln/core/platform/code/cxx_runtime.h"

#include <dlfcn.h>

namespace kiln {

std::optional<CxxRuntime> OtherCxxRuntime() {
  // The handle is kept, so that the functions stay loaded.
  void* const library = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return std::nullopt;
  const CxxRuntime shared = {
      .set_terminate = reinterpret_cast<decltype(CxxRuntime::set_terminate)>(
          dlsym(library, "_ZSt13set_terminatePFvvE")),
      .current_exception = reinterpret_cast<decltype(CxxRuntime::current_exception)>(
          dlsym(library, "_ZSt17current_exceptionv"))};
  if (shared.set_terminate == CxxRuntime().set_terminate) return std::nullopt;
  return shared;
}

}  // namespace kiln
