#ifndef KILN_CORE_PLATFORM_OUTPUT_PLACE_H_
#define KILN_CORE_PLATFORM_OUTPUT_PLACE_H_

#include <sys/stat.h>

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace kiln {

// What the path of an output stands for, once its symbolic links are followed.
struct OutputPlace {
  enum class Kind : uint8_t {
    kNewFile,     // Nothing is there yet.
    kFile,        // A regular file.
    kDescriptor,  // One of this process's, such as /dev/stdout or /dev/fd/3, whatever it leads to.
    kStream,      // A pipe, a device, or another process's descriptor.
  };

  // Errors give the cause, and the caller adds the name.
  static absl::StatusOr<OutputPlace> Find(const std::string& path);

  bool is_file() const { return kind == Kind::kNewFile || kind == Kind::kFile; }
  bool is_named_pipe() const { return kind == Kind::kStream && S_ISFIFO(facts.st_mode); }
  // The folder that holds `path`, ending in ".".
  std::string Folder() const { return path.substr(0, path.rfind('/') + 1) + "."; }

  Kind kind = Kind::kNewFile;
  std::string path;        // A file's is not a link.
  int descriptor = -1;     // For kDescriptor.
  struct stat facts = {};  // For kFile and kStream.
};

// Makes processes that read, change and replace one file take turns. It locks the folder, because
// the file itself is replaced. It does nothing for a stream, or where the system has no such lock.
class OutputLock {
 public:
  explicit OutputLock(const OutputPlace& place);
  OutputLock(const OutputLock&) = delete;
  OutputLock& operator=(const OutputLock&) = delete;
  ~OutputLock();

 private:
  int folder_ = -1;
};

// The status for an errno that writing an output gave.
absl::Status OutputError(int error);

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_OUTPUT_PLACE_H_
