#ifndef KILN_BENCH_HARNESS_FILES_OUTPUT_FILE_H_
#define KILN_BENCH_HARNESS_FILES_OUTPUT_FILE_H_

// The outputs of the programs. Each replaces only an empty file or one of its own kind, so that a
// forgotten or swapped argument destroys nothing. The kind is told from the contents, not the name.

#include <cstdio>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kiln/core/platform/atomic_file.h"

namespace kiln::bench {

struct FileKind {
  const char* name;  // Such as "a .npy file".
  bool (*matches)(absl::string_view contents);
};

// Fails if writing to `path` would replace a file of another kind. Errors here start with the path.
absl::Status CheckReplaceable(const std::string& path, const FileKind& kind);

// Standard output, unless the output at `path` goes there and text would spoil it. Then stderr.
std::FILE* StreamForSummary(const std::string& path);

// Open it before the work, so that a wrong path costs no run. An empty path means that the user
// wants no such file, and then nothing is written.
class OutputFile {
 public:
  absl::Status Open(const std::string& path, const FileKind& kind);
  // Writes the two parts, and makes the file appear.
  absl::Status Write(absl::string_view head, absl::string_view rest = {});

 private:
  std::string path_;
  AtomicFile file_;
};

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_FILES_OUTPUT_FILE_H_
