// Preloaded into programs under Bochs with AMX on, where a physical page that once held code goes
// on running that code after it is rewritten. Such pages are never given back, so never reused.
// It also puts `sttilecfg` into the only encoding that Bochs decodes.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <unordered_set>

namespace {

struct CodeMappings {
  std::mutex mutex;
  std::unordered_set<void*> addresses;
};

CodeMappings& Code() {
  static auto* const code = new CodeMappings;
  return *code;
}

bool IsResident(void* page) {
  unsigned char resident = 0;
  return mincore(page, 1, &resident) == 0 && resident != 0;
}

// Moves whatever is mapped there to addresses that stay taken.
void SetAside(void* address, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  auto* const aside =
      static_cast<char*>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  // One move cannot span mappings.
  for (size_t done = 0; done < bytes; done += page) {
    char* const from = static_cast<char*>(address) + done;
    if (IsResident(from))
      syscall(SYS_mremap, from, page, page, MREMAP_MAYMOVE | MREMAP_FIXED, aside + done);
  }
}

}  // namespace

// Intel encodes `sttilecfg` with VEX.W clear. Bochs faults on that, and wants it set.
extern "C" int mprotect(void* address, size_t bytes, int protection) noexcept {
  constexpr std::array<uint8_t, 4> kSttilecfg = {0xC4, 0xE2, 0x79, 0x49};
  auto* next = static_cast<uint8_t*>(address);
  // A range that is only reserved holds no code, and cannot be read.
  uint8_t* const end = (protection & PROT_EXEC) != 0 && IsResident(address) ? next + bytes : next;
  while ((next = std::search(next, end, kSttilecfg.begin(), kSttilecfg.end())) != end)
    next[2] |= 0x80;
  return static_cast<int>(syscall(SYS_mprotect, address, bytes, protection));
}

// Kiln publishes code by moving it over the pages of older code. No other thread runs meanwhile.
extern "C" void* mremap(void* from, size_t bytes, size_t new_bytes, int flags, ...) noexcept {
  void* to = nullptr;
  if ((flags & MREMAP_FIXED) != 0) {
    va_list arguments;
    va_start(arguments, flags);
    to = va_arg(arguments, void*);
    va_end(arguments);
    SetAside(to, new_bytes);
    const std::lock_guard lock(Code().mutex);
    Code().addresses.insert(to);
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the system call returns an address as a number.
  return reinterpret_cast<void*>(syscall(SYS_mremap, from, bytes, new_bytes, flags, to));
}

extern "C" int munmap(void* address, size_t bytes) noexcept {
  const std::lock_guard lock(Code().mutex);
  return Code().addresses.contains(address) ? 0
                                            : static_cast<int>(syscall(SYS_munmap, address, bytes));
}
