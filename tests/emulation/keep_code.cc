// Preloaded into programs under Bochs with AMX on, where a physical page that once held code goes
// on running that code after it is rewritten. Such pages are never given back, so never reused.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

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

}  // namespace

extern "C" int mprotect(void* address, size_t bytes, int protection) noexcept {
  if ((protection & PROT_EXEC) != 0) {
    const std::lock_guard lock(Code().mutex);
    Code().addresses.insert(address);
  }
  return static_cast<int>(syscall(SYS_mprotect, address, bytes, protection));
}

extern "C" int munmap(void* address, size_t bytes) noexcept {
  const std::lock_guard lock(Code().mutex);
  return Code().addresses.contains(address) ? 0
                                            : static_cast<int>(syscall(SYS_munmap, address, bytes));
}
