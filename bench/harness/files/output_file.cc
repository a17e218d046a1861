#include "kiln/bench/harness/files/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/mappable_file.h"
#include "kiln/core/platform/output_place.h"

namespace kiln::bench {
namespace {

absl::Status AboutOutput(const std::string& path, const absl::Status& status) {
  return {status.code(), absl::StrCat(path, ": ", status.message())};
}

}  // namespace

absl::Status CheckReplaceable(const std::string& path, const FileKind& kind) {
  const absl::StatusOr<OutputPlace> place = OutputPlace::Find(path);
  if (!place.ok()) return AboutOutput(path, place.status());
  // No descriptor that was inherited has FD_CLOEXEC. One that has it is another output's.
  if (place->kind == OutputPlace::Kind::kDescriptor && fcntl(place->descriptor, F_GETFD) != 0)
    return AboutOutput(path, OutputError(EBADF));
  if (place->kind != OutputPlace::Kind::kFile || place->facts.st_size == 0) return absl::OkStatus();
  KILN_ASSIGN_OR_RETURN(const MappableFile file, MappableFile::Open(path));
  KILN_ASSIGN_OR_RETURN(const Mapping all, file.Map(0, file.size()));
  if (kind.matches({reinterpret_cast<const char*>(all.bytes.data()), all.bytes.size()}))
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(path, ": the output would replace it, but it is not ", kind.name,
                   ". Name another output, or remove this file first"));
}

std::FILE* StreamForSummary(const std::string& path) {
  struct stat file = {};
  struct stat standard = {};
  const bool same = stat(path.c_str(), &file) == 0 && fstat(STDOUT_FILENO, &standard) == 0 &&
                    file.st_dev == standard.st_dev && file.st_ino == standard.st_ino;
  return same ? stderr : stdout;
}

absl::Status OutputFile::Open(const std::string& path, const FileKind& kind) {
  path_ = path;
  if (path.empty()) return absl::OkStatus();
  KILN_RETURN_IF_ERROR(CheckReplaceable(path, kind));
  return AboutOutput(path, file_.Open(path));
}

absl::Status OutputFile::Write(absl::string_view head, absl::string_view rest) {
  if (path_.empty()) return absl::OkStatus();
  std::fflush(stdout);  // This may be the same stream.
  for (const absl::string_view part : {head, rest})
    KILN_RETURN_IF_ERROR(AboutOutput(path_, file_.Write(part)));
  return AboutOutput(path_, file_.Commit());
}

}  // namespace kiln::bench
