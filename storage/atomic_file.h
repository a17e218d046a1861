#ifndef KILN_STORAGE_ATOMIC_FILE_H_
#define KILN_STORAGE_ATOMIC_FILE_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace kiln {

// A file that appears whole, at Commit, or not at all. Until then any file of that name stays as it
// was, and whoever has that one open or mapped keeps it. A pipe or device is written in place.
// Errors give the cause, and the caller adds the name.
class AtomicFile {
 public:
  AtomicFile() = default;
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  // The first error sticks: every later call returns it, and does nothing.
  absl::Status Open(const std::string& path);
  absl::Status Seek(int64_t offset);
  absl::Status Write(absl::string_view bytes);
  absl::Status Commit();

 private:
  // Records errno unless the system call succeeded.
  bool Check(bool succeeded);
  std::string DescriptorPath() const;

  int descriptor_ = -1;
  std::string target_;     // Empty if written in place.
  std::string temporary_;  // Its name on the way there.
  bool is_named_ = false;
  absl::Status status_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_ATOMIC_FILE_H_
