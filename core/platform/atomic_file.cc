#include "kiln/core/platform/atomic_file.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kiln/core/platform/old_glibc.h"

namespace kiln {

AtomicFile::~AtomicFile() {
  DiscardDraft();
  if (destination_ >= 0) close(destination_);
}

bool AtomicFile::Check(bool succeeded) {
  if (!succeeded) status_.Update(OutputError(errno));
  return succeeded;
}

std::string AtomicFile::PathOfDraftDescriptor() const {
  return absl::StrCat("/proc/self/fd/", draft_);
}

absl::Status AtomicFile::Open(const std::string& path, Use use) {
  absl::StatusOr<OutputPlace> place = OutputPlace::Find(path);
  if (!place.ok()) return status_ = place.status();
  place_ = *std::move(place);
  if (place_.is_file()) {
    OpenFile(use);
  } else {
    OpenStream(use);
  }
  return status_;
}

void AtomicFile::OpenStream(Use use) {
  // A duplicate shares the descriptor's position and O_APPEND, which opening its path would lose.
  if (place_.kind == OutputPlace::Kind::kDescriptor) {
    destination_ = fcntl(place_.descriptor, F_DUPFD_CLOEXEC, 0);
  } else {
    const int append = S_ISREG(place_.facts.st_mode) ? O_APPEND : 0;
    destination_ = open(place_.path.c_str(), O_WRONLY | O_CLOEXEC | O_NOCTTY | append);
  }
  if (!Check(destination_ >= 0)) return;
  if ((fcntl(destination_, F_GETFL) & O_ACCMODE) == O_RDONLY) {
    status_ = absl::PermissionDeniedError("the descriptor is not open for writing");
  } else if (use == Use::kMapped) {
    OpenDraftInTemporaryFolder();
  }
}

void AtomicFile::OpenFile(Use use) {
  if (place_.kind == OutputPlace::Kind::kNewFile) {
    Check(OpenDraftBesideFile());
    return;
  }
  // Renaming asks only for the folder's permission, and root has every permission.
  if ((place_.facts.st_mode & S_IWUSR) == 0) {
    status_ = absl::PermissionDeniedError("the file is read-only");
    return;
  }
  if (!Check(faccessat(AT_FDCWD, place_.path.c_str(), W_OK, AT_EACCESS) == 0)) return;
  if (OpenDraftBesideFile() && GiveDraftTheFilesAccess()) return;
  // EINVAL is for an owner that this user namespace does not know.
  if (!Check(errno == EACCES || errno == EPERM || errno == EINVAL)) return;
  DiscardDraft();
  if (use == Use::kMapped) {
    status_ = absl::PermissionDeniedError(
        "this user cannot replace the file with one of the same owner and group, and changing it "
        "in place would harm programs that have it mapped. Remove it, or choose another name");
    return;
  }
  destination_ = open(place_.path.c_str(), O_WRONLY | O_CLOEXEC);
  if (Check(destination_ >= 0)) OpenDraftInTemporaryFolder();
}

bool AtomicFile::OpenDraftBesideFile() {
  const std::string folder = place_.Folder();
  draft_name_ = absl::StrCat(folder, "kiln-", gettid(), "-",
                             std::chrono::system_clock::now().time_since_epoch().count());
  // The draft of an existing file is private until it has that file's permissions.
  const mode_t mode = place_.kind == OutputPlace::Kind::kFile ? 0600 : 0666;
  // A file without a name leaves nothing behind if the process is killed. Not every file system has
  // them, and naming one later takes /proc.
  draft_ = open(folder.c_str(), O_WRONLY | O_CLOEXEC | O_TMPFILE, mode);
  if (draft_ >= 0 && access(PathOfDraftDescriptor().c_str(), F_OK) == 0) return true;
  DiscardDraft();
  draft_ = open(draft_name_.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, mode);
  draft_is_named_ = draft_ >= 0;
  return draft_is_named_;
}

bool AtomicFile::GiveDraftTheFilesAccess() const {
  const struct stat& file = place_.facts;
  struct stat draft = {};
  if (fstat(draft_, &draft) != 0) return false;
  const bool same_owner = draft.st_uid == file.st_uid && draft.st_gid == file.st_gid;
  if (!same_owner && fchown(draft_, file.st_uid, file.st_gid) != 0) return false;

  // With an access control list, the mode's group bits are its mask, so the two go together.
  constexpr const char* kListName = "system.posix_acl_access";
  std::string list(XATTR_SIZE_MAX, '\0');
  const ssize_t bytes = getxattr(place_.path.c_str(), kListName, list.data(), list.size());
  if (bytes > 0 && fsetxattr(draft_, kListName, list.data(), bytes, 0) != 0) return false;
  if (bytes <= 0) fremovexattr(draft_, kListName);  // The draft may have inherited the folder's.
  fchmod(draft_, file.st_mode & 07777);             // Only file systems without modes refuse.
  return true;
}

void AtomicFile::OpenDraftInTemporaryFolder() {
  const char* const chosen = std::getenv("TMPDIR");
  const char* const folder = chosen != nullptr && *chosen != '\0' ? chosen : P_tmpdir;
  draft_name_ = absl::StrCat(folder, "/kiln-XXXXXX");
  draft_ = mkostemp(draft_name_.data(), O_CLOEXEC);
  if (Check(draft_ >= 0)) {
    unlink(draft_name_.c_str());
  } else {
    status_ = {status_.code(),
               absl::StrCat("no temporary file can be made in ", folder, ": ", status_.message())};
  }
}

void AtomicFile::DiscardDraft() {
  if (draft_ >= 0) close(std::exchange(draft_, -1));
  if (std::exchange(draft_is_named_, false)) unlink(draft_name_.c_str());
}

absl::Status AtomicFile::Seek(int64_t offset) {
  if (status_.ok()) Check(lseek(draft_, offset, SEEK_SET) >= 0);
  return status_;
}

void AtomicFile::WriteTo(int descriptor, absl::string_view bytes) {
  while (status_.ok() && !bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {  // Whoever opened the descriptor made it non-blocking.
      pollfd room = {.fd = descriptor, .events = POLLOUT};
      poll(&room, 1, /*timeout=*/-1);
    } else {
      Check(errno == EINTR);
    }
  }
}

absl::Status AtomicFile::Write(absl::string_view bytes) {
  WriteTo(draft_ >= 0 ? draft_ : destination_, bytes);
  return status_;
}

void AtomicFile::CopyDraft() {
  std::string piece(size_t{1} << 18, '\0');
  const off_t size = lseek(draft_, 0, SEEK_END);
  // Reserve the room first, so that a full disk leaves the file as it was.
  if (place_.is_file() && size > 0 && fallocate(destination_, FALLOC_FL_KEEP_SIZE, 0, size) != 0)
    Check(errno == EOPNOTSUPP);
  for (off_t done = 0; status_.ok() && done < size;) {
    const ssize_t bytes = pread(draft_, piece.data(), piece.size(), done);
    if (!Check(bytes > 0)) return;
    WriteTo(destination_, absl::string_view(piece.data(), bytes));
    done += bytes;
  }
  if (status_.ok() && place_.is_file())
    Check(ftruncate(destination_, size) == 0 && fsync(destination_) == 0);
}

void AtomicFile::RenameDraft() {
  // EINVAL comes from file systems that have nothing to synchronise.
  if (!Check(fsync(draft_) == 0 || errno == EINVAL)) return;
  if (!draft_is_named_) {
    draft_is_named_ = Check(linkat(AT_FDCWD, PathOfDraftDescriptor().c_str(), AT_FDCWD,
                                   draft_name_.c_str(), AT_SYMLINK_FOLLOW) == 0);
  }
  Check(close(std::exchange(draft_, -1)) == 0);
  if (status_.ok() && Check(std::rename(draft_name_.c_str(), place_.path.c_str()) == 0))
    draft_is_named_ = false;
}

absl::Status AtomicFile::Commit() {
  if (!status_.ok()) return status_;
  if (destination_ < 0) {
    RenameDraft();
    return status_;
  }
  if (draft_ >= 0) CopyDraft();
  DiscardDraft();
  Check(close(std::exchange(destination_, -1)) == 0);
  return status_;
}

}  // namespace kiln
