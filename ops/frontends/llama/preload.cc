// All of libggml-kiln.so. Every child of a process inherits LD_PRELOAD, so this needs only the C
// library and does nothing until ggml calls it. Kiln and its dependencies are loaded then, and
// privately, so that they never take the place of a program's own copies.

#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "kiln/ops/frontends/llama/attach.h"

using LookUp = void* (*)(ggml_backend_reg* backend, const char* name);
extern "C" void* ggml_backend_reg_get_proc_address(ggml_backend_reg* backend, const char* name);

namespace {

// The handle is never closed, since Kiln keeps pointers into the library. It finds the symbols of
// the library's dependencies too, even if they were loaded with RTLD_LOCAL, as Python does.
void* LibraryAt(const void* address) {
  Dl_info info;
  if (dladdr(address, &info) == 0) return nullptr;
  return dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
}

// ggml's own definition, as the library at `address` would have found it.
LookUp LookUpNear(const void* address) {
  void* const library = LibraryAt(address);
  void* const found =
      library != nullptr ? dlsym(library, "ggml_backend_reg_get_proc_address") : nullptr;
  const bool is_ours =
      found != nullptr && LibraryAt(found) == LibraryAt(reinterpret_cast<void*>(&LibraryAt));
  return is_ours ? nullptr : reinterpret_cast<LookUp>(found);
}

ggml_backend_reg* Attach(ggml_backend_reg* backend) {
  void* const library = LibraryAt(backend);
  if (library == nullptr) return nullptr;
  void* const plugin = dlopen("libkiln_ggml.so", RTLD_NOW | RTLD_LOCAL);
  void* const attach = plugin != nullptr ? dlsym(plugin, "kiln_ggml_attach") : nullptr;
  if (attach != nullptr)
    return reinterpret_cast<decltype(&kiln_ggml_attach)>(attach)(library, backend);
  std::fprintf(stderr, "kiln: standing aside: %s\n", dlerror());
  return nullptr;
}

}  // namespace

// For LD_PRELOAD. llama.cpp calls this to get the CPU's extra buffer types just before it places a
// model's weights, which is the last moment to add one, however the back end was loaded.
void* ggml_backend_reg_get_proc_address(ggml_backend_reg* backend, const char* name) {
  // It is also called for each token, and searching the libraries is slow.
  thread_local const ggml_backend_reg* known_backend = nullptr;
  thread_local LookUp look_up = nullptr;
  if (backend != known_backend || look_up == nullptr) {
    known_backend = backend;
    look_up = LookUpNear(backend);
    if (look_up == nullptr) look_up = LookUpNear(__builtin_return_address(0));
    if (look_up == nullptr) look_up = reinterpret_cast<LookUp>(dlsym(RTLD_NEXT, __func__));
  }
  if (std::strcmp(name, "ggml_backend_dev_get_extra_bufts") == 0) Attach(backend);
  return look_up != nullptr ? look_up(backend, name) : nullptr;
}

// For GGML_BACKEND_PATH and ggml_backend_load, which call this from libggml.
extern "C" ggml_backend_reg* ggml_backend_init() {
  void* const caller = LibraryAt(__builtin_return_address(0));
  void* const find = dlsym(caller != nullptr ? caller : RTLD_DEFAULT, "ggml_backend_reg_by_name");
  if (find == nullptr) return nullptr;
  return Attach(reinterpret_cast<ggml_backend_reg* (*)(const char*)>(find)("CPU"));
}
