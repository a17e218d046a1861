// Code is appended to regions of reserved addresses. Each Publish builds new pages elsewhere, from
// the old code of the region's last page and the new code, makes them executable, and moves them
// into place. The header says what that guarantees.

#include "kiln/core/platform/code/executable_memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <iterator>
#include <memory>
#include <mutex>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/base/arithmetic.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/environment.h"
#include "kiln/core/platform/old_glibc.h"

namespace kiln {
namespace {

using CodeBytes = absl::Span<const uint8_t>;

// A full region is one mapping, so the default budget of 32 MiB takes 128. A larger region would
// take longer to copy.
constexpr int64_t kRegionBytes = 256 << 10;

int64_t SystemPageBytes() { return sysconf(_SC_PAGESIZE); }

absl::Status FailureOf(const char* call, int error = errno) {
  const bool exhausted =
      error == ENOMEM || error == EMFILE || error == ENFILE || error == ENOSPC || error == EAGAIN;
  return {exhausted ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kPermissionDenied,
          absl::StrCat("cannot make generated code executable: ", call, ": ",
                       std::generic_category().message(error))};
}

// These two map `bytes` executable bytes, which begin with `old_code` and then `new_code`.

absl::StatusOr<void*> MapByProtecting(CodeBytes old_code, CodeBytes new_code, size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (pages == MAP_FAILED) return FailureOf("mmap");
  absl::Cleanup unmap = [&] { munmap(pages, bytes); };
  std::copy(new_code.begin(), new_code.end(),
            std::copy(old_code.begin(), old_code.end(), static_cast<uint8_t*>(pages)));
  if (mprotect(pages, bytes, PROT_READ | PROT_EXEC) != 0) return FailureOf("mprotect");
  std::move(unmap).Cancel();
  return pages;
}

// For systems on which a mapping that was once writable may never become executable.
absl::StatusOr<void*> MapFromFile(CodeBytes old_code, CodeBytes new_code, size_t bytes) {
  // A write past this limit would raise SIGXFSZ.
  if (rlimit limit = {};
      getrlimit(RLIMIT_FSIZE, &limit) == 0 && old_code.size() + new_code.size() > limit.rlim_cur)
    return FailureOf("write", EFBIG);
  // MFD_NOEXEC_SEAL, which old headers lack. It forbids execve, but not mapping the file as code.
  // Some hosts allow only such files, and Linux before 6.3 does not know the flag.
  constexpr unsigned kNoExecSeal = 8;
  int file = memfd_create("kiln-code", MFD_CLOEXEC | kNoExecSeal);
  if (file < 0 && errno == EINVAL) file = memfd_create("kiln-code", MFD_CLOEXEC);
  if (file < 0) return FailureOf("memfd_create");
  const absl::Cleanup close_file = [file] { close(file); };
  for (CodeBytes rest : {old_code, new_code}) {
    while (!rest.empty()) {
      const ssize_t written = write(file, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return FailureOf("write");
      if (written > 0) rest.remove_prefix(written);
    }
  }
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_POPULATE, file, 0);
  if (pages == MAP_FAILED) return FailureOf("mmap");
  return pages;
}

}  // namespace

// A range of addresses that fills with code from its start. The rest is reserved, with no access.
struct ExecutableMemory::Region {
  uint8_t* data = nullptr;
  int64_t bytes = 0;
  int64_t used = 0;
  Region* older = nullptr;
};

ExecutableMemory::~ExecutableMemory() {
  for (Region* region = newest_; region != nullptr;) {
    munmap(region->data, region->bytes);
    delete std::exchange(region, region->older);
  }
}

absl::StatusOr<const void*> ExecutableMemory::Publish(CodeBytes code) {
  if (code.empty()) return absl::InvalidArgumentError("Publish: there is no code");
  const std::lock_guard lock(publishing_);

  const int64_t bytes = RoundUp(std::ssize(code), kAlignment);
  if (const Region* last = newest_; last == nullptr || last->used + bytes > last->bytes)
    KILN_RETURN_IF_ERROR(AddRegion(bytes));
  Region& region = *newest_;
  // Linux cannot join mappings that were made apart. So when the code completes an aligned block of
  // 2^n bytes, that whole block is copied, which leaves about one mapping for each bit of `used`.
  const int64_t end = region.used + bytes;
  const auto block = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(region.used ^ end)));
  const int64_t page = SystemPageBytes();
  if (block <= page || !Remap(region, region.used / block * block, code).ok())
    KILN_RETURN_IF_ERROR(Remap(region, region.used / page * page, code));
  return region.data + std::exchange(region.used, end);
}

absl::Status ExecutableMemory::AddRegion(int64_t least_bytes) {
  auto region = std::make_unique<Region>();
  region->bytes = RoundUp(std::max(least_bytes, kRegionBytes), SystemPageBytes());
  region->older = newest_;
  void* pages = mmap(nullptr, region->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return FailureOf("mmap");
  // perf is not told of pages that are moved, so it must see the whole range as code once.
  if (IsSwitchedOn("KILN_PERF_MAP") && mprotect(pages, region->bytes, PROT_READ | PROT_EXEC) == 0)
    mprotect(pages, region->bytes, PROT_NONE);
  region->data = static_cast<uint8_t*>(pages);
  const Region* const full = region->older;
  newest_ = region.release();
  // If this fails, the full region only stays in a few mappings.
  if (full != nullptr && full->used > 0) Remap(*full, 0, {}).IgnoreError();
  return absl::OkStatus();
}

absl::Status ExecutableMemory::Remap(const Region& region, int64_t begin, CodeBytes code) {
  uint8_t* const place = region.data + begin;
  const CodeBytes old_code(place, region.used - begin);
  const int64_t code_bytes = std::ssize(old_code) + std::ssize(code);
  const size_t bytes = RoundUp(code_bytes, SystemPageBytes());
  absl::StatusOr<void*> pages;
  if (!from_file_) pages = MapByProtecting(old_code, code, bytes);
  if (absl::IsPermissionDenied(pages.status())) from_file_ = true;
  if (from_file_) pages = MapFromFile(old_code, code, bytes);
  if (!pages.ok()) return pages.status();

  absl::Cleanup unmap = [&] { munmap(*pages, bytes); };
  if (mremap(*pages, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, place) == MAP_FAILED)
    return FailureOf("mremap");
  std::move(unmap).Cancel();
  // Arm's instruction cache is not coherent. Linux sees to it as it maps a new page, but an
  // emulator need not.
  char* const first = reinterpret_cast<char*>(place);
  __builtin___clear_cache(first, first + code_bytes);
  return absl::OkStatus();
}

}  // namespace kiln
