#ifndef KILN_BENCH_CLI_FILES_INPUT_FILE_H_
#define KILN_BENCH_CLI_FILES_INPUT_FILE_H_

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {

// A regular file, so that every size it claims can be held against its real one. Its errors, and
// those of the readers built on it, give the cause; the caller adds the name.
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

// What `parse` makes of all the bytes of a file. Any error starts with the path.
template <typename Parser>
auto ParseFile(const std::string& path, uint64_t most_mebibytes, Parser parse) {
  const auto parsed = [&]() -> decltype(parse("")) {
    KILN_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
    if (file.size() > most_mebibytes << 20) {
      return absl::InvalidArgumentError(absl::StrCat("it is larger than ", most_mebibytes, " MiB"));
    }
    KILN_ASSIGN_OR_RETURN(const std::string bytes, file.ReadText(0, file.size(), "its content"));
    return parse(bytes);
  }();
  return parsed.ok() ? parsed : About(path, parsed.status());
}

}  // namespace kiln::cli

#endif  // KILN_BENCH_CLI_FILES_INPUT_FILE_H_
