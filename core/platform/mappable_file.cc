#include "kiln/core/platform/mappable_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "kiln/core/base/string_printf.h"

namespace kiln {

absl::StatusOr<MappableFile> MappableFile::Open(const std::string& path) {
  const std::string failure = "Cannot open " + path;
  // The owner comes first, since allocating it may fail.
  const std::shared_ptr<int> owner(new int(-1), [](const int* opened) {
    if (*opened >= 0) close(*opened);
    delete opened;
  });
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = *owner = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, failure);
  MappableFile file;
  file.descriptor_ = owner;
  struct stat info = {};
  if (fstat(descriptor, &info) != 0) return absl::ErrnoToStatus(errno, failure);
  if (!S_ISREG(info.st_mode)) return absl::InvalidArgumentError(failure + ": not a regular file.");
  file.path_ = path;
  file.size_ = info.st_size;
  return file;
}

absl::StatusOr<Mapping> MappableFile::Map(int64_t offset, int64_t size, Access access) const {
  const std::string failure = "Cannot map " + path_;
  if (offset < 0 || offset > size_ || size < 0 || size > size_ - offset) {
    return absl::OutOfRangeError(
        StringPrintf("%s: it has %d bytes, which do not include %d bytes from offset %d.", failure,
                     size_, size, offset));
  }
  if (size == 0) return Mapping{};
  const int64_t lead = offset % sysconf(_SC_PAGESIZE);  // A mapping starts on a page.
  const size_t mapped = lead + size;
  const int protection = access == Access::kReadOnly ? PROT_READ : PROT_READ | PROT_WRITE;
  void* const start = mmap(nullptr, mapped, protection, MAP_PRIVATE, *descriptor_, offset - lead);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, failure);
  return Mapping{
      {static_cast<const std::byte*>(start) + lead, static_cast<size_t>(size)},
      std::shared_ptr<void>(start, [mapped](void* address) { munmap(address, mapped); })};
}

absl::Status MappableFile::Read(int64_t offset, absl::Span<std::byte> to) const {
  while (!to.empty()) {
    const ssize_t bytes = pread(*descriptor_, to.data(), to.size(), offset);
    if (bytes == 0) return absl::DataLossError(path_ + " is truncated: it shrank while open.");
    if (bytes < 0) {
      const int error = errno;
      if (error == EINTR) continue;
      return absl::ErrnoToStatus(error, "Cannot read " + path_);
    }
    to.remove_prefix(bytes);
    offset += bytes;
  }
  return absl::OkStatus();
}

}  // namespace kiln
