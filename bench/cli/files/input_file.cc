#include "kiln/bench/cli/files/input_file.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

absl::Status SystemError() { return absl::UnavailableError(std::strerror(errno)); }

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  struct stat facts{};
  if (stat(path.c_str(), &facts) != 0) return SystemError();
  if (!S_ISREG(facts.st_mode)) return absl::InvalidArgumentError("not a regular file");
  std::FILE* opened = std::fopen(path.c_str(), "rb");
  if (opened == nullptr) return SystemError();
  InputFile file;
  file.file_.reset(opened, std::fclose);
  file.size_ = facts.st_size;
  return file;
}

absl::Status InputFile::Holds(uint64_t offset, uint64_t bytes, absl::string_view what) const {
  if (offset <= size_ && bytes <= size_ - offset) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("truncated: ", what, " needs ", bytes,
                                          " bytes from offset ", offset, ", but the file has only ",
                                          size_));
}

absl::Status InputFile::Read(uint64_t offset, uint64_t bytes, void* to) const {
  if (fseeko(file_.get(), static_cast<off_t>(offset), SEEK_SET) != 0) return SystemError();
  if (std::fread(to, 1, bytes, file_.get()) == bytes) return absl::OkStatus();
  return std::feof(file_.get()) != 0 ? absl::DataLossError("truncated while being read")
                                     : SystemError();
}

absl::StatusOr<std::string> InputFile::ReadText(uint64_t offset, uint64_t bytes,
                                                absl::string_view what) const {
  KILN_RETURN_IF_ERROR(Holds(offset, bytes, what));
  std::string text(bytes, '\0');
  KILN_RETURN_IF_ERROR(Read(offset, bytes, text.data()));
  return text;
}

absl::StatusOr<uint64_t> InputFile::ReadLittleEndian(uint64_t offset, int bytes,
                                                     absl::string_view what) const {
  KILN_ASSIGN_OR_RETURN(const std::string digits, ReadText(offset, bytes, what));
  uint64_t value = 0;
  for (int i = 0; i < bytes; ++i) value |= uint64_t{static_cast<uint8_t>(digits[i])} << (8 * i);
  return value;
}

}  // namespace kiln::cli
