// The default error handlers. Preloaded, they come before those of the program's own BLAS and hear
// of every routine's errors, so they pass the call on where there is such a library.

#include <dlfcn.h>

#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "kiln/ops/blas/blas.h"

void xerbla_(const char* routine, const int* position, size_t routine_length) {
  if (void* next = dlsym(RTLD_NEXT, "xerbla_"))
    return reinterpret_cast<decltype(&xerbla_)>(next)(routine, position, routine_length);
  std::fprintf(stderr, "Kiln BLAS: argument %d of %.*s is invalid.\n", *position,
               static_cast<int>(strnlen(routine, routine_length)), routine);
}

void cblas_xerbla(int position, const char* routine, const char* format, ...) {
  std::array<char, 256> detail;
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(detail.data(), detail.size(), format, arguments);
  va_end(arguments);
  if (void* next = dlsym(RTLD_NEXT, "cblas_xerbla"))
    return reinterpret_cast<decltype(&cblas_xerbla)>(next)(position, routine, "%s", detail.data());
  std::fprintf(stderr, "Kiln BLAS: argument %d of %s is invalid.\n%s", position, routine,
               detail.data());
}
