#include "kiln/jit/executable_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <iterator>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/arithmetic.h"

namespace kiln {
namespace {

absl::Status FailureOf(const char* call) {
  const int error = errno;
  const bool exhausted =
      error == ENOMEM || error == EMFILE || error == ENFILE || error == ENOSPC || error == EAGAIN;
  return {exhausted ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kPermissionDenied,
          absl::StrCat("cannot make generated code executable: ", call, ": ",
                       std::generic_category().message(error))};
}

absl::StatusOr<void*> MapByProtecting(absl::Span<const uint8_t> code, size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (pages == MAP_FAILED) return FailureOf("mmap");
  absl::Cleanup unmap = [&] { munmap(pages, bytes); };
  std::memcpy(pages, code.data(), code.size());
  if (mprotect(pages, bytes, PROT_READ | PROT_EXEC) != 0) return FailureOf("mprotect");
  std::move(unmap).Cancel();
  return pages;
}

// For systems on which a mapping that was once writable may never become executable.
absl::StatusOr<void*> MapFromFile(absl::Span<const uint8_t> code, size_t bytes) {
  const int file = memfd_create("kiln-code", MFD_CLOEXEC);
  if (file < 0) return FailureOf("memfd_create");
  const absl::Cleanup close_file = [file] { close(file); };
  while (!code.empty()) {
    const ssize_t written = write(file, code.data(), code.size());
    if (written < 0 && errno != EINTR) return FailureOf("write");
    if (written > 0) code.remove_prefix(written);
  }
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
  if (pages == MAP_FAILED) return FailureOf("mmap");
  return pages;
}

}  // namespace

absl::StatusOr<ExecutableMemory> ExecutableMemory::Publish(absl::Span<const uint8_t> code) {
  if (code.empty()) return absl::InvalidArgumentError("Publish: there is no code");
  const size_t bytes = RoundUp(std::ssize(code), sysconf(_SC_PAGESIZE));
  absl::StatusOr<void*> pages = MapByProtecting(code, bytes);
  const bool from_file = absl::IsPermissionDenied(pages.status());
  if (from_file) pages = MapFromFile(code, bytes);
  if (!pages.ok()) return pages.status();
  char* begin = static_cast<char*>(*pages);
  __builtin___clear_cache(begin, begin + code.size());  // Arm's instruction cache is not coherent.
  return ExecutableMemory(*pages, bytes, from_file);
}

void ExecutableMemory::Unmap::operator()(void* pages) const { munmap(pages, bytes); }

}  // namespace kiln
