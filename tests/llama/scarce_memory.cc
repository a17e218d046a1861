// Preloaded, it has a process read the file that FAKE_MEMINFO names in place of /proc/meminfo.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

extern "C" FILE* fopen64(const char* path, const char* mode) {
  if (std::strcmp(path, "/proc/meminfo") == 0) path = std::getenv("FAKE_MEMINFO");
  return reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, __func__))(path, mode);
}
