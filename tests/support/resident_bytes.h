#ifndef KILN_TESTS_SUPPORT_RESIDENT_BYTES_H_
#define KILN_TESTS_SUPPORT_RESIDENT_BYTES_H_

#include <unistd.h>

#include <cstdint>
#include <fstream>

namespace kiln {

inline int64_t ResidentBytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

}  // namespace kiln

#endif  // KILN_TESTS_SUPPORT_RESIDENT_BYTES_H_
