#include "kiln/core/platform/code/next_routine.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <climits>
#include <cstdio>

namespace kiln {
namespace {

// All null if the address lies in no library.
Dl_info LibraryAt(const void* address) {
  Dl_info library = {};
  return dladdr(address, &library) != 0 ? library : Dl_info{};
}

bool IsInThisLibrary(const void* address) {
  static constexpr char kHere = 0;
  return LibraryAt(address).dli_fbase == LibraryAt(&kHere).dli_fbase;
}

using LibraryPath = std::array<char, PATH_MAX>;

// False if fewer are loaded. It copies the path out, since a dlopen from inside dl_iterate_phdr
// could deadlock with another thread's.
bool PathOfLoadedLibrary(int index, LibraryPath& path) {
  struct Search {
    int skipped;
    LibraryPath& path;
  } search = {index, path};
  const auto visit = [](dl_phdr_info* library, size_t, void* state) {
    auto& [skipped, found] = *static_cast<Search*>(state);
    if (skipped-- > 0) return 0;
    std::snprintf(found.data(), found.size(), "%s", library->dlpi_name);
    return 1;
  };
  return dl_iterate_phdr(visit, &search) != 0;
}

}  // namespace

// The dynamic linker's own order: the global libraries, and then the caller's dependencies, which
// is where a BLAS that came in with RTLD_LOCAL lies.
NextRoutine::NextRoutine(const char* name, const void* caller) : address_(dlsym(RTLD_NEXT, name)) {
  if (address_ != nullptr) return;
  if (!FindFrom(LibraryAt(caller).dli_fname, name)) {
    // A tail call hides the caller, and a library may use a BLAS that only its loader links.
    LibraryPath path;
    for (int i = 0; PathOfLoadedLibrary(i, path); ++i) {
      if (FindFrom(path.data(), name)) break;
    }
  }
  dlerror();  // The host must not take a failure of this search for its own.
}

NextRoutine::~NextRoutine() {
  if (handle_ != nullptr) dlclose(handle_);
}

// Searches a loaded library and its dependencies.
bool NextRoutine::FindFrom(const char* library, const char* name) {
  void* const handle = library != nullptr ? dlopen(library, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (handle == nullptr) return false;
  void* const found = dlsym(handle, name);
  if (found == nullptr || IsInThisLibrary(found)) {
    dlclose(handle);
    return false;
  }
  address_ = found;
  handle_ = handle;
  return true;
}

}  // namespace kiln
