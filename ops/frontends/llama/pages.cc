#include "kiln/ops/frontends/llama/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <limits>
#include <string>

namespace kiln::llama {
namespace {

// The bytes, and those before them in their first page. The system extends the other end itself.
absl::Span<std::byte> FromPageStart(absl::Span<const std::byte> bytes) {
  const size_t before = reinterpret_cast<uintptr_t>(bytes.data()) % getpagesize();
  return {const_cast<std::byte*>(bytes.data()) - before, before + bytes.size()};
}

}  // namespace

void Unmap::operator()(std::byte* data) const {
  const absl::Span<std::byte> pages = FromPageStart({data, bytes});
  munmap(pages.data(), pages.size());
}

Mapping ReserveAddresses(size_t bytes) {
  void* const data = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return {data != MAP_FAILED ? static_cast<std::byte*>(data) : nullptr, Unmap{bytes}};
}

bool MakeAccessible(absl::Span<std::byte> bytes) {
  const absl::Span<std::byte> pages = FromPageStart(bytes);
  return mprotect(pages.data(), pages.size(), PROT_READ | PROT_WRITE) == 0;
}

bool IsMappedFile(absl::Span<const std::byte> bytes) {
  const auto first = reinterpret_cast<uintptr_t>(bytes.data());
  std::ifstream maps("/proc/self/maps");
  uintptr_t begin = 0;
  uintptr_t end = 0;
  char dash = 0;
  for (std::string permissions; maps >> std::hex >> begin >> dash >> end >> permissions;) {
    if (first < end) return begin <= first && first + bytes.size() <= end && permissions == "r--s";
    maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return false;
}

void ReleaseFilePages(absl::Span<const std::byte> bytes) {
  const absl::Span<std::byte> pages = FromPageStart(bytes);
  madvise(pages.data(), pages.size(),
          MADV_DONTNEED);  // It fails if they are locked, which is fine.
}

Mapping MapFileAgain(absl::Span<const std::byte> bytes) {
  const absl::Span<std::byte> pages = FromPageStart(bytes);
  void* const copy = mremap(pages.data(), /*old_size=*/0, pages.size(), MREMAP_MAYMOVE);
  if (copy == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(copy) + (bytes.data() - pages.data()), Unmap{bytes.size()}};
}

}  // namespace kiln::llama
