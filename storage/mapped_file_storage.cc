#include "kiln/storage/mapped_file_storage.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_format.h"
#include "kiln/core/status_macros.h"

namespace kiln {

absl::StatusOr<std::unique_ptr<MappedFileStorage>> MappedFileStorage::Open(
    const std::string& path, int64_t offset, std::optional<int64_t> size) {
  const std::string failure = "Cannot map " + path;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return absl::ErrnoToStatus(errno, failure);
  const absl::Cleanup close_file = [file] { close(file); };

  struct stat info = {};
  if (fstat(file, &info) != 0) return absl::ErrnoToStatus(errno, failure);
  if (!S_ISREG(info.st_mode)) return absl::InvalidArgumentError(failure + ": not a regular file.");
  if (offset < 0 || offset > info.st_size || size.value_or(0) < 0 ||
      size.value_or(0) > info.st_size - offset) {
    return absl::OutOfRangeError(
        absl::StrFormat("%s: it has %d bytes, which do not include %d bytes from offset %d.",
                        failure, info.st_size, size.value_or(0), offset));
  }
  const auto length = static_cast<size_t>(size.value_or(info.st_size - offset));
  if (length == 0) return absl::WrapUnique(new MappedFileStorage(path, nullptr, {}));

  const int64_t lead = offset % sysconf(_SC_PAGESIZE);  // A mapping starts on a page.
  const size_t mapped = lead + length;
  void* const start = mmap(nullptr, mapped, PROT_READ, MAP_PRIVATE, file, offset - lead);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, failure);
  const std::shared_ptr<void> mapping(start, [mapped](void* address) { munmap(address, mapped); });
  return absl::WrapUnique(
      new MappedFileStorage(path, mapping, {static_cast<const std::byte*>(start) + lead, length}));
}

std::string MappedFileStorage::ToString() const {
  return absl::StrFormat("MappedFile{%s, %d bytes}", path_, byte_size());
}

absl::StatusOr<std::unique_ptr<Storage>> MappedFileStorage::DeepClone() const {
  KILN_ASSIGN_OR_RETURN(Blob copy, Blob::CopyOf(bytes_));
  const auto owner = std::make_shared<const Blob>(std::move(copy));
  return absl::WrapUnique(new MappedFileStorage(path_, owner, owner->bytes()));
}

bool MappedFileStorage::Equals(const Storage& other) const {
  return bytes_ == static_cast<const MappedFileStorage&>(other).bytes_;
}

void MappedFileStorage::Hash(absl::HashState state) const {
  absl::HashState::combine(std::move(state), bytes_);
}

}  // namespace kiln
