#include "kiln/core/platform/thread_state.h"

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <optional>

namespace kiln {
namespace {

constinit thread_local bool thread_is_ending = false;

void FreeThreadSlots(void* first) {
  thread_is_ending = true;
  for (auto* slot = static_cast<ThreadSlot*>(first); slot != nullptr; slot = slot->next)
    slot->destroy(std::exchange(slot->object, nullptr));
}

// Its value is a thread's first slot. If it cannot be made now, a later call tries again.
std::optional<pthread_key_t> KeyOfThreadSlots() {
  constexpr int64_t kNone = -1;
  static constinit std::atomic<int64_t> shared = kNone;
  if (int64_t seen = shared; seen == kNone) {
    pthread_key_t key = {};
    if (pthread_key_create(&key, FreeThreadSlots) != 0) return std::nullopt;
    if (!shared.compare_exchange_strong(seen, key)) pthread_key_delete(key);
  }
  return static_cast<pthread_key_t>(shared);
}

}  // namespace

bool ThreadSlot::FreeWithThread() {
  const std::optional<pthread_key_t> key = KeyOfThreadSlots();
  if (thread_is_ending || !key) return false;
  auto* const first = static_cast<ThreadSlot*>(pthread_getspecific(*key));
  for (const ThreadSlot* slot = first; slot != nullptr; slot = slot->next) {
    if (slot == this) return true;  // An earlier call ran out of memory for the object.
  }
  next = first;
  return pthread_setspecific(*key, this) == 0;
}

}  // namespace kiln
