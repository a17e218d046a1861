#include "kiln/core/platform/code/perf_map.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <new>
#include <string>
#include <tuple>

#include "kiln/core/base/string_printf.h"

namespace kiln {

void AddToPerfMap(const void* code, size_t bytes, absl::string_view name) try {
  const std::string path = StringPrintf("/tmp/perf-%d.map", getpid());
  const std::string line =
      StringPrintf("%x %x kiln %s\n", reinterpret_cast<uintptr_t>(code), bytes, name);
  // Anyone can put something under that name first, so only a plain file of our own will do.
  const int file =
      open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
  if (file < 0) return;
  struct stat facts = {};
  if (fstat(file, &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_uid == geteuid() &&
      facts.st_nlink == 1) {
    std::ignore = write(file, line.data(), line.size());
  }
  close(file);
} catch (const std::bad_alloc&) {
  return;  // The code stays nameless.
}

}  // namespace kiln
