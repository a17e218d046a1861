#ifndef KILN_CORE_PLATFORM_HELD_PIPE_H_
#define KILN_CORE_PLATFORM_HELD_PIPE_H_

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/platform/output_place.h"

namespace kiln {

// Keeps a named pipe open across several writes. Its reader would leave once the first closed it.
class HeldPipe {
 public:
  HeldPipe() = default;
  HeldPipe(const HeldPipe&) = delete;
  HeldPipe& operator=(const HeldPipe&) = delete;
  ~HeldPipe() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  // Returns the path to write to, which is `path` unless that is a named pipe. Call it once.
  absl::StatusOr<std::string> Hold(const std::string& path) {
    const absl::StatusOr<OutputPlace> place = OutputPlace::Find(path);
    if (!place.ok() || !place->is_named_pipe()) return path;
    descriptor_ = open(path.c_str(), O_WRONLY | O_CLOEXEC);
    if (descriptor_ >= 0) return absl::StrCat("/dev/fd/", descriptor_);
    const absl::Status error = OutputError(errno);
    return absl::Status(error.code(), absl::StrCat("Cannot write ", path, ": ", error.message()));
  }

 private:
  int descriptor_ = -1;
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_HELD_PIPE_H_
