#ifndef KILN_BENCH_CLI_FILE_H_
#define KILN_BENCH_CLI_FILE_H_

// Errors from here, and from the readers built on this, give the cause. The caller adds the name.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kiln::cli {

// A regular file, so that every size it claims can be held against its real one.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::string& path);

  uint64_t size() const { return size_; }
  // Fails unless the file has these bytes, which a message calls `what`.
  absl::Status Holds(uint64_t offset, uint64_t bytes, absl::string_view what) const;
  absl::Status Read(uint64_t offset, uint64_t bytes, void* to) const;
  absl::StatusOr<std::string> ReadText(uint64_t offset, uint64_t bytes,
                                       absl::string_view what) const;
  absl::StatusOr<uint64_t> ReadLittleEndian(uint64_t offset, int bytes,
                                            absl::string_view what) const;

 private:
  std::shared_ptr<std::FILE> file_;
  uint64_t size_ = 0;
};

// Afterwards the file holds all the parts, or is as it was. A pipe or device is written in place.
absl::Status WriteAtomically(const std::string& path,
                             std::initializer_list<absl::string_view> parts);

// The same error, with its subject in front.
absl::Status About(absl::string_view subject, const absl::Status& status);

// Makes text from a file fit for a message: quoted, short, and nothing but printable ASCII.
std::string Quote(absl::string_view text);

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_FILE_H_
