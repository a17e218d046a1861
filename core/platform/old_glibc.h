// System calls that Linux had long before glibc wrapped them. The wheel is built for glibc 2.17.

#ifndef KILN_CORE_PLATFORM_OLD_GLIBC_H_
#define KILN_CORE_PLATFORM_OLD_GLIBC_H_

#include <sys/syscall.h>
#include <unistd.h>

#if defined(__GLIBC__) && __GLIBC__ == 2 && __GLIBC_MINOR__ < 27
#include <linux/memfd.h>

inline int memfd_create(const char* name, unsigned flags) {
  return static_cast<int>(syscall(SYS_memfd_create, name, flags));
}
#endif

#if defined(__GLIBC__) && __GLIBC__ == 2 && __GLIBC_MINOR__ < 30
inline pid_t gettid() { return static_cast<pid_t>(syscall(SYS_gettid)); }
#endif

#endif  // KILN_CORE_PLATFORM_OLD_GLIBC_H_
