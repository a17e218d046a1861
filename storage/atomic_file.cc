#include "kiln/storage/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"

namespace kiln {

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (is_named_) unlink(temporary_.c_str());
}

bool AtomicFile::Check(bool succeeded) {
  if (succeeded) return true;
  const int error = errno;
  // Abseil's codes for the rest would pass a full disk off as a lack of memory.
  const bool is_plain = error == ENOENT || error == EACCES;
  status_.Update({is_plain ? absl::ErrnoToStatusCode(error) : absl::StatusCode::kUnavailable,
                  std::generic_category().message(error)});
  return false;
}

std::string AtomicFile::DescriptorPath() const {
  return absl::StrCat("/proc/self/fd/", descriptor_);
}

absl::Status AtomicFile::Open(const std::string& path) {
  struct stat existing = {};
  const bool exists = stat(path.c_str(), &existing) == 0;
  if (path.empty() || (exists && !S_ISREG(existing.st_mode))) {
    Check((descriptor_ = open(path.c_str(), O_WRONLY | O_CLOEXEC)) >= 0);
    return status_;
  }
  // Renaming onto a symbolic link would replace the link and not the file.
  const std::unique_ptr<char, decltype(&std::free)> resolved(realpath(path.c_str(), nullptr),
                                                             std::free);
  target_ = resolved != nullptr ? resolved.get() : path;
  const std::string folder = target_.substr(0, target_.rfind('/') + 1) + ".";
  temporary_ = absl::StrCat(folder, "kiln-", gettid(), "-",
                            std::chrono::system_clock::now().time_since_epoch().count());

  // A file without a name leaves nothing behind if the process is killed. Not every file system has
  // them, and naming one later takes /proc.
  descriptor_ = open(folder.c_str(), O_WRONLY | O_CLOEXEC | O_TMPFILE, 0666);
  if (descriptor_ >= 0 && access(DescriptorPath().c_str(), F_OK) != 0)
    close(std::exchange(descriptor_, -1));
  if (descriptor_ < 0) {
    descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, 0666);
    is_named_ = Check(descriptor_ >= 0);
  }
  if (status_.ok() && exists) fchmod(descriptor_, existing.st_mode & 0777);
  return status_;
}

absl::Status AtomicFile::Seek(int64_t offset) {
  if (status_.ok()) Check(lseek(descriptor_, offset, SEEK_SET) >= 0);
  return status_;
}

absl::Status AtomicFile::Write(absl::string_view bytes) {
  while (status_.ok() && !bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written >= 0) bytes.remove_prefix(written);
    Check(written >= 0 || errno == EINTR);
  }
  return status_;
}

absl::Status AtomicFile::Commit() {
  // EINVAL comes from pipes and devices, which have nothing to synchronise.
  if (!status_.ok() || !Check(fsync(descriptor_) == 0 || errno == EINVAL)) return status_;
  if (!target_.empty() && !is_named_)
    is_named_ = Check(linkat(AT_FDCWD, DescriptorPath().c_str(), AT_FDCWD, temporary_.c_str(),
                             AT_SYMLINK_FOLLOW) == 0);
  Check(close(std::exchange(descriptor_, -1)) == 0);
  if (status_.ok() && is_named_ && Check(std::rename(temporary_.c_str(), target_.c_str()) == 0)) {
    is_named_ = false;
    target_.clear();
  }
  return status_;
}

}  // namespace kiln
